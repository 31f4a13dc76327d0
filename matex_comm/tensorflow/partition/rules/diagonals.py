"""Main diagonals, as in the labels and the positives of a loss over all pairs of a batch.

In a rank's rows of a square matrix, the main diagonal is the one that begins at its first row.
"""

from typing import Any

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, every, rule

_ROW = "row"


def _labels(op: Op, offset: int) -> tuple[list[Any], str | None]:
    """Of the first input's batch axes, and of its rows. Input `offset` names the diagonals."""
    shape = op.shape(0)
    if op.ints(offset) != [0] or len(shape) < 2:
        raise Unknown
    return every(len(shape) - 2), _ROW if shape[-2] == shape[-1] else None


def _rows(site: Site, axis: int, name: str) -> Value:
    """One of the span's scalars, in rows of the first input, which lie on this axis. Those that
    are 0 while the span is off are right whatever its length is then."""
    return site.b("Mul", site.b("Div", _length(site, axis), site.scalar("mine")), site.scalar(name))


def _length(site: Site, axis: int) -> Value:
    return site.b.item(site.b("Shape", site.inputs[0]), axis)


@rule("MatrixDiagPartV3")
def _take(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if site.label != _ROW:
            return site.copy()
        matrix, _, padding = site.inputs
        return site.copy([matrix, _rows(site, len(batch), "start"), padding])

    batch, row = _labels(op, 1)
    return Rule([[*batch, row, None]], [[*batch, row]], write=write)


@rule("MatrixSetDiagV3")
def _set(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if site.label != _ROW:
            return site.copy()
        return site.copy([*site.inputs[:2], _rows(site, len(batch), "start")])

    batch, row = _labels(op, 2)
    axes = [*batch, row, None]
    return Rule([axes, [*batch, row]], [axes], [op.shape(0)], write=write)


@rule("MatrixDiagV3")
def _make(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if site.label != _ROW:
            return site.copy()
        diagonal, *_, padding = site.inputs
        start, others = (_rows(site, len(batch), name) for name in ("start", "others"))
        mine = _length(site, len(batch))
        return site.copy([diagonal, start, mine, site.b("AddV2", mine, others), padding])

    shape = op.shape(0)
    if [op.ints(index) for index in (1, 2, 3)] != [[0], [-1], [-1]] or not shape:
        raise Unknown
    batch = every(len(shape) - 1)
    return Rule([[*batch, _ROW]], [[*batch, _ROW, None]], [[*shape, shape[-1]]], write=write)
