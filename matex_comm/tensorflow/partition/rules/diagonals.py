"""Main diagonals and bands, as in a loss over all pairs of a batch, or a causal mask.

In a rank's rows of a square matrix, the main diagonal is the one that begins at its first row.
"""

from typing import Any

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, every, rule

_ROW = "row"
_FAR = 1 << 30


def _labels(op: Op, offset: int) -> tuple[list[Any], str | None]:
    """Of the first input's batch axes, and of its rows. Input `offset` names the diagonals."""
    shape = op.shape(0)
    if op.ints(offset) != [0] or len(shape) < 2:
        raise Unknown
    return every(len(shape) - 2), _ROW if shape[-2] == shape[-1] else None


def _rows(site: Site, axis: int, name: str) -> Value:
    """One of the span's scalars, in rows of the first input, which lie on this axis. Those that
    are 0 while the span is off are right whatever its length is then."""
    b, rows = site.b, site.along(_ROW)
    assert rows
    return b("Mul", b("Div", _length(site, axis), rows.scalar("mine")), rows.scalar(name))


def _length(site: Site, axis: int) -> Value:
    return site.b.item(site.b("Shape", site.inputs[0]), axis)


@rule("MatrixDiagPartV3")
def _take(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not site.along(_ROW):
            return site.copy()
        matrix, _, padding = site.inputs
        return site.copy([matrix, _rows(site, len(batch), "start"), padding])

    batch, row = _labels(op, 1)
    return Rule([[*batch, row, None]], [[*batch, row]], write=write, ordered=[_ROW])


@rule("MatrixSetDiagV3")
def _set(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not site.along(_ROW):
            return site.copy()
        return site.copy([*site.inputs[:2], _rows(site, len(batch), "start")])

    batch, row = _labels(op, 2)
    axes = [*batch, row, None]
    return Rule([axes, [*batch, row]], [axes], [op.shape(0)], write=write, ordered=[_ROW])


@rule("MatrixDiagV3")
def _make(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not site.along(_ROW):
            return site.copy()
        diagonal, *_, padding = site.inputs
        start, others = (_rows(site, len(batch), name) for name in ("start", "others"))
        mine = _length(site, len(batch))
        return site.copy([diagonal, start, mine, site.b("AddV2", mine, others), padding])

    shape = op.shape(0)
    if [op.ints(index) for index in (1, 2, 3)] != [[0], [-1], [-1]] or not shape:
        raise Unknown
    batch = every(len(shape) - 1)
    return Rule(
        [[*batch, _ROW]], [[*batch, _ROW, None]], [[*shape, shape[-1]]], write=write, ordered=[_ROW]
    )


@rule("MatrixBandPart")
def _band(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not site.along(_ROW):
            return site.copy()
        b, matrix, zero, one = site.b, site.inputs[0], site.b.constant(0), site.b.constant(1)
        rows, columns = (b("Range", zero, _length(site, a), one) for a in (len(batch), rank - 1))
        rows = b("AddV2", rows, _rows(site, len(batch), "start"))
        below = b("Sub", b("ExpandDims", rows, one), columns)
        low, high = (b.constant(n) for n in (-upper if upper >= 0 else -_FAR, lower % _FAR))
        inside = b("LogicalAnd", b("GreaterEqual", below, low), b("LessEqual", below, high))
        return [b("SelectV2", inside, matrix, b.constant(0, matrix.dtype))]

    shape, rank, ([lower], [upper]) = op.shape(0), op.rank(0), (op.sizes(1), op.sizes(2))
    if rank < 2:
        raise Unknown
    batch = every(rank - 2)
    axes = [*batch, _ROW if {lower, upper} <= {-1, 0} else None, None]  # any other may be refused
    return Rule([axes], [axes], [shape], write=write, ordered=[_ROW])
