"""Puts a loop or a branch together again around its divided bodies."""

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition.placements import Layout, Split


def is_collective(node: Node) -> bool:
    return node.op.startswith("Matex") and node.op != "MatexCount"


def communicates(node: Node) -> bool:
    is_local = node.op == updates.UPDATE and node.attr("flag") == updates.ALL_ROWS
    return (is_collective(node) and not is_local) or any(
        communicates(inner) for body in node.bodies for inner in body.nodes
    )


def _loose(shape: ir.StaticShape, layout: Layout) -> tf.TensorShape:
    cut = {each.axis for each in layout if isinstance(each, Split)}
    return tf.TensorShape(shape and [None if axis in cut else n for axis, n in enumerate(shape)])


def argument(arg: Node, layout: Layout) -> Node:
    value = arg.outputs[0]
    made = ir.argument(arg.name, value.dtype.base_dtype)
    if ir.OWN in arg.attrs:
        made.set(**{ir.OWN: True})
    if any(isinstance(each, Split) for each in layout):
        made.set(_output_shapes=[_loose(value.traced_shape(), layout)])
    return made


def loosen(node: Node, layouts: list[Layout]) -> None:
    """Take the lengths of the cut axes out of what the op declares."""
    declared = [ir.static_shape(tf.TensorShape(shape)) for shape in node.attr("output_shapes", [])]
    if declared:
        shapes = list(map(_loose, declared, layouts))
        node.set(output_shapes=shapes + [tf.TensorShape(None)] * (len(node.outputs) - len(shapes)))


def rebuild(
    b: Builder, node: Node, inputs: list[Value], graphs: list[Graph], gives: list[Layout]
) -> Node:
    """The bodies may read values of the graphs around them. Those become further arguments."""
    outer: dict[Value, None] = {}
    for graph in graphs:
        own = {*graph.args, *graph.nodes}
        read = [value for inner in graph.nodes for value in inner.inputs] + graph.outputs
        outer.update({value: None for value in read if value.node not in own})
    loops = node.op.endswith("While")
    for graph in graphs:
        args = [ir.argument(f"matex_outer_{i}", value.dtype) for i, value in enumerate(outer)]
        graph.args += args
        graph.substitute({value: arg.outputs[0] for value, arg in zip(outer, args)})
        if loops and graph is graphs[-1]:
            graph.outputs += [arg.outputs[0] for arg in args]

    types = [value.dtype for value in outer]
    results = [value.dtype for value in node.outputs] + types * loops
    stateful = node.stateful or any(inner.stateful for graph in graphs for inner in graph.nodes)
    op = node.op.removeprefix("Stateless") if stateful else node.op
    made = b.add(Node(op, node.name, [*inputs, *outer], node.attrs, results))
    made.bodies, made.device, made.stateful = graphs, node.device, stateful
    if outer and (key := next((k for k in ("T", "Tin") if k in node.attrs), None)):
        made.set(**{key: [*map(tf.as_dtype, node.attr(key)), *types]})
    loosen(made, gives)
    if loops and communicates(made):
        made.set(parallel_iterations=1)  # one turn's collectives come before the next turn's
    return made
