"""Builds the dataset that a rank reads in place of the script's.

    stream ─► this rank's shard of the work ─► prefetch ─► exchange ─► the script's other stages

Nothing after the prefetch runs ahead, so the ranks meet only while the script fetches an element.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, patching, world
from matex_comm.tensorflow import context
from matex_comm.tensorflow.inputs import exchange, stages
from matex_comm.tensorflow.inputs.exchange import Exchange, Outcome
from matex_comm.tensorflow.inputs.stages import Dataset, Packing, Stage, Tensor

_Data = tf.data.Dataset
_PLAN, _SHARED = "_matex_plan", "_matex_shared"
_ROWS_A_MEETING = 16
_ALL = 2**62
_REWRITES = (
    "apply_default_optimizations",
    "map_parallelization",
    "filter_parallelization",
    "inject_prefetch",
)


@dataclass(frozen=True)
class Plan:
    """A dataset as a cheap stream, which all ranks read, and the costly work on it.

    `work` takes any run of the stream's elements, and whether to draw this rank's own numbers.
    """

    stream: Dataset
    work: Callable[[Dataset, bool], Dataset] = lambda dataset, own: dataset
    batched: bool = False  # an element is large enough for a meeting of its own
    one_to_one: bool = True  # each element of the stream gives one of the dataset
    draws: bool = False
    exact: bool = True  # an error comes where it does alone, and costs the same rows

    def then(self, stage: Stage, **changes: Any) -> "Plan":
        return dataclasses.replace(self, work=lambda d, own: stage(self.work(d, own)), **changes)

    def grouped(self, size: Any, drop_remainder: Any, stage: Stage) -> "Plan":
        """The stream in batches, and `stage` on the results of each."""
        packing = Packing(self.stream.element_spec, uniform=True)

        def work(batches: Dataset, own: bool) -> Dataset:
            @patching.as_written
            def batch(*rows: Tensor) -> Dataset:
                return stage(self.work(packing.unpack(_Data.from_tensor_slices(rows)), own))

            return batches.flat_map(batch)

        stream = packing.pack(self.stream).batch(size, drop_remainder)
        return dataclasses.replace(self, stream=stream, work=work, batched=True)


@dataclass(frozen=True)
class Shared:
    """A dataset that gives all ranks all the elements of the script's."""

    dataset: Dataset
    exchange: Exchange
    draws: bool
    exact: bool
    direct: bool = False  # each element comes straight from one meeting
    caches: tuple[Callable[[], bool], ...] = ()  # each tells whether a cache is full

    def then(self, stage: Stage, **changes: Any) -> "Shared":
        return dataclasses.replace(self, dataset=stage(self.dataset), direct=False, **changes)

    @functools.cached_property
    def in_step(self) -> Dataset:
        """The dataset to read, in which TensorFlow runs no stage ahead of its own accord."""
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False
        for rewrite in _REWRITES:
            setattr(options.experimental_optimization, rewrite, False)
        # One thread may wait in the exchange, and another read the stream.
        options.threading.private_threadpool_size = world.current().threads + 2
        return self.dataset.with_options(options)


def plan_of(dataset: Any) -> Plan | Shared | None:
    return getattr(dataset, _PLAN, None)


def with_plan(dataset: Dataset, plan: Plan | Shared | None) -> Dataset:
    if plan:
        setattr(dataset, _PLAN, plan)
    return dataset


def shared(dataset: Dataset) -> Shared:
    """For a dataset that has a plan."""
    plan = getattr(dataset, _PLAN)
    if isinstance(plan, Shared):
        return plan
    if not hasattr(dataset, _SHARED):
        setattr(dataset, _SHARED, _share(plan, dataset.element_spec))
    return getattr(dataset, _SHARED)


def run_in_full(reason: str) -> None:
    log.info(f"An input pipeline runs in full on every rank, as {reason}.")


@contextlib.contextmanager
def or_in_full() -> Iterator[None]:
    """A gap in our knowledge costs time, never the result."""
    try:
        with tf.init_scope(), context.setting(solo=True):
            yield
    except Exception as error:
        run_in_full(f"we failed to divide it ({error!r})")
        log.info(traceback.format_exc())


def _share(plan: Plan, spec: Any) -> Shared:
    ranks, meeting = world.current(), Exchange()
    _core.sleep_in_waits()  # while it waits for another's element, it computes its own
    direct = plan.batched and plan.one_to_one
    if not plan.batched:
        plan = plan.grouped(_ROWS_A_MEETING, False, lambda rows: rows)
    given = Packing(plan.stream.element_spec, uniform=False)
    made = Packing(spec, uniform=not direct)

    def work(inputs: Dataset, own: bool) -> Dataset:
        return plan.work(given.unpack(inputs), own)

    @patching.as_written
    def compute(inputs: tuple[Tensor, ...], mine: Tensor) -> Dataset:
        results = made.pack(work(_Data.from_tensors(inputs), True))
        # The `take` keeps TensorFlow from fusing a map with a batch that it would allocate in full.
        attempt = _attempt((results if direct else results.take(_ALL).batch(_ALL)).take(mine))
        digest = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in inputs], 1)
        return _Data.zip((_Data.from_tensors((inputs, mine, digest)), attempt))

    @patching.as_written
    def meet(task: tuple[Any, Tensor, Tensor], attempt: tuple[Tensor, Any]) -> Any:
        (inputs, mine, digest), (succeeded, values) = task, attempt
        outcome, *values = _in_python(meeting, [digest, mine, succeeded, *values], [mine, *values])
        return tf.reshape(outcome, []), inputs, tuple(values)

    @patching.as_written
    def compute_here(outcome: Tensor, inputs: tuple[Tensor, ...]) -> Dataset:
        own = _Data.from_tensors(inputs)
        repaired = stages.retyped(own.map(_rank_0s), own.element_spec)
        results = work(_either(tf.equal(outcome, int(Outcome.DIFFERENT)), repaired, own), False)
        if direct:  # after an error, the rest of its batch must not pass for another
            results = stages.part(_Data.zip((_Data.range(1), results)), 1)
        return stages.retyped(results, spec)

    @patching.as_written
    def deliver(outcome: Tensor, inputs: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Dataset:
        received = made.unpack((_Data.from_tensors if direct else _Data.from_tensor_slices)(values))
        computed = _Data.from_tensors((outcome, inputs)).flat_map(compute_here)
        return stages.retyped(
            _either(tf.equal(outcome, int(Outcome.RECEIVED)), received, computed), spec
        )

    # Whose turn it is travels with each element. So a rank can resume from another's checkpoint.
    turns = tf.one_hot(ranks.rank, ranks.size, dtype=tf.int64)
    tasks = _Data.zip((given.pack(plan.stream), _Data.from_tensor_slices(turns).repeat()))
    # A restored `flat_map` calls its function again, so the meeting has a stage of its own.
    dataset = tasks.flat_map(compute).prefetch(2 * ranks.size).map(meet).flat_map(deliver)
    return Shared(dataset, meeting, plan.draws, plan.exact, direct)


def _either(condition: Tensor, first: Dataset, second: Dataset) -> Dataset:
    """Quicker to trace than a `tf.cond`. A count of -1 takes all, and 0 opens nothing."""
    count = -tf.cast(condition, tf.int64)
    return first.take(count).concatenate(second.take(-1 - count))


def _attempt(results: Dataset) -> Dataset:
    """One element: whether the first fetch succeeded, and what it gave or else a blank."""
    specs = tuple(tf.TensorSpec(None, spec.dtype) for spec in results.element_spec)
    zeros = tuple(tf.zeros([0], spec.dtype) for spec in specs)
    blank = stages.retyped(_Data.from_tensors(zeros), specs)
    first = _Data.zip((_Data.from_tensors(True), stages.retyped(results, specs).concatenate(blank)))
    failure = _Data.zip((_Data.from_tensors(False), blank))
    return first.ignore_errors().concatenate(failure).take(1)


def _in_python(function: Any, inputs: Any, like: Any) -> list[Tensor]:
    """TensorFlow refuses to checkpoint an iterator that has a stateful call."""
    types = [tensor.dtype for tensor in like]
    return tf.nest.flatten(tf.numpy_function(function, list(inputs), types, stateful=False))


@patching.as_written
def _rank_0s(*inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(_in_python(exchange.from_rank_0, inputs, inputs))
