"""Takes the arrival of a program's data out of it, since XLA must know all shapes as it compiles.

The program then gets only this rank's rows.
"""

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import sourcing

ARRIVALS = (sourcing.SHARE, sourcing.DEAL)


def can_lift(source: Graph) -> bool:
    """Whether all that rank 0 sends is among the arguments."""
    shares = (node for node in source.walk() if node.op == sourcing.SHARE)
    return all(value.node in source.args for node in shares for value in node.inputs[1:])


def lift(program: Graph) -> Graph:
    """Returns a graph from the program's old arguments to its new ones."""
    arrivals = [node for node in program.nodes if node.op in ARRIVALS]
    prelude, copies = _copy(program, arrivals)
    outside, inside, changes = Builder(prelude), Builder(program), dict[Value, Value]()
    for arg in program.args:
        [value] = arg.outputs
        is_lifted = sourcing.is_own(arg) and value.is_plain
        prelude.outputs.append(outside.constant([], value.dtype) if is_lifted else copies[value])
    for node in arrivals:
        for value in node.outputs:
            is_hollow = node.op == sourcing.SHARE and value.index < node.attr("number")
            given = _measure(outside, copies[value]) if is_hollow else copies[value]
            prelude.outputs.append(given)
            program.args.append(ir.argument(f"matex_data_{len(program.args)}", given.dtype))
            [taken] = program.args[-1].outputs
            changes[value] = _like(inside, taken, value.dtype) if is_hollow else taken
        node.do_nothing()
    for node in program.nodes:
        # It would make a length dynamic, and XLA then computes a draw again for each reader.
        if node.op == "EnsureShape" and node.inputs[0] in changes:
            node.op, node.attrs = "Identity", {k: v for k, v in node.attrs.items() if k != "shape"}
    program.substitute(changes)
    for node in arrivals:
        node.outputs = []
    program.tidy()
    return prelude


def _copy(program: Graph, arrivals: list[Node]) -> tuple[Graph, dict[Value, Value]]:
    """These ops, in their order, with all that they read."""
    needed = set(arrivals)
    for node in reversed(program.nodes):
        needed.update(value.node for value in (node.inputs if node in needed else ()))
    graph = Graph([ir.argument(arg.name, arg.outputs[0].dtype) for arg in program.args])
    copies = {old.outputs[0]: new.outputs[0] for old, new in zip(program.args, graph.args)}
    b, last = Builder(graph), list[Node]()
    for node in filter(needed.__contains__, program.nodes):
        copy = b.copy(node, [copies[value] for value in node.inputs])
        copy.leave_xla()
        if node.op in ARRIVALS:
            copy.control, last = last, [copy]
        copies.update(zip(node.outputs, copy.outputs))
    return graph, copies


def _measure(b: Builder, hollow: Value) -> Value:
    """An empty tensor with the same lengths, and a last one of 0."""
    shape = b("ConcatV2", [b("Shape", hollow), b.constant([0])], b.constant(0))
    return b("Fill", shape, b.constant(0, tf.float32))


def _like(b: Builder, measure: Value, dtype: tf.DType) -> Value:
    """Only its shape is ever read, so XLA never makes it."""
    shape = b("StridedSlice", b("Shape", measure), *map(b.constant, ([0], [-1], [1])))
    return b("Fill", shape, b.constant(0, dtype))


def insert(caller: Graph, call: Node, prelude: Graph) -> None:
    """Run the prelude ahead of the call, in the call's own turn among the collectives."""
    prelude.substitute({arg.outputs[0]: given for arg, given in zip(prelude.args, call.inputs)})
    arrivals = [node for node in prelude.nodes if node.op in ARRIVALS]
    for node in arrivals[:1]:
        node.control += call.control
    call.inputs, call.control = prelude.outputs, call.control + arrivals[-1:]
    call.set(Tin=ir.types_of(call.inputs))
    caller.nodes += prelude.nodes
    caller.tidy()
