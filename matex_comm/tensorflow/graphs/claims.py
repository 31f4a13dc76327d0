"""What a script claims with `set_shape`. TensorFlow never checks it, so no plan may rest on it."""

import sys
import weakref
from typing import Any

from matex_comm.runtime import reports
from matex_comm.tensorflow.graphs.ir import Graph, Node

CLAIMED = "_claimed"  # on an op of whose output the script has claimed more than was known
_names: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by trace


def set_shape(original: Any, tensor: Any, shape: Any) -> None:
    before = tensor.shape
    original(tensor, shape)
    if tensor.shape != before and _is_the_scripts():
        _names.setdefault(tensor.graph, set()).add(tensor.op.name)


def _is_the_scripts() -> bool:
    frame: Any = sys._getframe(3)  # past this module and the patch
    while frame.f_back and frame.f_globals.get("__name__", "").endswith("autograph.impl.api"):
        frame = frame.f_back
    return not reports.is_library(frame.f_code.co_filename)


def names_in(trace: Any) -> set[str]:
    return _names.get(trace, set()) if trace else set()


def doubt(graph: Graph, is_all: bool = False) -> bool:
    """Forget the lengths that tracing has inferred from a claim. Returns whether there is any."""
    doubted: set[Node] = set()
    for node in graph.args + graph.nodes:
        is_doubted = CLAIMED in node.attrs or (is_all and node in graph.args)
        is_doubted |= any(value.node in doubted and value.is_plain for value in node.inputs)
        if sum(doubt(body, is_doubted) for body in node.bodies) or is_doubted:
            doubted.add(node)
            shapes = [value.traced_shape() for value in node.outputs]
            node.traced = [shape and (None,) * len(shape) for shape in shapes].__getitem__
    return bool(doubted)
