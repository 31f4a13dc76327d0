"""A convolution over few positions, as one product of matrices for each tap of its kernel.

TensorFlow's kernels first copy all the weights into a layout of their own. Fewer rows do not lessen
that, and on a rank's share of small maps it takes longer than the arithmetic.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from matex_comm.tensorflow.graphs import reading
from matex_comm.tensorflow.graphs.ir import Builder, Node, Value

_MOST_POSITIONS = 200  # in a rank's rows
_FEWEST_WEIGHTS = 1 << 16
_MOST_TAPS = 9
# For each op: its input, kernel and output, as places among its inputs; None for its own result.
_ROLES = {
    "Conv2D": (0, 1, None),
    "Conv2DBackpropInput": (None, 1, 2),
    "Conv2DBackpropFilter": (0, None, 2),
}


class _Reach(NamedTuple):
    """Along one axis: the positions that a tap reads, and those that it adds to."""

    read: range
    written: range


class Convolution(NamedTuple):
    node: Node
    image: tuple[int, ...]  # height, width and channels
    kernel: tuple[int, ...]
    result: tuple[int, ...]

    def reaches(self, axis: int) -> Iterator[_Reach]:
        length, taps, count = self.image[axis], self.kernel[axis], self.result[axis]
        stride = self.node.attr("strides")[1 + axis]
        padding = max((count - 1) * stride + taps - length, 0) // 2
        for shift in range(-padding, taps - padding):
            inside = [place for place in range(count) if 0 <= place * stride + shift < length]
            first, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
            read = range(first * stride + shift, end * stride + shift, stride)
            yield _Reach(read, range(first, end))


def suiting(node: Node, rows: float) -> Convolution | None:
    """The op, if it is a plain convolution whose weights outweigh `rows` of its output."""
    if node.op not in _ROLES or reading.COMPILE in node.attrs:
        return None
    values = [node.outputs[0] if place is None else node.inputs[place] for place in _ROLES[node.op]]
    x, kernel, y = (value.traced_shape() or (None, None) for value in values)
    sizes = [tuple(n or 0 for n in shape) for shape in (x[1:], kernel, y[1:])]
    is_plain = (
        all(map(all, sizes))
        and node.outputs[0].dtype == tf.float32
        and node.attr("data_format") == "NHWC"
        and node.attr("padding") in ("SAME", "VALID")
        and set(node.attr("dilations")) == {1}
        and x[3] == kernel[2]
    )
    if not is_plain:
        return None
    _, (height, width, inputs, outputs), result = sizes
    is_lopsided = rows * result[0] * result[1] <= _MOST_POSITIONS
    is_lopsided &= inputs * outputs >= _FEWEST_WEIGHTS and height * width <= _MOST_TAPS
    return Convolution(node, *sizes) if is_lopsided else None


def write(b: Builder, conv: Convolution, inputs: list[Value]) -> Value:
    first = len(b.graph.nodes)
    result = _products(b, conv, inputs)
    for node in b.graph.nodes[first:]:  # for profiles and errors
        node.name = f"{conv.node.name}/{node.op}"
    return result


def _products(b: Builder, conv: Convolution, inputs: list[Value]) -> Value:
    op, (_, _, fan_in, fan_out) = conv.node.op, conv.kernel
    taps = list(itertools.product(conv.reaches(0), conv.reaches(1)))

    def reshape(value: Value, *shape: int) -> Value:
        return b("Reshape", value, b.constant(shape))

    def window(ranges: list[range]) -> list[Value]:
        ends = ([r.start for r in ranges], [r[-1] + 1 for r in ranges], [r.step for r in ranges])
        return [b.constant([int(place == 2), *each]) for place, each in enumerate(ends)]

    def is_all(ranges: list[range], shape: tuple[int, ...]) -> bool:
        return tuple(map(len, ranges)) == shape[:2]

    def matrix(maps: Value, ranges: list[range], shape: tuple[int, ...]) -> Value:
        if not is_all(ranges, shape):
            maps = b("StridedSlice", maps, *window(ranges), end_mask=1)
        return reshape(maps, -1, shape[2])

    def placed(rows: Value, ranges: list[range], shape: tuple[int, ...]) -> Value:
        maps = reshape(rows, -1, *map(len, ranges), shape[2])
        if is_all(ranges, shape):
            return maps
        if any(r.step > 1 for r in ranges):  # only the input's gradient, whose sizes come first
            return b("StridedSliceGrad", inputs[0], *window(ranges), maps, end_mask=1)
        margins = [[r.start, length - r.stop] for r, length in zip(ranges, shape)]
        return b("Pad", maps, b.constant([[0, 0], *margins, [0, 0]]))

    terms = []
    for number, tap in enumerate(taps):
        read, written = [reach.read for reach in tap], [reach.written for reach in tap]
        if op == "Conv2DBackpropFilter":
            if all(read):
                x, dy = matrix(inputs[0], read, conv.image), matrix(inputs[2], written, conv.result)
                terms.append(b("MatMul", x, dy, transpose_a=True))
            else:
                terms.append(b("Fill", b.constant([fan_in, fan_out]), b.constant(0, tf.float32)))
        elif all(read):
            weights = reshape(inputs[1], -1, fan_out)
            if len(taps) > 1:  # a slice of leading rows is no copy
                first, count = b.constant([number * fan_in, 0]), b.constant([fan_in, fan_out])
                weights = b("Slice", weights, first, count)
            if op == "Conv2D":
                y = b("MatMul", matrix(inputs[0], read, conv.image), weights)
                terms.append(placed(y, written, conv.result))
            else:  # transposing the rows is cheaper than transposing the weights
                dy = b.transposed(matrix(inputs[2], written, conv.result))
                dx = b.transposed(b("MatMul", weights, dy))
                terms.append(placed(dx, read, conv.image))
    if op == "Conv2DBackpropFilter":
        joined = b("ConcatV2", terms, b.constant(0)) if len(terms) > 1 else terms[0]
        return reshape(joined, *conv.kernel)
    return b("AddN", terms) if len(terms) > 1 else terms[0]
