"""Leads from the name of an op in a profile to the script's layer and line."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from matex_comm.forecast.costs import OPTIMIZER, Place
from matex_comm.runtime import reports
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import reading, writing

T = TypeVar("T")
# By a part of the path of any file that was running as the op was made.
_OWNERS = {"/optimizers/": OPTIMIZER, "/training/optimizer.py": OPTIMIZER}
_OWNERS |= {"/metrics/": "the metrics", "/losses": "the loss"}


class Origin(NamedTuple):
    name: str  # of the script's op
    divided: bool


class _Traced(NamedTuple):
    """One call of a layer in a graph."""

    ops: range  # by their numbers
    place: Place
    is_builtin: bool


class Atlas:
    """Notes are cheap to take. Only `locate` goes through the graphs."""

    def __init__(self) -> None:
        self._lines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._traced: weakref.WeakKeyDictionary[Any, list[_Traced]] = weakref.WeakKeyDictionary()
        self._origins: dict[str, Origin] = {}  # by the names in the divided graphs

    def note_made(self, layer: Any) -> None:
        with contextlib.suppress(TypeError, AttributeError):  # a subclass's own `__hash__`
            self._lines[layer] = reports.script_line()

    @contextlib.contextmanager
    def tracing(self, layer: Any) -> Iterator[None]:
        graph, before = private.graph(), private.op_count()
        yield
        kind = type(layer)
        if not hasattr(layer, "fit"):  # a model is only the sum of its parts
            place = Place(f"{layer.name} ({kind.__name__})", self._lines.get(layer, ""))
            is_builtin = kind.__module__.startswith(("keras.", "tf_keras."))
            ops = range(before + 1, private.op_count() + 1)
            self._traced.setdefault(graph, []).append(_Traced(ops, place, is_builtin))

    def note_plan(self, plan: Any) -> None:
        for graph in plan.graph.graphs():
            for node, name in writing.unique_names(graph.args + graph.nodes).items():
                if node in plan.origins:
                    source, divided = plan.origins[node]
                    self._origins[name] = Origin(source.name, divided)

    def origin(self, name: str) -> Origin | None:
        """TensorFlow puts the path of a loop or a call before the names within it."""
        parts = name.split("/")
        names = ("/".join(parts[first:]) for first in range(len(parts)))
        return next(filter(None, map(self._origins.get, names)), None)

    def locate(self, source: Any, names: set[str]) -> dict[str, Place]:
        """The places of those that are found among the ops of a function or a TF 1 graph."""
        if isinstance(source, tf.Graph):
            graphs = [source, *reading.Library(private.functions_in(source)).traces()]
        else:
            graphs = reading.Library([source]).traces()
        ops: dict[str, tuple[Any, _Traced | None]] = {}
        scopes: dict[str, tuple[Any, _Traced | None]] = {}
        for graph in filter(None, graphs):
            layers = self._layers(graph)
            for op in graph.get_operations():
                if "gradient" not in op.name:  # those are named after the ops that they derive
                    ops[op.name] = op, layers.get(private.op_number(op))
                    scopes.setdefault(op.name.rpartition("/")[0], ops[op.name])
        self._inherit(ops)
        known = scopes | ops
        found = {name: _longest_within(name, known) for name in names}
        places = {each: _place(*each) for each in set(found.values()) if each}
        return {name: places[each] for name, each in found.items() if each}

    def _layers(self, graph: Any) -> dict[int, _Traced]:
        """Each op's innermost layer, but not one of those that a built-in layer is made of."""
        layers: dict[int, _Traced] = {}
        for call in self._traced.get(graph, ()):  # inner calls end first
            for number in call.ops:
                if call.is_builtin or number not in layers:
                    layers[number] = call
        return layers

    @staticmethod
    def _inherit(ops: dict[str, tuple[Any, _Traced | None]]) -> None:
        """The body of a loop or a branch within a built-in layer is that layer's too."""
        outer = {
            name: layer
            for name, (op, layer) in ops.items()
            if layer and layer.is_builtin and op.type.endswith(("While", "If"))
        }
        for name, (op, _) in ops.items() if outer else ():
            parts = name.split("/")
            scopes = ("/".join(parts[:end]) for end in range(1, len(parts)))
            if layer := next(filter(None, map(outer.get, scopes)), None):
                ops[name] = op, layer


def _longest_within(name: str, known: Mapping[str, T]) -> T | None:
    parts = name.split("/")
    for length in range(len(parts), 0, -1):
        for first in range(len(parts) - length + 1):
            if (run := "/".join(parts[first : first + length])) in known:
                return known[run]
    return None


def _place(op: Any, layer: _Traced | None) -> Place:
    if layer and layer.is_builtin:
        return layer.place
    frames = [(frame.filename, frame.lineno) for frame in op.traceback or ()]
    own = [f"{file}:{line}" for file, line in frames if not reports.is_library(file)]
    files = [file for file, _ in frames if reports.is_library(file)]
    owners = (label for part, label in _OWNERS.items() if any(part in file for file in files))
    kind = "a call of Python" if "PyFunc" in op.type else op.type
    return Place(layer.place.label if layer else next(owners, kind), own[-1] if own else "")
