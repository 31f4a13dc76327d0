"""A limit on the start of MPI, for a rank that cannot know whether the others will start it."""

import contextlib
import os
import select
import signal
import socket

from matex_comm.runtime import connection, log, settings
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.launcher import Launch


def start_mpi_or_end(launch: Launch, lack: str) -> None:
    """MPI holds the GIL while it starts, so a child process keeps the time."""
    with contextlib.suppress(MatexError):  # the session meets it again, and reports it
        seconds = settings.current().stall_warn or 60.0
        started, tell_started = os.pipe()
        rank = os.getpid()
        if (child := os.fork()) == 0:
            os.close(tell_started)
            if not select.select([started], [], [], seconds)[0]:
                log.error(
                    f"rank {launch.rank} on {socket.gethostname()} {lack}, and rank 0 has not "
                    f"taken it as a worker within MATEX_STALL_WARN, {seconds:g} s. Give each host "
                    "the program. If it does use TensorFlow, `matex run` starts it at once."
                )
                os.kill(rank, signal.SIGKILL)
            os._exit(0)
        try:
            connection.start_mpi(launch)
        finally:
            os.write(tell_started, b".")
            os.waitpid(child, 0)
            os.close(started)
            os.close(tell_started)
