"""Has every rank partition a graph, and makes sure that their plans fit together."""

import contextlib
import functools
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import kernels, partition, xla
from matex_comm.tensorflow.graphs import writing
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.kernels import trials
from matex_comm.tensorflow.partition.flow import LATER
from matex_comm.tensorflow.partition.sourcing import Sources
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.timing import steps

_MULTIPLY_ADDS_A_SECOND = 3e10  # of one core, roughly
_THREADS_BEATEN = 4  # one pass on one thread is as quick as TensorFlow's passes on this many
_WHAT = "the first run of a graph"


def agreed(
    read: Callable[[], Graph],
    name: str,
    rows: int | None = None,
    sources: Sources | None = None,
    identities: Sequence[int] = (),
) -> partition.Plan | None:
    """A collective. None, on all ranks, if the graph must run whole."""
    job = world.current()
    trials.begin_plan()
    on_gpu = any(job.numbers(len(tf.config.get_visible_devices("GPU")), _WHAT))
    ranks = partition.Ranks(
        job.rank,
        job.size,
        job.fusion_bytes,
        settings.current().overlap,
        fuses=job.threads <= _THREADS_BEATEN * job.sharers,  # the core updates on one thread
        byte_cost=0 if on_gpu else job.byte_seconds * job.threads * _MULTIPLY_ADDS_A_SECOND,
        on_gpu=on_gpu,
        has_gpu_op=on_gpu and xla.has_gpu_op(),
        on_one_host=job.sharers == job.size,
        rows=rows,
        sources=sources,
        hosts=job.hosts,
        cores=job.cores if len(job.cores) == job.size and not on_gpu else (),
    )
    for attempt in (ranks, ranks._replace(fuses=False)):  # ranks may update in different orders
        plan = None
        with or_whole(name):
            plan = partition.partition(read(), attempt, identities)
        if len(set(job.numbers(plan.signature if plan else 0, _WHAT))) == 1:
            if plan and not on_gpu and settings.current().kernels == "auto":
                plan = _improved(plan, name)
            steps.note_plan(plan)
            return plan
    log.notice(
        f"{name} runs whole, as the ranks traced different graphs. Likely causes: a loop "
        "over a set, or a constant taken from the clock or from a directory listing."
    )
    return None


def _improved(plan: partition.Plan, name: str) -> partition.Plan | None:
    is_done = False
    with or_whole(name):
        kernels.improve(plan)
        is_done = True
    return plan if all(world.current().numbers(is_done, _WHAT)) else None


@contextlib.contextmanager
def or_whole(name: str) -> Iterator[None]:
    """A gap in our knowledge costs time, never the result."""
    try:
        with uncollected():
            yield
    except Exception as error:
        log.notice(f"{name} runs whole, as we failed to divide its graph ({error!r}).")
        log.info(traceback.format_exc())


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """What planning makes then dies young, and starts no walk over all that tracing has left."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Runnable:
    """A rank's part of a function. That of a pair has two halves, and `forward` gives what it must
    keep for `backward`: the serial backward function's captures as they lie, and what it
    needs to know of the rank's rows.
    """

    def __init__(self, plan: partition.Plan, has_results: bool = True) -> None:
        graph, self.args = plan.graph, plan.graph.args
        later = next((node for node in graph.nodes if node.op == LATER), None)
        for each in [] if has_results else [graph, *(later.bodies if later else ())]:
            each.outputs = []
        self.is_pair = later is not None
        self._results, self._kept = len(graph.outputs), len(later.inputs) if later else 0
        if later:
            graph.nodes.remove(later)
            graph.outputs += later.inputs
            body, self._gatherer = later.bodies
            body.tidy()
            self.cotangents = body.args[: len(body.args) - self._kept]
            self._backward = writing.Registered(body)
        graph.tidy()
        self._forward = writing.Registered(graph)

    def forward(self, args: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = self._forward(args)
        return outputs[: self._results], outputs[self._results :]

    def backward(self, cotangents: list[Tensor], kept: list[Tensor]) -> list[Tensor]:
        return self._backward(cotangents + kept)

    def gathered(self, kept: list[Tensor]) -> list[Tensor]:
        """What was kept, whole. A collective."""
        return self._gather(kept)

    @functools.cached_property
    def _gather(self) -> writing.Registered:
        self._gatherer.tidy()
        return writing.Registered(self._gatherer)
