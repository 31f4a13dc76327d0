"""A worker's whole copies of the script's variables and constants, and how they get there."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matex_comm import _core
from matex_comm.runtime import arrays
from matex_comm.tensorflow import private
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import sharded

_SMALL_BYTES = 1 << 14  # such a value travels within its order
_WHAT = b"the sending of a variable"


class Label(NamedTuple):
    """What an order says of a value that rank 0 sends."""

    number: int
    kind: private.VariableKind | None  # None for a constant
    dtype: Any
    shape: tuple[int, ...]
    content: np.ndarray | None  # None if a broadcast follows


class Delivery(NamedTuple):
    label: Label
    array: np.ndarray

    @classmethod
    def of(cls, number: int, kind: private.VariableKind | None, value: Tensor) -> "Delivery":
        array = private.view_of(value)
        content = array if array.nbytes <= _SMALL_BYTES else None
        return cls(Label(number, kind, value.dtype, array.shape, content), array)


wholes: dict[int, Tensor] = {}  # by the number of the mirror: a handle, or a constant
_filled: dict[int, Any] = {}  # the type of each of those variables that has not been emptied


def send(deliveries: Sequence[Delivery]) -> None:
    for label, array in deliveries:
        if label.content is None:
            _core.broadcast(arrays.bytes_of(array), 0, _WHAT)


def receive(labels: Sequence[Label]) -> None:
    for number, kind, dtype, shape, array in labels:
        if array is None:
            array = arrays.aligned(shape, dtype.as_numpy_dtype)
            _core.broadcast(arrays.bytes_of(array), 0, _WHAT)
        keep(number, kind, private.adopt_array(array, dtype))


def keep(number: int, kind: private.VariableKind | None, value: Tensor) -> None:
    if kind is None:
        wholes[number] = value
        return
    if number not in wholes:
        wholes[number] = private.new_variable(kind)
    private.assign_variable(wholes[number], value, kind.dtype)
    _filled[number] = kind.dtype


def empty(numbers: Iterable[int]) -> None:
    """Free these variables' values. Their handles stay, as a pair may have kept them."""
    for number in _filled.keys() & numbers:
        dtype = _filled.pop(number)
        private.assign_variable(wholes[number], np.empty(0, dtype.as_numpy_dtype), dtype)


def free(number: int) -> None:
    wholes.pop(number, None)
    _filled.pop(number, None)
    sharded.keep_only(number, None)
    _core.trim_pool()
