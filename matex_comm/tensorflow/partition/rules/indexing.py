"""Ops that pick elements out by position."""

import tensorflow as tf

from matex_comm.tensorflow.graphs import reading
from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import (
    Op,
    Rows,
    Rule,
    Site,
    Unknown,
    every,
    normal,
    rule,
)

TABLE = "table"  # labels the rows from which ids pick


def own_ids(site: Site, rows: Rows, ids: Value, length: Value) -> tuple[Value, Value, Value]:
    """The ids as counted in this rank's rows of a table, which lie there, and how many rows."""
    b, length = site.b, site.b.cast(length, ids.dtype)
    total, start, others = (b.cast(rows.scalar(n), ids.dtype) for n in ("total", "start", "others"))
    each = b("Div", length, total)
    own, mine = b("Sub", ids, b("Mul", each, start)), b("Sub", length, b("Mul", each, others))
    is_past = b("GreaterEqual", own, b.constant(0, ids.dtype))
    return own, b("LogicalAnd", is_past, b("Less", own, mine)), mine


@rule("GatherV2")
def _gather(op: Op) -> Rule:
    """Where a table is cut by its rows, each rank gives those that it has, and zeros."""

    def write(site: Site) -> list[Value]:
        if not (rows := site.along(TABLE)):
            return site.copy()
        b, (table, ids, axis) = site.b, site.inputs
        zero, one = b.constant(0, ids.dtype), b.constant(1, ids.dtype)
        shape = b("Shape", table)
        length = b.item(b("AddV2", shape, rows.positions(shape, 0, len(source), "others")), 0)
        # The op itself looks the ids up, so one out of range does what it does on this device.
        numbers = b("Range", one, b("AddV2", b.cast(length, ids.dtype), one), one)
        lookup = b("GatherV2", numbers, ids, b.constant(0))
        lookup.node.name, lookup.node.device = site.node.name, site.node.device
        own, inside, _ = own_ids(site, rows, b("Sub", lookup, one), length)
        [picked] = site.copy([table, b("SelectV2", inside, own, zero), axis])
        for _ in source[1:]:
            inside = b("ExpandDims", inside, b.constant(-1))
        return [b("SelectV2", inside, picked, b.constant(-0.0, picked.dtype))]

    (source, indices), at = op.shapes(2), op.axis(2, op.rank(0))
    shared = op.attr("batch_dims", 0)
    shared += len(indices) * (shared < 0)
    if not 0 <= shared <= min(at, len(indices)):
        raise Unknown
    picks = [*range(shared), *(("index", axis) for axis in range(shared, len(indices)))]
    output = [*range(at), *picks[shared:], *range(at + 1, len(source))]
    axes, (table, ids, _) = every(len(source), [at]), op.node.inputs
    is_table = at == 0 and table.dtype.is_floating and ids.dtype in (tf.int32, tf.int64)
    if is_table and reading.COMPILE not in op.node.attrs:
        axes[0] = TABLE
    return Rule([axes, picks], [output], write=write, ordered=[TABLE])


@rule("ResourceGather")
def _gather_from_variable(op: Op) -> Rule:
    traced = op.node.outputs[0].traced_shape()
    if op.attr("batch_dims") or traced is None or len(traced) < op.rank(1):
        raise Unknown
    picks = every(op.rank(1))
    return Rule([[], picks], [[*picks, *[None] * (len(traced) - len(picks))]])


@rule("GatherNd")
def _gather_nd(op: Op) -> Rule:
    source, indices = op.shapes()
    if not indices or not isinstance(depth := indices[-1], int):
        raise Unknown
    picks = every(len(indices) - 1)
    rest = source[depth:]
    return Rule([[], [*picks, None]], [[*picks, *[None] * len(rest)]], [[*indices[:-1], *rest]])


@rule("OneHot")
def _one_hot(op: Op) -> Rule:
    axes, shape = every(op.rank(0)), op.shape(0)
    at = normal(op.attr("axis"), len(axes) + 1)
    return Rule(
        [axes], [[*axes[:at], None, *axes[at:]]], [[*shape[:at], *op.sizes(1), *shape[at:]]]
    )


@rule("Range")
def _range(op: Op) -> Rule:
    start, limit, step = (op.sizes(index) for index in range(3))
    if (start, step) != ([0], [1]) or limit[0] is None or dims.factor_of(limit[0]) < 0:
        raise Unknown
    return Rule(shapes=[limit])
