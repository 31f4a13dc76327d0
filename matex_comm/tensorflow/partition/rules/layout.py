"""Ops that rearrange, repeat, stack or unstack tensors."""

import functools
from typing import Any

from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.facts import Fact
from matex_comm.tensorflow.partition.rules.base import (
    Op,
    Rule,
    Unknown,
    every,
    normal,
    rule,
)


def reshaped(op: Op) -> list[Any]:
    sizes = op.sizes(1)
    others = [size for size in sizes if size != -1]
    if len(others) == len(sizes) - 1 and None not in others and op.facts[0].shape is not None:
        sizes[sizes.index(-1)] = dims.quotient(dims.product(op.shape(0)), dims.product(others))
    return [None if size == -1 else size for size in sizes]


def _starts(shape: list[Any]) -> list[Any]:
    """Label each axis by the number of elements outside it. Two axes with the same number begin
    at the same places in memory, so a cut of one is a cut of the other."""
    labels: list[Any] = []
    for axis, dim in enumerate(shape):
        known = None not in shape[: axis + 1] and 0 not in shape and dim != 1
        labels.append(dims.product(shape[:axis]) if known else None)
    return labels


@rule("Reshape")
def _reshape(op: Op) -> Rule:
    shape = reshaped(op)
    if op.facts[0].shape is None:
        return Rule(shapes=[shape])
    if None not in shape:
        dims.assume_equal(dims.product(op.shape(0)), dims.product(shape))
    source = [dims.resolve(dim) for dim in op.shape(0)]
    shape = [None if dim is None else dims.resolve(dim) for dim in shape]
    before, after = _starts(source), _starts(shape)
    inputs = [label if label in after else None for label in before]
    outputs = [label if label in before else None for label in after]
    return Rule([inputs], [outputs], [shape], {1: outputs}, regroups=True)


@rule("ExpandDims")
def _expand(op: Op) -> Rule:
    axes, shape = every(op.rank(0)), op.shape(0)
    at = op.axis(1, len(axes) + 1)
    return Rule([axes], [[*axes[:at], None, *axes[at:]]], [[*shape[:at], 1, *shape[at:]]])


@rule("Squeeze")
def _squeeze(op: Op) -> Rule:
    shape = op.shape(0)
    gone = [normal(axis, len(shape)) for axis in op.attr("squeeze_dims")]
    if not gone:  # all that are 1, which a rank's one row must not be taken for
        gone = [axis for axis, dim in enumerate(shape) if dim == 1]
        traced = op.node.inputs[0].traced_shape()
        if not gone or traced is None or None in traced:
            raise Unknown
    kept = [axis for axis in range(len(shape)) if axis not in gone]
    return Rule([every(len(shape), gone)], [kept], write=lambda s: s.copy(squeeze_dims=gone))


@rule("Transpose ConjugateTranspose")
def _transpose(op: Op) -> Rule:
    order = op.axes(1, op.rank(0))
    if sorted(order) != list(range(op.rank(0))):
        raise Unknown
    return Rule([every(len(order))], [order])


@rule("Fill")
def _fill(op: Op) -> Rule:
    sizes = op.sizes(0)
    return Rule([], [every(len(sizes))], [sizes], {0: every(len(sizes))})


@rule("BroadcastTo")
def _broadcast_to(op: Op) -> Rule:
    sizes, shape = op.sizes(1), op.shape(0)
    if len(shape) > len(sizes):
        raise Unknown
    axes = every(len(sizes))
    source = [
        None if dim == 1 else axis for dim, axis in zip(shape, axes[len(axes) - len(shape) :])
    ]
    for dim, axis in zip(shape, source):  # it may be 1 when the graph runs
        if axis is not None and sizes[axis] is None and not isinstance(dim, int):
            return Rule(shapes=[sizes])
    return Rule([source], [axes], [sizes], {1: axes})


@rule("Tile")
def _tile(op: Op) -> Rule:
    shape, times = op.shape(0), op.sizes(1)
    kept = [axis if count == 1 else None for axis, count in enumerate(times)]
    new = [
        axis if dim == 1 and count != 1 else None
        for axis, (dim, count) in enumerate(zip(shape, times))
    ]
    sizes = [None if count is None else dims.product([d, count]) for d, count in zip(shape, times)]
    output = [a if a is not None else b for a, b in zip(kept, new)]
    return Rule([kept], [output], [sizes], {1: new})


@rule("Pack")
def _pack(op: Op) -> Rule:
    axes, count = every(op.rank(0)), len(op.shapes())
    at = normal(op.attr("axis"), len(axes) + 1)
    sizes = [count if axis == at else None for axis in range(len(axes) + 1)]
    return Rule([axes] * count, [[*axes[:at], None, *axes[at:]]], [sizes])


@rule("Unpack")
def _unpack(op: Op) -> Rule:
    at = normal(op.attr("axis"), op.rank(0))
    kept = [axis for axis in range(op.rank(0)) if axis != at]
    return Rule([every(op.rank(0), [at])], [kept] * op.attr("num"))


@rule("Switch")
def _switch(op: Op) -> Rule:
    """TF 1's branches run whole, but the rows that pass through them stay known."""
    return Rule(shapes=[op.shape(0)] * 2)


@rule("Merge")
def _merge(op: Op) -> Rule:
    return Rule(shapes=[functools.reduce(Fact.meet, op.facts).shape, []])
