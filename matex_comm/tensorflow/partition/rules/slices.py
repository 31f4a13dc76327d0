"""Ops that slice, pad, join, part, roll or reverse. Along a cut axis they shift the ranks' rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, every, rule
from matex_comm.tensorflow.partition.rules.windows import (
    Halos,
    Mirrored,
    Reversed,
    Shifted,
    Taps,
    are_counts,
    is_fixed,
)

_PAST_THE_END = (1 << 31) - 1


class _Pieces(NamedTuple):
    """The result is these windows' sources, one after another."""

    result: int
    windows: tuple[Shifted, ...]


def _labels(rank: int, untouched: Sequence[int], windows: Mapping[int, Any]) -> list[Any]:
    return [axis if axis in untouched or axis in windows else None for axis in range(rank)]


@rule("Slice")
def _slice(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, first, count), halos = site.inputs, Halos(site, found, len(shape))
        if not halos:
            return site.copy()
        first = numbers.replaced(site.b, first, len(shape), dict.fromkeys(halos.reaches, 0))
        return site.copy([halos.fetch(x), first, halos.source_sizes(count)])

    shape, begin, sizes = op.shape(0), op.sizes(1), op.sizes(2)
    if not len(shape) == len(begin) == len(sizes):
        raise Unknown
    untouched, found = [], {}
    for axis, (dim, first) in enumerate(zip(shape, begin)):
        untouched += [axis] * (first == 0 and sizes[axis] in (-1, dim))
        if sizes[axis] == -1:
            sizes[axis] = dim - first if isinstance(dim, int) and isinstance(first, int) else None
        is_known = is_fixed(dim, sizes[axis]) and are_counts(first)
        if axis not in untouched and is_known and first + sizes[axis] <= dim:
            found[axis] = Taps(dim, sizes[axis], before=-first)
    axes = _labels(len(shape), untouched, found)
    return Rule([axes], [axes], [sizes], {2: axes}, windows=found, write=write)


def subscripts(op: Op, rank: int, first: int) -> list[Any]:
    """A strided slice as Python writes it: None, an index, or a slice. `...` stands for unknown."""
    masks = [
        op.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    ]
    found: list[Any] = []
    dots = None
    for place, triple in enumerate(zip(*(op.sizes(first + k) for k in range(3)))):
        begin, end, stride = (n if isinstance(n, int) else ... for n in triple)
        from_start, to_end, ellipsis, new, shrink = (mask >> place & 1 for mask in masks)
        if ellipsis:
            dots = len(found)
        elif new or shrink:
            found.append(None if new else begin)
        else:
            found.append(slice(None if from_start else begin, None if to_end else end, stride))
    missing = rank - sum(item is not None for item in found)
    if missing < 0:
        raise Unknown
    dots = len(found) if dots is None else dots
    return [*found[:dots], *[slice(None, None, 1)] * missing, *found[dots:]]


class _Strided:
    """The labels of a strided slice's source and result, the result's sizes, and the windows."""

    def __init__(self, op: Op, shape: Sequence[Any]) -> None:
        self.source: list[Any] = []
        self.result: list[Any] = []
        self.sizes: list[Any] = []
        self.windows: dict[int, Taps] = {}
        self._places: dict[int, int] = {}  # of each window, among the op's begins and ends
        self._count, items = len(op.sizes(1)), subscripts(op, len(shape), 1)
        dots = op.attr("ellipsis_mask").bit_length() - 1
        for place, item in enumerate(items):
            place -= (len(items) - self._count) * (0 <= dots <= place)
            if item is None:
                self._make(None, 1)
            elif isinstance(item, slice):
                self._take(item, shape[len(self.source)], place)
            else:
                self.source.append(None)

    def _make(self, label: Any, size: Any) -> None:
        self.result.append(label)
        self.sizes.append(size)

    def _take(self, item: slice, dim: Any, place: int) -> None:
        axis, label, size = len(self.source), None, None
        if item.start in (None, 0) and (item.stop, item.step) == (None, 1):
            label, size = axis, dim
        elif item == slice(None, None, -1):
            size = dim
        elif isinstance(dim, int) and ... not in (item.start, item.stop, item.step) and item.step:
            taken = range(dim)[item]
            if (size := len(taken)) and item.step > 0:
                label, self._places[axis] = axis, place
                self.windows[axis] = Taps(dim, size, item.step, before=-taken.start)
        self.source.append(label)
        self._make(label, size)

    def bounds(self, site: Site, halos: Halos) -> list[Value]:
        """The op's begins, ends and strides, for all that this rank has fetched."""
        places, (begin, end, strides) = (
            map(self._places.__getitem__, halos.reaches),
            site.inputs[1:4],
        )
        starts = dict.fromkeys(places, 0)
        begin = numbers.replaced(site.b, begin, self._count, starts)
        end = numbers.replaced(site.b, end, self._count, dict.fromkeys(starts, _PAST_THE_END))
        return [begin, end, strides]


@rule("StridedSlice")
def _strided_slice(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not (halos := Halos(site, s.windows, len(s.source))):
            return site.copy()
        return site.copy([halos.fetch(site.inputs[0]), *s.bounds(site, halos)])

    s = _Strided(op, op.shape(0))
    ends = [(i.start or 0, i.stop) for i in subscripts(op, op.rank(0), 1) if isinstance(i, slice)]
    takes_one = any(isinstance(start, int) and stop == (start + 1 or None) for start, stop in ends)
    return Rule(
        [s.source], [s.result], [s.sizes], windows=s.windows, write=write, may_broadcast=takes_one
    )


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not (halos := Halos(site, s.windows, len(shape))):
            return site.copy()
        sizes, dy = halos.source_sizes(site.inputs[0]), site.inputs[4]
        return [halos.spread(site.copy([sizes, *s.bounds(site, halos), dy])[0])]

    s = _Strided(op, shape := op.sizes(0))
    for label, size, dim in zip(s.result, s.sizes, op.shape(4)):
        if label in s.windows and (size != dim or not op.node.outputs[0].dtype.is_floating):
            s.source[label] = s.result[s.result.index(label)] = None
            del s.windows[label]
    inputs = [[], [], [], [], s.result]
    return Rule(inputs, [s.source], [shape], {0: s.source}, windows=s.windows, write=write)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, given, *rest), halos = site.inputs, Halos(site, found, len(shape))
        if not halos:
            return site.copy()
        given = halos.widths(given, range(len(shape)))
        if sign < 0:
            return [halos.spread(site.copy([halos.uncrop(x), given])[0])]
        return [halos.crop(site.copy([halos.fetch(x), given, *rest])[0])]

    shape, widths = op.shape(0), op.array(1)
    if widths.shape != (len(shape), 2):
        raise Unknown
    sign, is_mirror = -1 if op.type == "MirrorPadGrad" else 1, op.type.startswith("Mirror")
    sizes: list[Any] = [None] * len(shape)
    untouched, found = [], dict[int, Shifted | Mirrored]()
    for axis, (dim, pair) in enumerate(zip(shape, widths)):
        untouched += [axis] * (tuple(pair) == (0, 0))
        if isinstance(dim, int) and are_counts(*pair):
            sizes[axis] = dim + sign * sum(pair)
            source, result = sorted([dim, sizes[axis]])
            if source < result and source > (max(pair) if is_mirror else 0):
                found[axis] = (Mirrored if is_mirror else Shifted)(source, result, pair[0])
    axes = _labels(len(shape), untouched, found)
    return Rule([axes], [axes], [sizes], windows=found, write=write)


def _total(sizes: list[Any]) -> Any:
    if all(isinstance(size, int) for size in sizes):
        return sum(sizes)
    return dims.product([len(sizes), sizes[0]]) if len(set(sizes)) == 1 else None


@rule("ConcatV2")
def _concat(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not site.along(at):
            return site.copy()
        pairs = zip(found[at].windows, site.inputs)
        pieces = [Halos(site, {at: window}, len(axes)).fetch(x) for window, x in pairs]
        return site.copy([*pieces, site.inputs[-1]])

    shapes = op.shapes(-1)
    at, found = op.axis(-1, len(shapes[0])), {}
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        raise Unknown
    total = _total(lengths := [shape[at] for shape in shapes])
    if is_fixed(*lengths):
        starts = itertools.accumulate(lengths, initial=0)
        found[at] = _Pieces(total, tuple(Shifted(n, total, s) for n, s in zip(lengths, starts)))
    axes = every(len(shapes[0]), [] if found else [at])
    sizes = [total if axis == at else None for axis in range(len(axes))]
    return Rule([axes] * len(shapes), [axes], [sizes], windows=found, write=write)


@rule("Split SplitV")
def _split(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        if not (rows := site.along(at)):
            return site.copy()
        held, parts = {at: rows.choose(lambda start, _: [start])[0]}, []
        for length, _, offset in found[at].windows:
            box = rows.over(length).choose(Taps(shape[at], length, before=-offset).reach)
            parts.append(rows.move(site.inputs[place], len(shape), held, {at: (box[0], box[1])}))
        return parts

    place, count = int(op.type == "Split"), op.attr("num_split")
    shape, found = op.shape(place), {}
    at = op.axis(0 if place else 2, len(shape))
    lengths: list[Any] = [dims.quotient(shape[at], count)] * count
    if not place:
        lengths = [None if n == -1 else n for n in op.sizes(1)]
    if is_fixed(*lengths) and sum(lengths) == shape[at]:
        starts = zip(lengths, itertools.accumulate(lengths, initial=0))
        found[at] = _Pieces(shape[at], tuple(Shifted(n, shape[at], s) for n, s in starts))
    axes = every(len(shape), [] if found else [at])
    shapes = [[*shape[:at], length, *shape[at + 1 :]] for length in lengths]
    return Rule([*[[]] * place, axes], [axes] * len(shapes), shapes, windows=found, write=write)


@rule("Roll")
def _roll(op: Op) -> Rule:
    """Along a cut axis, the source's end and then its beginning."""

    def write(site: Site) -> list[Value]:
        b, (x, given, where) = site.b, site.inputs
        if not (cut := [axis for axis in found if site.along(axis)]):
            return site.copy()
        for axis in cut:
            pieces = [Halos(site, {axis: w}, len(shape)).fetch(x) for w in found[axis].windows]
            x = b("ConcatV2", pieces, b.constant(axis))
        done = {place: 0 for place, axis in enumerate(rolled) if axis in cut}
        return site.copy([x, numbers.replaced(b, given, len(rolled), done), where])

    shape, rolled, shifts = op.shape(0), op.axes(2, op.rank(0)), op.sizes(1)
    found, is_known = {}, len(shifts) == len(rolled) and all(isinstance(n, int) for n in shifts)
    for axis in rolled if is_known else ():
        if is_fixed(length := shape[axis]):
            shift = sum(n for n, each in zip(shifts, rolled) if each == axis) % length
            copies = (Shifted(length, length, start) for start in (shift - length, shift))
            found[axis] = _Pieces(length, tuple(copies))
    axes = every(len(shape), [axis for axis in rolled if axis not in found])
    return Rule([axes], [axes], [shape], windows=found, write=write)


@rule("ReverseV2")
def _reverse(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        return site.copy([Halos(site, found, len(shape)).fetch(site.inputs[0]), site.inputs[1]])

    shape, flipped = op.shape(0), op.axes(1, op.rank(0))
    found = {a: Reversed(shape[a], shape[a]) for a in flipped if is_fixed(shape[a])}
    axes = every(len(shape), [axis for axis in flipped if axis not in found])
    return Rule([axes], [axes], [shape], windows=found, write=write)
