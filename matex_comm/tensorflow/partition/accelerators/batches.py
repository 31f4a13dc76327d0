"""Keeps a whole batch off the GPU, where TensorFlow would put any op that only hands it on."""

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import sourcing

HOST = "/device:CPU:0"
_HANDS_ON = ("Identity", "EnsureShape")


def keep_on_host(top: Graph) -> None:
    """That is rank 0's batch on its way to the others, and the hollow tensor of its shape that
    they get. TensorFlow itself puts a `Shape` where its input is."""
    for graph in top.graphs():
        wholes: set[Value] = set()
        for node in graph.nodes:
            if node.op == sourcing.SHARE:
                wholes.update(node.outputs[: node.attr("number")])
                for value in node.inputs[1:]:
                    _pin_sources(value.node)
            elif node.op in _HANDS_ON and node.inputs[0] in wholes:
                node.device = HOST
                wholes.update(node.outputs)


def _pin_sources(node: Node) -> None:
    while node.op in _HANDS_ON:
        node.device, node = HOST, node.inputs[0].node
