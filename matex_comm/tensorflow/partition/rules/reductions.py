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


def _weigh(site: Site, mean: Value) -> Value:
    """A mean over this rank's rows, as its part of the mean over all."""
    assert site.rows is not None
    return site.b("Mul", mean, site.rows.fraction(site.b, mean.dtype))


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
        return [_weigh(site, y) if site.label in axes else y for y in both]

    if op.facts[0].shape is None:
        axes: list[int] = []
        return Rule(write=write)
    axes = op.axes(1, op.rank(0))
    one = _reduce(op, axes, keep=True, cuttable=True)
    return Rule(one.inputs, [*one.outputs] * 2, [*one.shapes] * 2, write=write)


@rule("Max Min All Any Prod")
def _associative(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if site.rows is None or site.label not in axes:
            return site.copy()
        b, first = site.b, site.b.constant(0, site.inputs[1].dtype)
        parts = site.rows.gather(b("ExpandDims", site.copy()[0], first), b)
        return site.copy([parts, first], keep_dims=False)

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


@rule("UnsortedSegmentSum")
def _segments(op: Op) -> Rule:
    data, ids = op.rank(0), op.rank(1)
    sizes = [*op.sizes(2), *op.shape(0)[ids:]]
    return Rule([every(data), every(ids)], [[None, *range(ids, data)]], [sizes])


@rule("SegmentSum SegmentMean")
def _sorted_segments(op: Op) -> Rule:
    """The last id sets the result's length, so each rank pads its sums to the last rank's."""

    def write(site: Site) -> list[Value]:
        if site.rows is None or site.label != 0:
            return site.copy()
        b, rows, (data, ids), zero = site.b, site.rows, site.inputs, site.b.constant(0)

        def gathered(value: Value) -> Value:
            return rows.gather(b("ExpandDims", value, zero), b)

        def padded(sums: Value, rank: int) -> Value:
            lacking = b("Sub", count, b.item(b("Shape", sums), 0))
            return b("Pad", sums, b("Mul", lacking, b.constant([[0, 1]] + [[0, 0]] * (rank - 1))))

        one = b.constant([1])
        first = b("StridedSlice", ids, one, one, one, begin_mask=1)
        last = b("StridedSlice", ids, b.constant([-1]), one, one, end_mask=1)
        ends = b("Reshape", gathered(b("ConcatV2", [first, last], zero)), b.constant([-1]))
        # This also raises the op's own error if the ids fall between two ranks.
        count = b("Size", b("SegmentSum", b("ZerosLike", ends), ends))
        sums = padded(b("SegmentSum", data, ids), rank)
        if op.type == "SegmentSum":
            return [sums]
        members = b("Sum", gathered(padded(b("SegmentSum", b("OnesLike", ids), ids), 1)), zero)
        members = b("Maximum", members, b.constant(1, members.dtype))
        members = b("Reshape", members, b.constant([-1] + [1] * (rank - 1)))
        return [b("RealDiv", sums, b.cast(members, sums.dtype))]

    rank = op.rank(0)
    if not op.node.outputs[0].dtype.is_floating or op.rank(1) != 1:
        raise Unknown
    return Rule([every(rank), [0]], [every(rank, [0])], write=write)


@rule("DenseBincount")
def _bin_count(op: Op) -> Rule:
    """Each row of a matrix is counted apart, as for Keras's one-hot and multi-hot encodings."""
    if op.rank(0) != 2:
        raise Unknown
    weights = leading(2) if op.shape(2) != (0,) else []
    return Rule([leading(2), [], weights], [leading(2)], [[op.shape(0)[0], *op.sizes(1)]])
