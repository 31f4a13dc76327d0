"""The meeting at which the rank that has computed an element sends it to the others."""

import enum
import itertools
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import ops

WHAT = "the next batch of a dataset"
_SMALL_BYTES = 4096  # such an array travels in the header
_ALIGNMENT = 64  # TensorFlow copies an array that lacks it
_exchanges: "weakref.WeakValueDictionary[int, Exchange]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Mode(enum.IntEnum):
    """How the element that is being fetched gets here."""

    SOLO = 0  # the caller is not in step with the other ranks
    WHOLE = 1
    DEFERRED = 2  # only the shapes arrive now; see `windows`


class Outcome(enum.IntEnum):
    RECEIVED = 0
    MISSING = 1  # nobody has the result, so each rank computes it, and meets any error itself
    DIFFERENT = 2  # the ranks have read different inputs, so each computes it from rank 0's


class _Large(NamedTuple):
    """In the header, for an array that follows it."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Exchange:
    """TensorFlow calls it within a fetch from the iterator, so the ranks are in step."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        _exchanges[self.number] = self
        self.exact = True  # an error in the work comes where it does alone, and costs the same rows
        self.lock = threading.Lock()  # held during an eager fetch, for the fields below
        self.mode = Mode.WHOLE
        self.outcome = Outcome.RECEIVED
        self.deferred: tuple[int, list[Any]] | None = None  # the owner, and its values

    def __call__(self, digest: np.ndarray, mine: Any, succeeded: Any, *values: Any) -> list[Any]:
        made = values if mine and succeeded else None
        if self.mode == Mode.SOLO:
            self.outcome, received = Outcome.RECEIVED if made else Outcome.MISSING, None
        else:
            self.outcome, received = self._meet(digest, made, bool(succeeded))
        return [np.int64(self.outcome), *(received or values)]

    def _meet(self, digest: np.ndarray, values: Any, succeeded: bool) -> tuple[Outcome, Any]:
        ranks = world.current()
        offer = values and [_Large(v.shape, v.dtype) if self._follows(v) else v for v in values]
        digests, offers, fine = zip(*ranks.allgather((digest.tobytes(), offer, succeeded), WHAT))
        if not (self.exact or all(fine)):
            warn_of_error()
        if len(set(digests)) > 1:
            ops.agree([tf.constant(digest)], WHAT)  # counts as a repair, which the user hears of
            return Outcome.DIFFERENT, None
        owner = next((rank for rank, offer in enumerate(offers) if offer), None)
        if owner is None:
            return Outcome.MISSING, None
        large = [isinstance(item, _Large) for item in offers[owner]]
        if owner != ranks.rank:
            values = [empty(*v) if follows else v for v, follows in zip(offers[owner], large)]
        if self.mode == Mode.DEFERRED:
            self.deferred = owner, list(values)
        else:
            for array in itertools.compress(values, large):
                broadcast(array, owner)
        return Outcome.RECEIVED, list(values)

    def _follows(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray) and value.dtype != object and value.ndim > 0
        return is_array and (self.mode == Mode.DEFERRED or value.nbytes > _SMALL_BYTES)


def warn_of_error() -> None:
    log.notice(
        "A divided input pipeline raised an error. All ranks get it at the same element, but alone "
        "it may come at another, and cost other rows. To skip bad rows exactly as alone, put "
        "`ignore_errors()` right after the costly map."
    )


def numbered(number: Any) -> Exchange:
    return _exchanges[int(number)]


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(int(np.prod(shape)) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def broadcast(array: np.ndarray, owner: int) -> None:
    if array.size:
        _core.broadcast(bytes_of(array), owner, WHAT.encode())


def from_rank_0(*values: Any) -> list[Any]:
    return world.current().broadcast(list(values), WHAT)
