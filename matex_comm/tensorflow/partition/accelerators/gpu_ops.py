"""Keeps the collectives of a graph that XLA does not compile on the GPU, where NCCL runs them."""

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs.ir import AttrValue, Builder, Graph, Node, Value
from matex_comm.tensorflow.partition.accelerators import in_place
from matex_comm.tensorflow.partition.flow import LATER

OP = "MatexOnGpu"
_COUNT = "MatexCount"


def keep_on_gpu(top: Graph) -> None:
    for graph in top.graphs():
        if any(map(_suits, graph.nodes)):
            _rewrite(graph)


def _suits(node: Node) -> bool:
    """Integers are most often lengths and counts, which TensorFlow keeps on the host."""
    is_collective = node.op in _core.COMPILED_OPS and node.op != _COUNT
    return is_collective and not node.attr("mode") and node.inputs[-1].dtype.is_floating


def _communicates(node: Node) -> bool:
    inner = (each.op for each in Graph(nodes=[node]).walk())
    ops = {op for op in inner if op.startswith("Matex") or op == "XlaCallModule"}
    return node.op != LATER and bool(ops - {_COUNT})


def _rewrite(graph: Graph) -> None:
    """NCCL matches collectives by their order, so buckets join the one chain of all the others."""
    nodes, graph.nodes = graph.nodes, []
    b, changes, last = Builder(graph), dict[Value, Value](), list[Node]()
    collectives, moved = in_place.Collectives(b, on_gpu=True), dict[Node, Node]()
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        node.control = [moved.get(source, source) for source in node.control]
        if _suits(node):
            first, task = len(graph.nodes), collectives.task(node)
            for added in filter(_is_bookkeeping, graph.nodes[first:]):
                added.device = "/device:CPU:0"
            made = moved[node] = b.node(OP, task.numbers, task.pieces, call=AttrValue(s=task.call))
            made.name, made.control = node.name, node.control
            changes.update(collectives.results(node, made.outputs))
        else:
            made = b.add(node)
        if _communicates(made):
            made.control, last = made.control + last, [made]
    graph.substitute(changes)
    graph.tidy()


def _is_bookkeeping(node: Node) -> bool:
    """Arithmetic on lengths, for which the host would otherwise wait on the GPU."""
    return node.op not in ("Shape", "Size") and node.outputs[0].dtype in (tf.int64, tf.bool)
