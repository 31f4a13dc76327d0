"""Restates products and transforms in forms that more ranks can share."""

import math
import string

import tensorflow as tf

from matex_comm.tensorflow.graphs import lowering
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.graphs.lowering import Readers

_BATCHED = ("BatchMatMulV2", "BatchMatMulV3")
_ALIKE = [[dtype] * 3 for dtype in (tf.float32, tf.float64, tf.bfloat16, tf.float16)]
_LARGE_TRANSFORM = 1 << 18  # elements


def restate(top: Graph, ranks: int) -> None:
    def choose(node: Node) -> lowering.Rewrite | None:
        if node.op == "Reshape":
            return _one_product
        return _axis_by_axis if "FFT" in node.op and _lacks_rows(node, ranks) else None

    for graph in top.graphs():
        lowering.apply(graph, choose)


def _one_product(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """The gradient of a matrix that multiplies a batch of others. TensorFlow makes one gradient for
    each of the batch, and then adds them up."""
    total, result = node.inputs[0].node, node.outputs[0].traced_shape()
    product = total.inputs[0].node if total.op == "Sum" else total
    if total.op != "Sum" or product.op not in _BATCHED or total.control or product.control:
        return {}
    if [each.dtype for each in product.inputs + product.outputs] not in _ALIKE:
        return {}
    left, right = (value.traced_shape() or () for value in product.inputs)
    if not 2 < len(left) == len(right) < 8 or len(readers[product.outputs[0]]) > 1:
        return {}
    terms = ("km" if product.attr("adj_x") else "mk"), ("nk" if product.attr("adj_y") else "kn")
    kept = left[terms[0].index("m") - 2], right[terms[1].index("n") - 2]
    if None in kept or result != kept or not _sums_the_batch(total, len(left) - 2):
        return {}
    summed = b.copy(product, product.inputs)
    summed.op, summed.name = "Einsum", product.name
    summed.attrs = {key: value for key, value in product.attrs.items() if key.startswith("_")}
    batch = string.ascii_lowercase[: len(left) - 2]
    summed.set(equation=f"{batch}{terms[0]},{batch}{terms[1]}->mn", N=2, T=summed.outputs[0].dtype)
    return {node.outputs[0]: summed.outputs[0]}


def _sums_the_batch(total: Node, rank: int) -> bool:
    """Whether this is the gradient for an operand with no batch axes. The other operand then has
    the batch axes of the result, so that nothing broadcasts between the two."""
    axes = total.inputs[1]
    return (
        axes.node.op == "BroadcastGradientArgs"
        and [value.traced_shape() for value in axes.node.inputs]
        == [(0,), (rank,)][:: 1 - 2 * axes.index]
    )


def _lacks_rows(node: Node, ranks: int) -> bool:
    """Whether a large transform of several axes has too few others to share out."""
    if not node.op.endswith(("FFT2D", "FFT3D")) or node.op.startswith("Batch"):
        return False
    count, shapes = int(node.op[-2]), [v.traced_shape() for v in (node.inputs[0], *node.outputs)]
    if not all(shape and len(shape) >= count and None not in shape for shape in shapes):
        return False
    source, result = ([n or 0 for n in shape or ()] for shape in shapes)
    is_large = math.prod(source) >= _LARGE_TRANSFORM and source[-count] == result[-count]
    return is_large and max(source[:-count], default=1) < ranks


def _axis_by_axis(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """The first axis apart from the others. The ranks trade their split between the two."""
    count, (x, *lengths) = int(node.op[-2]), node.inputs
    source, result = x.traced_shape(), node.outputs[0].traced_shape()
    assert source and result
    order = list(range(len(source)))
    order[-count], order[-1] = order[-1], order[-count]

    def first_axis(x: Value) -> Value:
        turned = b("Transpose", x, b.constant(order))
        return b("Transpose", b("IFFT" if node.op[0] == "I" else "FFT", turned), b.constant(order))

    def other_axes(x: Value) -> Value:
        rest = [b("Slice", each, b.constant([1]), b.constant([count - 1])) for each in lengths]
        made = b.copy(node, [x, *rest])
        made.op, made.traced = node.op[:-2] + "2D" * (count > 2), node.traced
        return made.outputs[0]

    y = other_axes(first_axis(x)) if node.op[0] == "I" else first_axis(other_axes(x))
    return {node.outputs[0]: y}
