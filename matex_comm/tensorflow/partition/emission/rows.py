"""What a rule may ask of the ranks along a mesh axis, as it writes an op that is cut there."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.graphs.numbers import Number
from matex_comm.tensorflow.partition.emission.redistribution import Redistributor
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.placements import Span
from matex_comm.tensorflow.partition.rules.base import Box


class Rows(NamedTuple):
    """See the protocol in `rules.base`."""

    label: Hashable
    mesh_axis: int
    span: Span
    mover: Redistributor
    what: str

    @property
    def share(self) -> Share:
        return self.mover.share(self.mesh_axis, self.span)

    def scalar(self, name: str) -> Value:
        return self.share.scalar(name, self.mover.b)

    def fraction(self, dtype: tf.DType) -> Value:
        return self.share.fraction(self.mover.b, dtype)

    def positions(self, shape: Value, axis: int, rank: int, name: str) -> Value:
        return self.share.positions(self.mover.b, shape, axis, rank, name, "mine")

    def over(self, length: int) -> "Rows":
        return self._replace(span=Span(length, self.span.home))

    def choose(self, function: Callable[[int, int], Sequence[int]]) -> list[Number]:
        return self.share.choose(self.mover.b, function)

    def gather(self, value: Value, rank: int) -> Value:
        b, n = self.mover.b, self.share.numbers
        row = b("ExpandDims", value, b.constant(0))
        if len(self.mover.mesh) == 1:
            return self.mover.lanes.gather(self.share.one_each(), row, self.what)
        return self.move(row, rank + 1, {0: n["place"]}, {0: (0, n["parts"])})

    def move(
        self, x: Value, rank: int, held: Mapping[int, Number], wanted: Box, adds: bool = False
    ) -> Value:
        starts, sizes = zip(*(wanted.get(axis, (0, -1)) for axis in range(rank)))
        box = [[held.get(axis, 0) for axis in range(rank)], starts, sizes]
        vectors = [numbers.vector(self.mover.b, each) for each in box]
        return self.mover.lanes.move(self.share, x, vectors, adds, self.what)
