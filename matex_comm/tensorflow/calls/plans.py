"""Has every rank partition a graph, and makes sure that their plans fit together."""

import gc
import traceback
from collections.abc import Callable, Sequence

import tensorflow as tf

from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import partition
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.timing import steps

_MULTIPLY_ADDS_A_SECOND = 3e10  # of one core, roughly
_THREADS_BEATEN = 4  # one pass on one thread is as quick as TensorFlow's passes on this many


def agreed(
    read: Callable[[], Graph], name: str, identities: Sequence[int] = (), rows: int | None = None
) -> partition.Plan | None:
    """None, on all ranks, if the graph must run whole."""
    job = world.current()
    on_gpu = any(job.numbers(len(tf.config.get_visible_devices("GPU")), "the first run of a graph"))
    ranks = partition.Ranks(
        job.rank,
        job.size,
        job.fusion_bytes,
        settings.current().overlap,
        fuses=job.threads <= _THREADS_BEATEN * job.sharers,  # the core updates on one thread
        byte_cost=0 if on_gpu else job.byte_seconds * job.threads * _MULTIPLY_ADDS_A_SECOND,
        on_gpu=on_gpu,
        on_one_host=job.sharers == job.size,
        rows=rows,
    )
    for attempt in (ranks, ranks._replace(fuses=False)):  # ranks may update in different orders
        plan = _plan(read, attempt, name, identities)
        if len(set(job.numbers(plan.signature if plan else 0, "the first run of a graph"))) == 1:
            steps.note_plan(plan)
            return plan
    log.notice(
        f"{name} runs replicated, as the ranks traced different graphs. Likely causes: a loop "
        "over a set, or a constant taken from the clock or from a directory listing."
    )
    return None


def _plan(
    read: Callable[[], Graph], ranks: partition.Ranks, name: str, identities: Sequence[int]
) -> partition.Plan | None:
    collects = gc.isenabled()
    gc.disable()  # each collection would walk all that tracing has left, for nothing
    try:
        return partition.partition(read(), ranks, identities)
    except Exception as error:  # a gap in our knowledge costs time, never the result
        log.notice(f"{name} runs replicated, as we failed to divide its graph ({error!r}).")
        log.info(traceback.format_exc())
        return None
    finally:
        if collects:
            gc.enable()
