"""A batch whose rows lie on the ranks that made them, and what stands for it on rank 0."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import arrays
from matex_comm.serving import orders, tasks
from matex_comm.tensorflow import private
from matex_comm.tensorflow.private import Tensor

_ATTRIBUTE = "_matex_rows"
_kept: dict[Any, Sequence[Any]] = {}  # on a worker


@dataclass(eq=False)
class _Batch:
    key: Any
    own: Sequence[Any]  # rank 0's rows of each tensor


_batches: "weakref.WeakSet[_Batch]" = weakref.WeakSet()


def keep(key: Any, rows: Sequence[Any]) -> None:
    """On a worker: its rows of each of a batch's tensors, as arrays or as tensors."""
    _kept[key] = rows


def drop(key: Any) -> None:
    _kept.pop(key, None)


def placeholders(key: Any, own: Sequence[Any], total_rows: int) -> list[Tensor]:
    """On rank 0: tensors of the whole shapes, whose elements only a `tf.function` may read.

    The ranks' rows, in the order of the ranks, make up the batch. They are dropped with these.
    """
    batch, made = _Batch(key, own), []
    _batches.add(batch)
    weakref.finalize(batch, orders.later, drop, key).atexit = False
    for index, rows in enumerate(own):
        dtype = tf.as_dtype(rows.dtype)
        blank = arrays.aligned((total_rows, *rows.shape[1:]), dtype.as_numpy_dtype)
        made.append(private.adopt_array(blank, dtype))
        setattr(made[-1], _ATTRIBUTE, (batch, index))
    return made


def among(args: Sequence[Tensor]) -> dict[int, tuple[Any, int]]:
    """By place: the key and the index of each placeholder."""
    found = ((p, getattr(arg, _ATTRIBUTE, None)) for p, arg in enumerate(args if _batches else ()))
    return {place: (rows[0].key, rows[1]) for place, rows in found if rows}


def own_rows(placeholder: Tensor) -> Tensor:
    batch, index = getattr(placeholder, _ATTRIBUTE)
    return _as_tensor(batch.own[index])


def kept_rows(key: Any, index: int, dtype: tf.DType) -> Tensor:
    return _as_tensor(_kept[key][index]) if key in _kept else tf.zeros([0], dtype)


def completed(args: Sequence[Tensor], places: Sequence[int] | None = None) -> list[Tensor]:
    """The arguments with all their rows, for work on rank 0."""
    args = list(args)
    for place, (key, index) in among(args).items():
        if places is None or place in places:
            parts = [np.asarray(own_rows(args[place])), *tasks.ask_workers(_fetch, key, index)]
            whole = np.concatenate([part for part in parts if part is not None and len(part)])
            args[place] = private.adopt_array(whole, args[place].dtype)
    return args


def _fetch(key: Any, index: int) -> np.ndarray | None:
    return np.asarray(_kept[key][index]) if key in _kept else None


def _as_tensor(rows: Any) -> Tensor:
    return rows if tf.is_tensor(rows) else private.adopt_array(rows, tf.as_dtype(rows.dtype))
