"""Hides the divided copies in a TF 1 graph from Python, which has no objects for their ops."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from matex_comm.tensorflow import private

PREFIX = "matex_divided_"


@dataclass
class _Readers:
    """For the script's tensors and ops that a copy reads: the script's own ops that do. All by
    name, so that the graph can be freed."""

    sources: set[str] = field(default_factory=set)
    version: int = -1  # of the graph, when `names` was made
    names: dict[str, list[str]] = field(default_factory=dict)


_readers: "weakref.WeakKeyDictionary[Any, _Readers]" = weakref.WeakKeyDictionary()


def note(graph: Any, sources: Iterable[Any]) -> None:
    """A copy now reads these tensors, and waits for these ops."""
    readers = _readers.setdefault(graph, _Readers())
    readers.sources.update(source.name for source in sources)
    readers.version = -1


def readers_of(original: Any, source: Any) -> list[Any]:
    """A tensor's `consumers`, by which `tf.gradients` walks, or an op's control outputs."""
    graph = source.graph
    readers = _readers.get(graph)
    if readers is None or source.name not in readers.sources:
        return original(source)
    if readers.version != graph.version:
        readers.version, readers.names = graph.version, defaultdict(list)
        for op in graph.get_operations():
            for each in (*op.inputs, *op.control_inputs):
                if each.name in readers.sources:
                    readers.names[each.name].append(op.name)
    return [graph.get_operation_by_name(name) for name in readers.names[source.name]]


def new_operations(original: Any, graph: Any) -> list[Any]:
    """After an import, TensorFlow makes objects for these, and later ops' seeds count them."""
    found = original(graph)
    if graph not in _readers:
        return found
    return [op for op in found if not private.name_of(op).startswith(PREFIX)]
