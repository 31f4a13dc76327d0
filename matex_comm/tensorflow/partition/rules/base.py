"""What a rule is. It labels the axes of an op's inputs and outputs, as an einsum does.

Cutting every input along one label cuts the outputs along it. An output that lacks the label is
then a partial sum. An axis labelled None cannot be cut, and one with a window needs a halo.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from matex_comm.tensorflow.graphs.ir import Builder, Node, Value
from matex_comm.tensorflow.graphs.numbers import Number
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim
from matex_comm.tensorflow.partition.facts import MOST_VALUES, Fact

Axes = Sequence[Hashable | None]
Sizes = Sequence[Dim | None]
Box = Mapping[int, tuple[Number, Number]]  # by axis: a start and a size


class Unknown(Exception):
    """Too little is known of an op's inputs for its rule, so it runs whole."""


class Rows(Protocol):
    """This rank's rows of a span, in the graph being written."""

    @property
    def label(self) -> Hashable:
        """Along which the op is cut."""

    def scalar(self, name: str) -> Value:
        """An int32: "on", "place", "start", "mine", "others" or "total"."""

    def fraction(self, dtype: Any) -> Value:
        """The share of all rows that these are."""

    def gather(self, value: Value, rank: int) -> Value:
        """All ranks' values, of so many axes, stacked along a new first one."""

    def positions(self, shape: Value, axis: int, rank: int, name: str) -> Value:
        """Zeros, but on the axis: the positions that `name` rows take in a part of this shape."""

    def over(self, length: int) -> "Rows":
        """Those of a span of that length."""

    def choose(self, function: Callable[[int, int], Sequence[int]]) -> list[Number]:
        """The function of this rank's start and stop, for a span of a fixed length."""

    def move(
        self, x: Value, rank: int, held: Mapping[int, Number], wanted: Box, adds: bool = False
    ) -> Value:
        """A box of the tensor of which the ranks' `x` begin at `held`; zero where none has it."""


class Site(NamedTuple):
    """An op that is being written out."""

    b: Builder
    node: Node
    inputs: list[Value]  # this rank's parts
    cuts: list[Rows]  # one for each mesh axis along which it is divided
    memo: dict[Any, Value]  # what other ops of the graph may need too

    def copy(self, inputs: Sequence[Value] | None = None, **attrs: Any) -> list[Value]:
        made = self.b.copy(self.node, self.inputs if inputs is None else inputs)
        if attrs:
            made.set(**attrs)
        return made.outputs

    def along(self, label: Hashable) -> Rows | None:
        return next((rows for rows in self.cuts if rows.label == label), None)


class Window(Protocol):
    """Axes with one label, where a position of the result reads others of the source."""

    @property
    def result(self) -> int:
        """The length over whose rows the work is divided."""


@dataclass
class Rule:
    inputs: Sequence[Axes] = ()  # any further inputs are taken whole
    outputs: Sequence[Axes | None] = ()  # None for an output that is the same on all ranks
    shapes: Sequence[Sizes | None] = ()  # of the outputs, where the labels do not tell
    sizes: dict[int, Axes] = field(default_factory=dict)  # inputs that hold a length for each label
    regroups: bool = False  # a reshape: axes are matched by where they begin in memory
    blocks: tuple[int, int] = (1, 1)  # runs of label 0's rows in the input, and in the output
    windows: Mapping[Any, Window] = field(default_factory=dict)  # by label
    arithmetic: Callable[[Any], Dim] | None = None  # multiply-adds, given the outputs' shapes
    write: Callable[[Site], list[Value]] | None = None  # where a copy of the op will not do
    combined: Sequence[Hashable] = ()  # labels whose parts `write` itself puts together
    ordered: Sequence[Hashable] = ()  # labels for which `write` needs a rank's rows in one run
    may_broadcast: bool = False  # a size that it leaves open is likely to be 1
    lengths: dict[Hashable, list[Dim]] = field(default_factory=dict)  # filled in: the usable labels


class Op:
    """What a rule may ask about an op. Each question raises `Unknown` if it has no answer."""

    def __init__(self, node: Node, facts: list[Fact]) -> None:
        self.node, self.facts, self.type, self.attr = node, facts, node.op, node.attr

    def shape(self, index: int) -> Any:
        if (shape := self.facts[index].shape) is None:
            raise Unknown
        return shape

    def shapes(self, count: int | None = None) -> list[Any]:
        return [self.shape(index) for index in range(len(self.facts))[:count]]

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def array(self, index: int) -> np.ndarray:
        """A small integer tensor's values, each a Dim or None."""
        if isinstance(value := self.facts[index].value, np.ndarray):
            return value
        count = dims.product(self.shape(index))
        if not isinstance(count, int) or count > MOST_VALUES:
            raise Unknown
        return np.full(self.shape(index), None, object)

    def sizes(self, index: int) -> list[Any]:
        return list(self.array(index).flat)

    def ints(self, index: int) -> list[int]:
        values = self.sizes(index)
        if not all(isinstance(value, int) for value in values):
            raise Unknown
        return values

    def axes(self, index: int, rank: int) -> list[int]:
        return [normal(axis, rank) for axis in self.ints(index)]

    def axis(self, index: int, rank: int) -> int:
        if len(axes := self.axes(index, rank)) != 1:
            raise Unknown
        return axes[0]


def normal(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown  # the op will say what is wrong
    return axis % rank


def every(rank: int, but: Sequence[int] = ()) -> list[Any]:
    return [None if axis in but else axis for axis in range(rank)]


def leading(rank: int) -> list[Hashable | None]:
    """Only the first axis can be cut."""
    return every(rank, range(1, rank))


def broadcast(shapes: Sequence[Any]) -> tuple[list[list[Any]], list[Any], list[Dim | None]]:
    """The labels of operands that broadcast together, and the labels and sizes of the result."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    labels: list[Any] = []
    sizes: list[Dim | None] = []
    for axis, column in enumerate(zip(*padded)):
        long = [dim for dim in column if dim != 1]
        agree = all(dims.assume_equal(long[0], dim) for dim in long[1:])
        labels.append(axis if long and agree else None)
        fixed = next((dim for dim in long if isinstance(dim, int)), None)
        sizes.append((long[0] if long else 1) if agree else fixed)
    operands = [
        [None if dim == 1 else label for dim, label in zip(shape, labels[rank - len(shape) :])]
        for shape in shapes
    ]
    return operands, labels, sizes


RULES: dict[str, Callable[[Op], Rule]] = {}
HEAVY: set[str] = set()  # the ops whose multiply-adds are counted, and at which a split begins


def rule(names: str, heavy: bool = False) -> Callable[[Callable[[Op], Rule]], Callable[[Op], Rule]]:
    def register(function: Callable[[Op], Rule]) -> Callable[[Op], Rule]:
        RULES.update(dict.fromkeys(names.split(), function))
        HEAVY.update(names.split() if heavy else ())
        return function

    return register
