"""What is known of a tensor before the graph runs, provided that the guards hold."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from matex_comm.tensorflow.partition.dims import Dim, Product, resolve

MOST_VALUES = 32  # the longest integer tensor whose values are followed


class Broadcast(NamedTuple):
    """The axes over which a broadcast's gradient is summed. A sum over a length of 1 is none."""

    certain: frozenset[int]
    possible: frozenset[int]


class Fact(NamedTuple):
    shape: tuple[Dim | None, ...] | None = None
    # Of a small integer tensor: an array of Dim or None. Of a list: its length, likewise.
    value: Any = None
    weight: bool = False  # computed from variables and constants alone

    def with_dims(self, change: Callable[[Dim], Dim | None]) -> "Fact":
        def each(dims: Iterable[Dim | None]) -> list[Dim | None]:
            return [change(dim) if isinstance(dim, Product) else dim for dim in dims]

        value = self.value
        if isinstance(value, np.ndarray):
            value = array(each(value.flat)).reshape(value.shape)
        return Fact(None if self.shape is None else tuple(each(self.shape)), value, self.weight)

    def resolved(self) -> "Fact":
        dims = [*(self.shape or ()), *getattr(self.value, "flat", ())]
        return self.with_dims(resolve) if any(isinstance(d, Product) for d in dims) else self

    def meet(self, other: "Fact") -> "Fact":
        """What holds of both."""
        a, b = self.resolved(), other.resolved()
        shape: tuple[Dim | None, ...] | None = None
        value: Any = None
        if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
            shape = tuple(_common(a.shape, b.shape))
        if isinstance(a.value, np.ndarray) and isinstance(b.value, np.ndarray):
            if a.value.shape == b.value.shape:
                value = array(_common(a.value.flat, b.value.flat)).reshape(a.value.shape)
        elif isinstance(a.value, Broadcast) and isinstance(b.value, Broadcast):
            value = a.value if a.value == b.value else None
        return Fact(shape, value, a.weight and b.weight)

    def key(self) -> Any:
        """Equal for facts that say the same."""
        shape, value, weight = self.resolved()
        return shape, (value.shape, *value.flat) if isinstance(value, np.ndarray) else value, weight


def _common(ours: Iterable[Dim | None], theirs: Iterable[Dim | None]) -> list[Dim | None]:
    return [a if a == b else None for a, b in zip(ours, theirs)]


def array(dims: Iterable[Dim | None]) -> np.ndarray:
    """A vector of sizes. NumPy would take a `Product` for a pair."""
    dims = list(dims)
    made = np.empty(len(dims), object)
    for place, dim in enumerate(dims):
        made[place] = dim
    return made


def scalar(dim: Dim | None) -> np.ndarray:
    return array([dim]).reshape(())
