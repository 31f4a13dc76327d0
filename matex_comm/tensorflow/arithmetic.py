"""How much of the work was divided."""

from matex_comm import _core
from matex_comm.runtime import log, world


def share() -> float:
    """Of the multiply-adds that have run, the part that the ranks divided."""
    counts = _core.statistics()
    return counts["divided_arithmetic"] / counts["arithmetic"] if counts["arithmetic"] else 0.0


def report() -> None:
    if not world.current().local_batches:
        log.info(f"{int(100 * share() + 1e-9)}% of the arithmetic was divided.")
