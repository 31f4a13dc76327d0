"""Arithmetic on lengths, done now where they are known, and otherwise by the graph."""

import operator
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Builder, Value

Number = int | Value  # an int32 scalar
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
    if op == "Mul" and 0 in (x, y):
        return 0
    neutral = {"Mul": 1, "Div": 1, "AddV2": 0, "Sub": 0}.get(op)
    if y == neutral or (x == neutral and op in ("Mul", "AddV2")):
        return x if y == neutral else y
    return b.cast(b(op, tensor(b, x), tensor(b, y)), tf.int32)


def either(b: Builder, flag: Number, if_1: Number, if_0: Number) -> Number:
    return compute(b, "AddV2", if_0, compute(b, "Mul", flag, compute(b, "Sub", if_1, if_0)))


def vector(b: Builder, numbers: Sequence[Number], dtype: tf.DType = tf.int32) -> Value:
    if all(isinstance(number, int) for number in numbers):
        return b.constant(list(numbers), dtype)
    return b.cast(b("Pack", [tensor(b, number) for number in numbers]), dtype)


def replaced(b: Builder, old: Value, length: int, new: Mapping[int, Number]) -> Value:
    """A tensor of so many integers, with some of them changed."""
    flat, places = b("Reshape", old, b.constant([length])), range(length)
    values = vector(b, [new.get(place, 0) for place in places], old.dtype)
    chosen = b("SelectV2", b.constant([place in new for place in places], tf.bool), values, flat)
    return b("Reshape", chosen, b("Shape", old))
