"""Where a step's time goes, in the script's own terms."""

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
OPTIMIZER = "the optimizer"  # the label of its ops, fused or not


class Kind(enum.Enum):
    DIVIDED = enum.auto()  # among all ranks
    LOADING = enum.auto()  # input that is divided likewise
    UPDATE = enum.auto()  # divided among the ranks of each host
    WHOLE = enum.auto()  # an op of a graph
    FEW_ROWS = enum.auto()  # work that several ranks repeat, as there was too little to cut
    INPUT = enum.auto()
    EAGER = enum.auto()
    PREDICT = enum.auto()  # what `predict` and `evaluate` do around their steps
    PYTHON = enum.auto()
    OVERHEAD = enum.auto()  # of starting steps and ops, whatever their size
    WAIT = enum.auto()  # in collectives
    SLOW_RANK = enum.auto()


SHARED = (Kind.DIVIDED, Kind.LOADING, Kind.UPDATE)


class Place(NamedTuple):
    label: str  # a layer, an op, or some other part of a step
    line: str  # of the script, as "train.py:12"


class Cost(NamedTuple):
    kind: Kind
    place: Place
    seconds: float  # in each step


def totals(costs: Iterable[Cost], key: Callable[[Cost], K]) -> dict[K, float]:
    """The seconds for each key, largest first."""
    sums: dict[K, float] = defaultdict(float)
    for cost in costs:
        sums[key(cost)] += cost.seconds
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f}"
