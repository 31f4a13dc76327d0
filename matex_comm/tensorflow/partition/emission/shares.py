"""The arithmetic by which a rank finds its rows of a span as the graph runs."""

import copy
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Builder, Value
from matex_comm.tensorflow.graphs.numbers import Number
from matex_comm.tensorflow.partition.dims import Dim
from matex_comm.tensorflow.partition.placements import MeshAxis, Span


def _share_out(
    b: Builder, span: Span, axis: MeshAxis, total: Number, on: Number
) -> dict[str, Number]:
    do = functools.partial(numbers.compute, b)
    parts = numbers.either(b, on, do("Minimum", total, axis.size), 1)
    place = do("Div", do("Mul", parts, axis.place), axis.size)
    earlier = do("Div", do("Mul", parts, axis.place - 1), axis.size) if axis.place else -1
    if axis.cores and not span.of_weights:  # one row each, and the rest in proportion
        rest, cores = do("Mul", on, do("Sub", total, parts)), sum(axis.cores)
        each, spare = do("Div", rest, cores), do("FloorMod", rest, cores)
        start, stop = (
            do("AddV2", do("Mul", each, n), do("Div", do("Mul", spare, n), cores))
            for n in (sum(axis.cores[: axis.place + end]) for end in (0, 1))
        )
        mine = numbers.either(b, on, do("AddV2", do("Sub", stop, start), 1), total)
        start = do("AddV2", start, place)
    else:
        each, spare = do("Div", total, parts), do("FloorMod", total, parts)
        mine = do("AddV2", each, do("Less", place, spare))
        start = do("AddV2", do("Mul", each, place), do("Minimum", place, spare))
    return {
        "on": on,
        "parts": parts,
        "place": place,
        "counts": do("Less", earlier, place),  # as the first of the ranks that hold these rows
        "start": start,
        "others": do("Sub", total, mine),
        "mine": do("Maximum", mine, 1),  # these two are divided by
        "total": do("Maximum", total, 1),
    }


class Share:
    """This rank's rows. While the span is off they are all the rows, and nothing here changes a
    tensor or a shape, whatever the sizes are."""

    def __init__(
        self, span: Span, axis: MeshAxis, b: Builder, total: Number, allowed: Number
    ) -> None:
        """`allowed` is 0 where a guard has failed."""
        on = numbers.compute(b, "Mul", allowed, numbers.compute(b, "Less", 1, total))
        self.span, self.axis, self.numbers = span, axis, _share_out(b, span, axis, total, on)
        self.is_static = isinstance(on, int)
        self._is_guarded, self._home = not isinstance(allowed, int), b
        self._made: dict[tuple[object, ...], Value] = {}

    def _changed(self, **new: Number) -> "Share":
        other = copy.copy(self)
        other.numbers, other._made = self.numbers | new, {}
        other.is_static = all(isinstance(number, int) for number in other.numbers.values())
        return other

    def one_each(self) -> "Share":
        """Of a tensor with one row for each part."""
        return self._changed(start=self.numbers["place"], mine=1, total=self.numbers["parts"])

    def joined(self, b: Builder, other: "Share") -> "Share":
        """For a sum along both axes of the mesh; only `description` and `scale` hold."""
        both = {
            name: numbers.compute(b, op, self.numbers[name], other.numbers[name])
            for name, op in (("on", "Maximum"), ("parts", "Mul"), ("counts", "Mul"))
        }
        joint = self._changed(**both)
        joint._home = b
        return joint

    def choose(self, b: Builder, function: Callable[[int, int], Sequence[int]]) -> list[Number]:
        """The function of this rank's start and stop, for a span of a fixed length."""
        total = self.span.total
        assert isinstance(total, int)
        when_on = _share_out(b, self.span, self.axis, total, int(total > 1))
        start, mine = when_on["start"], when_on["mine"]
        assert isinstance(start, int) and isinstance(mine, int)
        pairs = zip(function(start, start + mine), function(0, total))
        return [numbers.either(b, self.numbers["on"], *pair) for pair in pairs]

    def _once(self, b: Builder, key: tuple[object, ...], make: Callable[[Builder], Value]) -> Value:
        """Constants go where they are used. Anything else is made once, outside all loops."""
        b = b if self.is_static else self._home
        if (b, key) not in self._made:
            self._made[b, key] = make(b)
        return self._made[b, key]

    def scalar(self, name: str, b: Builder, dtype: tf.DType = tf.int32) -> Value:
        return self._once(b, (name, dtype), lambda b: numbers.tensor(b, self.numbers[name], dtype))

    def fraction(self, b: Builder, dtype: tf.DType) -> Value:
        def make(b: Builder) -> Value:
            mine, total = (self.scalar(name, b, tf.float64) for name in ("mine", "total"))
            return b.cast(b("RealDiv", mine, total), dtype)

        return self._once(b, ("fraction", dtype), make)

    def description(self, b: Builder) -> Value:
        """The span as the core's ops take it. A replica brings no rows."""

        def make(b: Builder) -> Value:
            n, do = self.numbers, functools.partial(numbers.compute, b)
            counts = do("Maximum", n["counts"], do("Sub", 1, n["on"]))
            stop = do("AddV2", n["start"], do("Mul", n["mine"], counts))
            return numbers.vector(b, [n["start"], stop, n["total"], n["parts"]], tf.int64)

        return self._once(b, ("description",), make)

    def scale(self, b: Builder, on: Number | None = None) -> Value:
        """A bucket's. The core passes one with a negative scale through."""
        on = self.numbers["on"] if on is None else on
        return numbers.tensor(b, numbers.either(b, on, self.numbers["counts"], -1), tf.float64)

    def positions(
        self, b: Builder, shape: Value, axis: int, rank: int, name: str, of: str
    ) -> Value:
        """Zeros, but on the axis: the positions that `name` rows take, where `shape` has `of`."""

        def on_axis(b: Builder) -> Value:
            rows, unit = self.numbers[name], [int(a == axis) for a in range(rank)]
            if isinstance(rows, int):
                return b.constant([rows * n for n in unit], shape.dtype)
            return b("Mul", b.constant(unit, shape.dtype), b.cast(rows, shape.dtype))

        # Div rounds towards zero, so a length of -1 stays as it is.
        per_row = b("Div", shape, self.scalar(of, b, shape.dtype))
        return b("Mul", per_row, self._once(b, (name, axis, rank, shape.dtype), on_axis))

    def local_shape(self, b: Builder, whole: Value, axis: int, rank: int) -> Value:
        return b("Sub", whole, self.positions(b, whole, axis, rank, "others", "total"))

    def whole_shape(
        self, b: Builder, local: Value, axis: int, rank: int, open: bool = False
    ) -> Value:
        """With `open`, a length may be -1."""
        known = b("Maximum", local, b.constant(0, local.dtype)) if open else local
        return b("AddV2", local, self.positions(b, known, axis, rank, "others", "mine"))

    def local_length(self, whole: Dim | None) -> int | None:
        """If it is known before the graph runs."""
        mine, total = self.numbers["mine"], self.numbers["total"]
        if not (isinstance(whole, int) and isinstance(mine, int) and isinstance(total, int)):
            return None
        if self._is_guarded:  # the whole's length may rest on the guard
            return None
        return whole // total * mine if whole > 0 else whole
