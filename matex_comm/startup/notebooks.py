"""A notebook's runner, such as nbconvert or papermill, lends rank 0 to the kernel that it starts.

The other ranks never run the runner: they are workers from the start, and wait for that kernel.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from matex_comm import startup
from matex_comm.runtime import launcher
from matex_comm.startup import farms

KERNEL = "ipykernel_launcher"
OWN_KERNEL = "_MATEX_KERNEL"  # marks the kernel that `matex kernel` installs
_LOAN = "_MATEX_LOAN"  # for the kernel: a pipe on which to accept the rank, and the arguments
_EXIT_SECONDS = 120


def is_heir() -> bool:
    """Whether a runner has lent its rank to this process."""
    return _LOAN in os.environ


def join() -> list[str] | None:
    """Accept a runner's rank, if it offers one. Returns the arguments that it was started with."""
    if not is_heir():
        return None
    pipe, arguments = json.loads(os.environ.pop(_LOAN))
    with contextlib.suppress(OSError):  # a wrapper around the kernel may have closed it
        os.write(pipe, b".")
        os.close(pipe)
    return arguments


def end_with_server() -> None:
    """A kernel ends when its parent does. That of ours is the launcher, which would live on."""
    server = f"/proc/{os.environ.get('JPY_PARENT_PID')}"

    def watch() -> None:
        while os.path.exists(server):
            time.sleep(1)
        os._exit(1)

    if os.environ.pop(OWN_KERNEL, None) and os.path.exists(server):
        threading.Thread(target=watch, name="matex-server", daemon=True).start()


def lend_rank(launch: launcher.Launch, on_loan: Callable[[], None]) -> None:
    """Called before a runner's first line. Only rank 0 returns."""
    from matex_comm.runtime import log, patching, settings

    with contextlib.suppress(Exception):  # the session reports a bad setting
        if setting := settings.current().per_rank_by:
            if launch.rank == 0:
                log.error(
                    f"{setting} would run the notebook on every rank, and each would write the "
                    "same output. Unset it, or export a script: `jupyter nbconvert --to python`."
                )
            os._exit(2)
        if settings.current().mode != "served":
            farms.watch(stop_at_once=True)
    if launch.rank:
        return startup.engage()
    loan = _Loan(on_loan)
    patching.when_imported(
        "jupyter_client.launcher", lambda module: setattr(module, "Popen", loan.start_kernel)
    )

    def adapt(module: Any) -> None:
        patching.wrap(module.KernelManager, "__init__", _allow_a_slow_exit)
        patching.wrap(module.KernelManager, "write_connection_file", loan.reserve_ports)

    patching.when_imported("jupyter_client.manager", adapt)
    atexit.register(loan.release_workers)


def _allow_a_slow_exit(original: Any, manager: Any, /, *args: Any, **kwargs: Any) -> None:
    """Jupyter would kill the kernel after seconds, and the launcher then fail a finished job."""
    original(manager, *args, **kwargs)
    manager.shutdown_wait_time = max(manager.shutdown_wait_time, _EXIT_SECONDS)


class _Loan:
    """MPI starts once for each rank, so only one kernel can have the workers."""

    def __init__(self, on_loan: Callable[[], None]) -> None:
        self._on_loan, self._pid = on_loan, os.getpid()
        self._accepted, self._accept = os.pipe()
        self._kernel: subprocess.Popen[bytes] | None = None
        self._reserved: list[socket.socket] = []
        os.set_blocking(self._accepted, False)

    def reserve_ports(self, original: Any, manager: Any, /, *args: Any, **kwargs: Any) -> None:
        """MPI starts between Jupyter's choice of free ports and the kernel's use of them, and could
        take one. A port that is bound like this is given only to one who asks for it by number."""
        original(manager, *args, **kwargs)
        for port in manager.ports if manager.transport == "tcp" and not self._kernel else ():
            self._reserved.append(holder := socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):  # the kernel will report it
                holder.bind((manager.ip, port))

    def start_kernel(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        from matex_comm.runtime import log

        environment = dict(options.pop("env", None) or os.environ)
        if environment.pop(OWN_KERNEL, None):  # the job has its ranks, so skip the launcher
            command = command[command.index(KERNEL) - 2 :]
        if self._kernel is None and os.getpid() == self._pid:
            self._kernel = self._start_heir(command, environment, options)
            return self._kernel
        log.notice(
            "A further kernel runs without the workers, as only the first can have them. Launch "
            "each notebook by itself."
        )
        return subprocess.Popen(command, env={**environment, "MATEX_ENABLE": "0"}, **options)

    def release_workers(self) -> None:
        """If no kernel has started MPI, a process that does nothing else does."""
        from matex_comm.runtime import log

        with contextlib.suppress(BlockingIOError):
            if os.getpid() != self._pid or os.read(self._accepted, 1):
                return
        if self._kernel:
            log.notice(
                "The notebook ran without the workers, as its kernel is not a Python that has "
                "matex-comm. Install it there, or choose another kernel."
            )
        self._start_heir([sys.executable, "-c", "pass"], dict(os.environ), {}).wait()

    def _start_heir(
        self, command: list[str], environment: dict[str, str], options: dict[str, Any]
    ) -> "subprocess.Popen[bytes]":
        environment, descriptors = launcher.hand_over(environment)
        environment[_LOAN] = json.dumps([self._accept, farms.arguments(sys.orig_argv)])
        descriptors += [self._accept, *options.pop("pass_fds", ())]
        self._on_loan()
        return subprocess.Popen(command, env=environment, pass_fds=descriptors, **options)
