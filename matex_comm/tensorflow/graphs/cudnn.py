"""cuDNN's recurrent layers, in a form that can be divided.

The forward op hands its gradient a reserve, which means something only for the rows that made it,
and has no axis to cut. So the partitioner sees both ops without it. Afterwards each gradient gets
the reserve of a forward op on its own inputs.
"""

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value

# (x, h, c, weights[, lengths]) -> (y, last h, last c)
FORWARD = "_Recurrent"
# (those inputs, those outputs, their gradients) -> the gradients of x, h, c and the weights
BACKWARD = "_RecurrentGradient"
RESULTS = 3
_GRADIENTS = {"CudnnRNN": "CudnnRNNBackprop", "CudnnRNNV3": "CudnnRNNBackpropV3"}
_OP, _NAME = "_forward_op", "_forward_name"


def hide_reserves(top: Graph) -> None:
    """An op with dropout of its own, or whose reserve leaves its graph, stays as it is."""
    for graph in top.graphs():
        forwards = [n for n in graph.nodes if n.op in _GRADIENTS and not n.attr("dropout")]
        readers = graph.readers() if forwards else {}
        for node in forwards:
            users = {user for value in node.outputs[RESULTS:] for user in _users(value, readers)}
            if all(user and user.op == _GRADIENTS[node.op] for user in users):
                for user in filter(None, users):
                    del user.inputs[RESULTS - len(node.outputs) :]
                    _rename(user, BACKWARD, node)
                del node.outputs[RESULTS:]
                _rename(node, FORWARD, node)
        if forwards:
            _drop_readers_of_reserves(graph)


def _users(value: Value, readers: dict[Value, list[Node | None]]) -> list[Node | None]:
    """Beyond any Identity, as where a function has returned it."""
    return [
        user
        for node in readers[value]
        for user in (_users(node.outputs[0], readers) if node and node.op == "Identity" else [node])
    ]


def _rename(node: Node, op: str, forward: Node) -> None:
    node.set(**{_OP: forward.op, _NAME: forward.name})
    node.op, node.stateful = op, False


def _drop_readers_of_reserves(graph: Graph) -> None:
    """Control edges may keep them alive."""
    for node in graph.nodes:
        if any(value not in value.node.outputs for value in node.inputs):
            node.op, node.inputs, node.outputs, node.attrs = "NoOp", [], [], {}
    graph.tidy()


def restore_reserves(top: Graph) -> None:
    for graph in top.graphs():
        forwards: dict[tuple[object, ...], Node] = {}
        b, found = Builder(graph), [node for node in graph.nodes if node.op in (FORWARD, BACKWARD)]
        for node in found:
            op, is_forward = node.attr(_OP), node.op == FORWARD
            inputs = node.inputs if is_forward else node.inputs[: -2 * RESULTS]
            key = node.attr(_NAME), *inputs
            node.attrs = {name: v for name, v in node.attrs.items() if name not in (_OP, _NAME)}
            if is_forward:
                forwards[key], node.op = node, op
                reserves = [node.outputs[0].dtype, tf.int8][: 1 + op.endswith("V3")]
                node.outputs += [Value(node, *pair) for pair in enumerate(reserves, RESULTS)]
                continue
            if key not in forwards:  # the two are not divided alike
                forwards[key] = b.add(Node(op, node.name, inputs, node.attrs))
                forwards[key].device = node.device
                forwards[key].set(is_training=True)
            node.op, node.inputs = _GRADIENTS[op], node.inputs + forwards[key].outputs[RESULTS:]
        if found:
            graph.tidy()
