"""Lets one process run one rank's part of a step, with no other rank there.

The core, connected to itself alone, runs every collective and records its size. Here the results
get the shapes and the magnitudes of all ranks' together. Their values mean nothing.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import patching, world
from matex_comm.tensorflow import partition, private, xla
from matex_comm.tensorflow.graphs import updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.inputs import crews, image_loaders, iterators, tickets
from matex_comm.tensorflow.partition import sourcing
from matex_comm.tensorflow.partition.emission import collectives
from matex_comm.tensorflow.partition.emission.rows import Rows
from matex_comm.tensorflow.served import sharded
from matex_comm.tensorflow.timing import moves, steps


def install() -> None:
    patching.wrap(partition, "partition", _partition)
    patching.wrap(Rows, "move", _halo)
    patching.wrap(Rows, "gather", _gather_in_group)
    # No stand-in fits inside an XLA program.
    xla.transport = functools.cache(lambda: None)
    patching.wrap(sharded, "moved", _moved)
    sharded.fetched = _fetched
    # This process loads all the input, and the forecast divides what the ranks would.
    crews.submit = _declined
    patching.wrap(iterators, "divided", _serial_dataset)
    patching.wrap(tickets, "opener", _only_noted)
    patching.wrap(image_loaders, "can_divide", _only_noted)


def _declined(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Rank 0 loads what a worker has not."""
    steps.note_divided_input()
    return _done(None)


def _serial_dataset(original: Any, dataset: Any, is_of_keras: bool) -> Any:
    original(dataset, is_of_keras)  # which notes whether it can be divided
    return dataset


def _only_noted(original: Any, source: Any) -> None:
    if original(source):
        steps.note_divided_input()


def _done(result: Any) -> Future[Any]:
    task = Future[Any]()
    task.set_result(result)
    return task


def _fetched(key: sharded.Key, shape: tuple[int, ...], running: int | None) -> np.ndarray:
    """The other ranks' shards repeat rank 0's."""
    return np.take(sharded.rows(key, running), range(shape[key[1]]), key[1], mode="wrap")


def _moved(original: Any, move: sharded.Move, whole: Any = None) -> Any:
    if move.source is not None:
        array = _fetched((move.number, move.source), move.shape, None)
        whole = private.adopt_array(array, move.kind.dtype)
    return original(move._replace(source=None), whole)


def _halo(original: Any, rows: Rows, x: Value, rank: int, held: Any, *a: Any, **k: Any) -> Value:
    """A move's boxes tell neither what it is for, nor along which axis of the mesh it runs."""
    made = original(rows, x, rank, held, *a, **k)
    stride = math.prod(axis.size for axis in rows.mover.mesh[rows.mesh_axis + 1 :])
    made.node.set(**{moves.HALO: next(iter(held)), moves.STRIDE: stride})
    return made


def _gather_in_group(original: Any, *args: Any) -> Value:
    made = original(*args)
    made.node.set(**{moves.HALO: -1})
    return made


def _partition(original: Any, *args: Any, **kwargs: Any) -> partition.Plan:
    plan = original(*args, **kwargs)
    for graph in plan.graph.graphs():
        _rewrite(graph, plan)
    return plan


def _rewrite(graph: Graph, plan: partition.Plan) -> None:
    """Nodes keep their order, and so the names that tell the script's ops apart."""
    nodes, changes = graph.nodes, dict[Value, Value]()
    graph.nodes, b = [], Builder(graph)
    buckets = _Buckets(b)
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        if node.op in _STAND_INS:
            changes.update(zip(node.outputs, _STAND_INS[node.op](b, node)))
        elif node.op == "MatexStart" and node.attr("mode"):
            buckets.start(node)
        elif node.op == "MatexWait" and node.attr("mode"):
            changes.update(zip(node.outputs, buckets.wait(node)))
        elif node.op == updates.UPDATE and node.attr("flag") != updates.ALL_ROWS:
            _update(b, node, plan)
        else:
            b.add(node)
    graph.outputs = [changes.get(value, value) for value in graph.outputs]


def _sum(b: Builder, node: Node) -> list[Value]:
    parts = b.item(b.add(node).inputs[1], 3)
    return [b("Mul", value, b.cast(parts, value.dtype)) for value in node.outputs]


def _gather(b: Builder, node: Node) -> list[Value]:
    """Half of all rows pass through the core: a gather costs what a sum of half its size does."""
    span, part = node.inputs[1:]
    zero, one, two = (b.constant(number, tf.int64) for number in range(3))
    rows = b.item(b("Shape", part, out_type=tf.int64), 0)
    mine = b("Maximum", b("Sub", b.item(span, 1), b.item(span, 0)), one)
    total = b("FloorDiv", b("Mul", rows, b("Maximum", b.item(span, 2), one)), mine)
    half = b("Maximum", rows, b("FloorDiv", total, two))

    def repeated(x: Value, have: Value, want: Value) -> Value:
        picks = b("FloorMod", b("Range", zero, want, one), b("Maximum", have, one))
        return b("GatherV2", x, picks, zero)

    node.inputs[2] = repeated(part, rows, half)
    return [repeated(b.add(node).outputs[0], half, total)]


def _move(b: Builder, node: Node) -> list[Value]:
    """The core alone leaves zeros for all that other ranks hold. That does for a halo. Anything
    else may be divided by, so there this rank's own values are repeated."""
    noted = moves.note(b, node)
    if node.attr(moves.HALO, -1) >= 0:
        node.control = [*node.control, noted]
        return b.add(node).outputs
    _, box, x = node.inputs
    box, shape, one = b.cast(box, tf.int32), b("Shape", x), b.constant(1)
    parts, axes = b.item(box, 0), b("Shape", shape)
    sizes = b("Slice", box, b("Sub", b("Shape", box), axes), axes)
    sizes = b("SelectV2", b("Less", sizes, b.constant(0)), shape, sizes)
    y = _resized(b, x, sizes, pads=b("LessEqual", parts, one))
    if node.attr("flag"):
        y = b("Mul", y, b.cast(b("Maximum", parts, one), y.dtype))
    node.op, node.inputs, node.attrs, node.control = "NoOp", [], {}, [noted]  # for its successors
    b.add(node)
    return [y]


def _resized(b: Builder, x: Value, shape: Value, pads: Value | None = None) -> Value:
    """As `numpy.resize`: the elements, again and again. With `pads` only once, and then zeros."""
    zero, one = b.constant([0]), b.constant([1])
    flat = b("Reshape", x, b.constant([-1]))
    want, have = b("Reshape", b("Prod", shape, zero), one), b("Shape", flat)
    taken = b("Mul", want, b("Minimum", have, one))
    if pads is not None:
        taken = b("SelectV2", pads, b("Minimum", want, have), taken)
    have = b("Maximum", have, one)
    times = b("ConcatV2", [b("FloorDiv", taken, have), one], b.constant(0))
    copies = b("Tile", b("ExpandDims", flat, b.constant(0)), times)
    pieces = [
        b("Reshape", copies, b.constant([-1])),
        b("Slice", flat, zero, b("FloorMod", taken, have)),
        b("Fill", b("Sub", want, taken), b.constant(0, x.dtype)),
    ]
    return b("Reshape", b("ConcatV2", pieces, b.constant(0)), shape)


class _Buckets:
    """One that scatters or gathers costs what a sum of half its size does, and becomes that."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._started: dict[int, tuple[list[Value], list[Value]]] = {}  # by slot: halves, results

    def start(self, node: Node) -> None:
        b, (token, scale, *members), cuts = self._b, node.inputs, node.attr("cuts")
        halves, results = [], []
        for x, axis, length in zip(members, cuts[::2], cuts[1::2]):
            if node.attr("mode") == collectives.GATHER:
                x = result = _resized(b, x, self._with_length(x, axis, b.constant(length)))
            else:
                is_off = b("Less", scale, b.constant(0, scale.dtype))
                rows = b.constant(world.rows_of(0, length).stop)
                rows = b("SelectV2", is_off, b.constant(length), rows)
                result = _resized(b, x, self._with_length(x, axis, rows))
            flat = b("Reshape", x, b.constant([-1]))
            half = b("FloorDiv", b("Shape", flat), b.constant(2))
            halves.append(b("Slice", flat, b.constant([0]), half))
            results.append(result)
        self._started[node.attr("number")] = halves, results
        self._as_sum(node, [token, scale, *halves])

    def wait(self, node: Node) -> list[Value]:
        halves, results = self._started.pop(node.attr("number"))
        self._as_sum(node, [*node.inputs[:2], *halves])
        results = [self._b("Identity", result) for result in results]
        for result in results:
            result.node.control = [node]
        return results

    def _with_length(self, x: Value, axis: int, length: Value) -> Value:
        b = self._b
        lengths = b("ExpandDims", length, b.constant(0))
        return b("TensorScatterUpdate", b("Shape", x), b.constant([[axis]]), lengths)

    def _as_sum(self, node: Node, inputs: list[Value]) -> None:
        node.inputs = inputs
        node.set(mode=collectives.SUM, cuts=[])
        self._b.add(node)


def _update(b: Builder, node: Node, plan: partition.Plan) -> None:
    """The core alone updates all rows. For a gradient that has only this rank's, it reads another
    tensor of the whole shape. The gradient stays an input, so that it is still computed."""
    shapes = [value.traced_shape() for value in plan.origins[node][0].inputs]
    is_rows = [plan.origins.get(value.node, (node, False))[1] for value in node.inputs]
    wholes = {s: value for s, value, rows in zip(shapes, node.inputs, is_rows) if not rows}
    for place, shape in enumerate(shapes):
        if is_rows[place] and shape:
            whole = wholes.get(shape) or b("Fill", b.constant(shape), b.constant(0, tf.float32))
            node.inputs.append(node.inputs[place])
            node.inputs[place] = whole
    node.set(N=len(node.inputs) - 2)
    b.add(node)


def _deal(b: Builder, node: Node) -> list[Value]:
    """Sending the others their rows costs what a sum of half of all rows does. The core counts
    those as shared, which copies nothing."""
    if not steps.current().input_is_divided:  # or the rows would lie on the ranks already
        token, whole = node.inputs[:2]
        zero, one, two = (b.constant([number]) for number in range(3))
        rows = b("Slice", b("Shape", whole), zero, one)
        half = b("StridedSlice", whole, zero, b("FloorDiv", rows, two), one)
        share = b.node(sourcing.SHARE, token, [half], what=node.attr("what"))
        share.control, node.control = node.control, [share]
    return b.add(node).outputs


_STAND_INS = {
    "MatexSum": _sum,
    "MatexGather": _gather,
    collectives.MOVE: _move,
    sourcing.DEAL: _deal,
}
