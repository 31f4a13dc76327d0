"""Where a tensor's values lie among the ranks.

The ranks form a mesh of one or two axes. A tensor has a placement for each: its layout.
"""

from collections.abc import Hashable, Sized
from dataclasses import dataclass, field
from typing import NamedTuple

from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim, Scope


class MeshAxis(NamedTuple):
    """One axis of the mesh, as this rank sees it."""

    size: int
    place: int  # of this rank
    group: int = 0  # its place along the other axis
    cores: tuple[int, ...] = ()  # by place, where they differ


class Span(NamedTuple):
    """`total` rows, which the ranks along a mesh axis share out in order.

    With fewer rows than ranks, several ranks hold each row as replicas. With one row, or when a
    guard fails, the span is off: every rank has all the rows, and each placement on it means the
    whole tensor.
    """

    total: Dim
    home: Scope
    of_weights: bool = False  # such rows are shared evenly, though the ranks' cores differ


@dataclass(frozen=True)
class Whole:
    """Every rank has all of it."""


@dataclass(frozen=True)
class Split:
    """Each rank has its rows. The axis holds `outer` runs of the span's rows, as a flattened batch
    holds the lines of each image. A row may be several consecutive positions."""

    axis: int
    span: Span
    outer: Dim = 1


@dataclass(frozen=True)
class Partial:
    """The ranks' values add up to it, replicas aside. For a float16 they are float32, as a part
    may overflow where the sum does not."""

    span: Span


Placement = Whole | Split | Partial
Layout = tuple[Placement, ...]
WHOLE = Whole()


def wholes(values: Sized) -> list[Placement]:
    return [WHOLE] * len(values)


def lies_within(inner: Split, outer: Split) -> bool:
    """Whether each row of the one holds all the rows of the other."""
    rows = dims.product([outer.outer, outer.span.total])
    return inner.axis == outer.axis and dims.quotient(inner.outer, rows) is not None


def can_combine(a: Placement | None, b: Placement | None) -> bool:
    """Whether two mesh axes can give one tensor these placements."""
    if not (isinstance(a, Split) and isinstance(b, Split)) or a.axis != b.axis:
        return True
    return lies_within(a, b) or lies_within(b, a)


@dataclass
class Step:
    """How one op runs along a mesh axis: the placement of each input and output. An input wanted
    as None is taken as it lies."""

    wants: list[Placement | None]
    gives: list[Placement]
    span: Span | None = None  # set where the op's work is divided, along this label of its rule
    label: Hashable = None
    sizes: dict[int, int] = field(default_factory=dict)  # inputs that hold lengths: which is cut
    body_outputs: list[list[Placement]] = field(default_factory=list)


def splits_of(layout: Layout) -> list[tuple[int, Split]]:
    """Each with its mesh axis."""
    return [(k, placement) for k, placement in enumerate(layout) if isinstance(placement, Split)]
