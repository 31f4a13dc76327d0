"""Has every rank partition a graph, and makes sure that their plans fit together."""

import time
import traceback
from collections.abc import Callable, Sequence

from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import partition
from matex_comm.tensorflow.graphs.ir import Graph


def agreed(
    read: Callable[[], Graph], name: str, identities: Sequence[int] = ()
) -> partition.Plan | None:
    """None, on all ranks, if the graph must run whole."""
    job, began = world.current(), time.monotonic()
    ranks = partition.Ranks(job.rank, job.size, job.fusion_bytes, settings.current().overlap)
    try:
        plan = partition.partition(read(), ranks, identities)
    except Exception as error:  # a gap in our knowledge costs time, never the result
        plan = None
        log.notice(f"{name} runs replicated, as we failed to divide its graph ({error!r}).")
        log.info(traceback.format_exc())
    else:
        log.info(f"{name} took {time.monotonic() - began:.2f} s to divide.")
    signatures = job.numbers(plan.signature if plan else 0, "the first run of a graph")
    if len(set(signatures)) == 1:
        return plan
    log.notice(
        f"{name} runs replicated, as the ranks traced different graphs. Likely causes: a loop "
        "over a set, or a constant taken from the clock or from a directory listing."
    )
    return None
