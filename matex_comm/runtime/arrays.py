"""NumPy arrays as the core takes them, and its allreduce on them."""

import math
from typing import Any

import numpy as np

from matex_comm import _core

_ALIGNMENT = 64  # TensorFlow copies an array that lacks it


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array whose memory has not been touched."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class Reduction:
    """A fused sum over ranks of arrays of one type. It starts at once, and `wait` ends it."""

    def __init__(self, arrays: list[np.ndarray], scale: float = 1.0, slot: int = 0) -> None:
        self._arrays = arrays
        dtype = arrays[0].dtype
        if any(array.dtype != dtype for array in arrays):
            raise ValueError(f"one bucket holds one type, not {[str(a.dtype) for a in arrays]}")
        self._bucket = _core.Allreduce(slot, arrays, _core.TYPES[dtype.name], scale)

    @property
    def done(self) -> bool:
        return self._bucket.done

    def wait(self, out: list[np.ndarray] | None = None, check: bool = True) -> list[np.ndarray]:
        """The sums: in `out`, or else as read-only views of the core's buffer where it can lend."""
        self._bucket.wait(check)
        if out is None and (offsets := self._bucket.offsets()) is not None:
            lent = np.frombuffer(memoryview(self._bucket), np.uint8)  # holds the loan
            return [np.ndarray(a.shape, a.dtype, lent, at) for a, at in zip(self._arrays, offsets)]
        out = out or [np.empty_like(array) for array in self._arrays]
        self._bucket.copy_to(out)
        return out
