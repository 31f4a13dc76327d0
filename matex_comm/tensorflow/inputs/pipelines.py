"""Finds the costly stages of a `tf.data` pipeline as the script builds it.

From its first costly `map` on, a dataset carries a plan: a cheap stream that every rank reads, and
a function that turns one of its elements into one of the dataset's. Stages that only reorder or
count elements move into the stream, and `batch` maps the function over rows. `dealing` then has
each rank compute every Nth element.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from matex_comm.replicas import files
from matex_comm.runtime import log, world
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.inputs import dealing, purity
from matex_comm.tensorflow.inputs.dealing import Plan, plan_of, with_plan

Dataset = Any
_COSTLY = re.compile(
    "Decode|Parse|ReadFile|PyFunc|Resize|ScaleAndTranslate|ImageProjective|Adjust|FFT|Conv|"
    "Spectrogram|Mfcc|StringSplit"
)
_DRAWS = re.compile("^(Random|TruncatedNormal|Multinomial|ParameterizedTruncated|SampleDistorted)")
_READS = re.compile("^(ReadVariableOp|ResourceGather|LookupTable(Find|Size)V2|Assert|ReadFile)$")
_ENDS = (
    "filter cache flat_map interleave unbatch padded_batch ragged_batch window scan take_while "
    "bucket_by_sequence_length concatenate ignore_errors unique"
)


def stages() -> dict[str, Callable[..., Dataset]]:
    """A wrapper for each method of a dataset that bears on its plan."""
    known = {"map": _map, "batch": _batch, "shuffle": _shuffle, "prefetch": _prefetch}
    known |= dict.fromkeys(["repeat", "take", "skip", "shard", "with_options"], _count)
    known |= dict.fromkeys(_ENDS.split(), _end)
    return {name: _when_planning(stage) for name, stage in known.items()}


def in_one_order(original: Any, message: Any, **kwargs: Any) -> bytes:
    """Each process would order a record's features in its own way, and so hold other bytes."""
    return original(message, **{"deterministic": True, **kwargs})


def _when_planning(stage: Callable[..., Dataset]) -> Callable[..., Dataset]:
    def wrapper(original: Any, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        if not (tf.executing_eagerly() and context.can_divide()):
            return original(dataset, *args, **kwargs)
        if kwargs.get("deterministic") is False:  # any order will do, so all ranks take the same
            kwargs["deterministic"] = True
        with context.setting(solo=True):
            return stage(lambda d: original(d, *args, **kwargs), dataset, original.__name__)

    return wrapper


def _map(apply: Any, dataset: Dataset, name: str) -> Dataset:
    result, plan = apply(dataset), plan_of(dataset)
    [function] = private.functions_of(result)
    traced = list(_ops_of(function))
    if plan is None and not any(_COSTLY.search(op.type) for op in traced):
        return result
    if reason := next(filter(None, map(_state_in, traced)), None):
        return _replicated(result, f"a map {reason}")
    if plan is None:
        if reason := _unsteady(dataset):
            return _replicated(result, reason)
        plan = Plan(dataset, _unchanged, _unchanged)
    own = function
    if draws := any(_DRAWS.search(op.type) for op in traced):
        with context.setting(own_draws=True):
            [own] = private.functions_of(apply(dataset))

    def then(earlier: Any, function: Any) -> Any:
        takes, gives = dataset.element_spec, result.element_spec
        return lambda element: private.call_traced(function, earlier(element), takes, gives)

    steps = then(plan.serial, function), then(plan.own, own)
    return with_plan(result, Plan(plan.stream, *steps, plan.draws or draws))


def _batch(apply: Any, dataset: Dataset, name: str) -> Dataset:
    result, plan = apply(dataset), plan_of(dataset)
    if plan is None:
        return result
    spec = dataset.element_spec
    takes, gives = tf.nest.flatten(plan.stream.element_spec), tf.nest.flatten(spec)
    if not all(isinstance(s, tf.TensorSpec) for s in takes + gives):
        return _replicated(result, "its rows are ragged or sparse")
    if not all(s.shape.is_fully_defined() for s in takes):
        return _replicated(result, "the shape of its rows is unknown before the costly map")

    def over_rows(function: Any) -> Any:
        at_once = 1 if plan.draws else 16
        return lambda rows: tf.map_fn(
            function, rows, fn_output_signature=spec, parallel_iterations=at_once
        )

    steps = over_rows(plan.serial), over_rows(plan.own)
    return with_plan(result, Plan(apply(plan.stream), *steps, plan.draws))


def _shuffle(apply: Any, dataset: Dataset, name: str) -> Dataset:
    """There is one shuffle, in the stream, so that its epochs count the same however it is read."""
    plan = plan_of(dataset)
    if plan is None:
        return apply(dataset)
    dealing.warn_of_draws(plan)
    stream, spec = apply(plan.stream), dataset.element_spec
    result = stream.map(
        lambda *parts: dealing.with_shapes(plan.serial(dealing.element(parts, stream)), spec),
        num_parallel_calls=None if plan.draws else tf.data.AUTOTUNE,
    )
    return with_plan(result, dataclasses.replace(plan, stream=stream))


def _count(apply: Any, dataset: Dataset, name: str) -> Dataset:
    plan = plan_of(dataset)
    return with_plan(apply(dataset), plan and dataclasses.replace(plan, stream=apply(plan.stream)))


def _prefetch(apply: Any, dataset: Dataset, name: str) -> Dataset:
    return with_plan(apply(dataset), plan_of(dataset))


def _end(apply: Any, dataset: Dataset, name: str) -> Dataset:
    result = apply(dataset)
    return _replicated(result, f"`{name}` follows the costly map") if plan_of(dataset) else result


def zipped(original: Any, *args: Any, **kwargs: Any) -> Dataset:
    result = original(*args, **kwargs)
    parts = args[0] if len(args) == 1 else args
    if not (isinstance(parts, tuple) and tf.executing_eagerly() and any(map(plan_of, parts))):
        return result
    if not all(isinstance(p, tf.data.Dataset) and (plan_of(p) or not _unsteady(p)) for p in parts):
        return result
    plans = [plan_of(part) or Plan(part, _unchanged, _unchanged) for part in parts]
    return with_plan(
        result,
        Plan(
            original(tuple(plan.stream for plan in plans)),
            lambda pieces: tuple(plan.serial(piece) for plan, piece in zip(plans, pieces)),
            lambda pieces: tuple(plan.own(piece) for plan, piece in zip(plans, pieces)),
            any(plan.draws for plan in plans),
        ),
    )


def _unchanged(element: Any) -> Any:
    return element


def _replicated(dataset: Dataset, reason: str) -> Dataset:
    if world.current().size > 1:
        log.notice(f"An input pipeline runs in full on every rank, as {reason}.")
    return dataset


def _ops_of(function: Any) -> Iterator[Any]:
    graphs = [function.graph]
    while graphs:
        graph = graphs.pop()
        # Only some ranks' graphs look paths up in their overlay, and all must make one plan.
        yield from (op for op in graph.get_operations() if files.PATH_OP not in op.name)
        graphs += private.inner_graphs(graph)


def _state_in(op: Any) -> str | None:
    """How an op makes one element's result depend on the others."""
    if "PyFunc" in op.type:
        # A tally cannot change a result.
        tally = not op.outputs and all(t.dtype.is_integer and t.shape.rank == 0 for t in op.inputs)
        reason = (purity.side_effect if tally else purity.impurity)(private.python_function_of(op))
        return reason and f"calls a Python function that {reason}"
    calls = any(value.HasField("func") for value in op.node_def.attr.values())
    if private.is_stateful(op) and not (calls or _DRAWS.search(op.type) or _READS.match(op.type)):
        return f"keeps a state between rows ({op.type})"
    return None


def _unsteady(dataset: Dataset) -> str | None:
    """Why ranks might read different elements from a dataset."""
    for function in private.functions_of(dataset):
        for op in _ops_of(function):
            if _DRAWS.search(op.type) or ("PyFunc" in op.type and _state_in(op)):
                return "a generator or a random stage precedes the costly map"
    return next(filter(None, map(_unsteady, private.inputs_of(dataset))), None)
