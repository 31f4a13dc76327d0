"""Which variables a graph could keep in shards: those that it only reads and writes, plainly."""

from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.flow import LATER

READ = "ReadVariableOp"
WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def shardable(top: Graph, analysis: Analysis) -> set[Value]:
    """Their handles."""
    if top.calls_python() or any(n.op == LATER or reading.COMPILE in n.attrs for n in top.walk()):
        return set()
    # These run before the ranks know their rows.
    early = ir.ancestors(symbol.value.node for symbol in analysis.symbols() if symbol.early)
    readers, found = top.readers(), set()
    for handle in (arg.outputs[0] for arg in top.args if arg not in analysis.held):
        uses = [n for n in readers[handle] if n and n.op in (READ, *WRITES) and n not in early]
        shapes = {analysis.facts[value_of(node)].shape for node in uses}
        is_written = any(node.op in WRITES for node in uses)
        if is_written and len(uses) == len(readers[handle]) and len(shapes) == 1:
            found.add(handle)
    return found


def value_of(access: Node) -> Value:
    return access.outputs[0] if access.op == READ else access.inputs[1]


def handle_of(weights: Value) -> Value | None:
    while weights.node.op in ("Identity", "Cast", "Reshape", "Transpose"):
        weights = weights.node.inputs[0]
    return weights.node.inputs[0] if weights.node.op == READ else None
