"""A `tf.function`, divided as it is called. The script's own stays the serial one, for export."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.serving import orders
from matex_comm.tensorflow import consistency, context, private, xla
from matex_comm.tensorflow.calls import errors, pacing, pairs, plans, replicated, whole
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.graphs import claims, ir, reading, streams
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.partition import rules
from matex_comm.tensorflow.partition.planning.meshes import Doubt
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import caller, mirrors, resident

_WHAT = "the first run of a graph"
_owners = itertools.count()


@dataclass
class _Plan:
    run: Callable[[Any, list[Tensor]], tuple[list[Tensor], Any]]
    doubt: Doubt  # it may serve only until a run has shown how many rows its iterator gives
    rows: int = 0
    names: dict[str, str] = field(default_factory=dict)  # our ops', by those of the graph planned
    pace: pacing.Pace | None = None  # None if it is always divided


class _Record:
    """What we know of one of the script's functions, for as long as it lives."""

    def __init__(self, function: Any) -> None:
        library, trace = reading.Library([function]), private.trace_of(function)
        self.pair, self.owner = pairs.pair_of(function), str(next(_owners))
        self.is_served = world.current().served
        self.name = f"The function '{trace.name}'"
        self.is_worth_it = reading.can_open(function) and library.is_divisible(rules.HEAVY)
        self.keeps_handles, self.has_streams = library.keeps_handles(), library.has_streams()
        self.models = [model for each in library.traces() for model in context.layers_of(each)]
        inputs = [*trace.inputs, *(self.pair.captures if self.pair else ())]
        self.unranked = [p for p, each in enumerate(trace.inputs) if each.shape.rank is None]
        self.handles = [place for place, each in enumerate(inputs) if each.dtype == tf.resource]
        captured = range(len(trace.inputs) - len(trace.internal_captures), len(inputs))
        self.constants = [place for place in captured if inputs[place].dtype not in ir.OPAQUE]
        self.plans: dict[Hashable, _Plan | None] = {}
        self.whole = None
        if self.is_served and reading.can_open(function):
            self.whole = whole.Whole(self.name, self.owner, self.has_streams, self.is_worth_it)


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()


def forget_plans() -> None:
    mirrors.make_all_whole()
    _records.clear()
    caller.forget_plans()


def call_flat(original: Any, function: Any, *args: Tensor) -> Any:
    if not tf.executing_eagerly() or world.current().local_batches:
        return original(function, *args)
    if (record := _records.get(function)) is None:
        record = _records[function] = _Record(function)
    if record.keeps_handles and record.is_served:
        mirrors.escape(arg for arg in args if arg.dtype == tf.resource)
    divides = record.is_worth_it and _may_divide(record)
    stand_in = functools.partial(_call, function, record, divides)
    # Python that the graph calls back may run on this thread, between two of its collectives.
    with context.setting(solo=True, stand_in=stand_in):
        return original(function, *args)


def call_function(original: Any, eager: Any, name: bytes, args: list[Tensor], outputs: int) -> Any:
    stand_in, state.stand_in = state.stand_in, None

    def as_it_is() -> Any:
        return original(eager, name, resident.completed(args), outputs)

    return stand_in(args, as_it_is) if stand_in else as_it_is()


def _may_divide(record: _Record) -> bool:
    if not context.can_divide():
        return False
    if not record.is_served:  # other functions may be for work of this rank's own
        return bool(record.models)
    # The backward half cannot run alone, and another thread might not get the workers for it.
    in_main = threading.current_thread() is threading.main_thread()
    return (in_main or not record.pair) and not private.is_asynchronous()


def _call(
    function: Any, record: _Record, divides: bool, args: list[Tensor], as_it_is: whole.AsItIs
) -> list[Tensor] | None:
    try:
        outcome = _divided(function, record, args) if divides else None
    except tf.errors.OpError as error:
        raise errors.as_the_scripts(error, function) from None
    if isinstance(outcome, list):
        return outcome or None
    if record.whole is None:
        return as_it_is()
    return record.whole(function, args, as_it_is, outcome.is_wide if outcome else None)


def _divided(
    function: Any, record: _Record, args: list[Tensor]
) -> list[Tensor] | pacing.Pace | None:
    """The results; or the pace that has it run alone; or None if it cannot be divided."""
    args = args + record.pair.captures if record.pair else args
    with orders.turn() if record.is_served else contextlib.nullcontext() as turn:
        if record.is_served and not turn:
            return None
        ranks = tuple(args[place].shape.rank for place in record.unranked)
        key = ranks, (firsts := _firsts(record, args))
        if key not in record.plans:
            record.plans[key] = _plan(function, record, turn, args, firsts, None)
        if (plan := record.plans[key]) and plan.rows:
            plan = record.plans[key] = _plan(function, record, turn, args, firsts, plan.rows)
        if plan is None:
            return None
        if plan.pace and not plan.pace.divides():
            return plan.pace
        _core.take_rows()
        try:
            results, kept = plan.run(turn, args)
        except tf.errors.OpError as error:
            raise errors.renamed(error, plan.names) from None
        if plan.doubt and (rows := _rank_0s(_core.take_rows())):
            plan.rows, plan.doubt = rows * plan.doubt.matters(rows), Doubt()
    return record.pair.hand_over(results, kept) if record.pair else results


def _firsts(record: _Record, args: list[Tensor]) -> tuple[int, ...]:
    """For each handle: the first place at which its variable is passed, or -1 if only rank 0 can
    use it."""
    seen: dict[Any, int] = {}
    if not record.is_served:
        return tuple(seen.setdefault(id(args[place]), place) for place in record.handles)
    found = zip(record.handles, map(mirrors.of_handle, map(args.__getitem__, record.handles)))
    return tuple(seen.setdefault(m, place) if m.is_usable else -1 for place, m in found)


def _rank_0s(number: int) -> int:
    job = world.current()
    return number if job.served else job.numbers(number, _WHAT)[0]


@plans.uncollected()
def _plan(
    function: Any,
    record: _Record,
    turn: orders.Turn | None,
    args: list[Tensor],
    firsts: tuple[int, ...],
    rows: int | None,
) -> _Plan | None:
    library, trace = reading.Library([function]), private.trace_of(function)
    program = not record.pair and library.compiled_around(rules.HEAVY)
    if program and (caller.has_programs(turn) if turn else xla.transport()):
        library.program = program
    rows = rows or _rank_0s(_open_rows(trace, args)) or None

    def read() -> Graph:
        graph = reading.read_function(function, library)
        for place in record.unranked:
            graph.args[place].traced = [(None,) * args[place].shape.rank].__getitem__
        claims.doubt(graph)
        if library.program is function:
            graph = reading.calling(graph)
        elif record.pair:
            graph = record.pair.join(graph)
        given = [arg.outputs[0] for arg in graph.args]
        graph.substitute({given[p]: given[f] for p, f in zip(record.handles, firsts) if f >= 0})
        if turn:
            streams.share(graph, record.owner)
        return graph

    if turn:
        variables = [p for p, first in zip(record.handles, firsts) if p == first]
        if not all(private.is_initialized(args[place]) for place in variables):
            return None
        return _served(record, turn, read, rows, variables + record.constants)
    consistency.adopt_all(filter(None, (reference() for reference in record.models)))
    plan = replicated.plan(read, record.name, rows, args)
    run: Any = plan and replicated.Function(plans.Runnable(plan))
    consistency.start_alike(private.variables_of(trace))
    # A second plan would begin the function's streams again.
    return _Plan(run, Doubt() if record.has_streams else plan.doubt) if plan else None


def _served(
    record: _Record,
    turn: orders.Turn,
    read: Callable[[], Graph],
    rows: int | None,
    mirrored: list[int],
) -> _Plan | None:
    frozen = caller.freeze(read, record.name)
    if not (frozen and (run := caller.function(turn, frozen, record.name, rows, mirrored))):
        return None
    changed = {old: new for old, new in zip(run.names, frozen.names) if old != new}
    may_run_alone = not (record.pair or run.has_shards) and pacing.is_wanted()
    return _Plan(run, run.doubt, 0, changed, pacing.Pace(record.name) if may_run_alone else None)


def _open_rows(trace: Any, args: list[Tensor]) -> int:
    """Of the first argument whose rows the trace left open."""
    shapes = (
        arg.shape
        for arg, traced in zip(args, trace.inputs)
        if arg.shape.rank and (traced.shape.rank is None or traced.shape[0] is None)
    )
    return next(shapes, [0])[0]
