"""A divided graph in per-rank mode, where every rank has traced the function and calls it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.calls import plans
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.private import Tensor


class Kept(NamedTuple):
    """What this rank keeps from the forward call of a pair, for its backward one."""

    runnable: plans.Runnable
    own: list[Tensor]

    def backward(self, cotangents: list[Tensor]) -> list[Tensor]:
        return self.runnable.backward(cotangents, self.own)

    def gathered(self) -> list[Tensor]:
        return self.runnable.gathered(self.own)


class Function(NamedTuple):
    runnable: plans.Runnable

    def __call__(self, turn: Any, args: list[Tensor]) -> tuple[list[Tensor], Kept]:
        results, kept = self.runnable.forward(args)
        return results, Kept(self.runnable, kept)


def plan(read: Callable[[], Graph], name: str, rows: int | None, args: Sequence[Tensor]) -> Any:
    """Ranks may capture variables in different orders, but they made them in the same."""
    ages = sorted(private.serial_number(arg) or 0 for arg in args if arg.dtype == tf.resource)
    places = {age: place for place, age in enumerate(ages)}
    identities = [
        -2 - places[private.serial_number(arg) or 0] if arg.dtype == tf.resource else place
        for place, arg in enumerate(args)
    ]
    return plans.agreed(read, name, rows, identities=identities)
