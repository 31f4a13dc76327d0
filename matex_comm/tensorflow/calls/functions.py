"""A `tf.function`, divided as it is called. The script's own stays the serial one, for export."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import consistency, context, private, xla
from matex_comm.tensorflow.calls import pairs, plans, shards
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.graphs import reading
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.inputs import windows
from matex_comm.tensorflow.partition import rules

Tensor = Any
Divided = Callable[[list[Tensor]], list[Tensor]]
# A graph with these was traced for one rank's rows already, as a Jacobian's is in eager code.
_ON_ROWS = {"MatexScatter", "MatexGather", "MatexSum", "MatexShare", "MatexStart"}


@dataclass
class _Record:
    """What we know of one of the script's functions, for as long as it lives."""

    is_worth_it: bool
    models: list[Any]  # weak references to the Keras layers that it calls
    unranked: list[int]  # the arguments whose rank is known only at the call
    handles: list[int]  # the arguments that are resources
    # By those ranks, by the places of a batch whose rows have yet to arrive, and by the number of
    # distinct handles.
    divided: dict[Hashable, Divided | None] = field(default_factory=dict)


@dataclass
class _Provisional:
    """A plan that serves until a run has shown how many rows its iterator gives."""

    run: Divided
    rows: int = 0

    def __call__(self, args: list[Tensor]) -> list[Tensor]:
        _core.take_rows()
        results = self.run(args)
        self.rows = max(world.current().numbers(_core.take_rows(), "the first run of a graph"))
        return results


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()
_layers: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()  # by trace


def note_layer(layer: Any) -> None:
    """The graph being traced calls this layer."""
    _layers.setdefault(private.graph(), []).append(weakref.ref(layer))


def forget_plans() -> None:
    _records.clear()


def call_flat(original: Any, function: Any, *args: Tensor) -> Any:
    if not tf.executing_eagerly():
        return original(function, *args)
    divided = _divided(function, args) if context.can_divide() else None
    if (places := windows.places_in(args)) and not isinstance(divided, windows.Function):
        args = tuple(windows.completed(args, places))
    # Python that the graph calls back may run on this thread, between two of its collectives.
    with context.setting(solo=True, stand_in=divided):
        return original(function, *args)


def call_function(original: Any, eager: Any, name: bytes, args: list[Tensor], outputs: int) -> Any:
    divided, state.stand_in = state.stand_in, None
    return (divided(args) or None) if divided else original(eager, name, args, outputs)


def _divided(function: Any, args: tuple[Tensor, ...]) -> Divided | None:
    if function not in _records:
        _records[function] = _survey(function)
    record = _records[function]
    # A script that knows its rank may use other functions for work of that rank's own.
    if not record.is_worth_it or (world.current().script_knows_rank and not record.models):
        return None
    ranks = tuple(args[place].shape.rank for place in record.unranked)
    key = ranks, windows.places_in(args), len({id(args[place]) for place in record.handles})
    if key not in record.divided:
        for model in filter(None, (reference() for reference in record.models)):
            consistency.adopt(model)
        record.divided[key] = _divide(function, args, record.unranked, _rows_among(function, args))
        consistency.start_alike(private.variables_of(private.trace_of(function)))
    if isinstance(first := record.divided[key], _Provisional) and first.rows:
        record.divided[key] = _divide(function, args, record.unranked, first.rows)
    return record.divided[key]


def _rows_among(function: Any, args: tuple[Tensor, ...]) -> int | None:
    """Of the first argument whose rows the trace left open. Rank 0's, as all must plan alike."""
    shapes = (
        arg.shape
        for arg, traced in zip(args, private.trace_of(function).inputs)
        if arg.shape.rank and (traced.shape.rank is None or traced.shape[0] is None)
    )
    return world.current().numbers(next(shapes, [0])[0], "the first run of a graph")[0] or None


def _survey(function: Any) -> _Record:
    library = reading.Library([function])
    ops, inputs = library.ops(), private.trace_of(function).inputs
    return _Record(
        is_worth_it=not ops.isdisjoint(rules.HEAVY) and ops.isdisjoint(_ON_ROWS),
        models=[layer for trace in library.traces() if trace for layer in _layers.get(trace, ())],
        unranked=[place for place, tensor in enumerate(inputs) if tensor.shape.rank is None],
        handles=[place for place, tensor in enumerate(inputs) if tensor.dtype == tf.resource],
    )


def _divide(
    function: Any, args: tuple[Tensor, ...], unranked: list[int], rows: int | None
) -> Divided | None:
    pair, library = pairs.pair_of(function), reading.Library([function])

    def read() -> Graph:
        graph = reading.read_function(function, library)
        for place in unranked:
            graph.args[place].traced = [(None,) * args[place].shape.rank].__getitem__
        if library.program is function:
            return reading.calling(graph)
        return pair.join(graph) if pair else graph

    if not reading.can_open(function):
        return None
    if not pair and (program := library.compiled_around(rules.HEAVY)) and xla.transport():
        library.program = program
    name = f"The function '{private.trace_of(function).name}'"
    plan = plans.agreed(read, name, _identities([*args, *(pair.captures if pair else ())]), rows)
    if plan is None:
        return None
    if not pair and (places := windows.places_in(args)):
        return windows.Function(plan.graph, places)
    divided = pair.part(plan) if pair else shards.registered(plan.graph)
    # A second plan would have new kernels, whose streams of random numbers start over.
    return _Provisional(divided) if plan.wants_rows and not library.has_streams() else divided


def _identities(args: list[Tensor]) -> list[int]:
    """Ranks may capture variables in different orders, but they made them in the same."""
    ages = sorted(private.serial_number(arg) or 0 for arg in args if arg.dtype == tf.resource)
    places = {age: place for place, age in enumerate(ages)}
    return [
        -2 - places[private.serial_number(arg) or 0] if arg.dtype == tf.resource else place
        for place, arg in enumerate(args)
    ]
