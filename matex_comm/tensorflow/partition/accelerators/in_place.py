"""Restates the core's ops as the tasks of core/in_place.pxi, which work in place on vectors."""

import struct
from typing import NamedTuple

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value


class Task(NamedTuple):
    call: bytes
    numbers: Value  # empty, with the numbers as its inner lengths
    length: int  # how many numbers there are
    pieces: list[Value]
    written: int  # so many of the pieces, the first


def is_ours(node: Node) -> bool:
    return node.op.startswith("Matex")


def has_ours(graph: Graph) -> bool:
    return any(map(is_ours, graph.walk()))


def end(b: Builder) -> Task:
    call = _call("MatexCount", tf.float64, 0, 0, "the end of a compiled step")
    return Task(call, _as_lengths(b, b.constant([0], tf.int64)), 1, [], 0)


class Collectives:
    """Those of one graph, in their order."""

    def __init__(self, b: Builder, on_gpu: bool) -> None:
        self._b, self._on_gpu = b, on_gpu
        self.started: dict[int, Task] = {}  # the buckets that are under way, by slot
        self._latest: Task | None = None
        self._shapes: list[Value] = []  # of the latest op's outputs

    def task(self, node: Node) -> Task:
        b, (_, given, *xs) = self._b, node.inputs
        assert not node.attr("mode"), "a bucket that scatters or gathers cannot work in place"
        attrs = (node.attr(name) for name in ("number", "flag", "what"))
        call = _call(node.op, xs[0].dtype, *attrs)
        self._shapes = [b("Shape", x, out_type=tf.int64) for x in xs]
        if node.op == "MatexWait":
            return self.started.pop(node.attr("number"))._replace(call=call)
        pieces = [b("Reshape", x, b.constant([-1])) for x in xs]
        if node.op == "MatexMove":
            numbers, y = self._move(given, xs[0].dtype)
            ys = [y] * (2 if self._on_gpu and node.attr("flag") else 1)
            return Task(call, _as_lengths(b, numbers), _core.MOVE_NUMBERS, ys + pieces, len(ys))
        if node.op == "MatexGather":
            listed, pieces = self._gather(given, *pieces)
        elif node.op == "MatexStart":  # its scale is 1, 0 on a replica, or negative to do nothing
            is_on = b.cast(b("GreaterEqual", given, b.constant(0, tf.float64)), tf.int64)
            is_replica = b.cast(b("Equal", given, b.constant(0, tf.float64)), tf.int64)
            listed = [b("AddV2", is_on, is_on), is_replica]
        else:
            start, stop, total, parts = b.node("Unpack", given, num=4).outputs
            listed = [parts, b("Mul", b.cast(b("Equal", start, stop), tf.int64), total)]
        self._latest = Task(call, _as_lengths(b, b("Pack", listed)), len(listed), pieces, len(xs))
        return self._latest

    def results(self, node: Node, written: list[Value]) -> dict[Value, Value]:
        """What takes the place of the op's outputs, given the pieces that its task has written."""
        if node.op == "MatexStart" and self._latest:
            self.started[node.attr("number")] = self._latest._replace(pieces=written)
        if node.op == "MatexMove" and node.attr("flag") and self._on_gpu:
            written = [self._b("AddV2", *written[:2])]
        shaped = zip(node.outputs, written, self._shapes)
        return {old: self._b("Reshape", new, shape) for old, new, shape in shaped}

    def _gather(self, span: Value, x: Value) -> tuple[list[Value], list[Value]]:
        """A replica holds one row, which the others' then replace."""
        b, [shape], one = self._b, self._shapes, self._b.constant(1, tf.int64)
        start, stop, total, parts = b.node("Unpack", span, num=4).outputs
        rows = b("Maximum", b("Sub", stop, start), one)
        others = b("Sub", total, rows)
        each = b("Div", b("Size", x, out_type=tf.int64), rows)
        before = b("Mul", each, b("Minimum", start, others))
        after = b("Sub", b("Mul", each, others), before)
        length = b("Pack", [b("Mul", b("Div", b.item(shape, 0), rows), total)])
        rest = b("Slice", shape, b.constant([1]), b.constant([-1]))
        self._shapes = [b("ConcatV2", [length, rest], b.constant(0))]
        count = b("Mul", each, b("Sub", stop, start))
        return [parts, before, count], [b("Pad", x, b("Pack", [b("Pack", [before, after])]))]

    def _move(self, box: Value, dtype: tf.DType) -> tuple[Value, Value]:
        b, [shape], zero = self._b, self._shapes, self._b.constant(0, tf.int64)
        axes = b("Shape", shape, out_type=tf.int64)
        sizes = b("Slice", box, b("Sub", b("Shape", box, out_type=tf.int64), axes), axes)
        self._shapes = [b("SelectV2", b("Less", sizes, zero), shape, sizes)]
        used = b("ConcatV2", [box, shape], b.constant(0))
        room = b.constant([_core.MOVE_NUMBERS - 1], tf.int64)
        spare = b("Fill", b("Sub", room, b("Shape", used, out_type=tf.int64)), zero)
        count = b("Prod", self._shapes[0], b.constant(0), keep_dims=True)
        numbers = b("ConcatV2", [used, spare, axes], b.constant(0))
        return numbers, b("Fill", count, b.constant(0, dtype))


def _call(op: str, dtype: tf.DType, number: int, flag: int, what: str) -> bytes:
    action = _core.COMPILED_OPS.index(op)
    described = struct.pack("5i", action, dtype.as_datatype_enum, dtype.size, number, flag)
    return described + (what or "the start of a bucket").encode()


def _as_lengths(b: Builder, numbers: Value) -> Value:
    """Zeros at both ends keep any product of the lengths from overflowing."""
    size, zero = b("Abs", numbers), b.constant([0], tf.int64)
    lengths = b("AddV2", b("AddV2", size, size), b.cast(b("Less", numbers, zero), tf.int64))
    return b("Fill", b("ConcatV2", [zero, lengths, zero], b.constant(0)), b.constant(0, tf.float32))
