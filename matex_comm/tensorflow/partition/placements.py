"""Where a tensor's values lie among the ranks."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matex_comm.tensorflow.partition.dims import Dim, Scope


class Span(NamedTuple):
    """`total` rows, which the ranks share out in order.

    With fewer rows than ranks, or when a guard fails, the span is off: every rank has all the rows,
    and each placement on it means the whole tensor.
    """

    total: Dim
    home: Scope


@dataclass(frozen=True)
class Whole:
    """Every rank has all of it."""


@dataclass(frozen=True)
class Split:
    """Each rank has its rows. The axis is as long as the span, or a multiple: a row is then that
    many consecutive positions."""

    axis: int
    span: Span


@dataclass(frozen=True)
class Partial:
    """The ranks' values add up to it. For a float16 they are float32, as a part may overflow where
    the sum does not."""

    span: Span


Placement = Whole | Split | Partial
WHOLE = Whole()


def wholes(values: Sized) -> list[Placement]:
    return [WHOLE] * len(values)


@dataclass
class Step:
    """How one op runs: the placement of each input and output. An input wanted as None is taken
    as it lies."""

    wants: list[Placement | None]
    gives: list[Placement]
    span: Span | None = None  # set where the op's work is divided, along this label of its rule
    label: Any = None
    body_outputs: list[list[Placement]] = field(default_factory=list)
