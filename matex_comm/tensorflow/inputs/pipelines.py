"""Plans the division of a `tf.data` pipeline, stage by stage, as the script builds it.

From its first costly `map` on, a dataset carries a `Plan`. A stage that works element by element
joins the plan's work, and one that only reorders or counts elements moves into its stream. Any
other needs all the elements, so it runs on every rank, after the exchange. The script's own dataset
stays the serial one, for whatever reads it in another way.
"""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm.runtime import log, world
from matex_comm.tensorflow import context
from matex_comm.tensorflow.inputs import interleaves, shards, stages, traces
from matex_comm.tensorflow.inputs.shards import Plan, Shared, plan_of, with_plan
from matex_comm.tensorflow.inputs.stages import Dataset, Stage

_GATHERING = "bucket_by_sequence_length group_by_window rebatch scan take_while unique window"
Planned = Plan | Shared | str | None  # a string says why the pipeline runs in full


@dataclass
class _Call:
    """The script's call of a dataset's method."""

    method: Callable[..., Dataset]
    arguments: dict[str, Any]
    source: Dataset
    result: Dataset

    def on(self, dataset: Dataset, **changes: Any) -> Dataset:
        return self.method(dataset, **self.arguments | changes)

    def in_turn(self, dataset: Dataset) -> Dataset:
        """The same stage, without threads that run ahead."""
        threading = self.arguments.keys() & {"num_parallel_calls", "deterministic"}
        return self.on(dataset, **dict.fromkeys(threading))


def wrappers() -> dict[str, Callable[..., Dataset]]:
    """One for each method of a dataset that bears on its plan."""
    planners: dict[str, Callable[[_Call, Any], Planned]] = {
        **dict.fromkeys(_GATHERING.split(), _gather),
        **dict.fromkeys(["batch", "padded_batch", "ragged_batch"], _batch),
        **dict.fromkeys(["repeat", "take", "skip", "shard"], _count),
        **dict.fromkeys(["flat_map", "interleave"], _interleave),
        "map": _map,
        "filter": _filter,
        "unbatch": _unbatch,
        "ignore_errors": _ignore_errors,
        "shuffle": _shuffle,
        "cache": _cache,
        "prefetch": lambda call, plan: plan,
        "with_options": _with_options,
        "concatenate": lambda call, plan: "`concatenate` follows the costly map",
    }
    return {name: _wrapper(planner) for name, planner in planners.items()}


def in_one_order(original: Any, message: Any, **kwargs: Any) -> bytes:
    """Each process would order a record's features in its own way, and so hold other bytes."""
    return original(message, **{"deterministic": True, **kwargs})


def _wrapper(planner: Callable[[_Call, Any], Planned]) -> Callable[..., Dataset]:
    def wrapper(original: Any, dataset: Dataset, /, *args: Any, **kwargs: Any) -> Dataset:
        try:
            _, *bound = inspect.signature(original).bind(dataset, *args, **kwargs).arguments.items()
        except TypeError:
            return original(dataset, *args, **kwargs)
        arguments, plan = dict(bound), plan_of(dataset)
        if original.__name__ == "interleave":
            arguments |= interleaves.serial_cycle(arguments)
        if not (tf.executing_eagerly() and context.can_divide()):
            return original(dataset, **arguments)
        if arguments.get("deterministic") is False:  # any order will do, so all ranks take the same
            arguments["deterministic"] = True
        with context.setting(solo=True):
            call = _Call(original, arguments, dataset, original(dataset, **arguments))
        if plan or planner in (_map, _interleave):
            with shards.or_in_full():
                _finish(call.result, planner(call, plan))
        return call.result

    return wrapper


def _finish(dataset: Dataset, planned: Planned) -> Dataset:
    if isinstance(planned, Plan) and not all(map(stages.can_pack, (planned.stream, dataset))):
        planned = "its elements are not all dense, ragged or sparse tensors"
    if isinstance(planned, str):
        shards.run_in_full(planned)
        return dataset
    return with_plan(dataset, planned)


def _begin(stream: Dataset) -> Plan | str:
    return traces.unsteadiness(stream) or Plan(stream, batched=traces.is_batched(stream))


def _gather(call: _Call, plan: Plan | Shared, stage: Stage | None = None) -> Planned:
    if traces.is_costly(call.result):  # after the exchange it could not run ahead
        return f"`{call.method.__name__}` does costly work that needs all the rows"
    return shards.shared(call.source).then(stage or call.in_turn)


def _map(call: _Call, plan: Plan | Shared | None) -> Planned:
    result = call.result
    state = traces.state_of(result) if plan or traces.is_costly(result) else None
    if isinstance(plan, Plan) and not state:
        return _with_map(call, plan)
    if not traces.is_costly(result):
        return plan and _gather(call, plan, lambda dataset: stages.mapped(dataset, result))
    if state:
        return f"a map {state}"
    if isinstance(begun := _begin(call.source), str):
        return begun
    if plan:
        log.info(
            "An input pipeline has costly maps on both sides of a stage that needs all the rows, "
            "such as `cache`. The later ones are divided, and every rank runs the earlier ones."
        )
    return _with_map(call, begun)


def _with_map(call: _Call, plan: Plan) -> Plan:
    serial = own = call.result
    if traces.counts(serial):
        log.notice(
            "A divided map calls a Python function that returns nothing. Each rank calls it for "
            "its own rows alone, so what it counts is less than in a serial run."
        )
    if draws := traces.draws(serial):
        with context.setting(own_draws=True):
            own = call.on(call.source)
    # Only a parallel map stops at once when its iterator is dropped, so one thread is worth it.
    threads = world.current().threads if traces.is_parallel(serial) else 1

    def work(dataset: Dataset, is_own: bool) -> Dataset:
        # Where all ranks compute an element, they must draw the same numbers in the same order.
        ahead = traces.is_costly(serial) and (is_own or not draws)
        earlier = plan.work(dataset, is_own)
        return stages.mapped(earlier, own if is_own else serial, threads if ahead else None)

    return dataclasses.replace(plan, work=work, draws=plan.draws or draws)


def _filter(call: _Call, plan: Plan | Shared) -> Planned:
    def stage(dataset: Dataset) -> Dataset:
        return stages.filtered(dataset, call.result)

    if isinstance(plan, Plan) and not (traces.state_of(call.result) or traces.draws(call.result)):
        return _uneven(plan, stage)
    return _gather(call, plan, stage)


def _unbatch(call: _Call, plan: Plan | Shared) -> Planned:
    return _uneven(plan, call.on) if isinstance(plan, Plan) else _gather(call, plan)


def _uneven(plan: Plan, stage: Stage) -> Plan:
    return plan.then(stage, one_to_one=False, exact=plan.exact and not plan.batched)


def _ignore_errors(call: _Call, plan: Plan | Shared) -> Planned:
    if isinstance(plan, Shared) or plan.batched or not plan.exact:
        return "`ignore_errors` does not come right after the costly map, ahead of any batch"
    return plan.then(call.on, stream=call.on(plan.stream), one_to_one=False)


def _batch(call: _Call, plan: Plan | Shared) -> Planned:
    fused = call.method.__name__ == "batch" and traces.is_parallel(call.source)
    if isinstance(plan, Shared) or not plan.one_to_one:
        return shards.shared(call.source).then(call.in_turn, exact=plan.exact and not fused)
    size, drops = call.arguments["batch_size"], call.arguments.get("drop_remainder", False)
    exact = plan.exact and fused and not plan.batched
    return dataclasses.replace(plan.grouped(size, drops, call.in_turn), exact=exact)


def _reorder(call: _Call, plan: Plan | Shared, stage: Stage, exact: bool) -> Planned:
    if isinstance(plan, Shared) or not plan.one_to_one:
        return _gather(call, plan, stage)
    return dataclasses.replace(plan, stream=stage(plan.stream), exact=plan.exact and exact)


def _count(call: _Call, plan: Plan | Shared) -> Planned:
    return _reorder(call, plan, call.on, exact=call.method.__name__ == "repeat")


def _shuffle(call: _Call, plan: Plan | Shared) -> Planned:
    return _reorder(call, plan, stages.joint_shuffle(call.result), exact=False)


def _with_options(call: _Call, plan: Plan | Shared) -> Planned:
    if isinstance(plan, Shared):
        return plan.then(call.on)
    return dataclasses.replace(plan, stream=call.on(plan.stream))


def _cache(call: _Call, plan: Plan | Shared) -> Planned:
    if call.arguments.get("filename", "") != "":
        return "a `cache` in a file follows the costly map"
    cache, source = stages.joint_cache(call.result), call.source
    counted = tf.data.experimental.assert_cardinality
    length = int(source.cardinality())

    def stage(dataset: Dataset) -> Dataset:
        """A cache that knows its length is full after the last element, with no further fetch."""
        return cache(dataset.apply(counted(length)) if length > 0 else dataset)

    def is_full() -> bool:
        """Only a cache that is not full reads its input, and this one fails at once."""
        try:
            next(iter(cache(source.take(0).apply(counted(1)))), None)
        except tf.errors.FailedPreconditionError:
            return False
        return True

    shared = shards.shared(source)
    return shared.then(stage, caches=(*shared.caches, is_full))


def _interleave(call: _Call, plan: Plan | Shared | None) -> Planned:
    if not traces.is_costly(call.result) or traces.is_generator(call.result):
        return plan and _gather(call, plan)
    rows, maps = interleaves.hoist(
        lambda function: call.on(call.source, map_func=function), call.arguments["map_func"]
    )
    name, planned = call.method.__name__, None
    if maps:
        decoded = rows.map(maps, tf.data.AUTOTUNE)
        if traces.draws(decoded):  # a copy of a traced map would repeat another rank's numbers
            return f"a map in `{name}` draws random numbers"
        planned = _map(_Call(tf.data.Dataset.map, {"map_func": maps}, rows, decoded), None)
    if isinstance(planned, Plan):
        return dataclasses.replace(planned, exact=False)
    return planned or f"the costly work in `{name}` is not in maps that end its function"


def zipped(original: Any, *args: Any, **kwargs: Any) -> Dataset:
    result = original(*args, **kwargs)
    parts = args[0] if len(args) == 1 else args
    if not (type(parts) is tuple and tf.executing_eagerly() and any(map(plan_of, parts))):
        return result
    if not all(isinstance(part, tf.data.Dataset) for part in parts):
        return result
    found = [plan_of(part) or _begin(part) for part in parts]
    plans = [plan for plan in found if isinstance(plan, Plan) and plan.one_to_one]
    if len(plans) < len(parts):
        return _finish(result, "`zip` follows a random stage, or one that needs all the rows")

    def work(dataset: Dataset, own: bool) -> Dataset:
        pieces = (plan.work(stages.part(dataset, i), own) for i, plan in enumerate(plans))
        return original(tuple(pieces))

    stream = original(tuple(plan.stream for plan in plans))
    batched, draws = any(p.batched for p in plans), any(p.draws for p in plans)
    return _finish(result, Plan(stream, work, batched, draws=draws, exact=False))
