"""Ops whose rounding may differ between two ranks that run them on the same values."""

import tensorflow as tf

from matex_comm.tensorflow.graphs import lowering
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value

# TensorFlow's graph optimizer regroups sums, in the order of a hash table, unless they have this.
_REGROUPED = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"
# On a GPU these add with atomics, so all ranks take one rank's result.
UNSTEADY = {
    *("UnsortedSegmentSum", "SegmentSum", "SegmentMean", "ScatterNd", "Bincount", "DenseBincount"),
    *("TensorScatterAdd", "TensorScatterSub", "ResizeBilinearGrad", "ResizeNearestNeighborGrad"),
    *("SparseSegmentSumGrad", "SparseSegmentMeanGrad", "SparseSegmentSqrtNGrad"),
    *("CropAndResizeGradImage", "MaxPoolGrad"),
}
_INTO_VARIABLES = ("ResourceScatterAdd", "ResourceScatterSub")
_INTO_ELEMENTS = {
    "ResourceScatterNdAdd": "AssignAddVariableOp",
    "ResourceScatterNdSub": "AssignSubVariableOp",
}


def is_a_sum(node: Node) -> bool:
    is_add = node.op in ("Add", "AddV2", "AddN") and len(node.inputs) > 1
    return is_add and (node.outputs[0].dtype.is_floating or node.outputs[0].dtype.is_complex)


def in_one_order(b: Builder, node: Node, terms: list[Value]) -> Value:
    """AddN begins with whichever term's buffer happens to be free."""
    total = terms[0]
    for term in terms[1:]:
        made = b.copy(node, [total, term])
        made.set(**{_REGROUPED: True}, **({"N": 2} if node.op == "AddN" else {}))
        total = made.outputs[0]
    return total


def keep_order_within(node: Node) -> None:
    """The same for the bodies of a loop or a branch that every rank runs whole."""

    def rewrite(b: Builder, node: Node, _: lowering.Readers) -> dict[Value, Value]:
        return {node.outputs[0]: in_one_order(b, node, node.inputs)}

    for graph in (graph for body in node.bodies for graph in body.graphs()):
        lowering.apply(
            graph, lambda op: rewrite if is_a_sum(op) and _REGROUPED not in op.attrs else None
        )


def restate_scatters(top: Graph) -> None:
    """Additions into a variable, in terms of the unsteady ops."""
    for graph in top.graphs():
        lowering.apply(graph, lambda node: _restate if _adds_floats(node) else None)


def _adds_floats(node: Node) -> bool:
    return node.op in (*_INTO_VARIABLES, *_INTO_ELEMENTS) and node.inputs[2].dtype.is_floating


def _restate(b: Builder, node: Node, readers: lowering.Readers) -> dict[Value, Value]:
    handle, indices, values = node.inputs
    shape = b("VariableShape", handle, out_type=indices.dtype)
    shape.node.control = list(node.control)
    if node.op in _INTO_ELEMENTS:
        dense = b("ScatterNd", indices, values, shape)
        node.op, node.inputs, node.attrs = _INTO_ELEMENTS[node.op], [handle, dense], {}
        node.set(dtype=values.dtype)
    elif values.traced_shape() != ():  # equal terms have one sum in any order
        node.inputs[2] = at_first_mentions(b, values, indices, b.item(shape, 0))
    return {}


def at_first_mentions(b: Builder, values: Value, ids: Value, rows: Value) -> Value:
    """The first mention of each of so many rows gets the row's sum, and the others exact zeros. So
    a table of these has one sum in any order."""
    count, zero, one = b("Size", ids), b.constant(0), b.constant(1)
    places = b("Reshape", b("Range", zero, count, one), b("Shape", ids))
    last = b("Sub", b.cast(rows, ids.dtype), b.constant(1, ids.dtype))
    within = b("Minimum", b("Maximum", ids, b.constant(0, ids.dtype)), last)
    firsts = b("GatherV2", b("UnsortedSegmentMin", places, ids, rows), within, zero)
    firsts = b("SelectV2", b("Equal", within, ids), firsts, places)  # a bad id keeps its own term
    sums = b("UnsortedSegmentSum", values, firsts, count)
    return b("Reshape", sums, b("Shape", values, out_type=tf.int64))
