"""How much of the work was divided, and the closing word on it."""

from matex_comm import _core
from matex_comm.runtime import log, world


def share() -> float:
    """Of the multiply-adds that have run, the part that the ranks divided."""
    counts = _core.statistics()
    return counts["divided_arithmetic"] / counts["arithmetic"] if counts["arithmetic"] else 0.0


def report() -> None:
    ranks = world.current()
    if ranks.local_batches:
        return
    if not share() and not ranks.script_knows_rank:
        log.notice(
            f"Nothing was split: all {ranks.size} ranks did all the work. We divide products of "
            "matrices and convolutions in tf.functions, sessions and Keras's layers, called from "
            "the main thread on at least as many rows as ranks. Put the step in a tf.function, or "
            "use larger batches, or give each rank its own data with MATEX_BATCH=local."
        )
    log.info(f"{int(100 * share() + 1e-9)}% of the arithmetic was divided.")
