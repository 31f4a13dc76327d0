"""Ops that reduce some axes. A sum over a cut axis leaves each rank a partial sum."""

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.graphs.lowering import MOMENTS
from matex_comm.tensorflow.partition.facts import Broadcast
from matex_comm.tensorflow.partition.rules.base import (
    Op,
    Rule,
    Site,
    Unknown,
    every,
    leading,
    normal,
    rule,
)


def _reduce(op: Op, axes: list[int], keep: bool, cuttable: bool) -> Rule:
    shape = op.shape(0)
    kept = [axis for axis in range(len(shape)) if keep or axis not in axes]
    return Rule(
        [every(len(shape), [] if cuttable else axes)],
        [[None if axis in axes else axis for axis in kept]],
        [[1 if axis in axes else shape[axis] for axis in kept]],
    )


@rule("Sum")
def _sum(op: Op) -> Rule:
    axes, keep = op.facts[1].value, op.attr("keep_dims")
    if not isinstance(axes, Broadcast):
        return _reduce(op, op.axes(1, op.rank(0)), keep, cuttable=True)
    if not keep:
        raise Unknown
    rank, unsure = op.rank(0), list(axes.possible)
    sizes = [
        1 if a in axes.certain else None if a in unsure else op.shape(0)[a] for a in range(rank)
    ]
    return Rule([every(rank, unsure)], [every(rank, [*unsure, *axes.certain])], [sizes])


def _weigh(site: Site, axes: list[int], mean: Value) -> Value:
    """A mean over this rank's rows, as its part of the mean over all."""
    for rows in site.cuts:
        if rows.label in axes:
            mean = site.b("Mul", mean, rows.fraction(mean.dtype))
    return mean


@rule(MOMENTS)
def _moments(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        b, (x, where) = site.b, site.inputs
        mean = b("Mean", x, where, keep_dims=True)

        def average(value: Value) -> Value:
            return b.cast(b("Mean", value, where, keep_dims=True), tf.float64)

        if op.attr("corrects"):
            deviations = b("Sub", x, mean)
            residue = average(deviations)
            variance = b("Sub", average(b("Square", deviations)), b("Square", residue))
            residue = b("SelectV2", b("IsFinite", mean), residue, b.constant(0, tf.float64))
            mean = b("AddV2", b.cast(mean, tf.float64), residue)
        else:
            mean, variance = b.cast(mean, tf.float64), average(b("SquaredDifference", x, mean))
        both = [mean, b("AddV2", variance, b("Square", mean))]
        return [_weigh(site, axes, y) for y in both]

    if op.facts[0].shape is None:
        axes: list[int] = []
        return Rule(write=write)
    axes = op.axes(1, op.rank(0))
    one = _reduce(op, axes, keep=True, cuttable=True)
    return Rule(one.inputs, [*one.outputs] * 2, [*one.shapes] * 2, write=write)


@rule("Max Min All Any Prod")
def _associative(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        [result], first = site.copy(), site.b.constant(0, site.inputs[1].dtype)
        for rows in site.cuts:
            if rows.label in axes:
                parts = rows.gather(result, len(made.outputs[0] or ()))
                [result] = site.copy([parts, first], keep_dims=False)
        return [result]

    axes = op.axes(1, op.rank(0))
    made = _reduce(op, axes, op.attr("keep_dims"), cuttable=True)
    made.write, made.combined = write, axes
    return made


@rule("ArgMax ArgMin EuclideanNorm Mean")
def _other(op: Op) -> Rule:
    return _reduce(op, op.axes(1, op.rank(0)), op.attr("keep_dims", False), cuttable=False)


@rule("L2Loss")
def _l2(op: Op) -> Rule:
    return Rule([every(op.rank(0))], [[]])


@rule("BiasAddGrad")
def _bias_gradient(op: Op) -> Rule:
    channel = normal(1 if op.attr("data_format") == "NCHW" else -1, op.rank(0))
    return Rule([every(op.rank(0))], [[channel]])


@rule("TopKV2")
def _top(op: Op) -> Rule:
    labels = every(op.rank(0), [op.rank(0) - 1])
    return Rule([labels], [labels] * 2, [[*op.shape(0)[:-1], *op.sizes(1)]] * 2)


@rule("InTopKV2")
def _in_top(op: Op) -> Rule:
    return Rule([leading(2), leading(1)], [leading(1)])


@rule("DenseBincount")
def _bin_count(op: Op) -> Rule:
    """Each row of a matrix is counted apart, as for Keras's one-hot and multi-hot encodings."""
    if op.rank(0) != 2:
        raise Unknown
    weights = leading(2) if op.shape(2) != (0,) else []
    return Rule([leading(2), [], weights], [leading(2)], [[op.shape(0)[0], *op.sizes(1)]])
