"""The arithmetic by which a rank finds its rows of a span as the graph runs."""

import copy
import functools
import operator
from collections.abc import Callable

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Builder, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim, Symbol
from matex_comm.tensorflow.partition.placements import Span

Number = int | Value  # an int32 scalar: known now, or when the graph runs
_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
    "Equal": operator.eq,
    "Less": operator.lt,
}


def tensor(b: Builder, number: Number, dtype: tf.DType = tf.int32) -> Value:
    return b.cast(number, dtype) if isinstance(number, Value) else b.constant(number, dtype)


def compute(b: Builder, op: str, x: Number, y: Number) -> Number:
    if isinstance(x, int) and isinstance(y, int):
        return int(_ON_INTS[op](x, y))
    if op == "Mul" and 1 in (x, y):
        return y if x == 1 else x
    return b.cast(b(op, tensor(b, x), tensor(b, y)), tf.int32)


class Share:
    """This rank's rows. While the span is off they are all the rows, and nothing here changes a
    tensor or a shape, whatever the sizes are."""

    def __init__(
        self,
        span: Span,
        b: Builder,
        length: Callable[[Symbol], Value],
        rank: int,
        size: int,
        opposite: bool = False,
    ) -> None:
        """The `opposite` of a share is on just when the span is off."""
        do = functools.partial(compute, b)

        def measure(dim: Dim) -> Number:
            size: Number = dims.factor_of(dim)
            for symbol in dims.symbols_of(dim):
                size = do("Mul", size, length(symbol))
            return size

        total = measure(span.total)
        on = do("Less", size - 1, total)
        for scope in span.home.chain:
            for symbol, assumed in scope.guards:
                on = do("Mul", on, do("Equal", length(symbol), measure(assumed)))
        on = do("Sub", 1, on) if opposite else on
        parts, place = do("AddV2", do("Mul", on, size - 1), 1), do("Mul", on, rank)
        each, spare = do("Div", total, parts), do("FloorMod", total, parts)
        mine = do("AddV2", each, do("Less", place, spare))
        self.numbers: dict[str, Number] = {
            "on": on,
            "parts": parts,
            "place": place,
            "start": do("AddV2", do("Mul", each, place), do("Minimum", place, spare)),
            "others": do("Sub", total, mine),
            "mine": do("Maximum", mine, 1),  # these two are divided by
            "total": do("Maximum", total, 1),
        }
        self.is_static = isinstance(on, int)
        self._home = b
        self._made: dict[tuple[object, ...], Value] = {}

    def one_each(self) -> "Share":
        """Of a tensor with one row for each rank that takes part; only its description holds."""
        other = copy.copy(self)
        other.numbers = {**self.numbers, "start": self.numbers["place"], "mine": 1}
        other.numbers["total"], other._made = self.numbers["parts"], {}
        return other

    def _once(self, b: Builder, key: tuple[object, ...], make: Callable[[Builder], Value]) -> Value:
        """Constants go where they are used. Anything else is made once, outside all loops."""
        b = b if self.is_static else self._home
        if (b, key) not in self._made:
            self._made[b, key] = make(b)
        return self._made[b, key]

    def scalar(self, name: str, b: Builder, dtype: tf.DType = tf.int32) -> Value:
        return self._once(b, (name, dtype), lambda b: tensor(b, self.numbers[name], dtype))

    def fraction(self, b: Builder, dtype: tf.DType) -> Value:
        def make(b: Builder) -> Value:
            mine, total = (self.scalar(name, b, tf.float64) for name in ("mine", "total"))
            return b.cast(b("RealDiv", mine, total), dtype)

        return self._once(b, ("fraction", dtype), make)

    def description(self, b: Builder) -> Value:
        """The span as the core's ops take it."""

        def make(b: Builder) -> Value:
            start, mine, total, parts = map(
                self.numbers.__getitem__, ("start", "mine", "total", "parts")
            )
            items = [start, compute(b, "AddV2", start, mine), total, parts]
            if self.is_static:
                return b.constant(items, tf.int64)
            return b.cast(b("Pack", [tensor(b, item) for item in items]), tf.int64)

        return self._once(b, ("description",), make)

    def _positions(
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
        return b("Sub", whole, self._positions(b, whole, axis, rank, "others", "total"))

    def whole_shape(
        self, b: Builder, local: Value, axis: int, rank: int, open: bool = False
    ) -> Value:
        """With `open`, a length may be -1."""
        known = b("Maximum", local, b.constant(0, local.dtype)) if open else local
        return b("AddV2", local, self._positions(b, known, axis, rank, "others", "mine"))

    def local_sizes(self, whole: list[int], axis: int) -> list[int]:
        """For a static span."""
        mine, total = self.numbers["mine"], self.numbers["total"]
        assert isinstance(mine, int) and isinstance(total, int)
        return [n // total * mine if a == axis and n > 0 else n for a, n in enumerate(whole)]

    def window(
        self, b: Builder, whole: Value, axis: int, shape: tuple[Dim | None, ...]
    ) -> tuple[Value, Value]:
        """Where this rank's rows begin and how large they are, as a Slice takes them."""
        start, total, rank = self.numbers["start"], self.numbers["total"], len(shape)
        length = shape[axis]
        if isinstance(start, int) and isinstance(total, int) and isinstance(length, int):
            begin = [length // total * start * (a == axis) for a in range(rank)]
            sizes = self.local_sizes([length if a == axis else -1 for a in range(rank)], axis)
            return b.constant(begin), b.constant(sizes)
        lengths = b("Shape", whole)
        first = self._positions(b, lengths, axis, rank, "start", "total")
        return first, self.local_shape(b, lengths, axis, rank)

    def slice(self, b: Builder, whole: Value, axis: int, shape: tuple[Dim | None, ...]) -> Value:
        return b("Slice", whole, *self.window(b, whole, axis, shape))

    def part(self, b: Builder, whole: Value) -> Value:
        """A partial sum of which the ranks' copies add up to `whole`, exactly."""
        is_first = b("Equal", self.scalar("place", b), b.constant(0))
        return b("SelectV2", is_first, whole, b.constant(-0.0, whole.dtype))
