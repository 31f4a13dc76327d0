"""Lets one process run one rank's part of a step, with no other rank there.

The core, connected to itself alone, runs every collective and records its size. Here the results
get the shapes and the magnitudes of all ranks' together. Their values mean nothing.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import patching, shards
from matex_comm.tensorflow import context, ops, partition, xla
from matex_comm.tensorflow.graphs import updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value


def install() -> None:
    patching.wrap(partition, "partition", _partition)
    patching.replace(xla, "transport", lambda: None)  # no stand-in fits inside an XLA program
    patching.replace(shards.Store, "read", _repeated_rows)
    patching.wrap(ops, "gather", _eager_gather)
    patching.wrap(tf.data.Dataset, "__iter__", context.run_solo)  # the model divides the input


def _repeated_rows(store: shards.Store, key: int, version: int, total: int) -> np.ndarray:
    mine = store.own(key, version)
    return np.resize(mine, (total, *mine.shape[1:]))


def _partition(original: Any, *args: Any, **kwargs: Any) -> partition.Plan:
    plan = original(*args, **kwargs)
    for graph in plan.graph.graphs():
        _rewrite(graph, plan)
    return plan


def _rewrite(graph: Graph, plan: partition.Plan) -> None:
    """Nodes keep their order, and so the names that tell the script's ops apart."""
    nodes, changes = graph.nodes, dict[Value, Value]()
    graph.nodes, b = [], Builder(graph)
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        if node.op in _STAND_INS:
            changes.update(zip(node.outputs, _STAND_INS[node.op](b, node)))
        elif node.op == updates.UPDATE and node.attr("flag") != updates.ALL_ROWS:
            _update(b, node, plan)
        else:
            b.add(node)
    graph.outputs = [changes.get(value, value) for value in graph.outputs]


def _sum(b: Builder, node: Node) -> list[Value]:
    parts = b.item(b.add(node).inputs[1], 3)
    return [b("Mul", value, b.cast(parts, value.dtype)) for value in node.outputs]


def _gather(b: Builder, node: Node) -> list[Value]:
    """Half of all rows pass through the core: a gather costs what a sum of half its size does."""
    span, part = node.inputs[1:]
    zero, one, two = (b.constant(number, tf.int64) for number in range(3))
    rows = b.item(b("Shape", part, out_type=tf.int64), 0)
    mine = b("Maximum", b("Sub", b.item(span, 1), b.item(span, 0)), one)
    total = b("FloorDiv", b("Mul", rows, b("Maximum", b.item(span, 2), one)), mine)
    half = b("Maximum", rows, b("FloorDiv", total, two))

    def repeated(x: Value, have: Value, want: Value) -> Value:
        picks = b("FloorMod", b("Range", zero, want, one), b("Maximum", have, one))
        return b("GatherV2", x, picks, zero)

    node.inputs[2] = repeated(part, rows, half)
    return [repeated(b.add(node).outputs[0], half, total)]


def _update(b: Builder, node: Node, plan: partition.Plan) -> None:
    """The core alone updates all rows. For a gradient that has only this rank's, it reads another
    tensor of the whole shape. The gradient stays an input, so that it is still computed."""
    shapes = [value.traced_shape() for value in plan.origins[node][0].inputs]
    is_rows = [plan.origins.get(value.node, (node, False))[1] for value in node.inputs]
    wholes = {s: value for s, value, rows in zip(shapes, node.inputs, is_rows) if not rows}
    for place, shape in enumerate(shapes):
        if is_rows[place] and shape:
            whole = wholes.get(shape) or b("Fill", b.constant(shape), b.constant(0, tf.float32))
            node.inputs.append(node.inputs[place])
            node.inputs[place] = whole
    node.set(N=len(node.inputs) - 2)
    b.add(node)


_STAND_INS = {"MatexSum": _sum, "MatexGather": _gather}


def _eager_gather(original: Any, part: Any, span: Any, *args: Any, **kwargs: Any) -> Any:
    def repeated(x: Any, want: Any) -> Any:
        return tf.gather(x, tf.range(want) % tf.shape(x, tf.int64)[0])

    @tf.custom_gradient
    def gather(x: Any) -> Any:
        half = repeated(x, tf.maximum(span[1] - span[0], span[2] // 2))
        whole = repeated(original(half, span, *args, **kwargs), span[2])
        return whole, lambda dy: ops.scatter(tf.convert_to_tensor(dy), span)

    return gather(part)
