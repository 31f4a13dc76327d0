"""The moves of a rehearsal. Each notes its boxes, as the core alone sends nothing for them."""

import functools
import time
from typing import Any

import tensorflow as tf

from matex_comm.forecast import boxes
from matex_comm.forecast.model import Event, Peers
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Builder, Node

HALO = "_halo"  # on a move: the axis along which it is one, or else -1
STRIDE = "_stride"  # on a move: the ranks from one member of its group to the next
_noted: list[tuple[float, list[list[int]]]] = []


def note(b: Builder, move: Node) -> Node:
    """An op that keeps this move's time and boxes for `take`."""
    _, box, x = move.inputs
    facts = [x.dtype.size, move.attr("flag"), move.attr(HALO, -1), move.attr(STRIDE, 1)]
    inputs = [box, b("Shape", x, out_type=tf.int64), b.constant(facts)]
    node = b.node("PyFunc", inputs, token=_token(), Tout=ir.types_of([]))
    node.control = [x.node, *move.control]
    return node


@functools.cache
def _token() -> str:
    return private.register_callback(_keep)


def _keep(*vectors: Any) -> list[Any]:
    _noted.append((time.monotonic(), [vector.tolist() for vector in vectors]))
    return []


def take() -> list[Event]:
    """Those that have communicated since the last call, at their times by `time.monotonic`."""
    events = []
    for at, (box, shape, (width, adds, halo, stride)) in _noted:
        if (parts := box[0]) > 1:
            elements, others = boxes.exchanged(box, shape, bool(adds), None if halo < 0 else halo)
            events.append(Event(at, "move", elements * width, peers=Peers(others, parts, stride)))
    _noted.clear()
    return events
