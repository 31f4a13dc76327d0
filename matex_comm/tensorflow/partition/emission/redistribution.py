"""Takes a tensor from one layout to another, along one axis of the mesh after the other.

| From, to | Whole       | Split          | Partial           |
|----------|-------------|----------------|-------------------|
| Whole    |             | A slice        | One rank keeps it |
| Split    | Allgather   | All-to-all     | Zeros around it   |
| Partial  | Allreduce   | Reduce-scatter | By way of Whole   |

The core's `MatexMove` does any of them, within a group: each rank holds a box of the tensor, and
asks for one. A plain allgather or allreduce over all ranks has an op of its own.
"""

import functools
from collections.abc import Callable, Sequence

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Builder, StaticShape, Value
from matex_comm.tensorflow.graphs.numbers import Number
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim, Scope, Shape
from matex_comm.tensorflow.partition.emission.collectives import Lanes
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Layout,
    MeshAxis,
    Partial,
    Placement,
    Span,
    Split,
    can_combine,
    lies_within,
    splits_of,
    wholes,
)
from matex_comm.tensorflow.partition.planning import cuts

NOWHERE = Span(1, Scope())  # never on: only the first rank along its mesh axis counts


def is_sum(layout: Layout) -> bool:
    """Whether a sum over all ranks makes it whole."""
    return not splits_of(layout) and any(isinstance(each, Partial) for each in layout)


class Redistributor:
    def __init__(
        self,
        lanes: Lanes,
        mesh: Sequence[MeshAxis],
        share: Callable[[int, Span], Share],
        measure: Callable[[Dim], Number],
    ) -> None:
        self.lanes, self.b, self.share = lanes, lanes.b, share
        self.mesh, self._measure = mesh, measure

    def local_sizes(self, shape: Shape, layout: Layout) -> StaticShape:
        """Those of a rank's part, or None if any rests on a guard or is open."""
        sizes = [length if isinstance(length, int) else None for length in shape]
        for k, split in splits_of(layout):
            sizes[split.axis] = self.share(k, split.span).local_length(sizes[split.axis])
        return None if None in sizes or not splits_of(layout) else tuple(sizes)

    def window(self, whole: Value, rank: int, layout: Layout) -> tuple[Value, Value]:
        """For a tensor of this shape, the arguments of the Slice that gives a rank's part."""
        b, starts, sizes = self.b, [], whole
        for k, split in splits_of(layout):
            share = self.share(k, split.span)
            starts.append(share.positions(b, whole, split.axis, rank, "start", "total"))
            sizes = share.local_shape(b, sizes, split.axis, rank)
        return functools.reduce(lambda x, y: b("AddV2", x, y), starts), sizes

    def summation(self, layout: Layout) -> Share:
        spans = (p.span if isinstance(p, Partial) else NOWHERE for p in layout)
        first, *rest = (self.share(k, span) for k, span in enumerate(spans))
        return first.joined(self.b, rest[0]) if rest else first

    def change(self, x: Value, shape: Shape, have: Layout, want: Layout, what: str) -> Value:
        """`shape` is the whole tensor's. Sums and gathers come first, which frees their axes."""
        if is_sum(have) and set(want) == {WHOLE}:
            return self.lanes.sum(self.summation(have), [x], what)[0]
        while have != want:
            k = min(
                (k for k in range(len(have)) if have[k] != want[k]),
                key=lambda k: _urgency(have[k], want[k]),
            )
            others = [*have[:k], *have[k + 1 :]]
            target = want[k] if all(can_combine(want[k], other) for other in others) else WHOLE
            if target == have[k]:  # the other axis is in its way
                k, target = 1 - k, WHOLE
            elif not self._is_direct(k, have[k], target):
                target = WHOLE
            x = self._along(k, x, shape, have, target, what)
            have = (*have[:k], target, *have[k + 1 :])
        return x

    def _is_direct(self, k: int, source: Placement, target: Placement) -> bool:
        if isinstance(source, Split) and isinstance(target, Split):
            return source.axis != target.axis or source.outer == target.outer
        if isinstance(source, Split) and isinstance(target, Partial):
            return cuts.partial(source.span, self.mesh[k].size) == target
        return not (isinstance(source, Partial) and isinstance(target, Partial))

    def _along(
        self, k: int, x: Value, shape: Shape, have: Layout, target: Placement, what: str
    ) -> Value:
        b, source = self.b, have[k]
        if source is WHOLE and isinstance(target, Partial):
            is_first = b("Equal", self.share(k, target.span).scalar("place", b), b.constant(0))
            return b("SelectV2", is_first, x, b.constant(-0.0, x.dtype))
        if cuts.coincide(source, target, self.mesh[k]):
            return x
        is_gather = target is WHOLE and len(have) == 1
        if is_gather and isinstance(source, Split) and _is_in_blocks(source, shape):
            order = [{0: source.axis, source.axis: 0}.get(a, a) for a in range(len(shape))]
            swap = functools.partial(_transposed, b, order)
            return swap(self.lanes.gather(self.share(k, source.span), swap(x), what))
        static = self.local_sizes(shape, have)
        if not splits_of(have) and self.local_sizes(shape, (*have[:k], target, *have[k + 1 :])):
            static = tuple(map(dims.factor_of, shape))
        lengths = b("Shape", x) if static is None else b.constant(list(static))
        view = _View(b, x, lengths, len(shape))
        cut = [each for each in (source, target) if isinstance(each, Split)]
        for split in {each.axis: each for each in cut if each.outer != 1}.values():
            view.part(split.axis, self._runs(k, split, cut, have))
        x, lengths, rank = view.x, view.lengths, view.rank
        held = start = b.constant([0] * rank)
        if isinstance(source, Split):
            share, axis = self.share(k, source.span), view.place(source.axis)
            held = share.positions(b, lengths, axis, rank, "start", "mine")
            lengths = share.whole_shape(b, lengths, axis, rank)
        if isinstance(target, Split):
            alone: Layout = (*wholes(range(k)), Split(view.place(target.axis), target.span))
            start, lengths = self.window(lengths, rank, alone)
        if isinstance(source, Split | Partial):
            share = self.share(k, NOWHERE if isinstance(target, Partial) else source.span)
            y = self.lanes.move(share, x, [held, start, lengths], isinstance(source, Partial), what)
        else:
            y = b("Slice", x, start, lengths)
        return view.merged(y, lengths)

    def _runs(self, k: int, split: Split, cut: list[Split], have: Layout) -> Number:
        """How many runs of its rows a rank's part holds; 1 while the spans are off."""
        do, runs = functools.partial(numbers.compute, self.b), self._measure(split.outer)
        for j, other in splits_of(have):
            if j != k and lies_within(split, other):
                n = self.share(j, other.span).numbers
                runs = do("Mul", do("Div", runs, n["total"]), n["mine"])
        flags = (self.share(k, each.span).numbers["on"] for each in cut if each.axis == split.axis)
        return do(
            "Maximum", do("Mul", runs, functools.reduce(lambda x, y: do("Maximum", x, y), flags)), 1
        )


def _is_in_blocks(split: Split, shape: Shape) -> bool:
    """Whether its rows come first at little cost. A plain gather crosses once to each host."""
    return split.outer == 1 and split.axis < max(len(shape) - 1, 1)


def _transposed(b: Builder, order: list[int], x: Value) -> Value:
    return x if order == sorted(order) else b("Transpose", x, b.constant(order))


def _urgency(source: Placement, target: Placement) -> int:
    """Least for what leaves the least to send."""
    if source is WHOLE and isinstance(target, Split):
        return 0
    return 1 if isinstance(source, Partial) else 2 if isinstance(target, Split) else 3


class _View:
    """A tensor with some axes parted into runs, and the positions of each run."""

    def __init__(self, b: Builder, x: Value, lengths: Value, rank: int) -> None:
        self._b, self.x, self.lengths, self.rank = b, x, lengths, rank
        self._parted: list[int] = []

    def place(self, axis: int) -> int:
        return axis + sum(each <= axis for each in self._parted)

    def part(self, axis: int, runs: Number) -> None:
        b, at = self._b, self.place(axis)
        sizes: list[Number] = [b.item(self.lengths, place) for place in range(self.rank)]
        sizes[at : at + 1] = runs, numbers.compute(b, "Div", sizes[at], runs)
        self.lengths, self.rank = numbers.vector(b, sizes), self.rank + 1
        self.x = b("Reshape", self.x, self.lengths)
        self._parted.append(axis)

    def merged(self, y: Value, lengths: Value) -> Value:
        if not self._parted:
            return y
        b = self._b
        sizes = [b.item(lengths, place) for place in range(self.rank)]
        for axis in sorted(self._parted):
            sizes[axis : axis + 2] = [b("Mul", *sizes[axis : axis + 2])]
        return b("Reshape", y, b("Pack", sizes))
