"""The ranks can share work only if they hold the same data, and have made the same plan."""

import itertools
import zlib
from collections.abc import Sequence

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, reading, updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import analysis, rules
from matex_comm.tensorflow.partition.containers import Containers
from matex_comm.tensorflow.partition.flow import MEASURES, flow_of

AGREE = "MatexAgree"
# These give what is the same on all ranks by other means.
_TRUSTED = ("ReadVariableOp", "VariableShape", "VarIsInitializedOp", "RngReadAndSkip")


def compare_data(
    graph: Graph, new: Sequence[Node], containers: Containers, held: set[Node]
) -> None:
    """Check all data that comes into divided work, from the arguments `new` or from an op.

    Where the ranks' differ, they all go on with rank 0's.
    """
    relevant = ir.ancestors(analysis.after_heavy(graph))
    readers = graph.readers()
    groups = [[arg.outputs[0] for arg in new if arg not in held]]
    for node in graph.nodes:
        flow = flow_of(node)
        if flow and analysis.is_heavy(node):
            for body in node.bodies:
                fresh = [arg for arg, i in zip(body.args, flow.feeds) if i is None]
                compare_data(body, fresh, containers, held)
        elif node not in held and _brings_data(node, containers):
            groups.append(node.outputs)

    nodes, changes, added = graph.nodes, dict[Value, Value](), {}
    graph.nodes = []
    b = Builder(graph)
    for group in groups:
        values = [v for v in group if v.is_plain and not relevant.isdisjoint(readers[v])]
        if values:
            what = "the data of a step"
            agree = b.node(AGREE, b.order_token(), b.constant(-1, tf.int64), values, what=what)
            agree.traced = [value.traced_shape() for value in values].__getitem__
            changes.update(zip(values, agree.outputs))
            added[agree] = list(agree.inputs)
    graph.nodes = nodes + graph.nodes
    graph.substitute(changes)
    for agree, inputs in added.items():
        agree.inputs = inputs
    graph.tidy()


def _brings_data(node: Node, containers: Containers) -> bool:
    if flow_of(node):
        return any(_brings_data(n, containers) for body in node.bodies for n in body.nodes)
    is_known = node.op in rules.RULES or node.op in _TRUSTED or node.op in MEASURES
    is_known = is_known or node.op in (AGREE, updates.UPDATE, reading.PROGRAM)
    if is_known or containers.opened_by(node) or not any(v.is_plain for v in node.outputs):
        return False
    return node.stateful or any(value.dtype in (tf.string, tf.variant) for value in node.inputs)


def signature(top: Graph, identities: Sequence[int], sent: Sequence[Value], divided: Graph) -> int:
    """Equal on two ranks if they send the results of the same computations, in the same order.

    `identities` tell the arguments apart, in a way that all ranks share.
    """
    hashes: dict[Value, int] = {}
    sent, agreements = list(sent), itertools.count()

    def visit(graph: Graph, given: Sequence[int]) -> None:
        hashes.update(zip((arg.outputs[0] for arg in graph.args), given))
        for node in graph.nodes:
            inputs = [hashes[value] for value in node.inputs]
            own = zlib.crc32(node.op.encode())
            if node.op == "Const" and node.outputs[0].is_plain:
                own = zlib.crc32(node.attrs["value"].SerializeToString())
            elif node.op == AGREE:  # the same everywhere, however each rank came by its own
                inputs = [next(agreements)]
            elif node.op == updates.UPDATE:  # each rank reads the others' results
                sent.append(node.outputs[0])
            elif node.op == reading.PROGRAM:
                sent.extend(node.inputs)
            for body in node.bodies:
                flow = flow_of(node)
                visit(body, [0 if i is None else inputs[i] for i in flow.feeds] if flow else inputs)
                own = hash((own, *(hashes[value] for value in body.outputs)))
            hashes.update({v: hash((own, v.index, *inputs)) for v in node.outputs})

    visit(top, identities)
    slots = [node.attr("number") for node in divided.walk() if node.op == "MatexStart"]
    return hash((*(hashes[value] for value in sent), *slots))
