"""Ops in which a position of the result reads other positions of the source.

Each rank fetches the part of the source that its rows of the result read: its own rows and a halo.
It runs the op on that, and crops what it has made beyond its rows. A gradient takes the same steps
backwards, and the ranks add up their halos (Dryden et al., 2019).
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition.rules.base import Rows, Site


class Reach(NamedTuple):
    """Along one axis, what a rank does for its rows of the result. Each is a `Number`."""

    first: Any  # the source's positions that it reads; any past the ends are zeros
    count: Any
    before: Any = 0  # the op's own padding, or cropping, on those
    after: Any = 0
    skipped: Any = 0  # the positions that it then makes ahead of its rows
    spare: Any = 0  # and behind them


class Sliding(Protocol):
    @property
    def source(self) -> int: ...

    @property
    def result(self) -> int: ...

    def reach(self, start: int, stop: int) -> Reach: ...


class Taps(NamedTuple):
    """Position i reads `extent` positions from `i * stride - before` on, with no padding left."""

    source: int
    result: int
    stride: int = 1
    extent: int = 1
    before: int = 0

    def reach(self, start: int, stop: int) -> Reach:
        count = (stop - start - 1) * self.stride + self.extent
        return Reach(start * self.stride - self.before, count)


def taps(source: int, stride: int, extent: int, padding: str | Sequence[int]) -> Taps:
    if padding == "SAME":
        total = max((math.ceil(source / stride) - 1) * stride + extent - source, 0)
        padding = total // 2, total - total // 2
    before, after = (0, 0) if isinstance(padding, str) else padding
    return Taps(source, (source + before + after - extent) // stride + 1, stride, extent, before)


class Pooled(NamedTuple):
    """SAME padding that is not zeros. The op pads a part as it does the whole, provided that the
    part begins on a stride and leaves the same remainder."""

    taps: Taps

    @property
    def source(self) -> int:
        return self.taps.source

    @property
    def result(self) -> int:
        return self.taps.result

    def reach(self, start: int, stop: int) -> Reach:
        stride, needed = self.taps.stride, self.taps.reach(start, stop)
        made, end = max(needed.first // stride, 0), needed.first + needed.count
        count = min(end + (self.source - end) % stride, self.source) - made * stride
        spare = made + math.ceil(count / stride) - stop
        return Reach(made * stride, count, skipped=start - made, spare=spare)


class Scaled(NamedTuple):
    """A change of scale, which treats each of some equal periods alike."""

    source: int
    result: int
    margin: int = 0  # the positions that it reads outside a period

    def reach(self, start: int, stop: int) -> Reach:
        periods = math.gcd(self.source, self.result)
        reads, makes = self.source // periods, self.result // periods
        margin = math.ceil(self.margin / reads)
        first, end = max(start // makes - margin, 0), min(math.ceil(stop / makes) + margin, periods)
        count = (end - first) * reads
        return Reach(first * reads, count, skipped=start - first * makes, spare=end * makes - stop)


class Interleaved(NamedTuple):
    """Each position gives `block` positions, and the op crops `before` of them."""

    source: int
    result: int
    block: int
    before: int

    def reach(self, start: int, stop: int) -> Reach:
        start, stop = start + self.before, stop + self.before
        first, end = start // self.block, math.ceil(stop / self.block)
        return Reach(first, end - first, start % self.block, -stop % self.block)


class Shifted(NamedTuple):
    """The source lies within the result from `before` on, and the op pads it."""

    source: int
    result: int
    before: int

    def reach(self, start: int, stop: int) -> Reach:
        first, end = (min(max(n - self.before, 0), self.source) for n in (start, stop))
        before = min(max(self.before - start, 0), stop - start)
        return Reach(first, end - first, before, stop - start - before - (end - first))


class Mirrored(NamedTuple):
    """The same with reflections, for which a rank at either end reads all that is reflected."""

    source: int
    result: int
    before: int

    def reach(self, start: int, stop: int) -> Reach:
        first, end, *_ = inner = Shifted(*self).reach(start, stop)
        end, after = first + end, self.result - self.source - self.before
        before, after = self.before * bool(inner.before), after * bool(inner.after)
        if before:
            first, end = 0, max(end, min(before + 1, self.source))
        if after:
            first, end = min(first, max(self.source - after - 1, 0)), self.source
        made = first + self.before - before, end + self.before + after
        return Reach(first, end - first, before, after, start - made[0], made[1] - stop)


class Reversed(NamedTuple):
    source: int
    result: int

    def reach(self, start: int, stop: int) -> Reach:
        return Reach(self.source - stop, stop - start)


def is_fixed(*lengths: Any) -> bool:
    return all(isinstance(length, int) and length > 0 for length in lengths)


def are_counts(*widths: Any) -> bool:
    return all(isinstance(width, int) and width >= 0 for width in widths)


class Halos:
    """One op's windows, each labelled by its axis in the source, as a rank writes it."""

    def __init__(
        self, site: Site, windows: Mapping[int, Sliding], rank: int, pads_all: bool = False
    ) -> None:
        """With `pads_all`, the axes that are not cut get their zeros from the exchange too."""
        self._site, self._windows, self._rank = site, windows, rank
        self._cuts: dict[int, Rows] = {a: rows for a in windows if (rows := site.along(a))}
        self.reaches = {
            axis: Reach(*rows.choose(windows[axis].reach)) for axis, rows in self._cuts.items()
        }
        if pads_all and self._cuts:
            self.reaches = {a: w.reach(0, w.result) for a, w in windows.items()} | self.reaches

    def __bool__(self) -> bool:
        return bool(self._cuts)

    def _steps(self) -> list[tuple[Rows, list[int]]]:
        """An exchange for each cut axis, with the axes that it resizes. The second brings the
        corners."""
        uncut = [axis for axis in self.reaches if axis not in self._cuts]
        steps = [(rows, [axis]) for axis, rows in self._cuts.items()]
        return [*steps[:-1], *((rows, axes + uncut) for rows, axes in steps[-1:])]

    def fetch(self, x: Value) -> Value:
        """From this rank's rows of the source to what it reads."""
        for rows, axes in self._steps():
            key = x, self._site.cuts.index(rows), *((a, repr(self._windows[a])) for a in axes)
            if key not in self._site.memo:
                own = rows.over(self._windows[axes[0]].source)
                wanted = {axis: self.reaches[axis][:2] for axis in axes}
                held = {axes[0]: own.choose(_extent)[0]}
                self._site.memo[key] = own.move(x, self._rank, held, wanted)
            x = self._site.memo[key]
        return x

    def spread(self, dx: Value) -> Value:
        """From a gradient for what this rank has read, to its rows of the source's."""
        for rows, axes in reversed(self._steps()):
            wanted: dict[int, Any] = {axis: (0, self._windows[axis].source) for axis in axes}
            wanted[axes[0]] = rows.over(self._windows[axes[0]].source).choose(_extent)
            held = {axis: self.reaches[axis].first for axis in axes}
            dx = rows.move(dx, self._rank, held, wanted, adds=True)
        return dx

    def crop(self, y: Value) -> Value:
        """From what the op has made to this rank's rows."""
        b, widths = self._site.b, self._widths()
        if not any(n != 0 for pair in widths for n in pair):
            return y
        ahead, behind = (numbers.vector(b, column) for column in zip(*widths))
        return b("Slice", y, ahead, b("Sub", b("Sub", b("Shape", y), ahead), behind))

    def uncrop(self, dy: Value) -> Value:
        b, widths = self._site.b, [n for pair in self._widths() for n in pair]
        if not any(n != 0 for n in widths):
            return dy
        return b("Pad", dy, b("Reshape", numbers.vector(b, widths), b.constant([-1, 2])))

    def _widths(self) -> list[tuple[Any, Any]]:
        reaches = (self.reaches.get(axis, Reach(0, 0)) for axis in range(self._rank))
        return [(reach.skipped, reach.spare) for reach in reaches]

    def source_sizes(self, sizes: Value, axes: range | None = None) -> Value:
        """An operand with the source's lengths on these axes, for what this rank reads."""
        axes = axes or range(self._rank)
        counts = {axes.index(axis): reach.count for axis, reach in self.reaches.items()}
        return numbers.replaced(self._site.b, sizes, len(axes), counts)

    def result_sizes(self, sizes: Value, axes: range) -> Value:
        """The same for what it makes."""

        def made(axis: int, start: int, stop: int) -> list[int]:
            reach = self._windows[axis].reach(start, stop)
            return [reach.skipped + stop - start + reach.spare]

        counts = {
            axes.index(axis): rows.choose(functools.partial(made, axis))[0]
            for axis, rows in self._cuts.items()
        }
        return numbers.replaced(self._site.b, sizes, len(axes), counts)

    def widths(self, pairs: Value, axes: range) -> Value:
        """An operand with the padding or cropping at both ends of these axes."""
        new = {
            2 * axes.index(axis) + end: width
            for axis, reach in self.reaches.items()
            for end, width in enumerate((reach.before, reach.after))
        }
        return numbers.replaced(self._site.b, pairs, 2 * len(axes), new)


def _extent(start: int, stop: int) -> tuple[int, int]:
    return start, stop - start
