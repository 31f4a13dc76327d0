"""Libraries that join the ranks themselves, and that turn up once the job has begun."""

import os
import sys
from typing import Any

from matex_comm.runtime import connection, log, reports, world


def show_mpi4py_one_rank() -> None:
    """Workers would never come to a library's collectives, so it sees what it sees alone."""
    mpi = connection.load_mpi()
    alone = {"COMM_WORLD": mpi.COMM_SELF, "Finalize": lambda: None}
    real = {name: vars(mpi).pop(name) for name in alone}

    def attribute(name: str) -> Any:
        if name not in real:
            raise AttributeError(f"module {mpi.__name__!r} has no attribute {name!r}")
        if sys._getframe(1).f_globals.get("__name__", "").startswith("matex_comm."):
            return real[name]
        log.notice(
            "A library uses mpi4py, and sees one rank, as only rank 0 runs the script. To let it "
            "have all ranks, set MATEX_MODE=per-rank or MATEX_ENABLE=0."
        )
        return alone[name]

    mpi.__getattr__ = attribute


def refuse_horovod(_: Any) -> None:
    """A library could catch an exception, and go on."""
    if world.current().size == 1:  # in a forked child
        return
    if world.current().rank == 0:
        log.error(
            f"{reports.script_line()} imports Horovod, which cannot share the ranks with us. Set "
            "MATEX_ENABLE=0 to leave them to Horovod, or uninstall it."
        )
    sys.stdout.flush()
    os._exit(2)
