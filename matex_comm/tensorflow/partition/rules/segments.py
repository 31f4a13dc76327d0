"""Reductions by an id for each row: a graph's messages, or an embedding's gradient."""

from typing import Any

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, every, rule
from matex_comm.tensorflow.partition.rules.indexing import TABLE, own_ids


def _unsorted(op: Op, segments: Any) -> Rule:
    data, ids = op.rank(0), op.rank(1)
    sizes = [*op.sizes(2), *op.shape(0)[ids:]]
    return Rule([every(data), every(ids)], [[segments, *range(ids, data)]], [sizes])


@rule("UnsortedSegmentSum")
def _sum(op: Op) -> Rule:
    """By its edges, or by the rows of the table that it adds to."""

    def write(site: Site) -> list[Value]:
        if not (rows := site.along(TABLE)):
            return site.copy()
        b, (data, ids, count) = site.b, site.inputs
        dropped = b.constant(-1, ids.dtype)
        # The op itself, on one number for each id, refuses an id that is too large.
        check = b("UnsortedSegmentSum", b("ZerosLike", ids), ids, count)
        check.node.name = site.node.name
        check.node.control.append(b("Identity", data).node)  # the lookup's own error comes first
        ids = b("AddV2", ids, b("Sum", check, b.constant(0)))
        own, inside, mine = own_ids(site, rows, ids, count)
        return site.copy([data, b("SelectV2", inside, own, dropped), b.cast(mine, count.dtype)])

    is_table = op.node.inputs[1].dtype in (tf.int32, tf.int64)
    made = _unsorted(op, TABLE if is_table else None)
    made.write, made.ordered = write, [TABLE]
    return made


@rule("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def _associative(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        b, [result], zero = site.b, site.copy(), site.b.constant(0)
        for rows in site.cuts:
            if rows.label in made.combined:  # as one more segment, so that a NaN counts as it did
                parts = rows.gather(result, len(made.outputs[0] or ()))
                ids = b("Fill", b("Slice", b("Shape", parts), *map(b.constant, ([0], [1]))), zero)
                result = b("Squeeze", b(op.type, parts, ids, b.constant(1)), squeeze_dims=[0])
        return [result]

    made = _unsorted(op, None)
    made.write, made.combined = write, range(op.rank(1))
    return made


@rule("ScatterNd")
def _scatter(op: Op) -> Rule:
    picks, sizes, dtype = every(op.rank(0) - 1), op.sizes(2), op.node.outputs[0].dtype
    if not dtype.is_floating or not picks or op.rank(1) < len(picks):
        raise Unknown
    rest = [None] * (op.rank(1) - len(picks))
    return Rule([[*picks, None], [*picks, *rest]], [[None] * len(sizes)], [sizes])


@rule("SegmentSum SegmentMean SegmentMax SegmentMin")
def _sorted_segments(op: Op) -> Rule:
    """The last id sets the result's length, so each rank pads its sums to the last rank's."""

    def write(site: Site) -> list[Value]:
        if not (rows := site.along(0)):
            return site.copy()
        b, (data, ids), zero = site.b, site.inputs, site.b.constant(0)

        def gathered(vector: Value) -> Value:
            return rows.gather(vector, 1)

        def padded(sums: Value, rank: int) -> Value:
            lacking = b("Sub", count, b.item(b("Shape", sums), 0))
            return b("Pad", sums, b("Mul", lacking, b.constant([[0, 1]] + [[0, 0]] * (rank - 1))))

        one = b.constant([1])
        first = b("StridedSlice", ids, one, one, one, begin_mask=1)
        last = b("StridedSlice", ids, b.constant([-1]), one, one, end_mask=1)
        ends = b("Reshape", gathered(b("ConcatV2", [first, last], zero)), b.constant([-1]))
        # This also raises the op's own error if the ids fall between two ranks.
        count = b("Size", b("SegmentSum", b("ZerosLike", ends), ends))
        if op.type == "SegmentSum":
            return [padded(site.copy()[0], rank)]
        members = b("Sum", gathered(padded(b("SegmentSum", b("OnesLike", ids), ids), 1)), zero)
        members = b("Reshape", members, b.constant([-1] + [1] * (rank - 1)))
        if op.type == "SegmentMean":
            members = b("Maximum", members, b.constant(1, members.dtype))
            sums = padded(b("SegmentSum", data, ids), rank)
            return [b("RealDiv", sums, b.cast(members, sums.dtype))]
        # The op again, on all ranks' results. Each stands for its rank's rows, if it has any.
        has = b(
            "Greater", padded(b("SegmentSum", b("OnesLike", ids), ids), 1), b.constant(0, ids.dtype)
        )
        segment, part = b.node(
            "Unpack", b("Where", b("Transpose", gathered(has), b.constant([1, 0]))), num=2, axis=1
        ).outputs
        parts = rows.gather(padded(site.copy()[0], rank), rank)
        found = b("GatherNd", parts, b("Pack", [part, segment], axis=1))
        return site.copy([found, b.cast(segment, ids.dtype)])

    rank = op.rank(0)
    if not op.node.outputs[0].dtype.is_floating or op.rank(1) != 1:
        raise Unknown
    combined = [0] * (op.type in ("SegmentMax", "SegmentMin"))
    return Rule([every(rank), [0]], [every(rank, [0])], write=write, ordered=[0], combined=combined)
