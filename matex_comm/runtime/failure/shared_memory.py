"""A word ahead of MPI's start, which dies of SIGBUS where /dev/shm has too little room."""

import contextlib
import os
import shutil
import time

from matex_comm.runtime import log
from matex_comm.runtime.launcher import Launch

_BYTES_A_RANK = 2 << 20  # MPICH writes about half of this as it starts


def check_room(launch: Launch) -> None:
    """Only MPI will know the ranks of this host, so they are taken to be one a core at most."""
    ranks = min(launch.size or 2, max(os.cpu_count() or 2, 2))
    with contextlib.suppress(OSError):
        if (free := shutil.disk_usage("/dev/shm").free) < ranks * _BYTES_A_RANK:
            log.notice(
                f"/dev/shm has only {free / 2**20:.1f} MiB free. If MPI now fails with a bus "
                "error (signal 7), that is why. Free some of it, or give the container more, as "
                "with Docker's --shm-size=1g."
            )
            time.sleep(2 if launch.rank else 0)  # or its death would keep rank 0 from saying so
