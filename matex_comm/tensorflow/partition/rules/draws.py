"""Random numbers. A rank's rows get the very numbers that they get in the serial run.

Each value of Philox's counter gives 128 bits, so a rank can begin anywhere. Where an inner axis is
cut, its part lies in several runs, and it draws one after another.
"""

import functools
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Value
from matex_comm.tensorflow.graphs.streams import advance
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, rule

_PHILOX = ([1], [3])  # by name, or as the choice that TensorFlow's own kernels make
_SHORTEST_RUN = 1 << 13  # elements, over all ranks: a turn of the loop costs as much as these


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _stateless(op: Op) -> Rule:
    sizes, group = op.sizes(0), 2 if op.node.outputs[0].dtype == tf.float64 else 4
    if not (op.sizes(3) in _PHILOX and op.facts[2].shape == (2,)):
        return Rule(shapes=[sizes])

    def can_cut(axis: int) -> bool:
        row, run = ([n for n in sizes[a:] if n is not None] for a in (axis + 1, axis))
        is_long = axis == 0 or dims.estimate(run) >= _SHORTEST_RUN
        return is_long and dims.factor_of(dims.product(row)) % group == 0

    def write(site: Site) -> list[Value]:
        return [_draw(site, len(sizes), group)] if site.cuts else site.copy()

    axes = [axis if can_cut(axis) else None for axis in range(len(sizes))]
    return Rule([], [axes], [sizes], {0: axes}, write=write, ordered=axes)


def _draw(site: Site, rank: int, group: int) -> Value:
    b, (shape, key, counter, algorithm) = site.b, site.inputs
    zero, local, cuts = b.constant(0), b.cast(shape, tf.int64), list[Any](site.cuts)
    starts, others = (
        b("AddN", [rows.positions(local, rows.label, rank, name) for rows in cuts])
        for name in ("start", "others")
    )
    strides = b("Cumprod", b("AddV2", local, others), zero, exclusive=True, reverse=True)
    offsets, per_step = b("Sum", b("Mul", starts, strides), zero), b.constant(group, tf.int64)
    if not (depth := max(rows.label for rows in cuts)):
        steps = b("Div", offsets, per_step)
        return site.copy([shape, key, advance(b, counter, steps), algorithm])[0]

    # While the spans are off, all is one run, whatever the lengths are.
    on = functools.reduce(lambda x, y: b("Maximum", x, y), (rows.scalar("on") for rows in cuts))
    none, one = b.constant(0, tf.int64), b.constant(1, tf.int64)
    for axis in range(depth):
        count = b("Maximum", b("Mul", b.item(local, axis), b.cast(on, tf.int64)), one)
        along = b("Mul", b("Range", none, count, one), b.item(strides, axis))
        offsets = b("AddV2", b("ExpandDims", offsets, b.constant(-1)), along)
    steps = b("Div", b("Reshape", offsets, b.constant([-1])), per_step)
    run = b("Pack", [b("Div", b("Prod", local, zero), b("Size", steps, out_type=tf.int64))])
    return b("Reshape", _runs(site, steps, b.cast(run, shape.dtype)), shape)


def _runs(site: Site, steps: Value, shape: Value) -> Value:
    """A draw of this shape from each of these places in the stream."""
    b, dtype = site.b, site.node.outputs[0].dtype
    drawn = b("TensorListReserve", shape, b("Size", steps), element_dtype=dtype)
    inputs = [b.constant(0), drawn, steps, shape, *site.inputs[1:]]
    graphs = [
        Graph([ir.argument(f"input_{i}", value.dtype) for i, value in enumerate(inputs)])
        for _ in range(2)
    ]
    (condition, body), inner = graphs, Builder(graphs[0])
    turn, _, places, *_ = (arg.outputs[0] for arg in condition.args)
    condition.outputs = [inner("Less", turn, inner("Size", places))]

    inner, (turn, items, *fixed) = Builder(body), (arg.outputs[0] for arg in body.args)
    places, run, key, counter, algorithm = fixed
    counter = advance(inner, counter, inner("GatherV2", places, turn, inner.constant(0)))
    [item] = inner.copy(site.node, [run, key, counter, algorithm]).outputs
    later = inner("AddV2", turn, inner.constant(1))
    body.outputs = [later, inner("TensorListSetItem", items, turn, item), *fixed]
    loop = b.node("StatelessWhile", inputs, parallel_iterations=1)
    loop.bodies = graphs
    return b("TensorListStack", loop.outputs[1], b.cast(shape, tf.int32), element_dtype=dtype)


@rule(
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniform
    StatelessRandomNormal StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2
    StatelessTruncatedNormalV2"""
)
def _drawn_whole(op: Op) -> Rule:
    return Rule(shapes=[op.sizes(0)])


@rule("RandomShuffle")
def _shuffle(op: Op) -> Rule:
    return Rule(shapes=[op.shape(0)])
