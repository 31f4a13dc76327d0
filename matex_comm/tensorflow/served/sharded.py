"""A rank's shards of variables, and the moves that cut a variable, cut it anew or gather it.

A shard is a variable of its own. What it held before a step stays until that step is over, for a
thread that reads meanwhile and in case the step fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import arrays, world
from matex_comm.serving import tasks
from matex_comm.tensorflow import private
from matex_comm.tensorflow.private import Tensor

Key = tuple[int, int]  # the number of a variable's mirror, and the axis along which it is cut


class Move(NamedTuple):
    number: int
    kind: private.VariableKind
    shape: tuple[int, ...]  # of the whole value
    source: int | None  # the axis of the shards that have the value; None for rank 0's variable
    target: int | None  # the axis of those to make; None for the whole value on every rank


@dataclass
class _Step:
    number: int = -1
    before: dict[Key, Tensor] = field(default_factory=dict)


@dataclass
class _Store:
    handles: dict[Key, Tensor] = field(default_factory=dict)
    dtypes: dict[Key, tf.DType] = field(default_factory=dict)
    step: _Step = field(default_factory=_Step)


_store = _Store()


def cut(move: Move, whole: Tensor | None = None) -> None:
    """A collective. Rank 0 passes its variable's value, if that is the source."""
    assert move.target is not None
    mine, key = moved(move, whole), (move.number, move.target)
    handle = private.new_variable(move.kind._replace(shape=tuple(mine.shape)))
    private.assign_variable(handle, mine, mine.dtype)
    _store.handles[key], _store.dtypes[key] = handle, mine.dtype


def moved(move: Move, whole: Tensor | None = None) -> Tensor:
    """A collective that gives each rank what it is to hold, and sends it no more than that."""
    rank, (wanted_start, wanted_size) = world.current().rank, _box(move.shape, move.target)
    if move.source is not None:
        held = private.view_of(_read((move.number, move.source)))
    elif rank == 0:
        held = private.view_of(whole)
    else:
        held = np.empty([0] * len(move.shape), move.kind.dtype.as_numpy_dtype)
    held_start, _ = _box(move.shape, move.source)
    box = np.array([world.current().size, 0, 1, *held_start, *wanted_start, *wanted_size], np.int64)
    mine, shape = arrays.aligned(wanted_size, held.dtype), np.array(held.shape, np.int64)
    _core.move(arrays.bytes_of(mine), arrays.bytes_of(held), box, shape, 0, held.itemsize, False)
    return private.adopt_array(mine, move.kind.dtype)


def _box(shape: tuple[int, ...], axis: int | None) -> tuple[list[int], tuple[int, ...]]:
    """The start and the size of this rank's shard along that axis, or else of the whole."""
    start, size = [0] * len(shape), list(shape)
    if axis is not None:
        rows = world.rows_of(world.current().rank, shape[axis])
        start[axis], size[axis] = rows.start, rows.stop - rows.start
    return start, tuple(size)


def keep_only(number: int, axis: int | None) -> None:
    """Free a variable's shards, but for those along this axis."""
    for key in [key for key in _store.handles if key[0] == number and key[1] != axis]:
        del _store.handles[key], _store.dtypes[key]


def begin_step(number: int, keys: Sequence[Key]) -> list[Tensor]:
    """The handles of these shards. One op keeps all their values, and copies none."""
    handles = list(map(_store.handles.__getitem__, keys))
    values = private.read_variables(handles, map(_store.dtypes.__getitem__, keys))
    _store.step = _Step(number, dict(zip(keys, values)))
    return handles


def end_step() -> None:
    _store.step = _Step()


def undo_partial_writes(number: int, keys: Sequence[Key]) -> list[bool]:
    """A collective after a failed step. Returns which variables it has written on all ranks."""
    before = _store.step.before if _store.step.number == number else {}

    def has_changed(key: Key) -> bool:  # TensorFlow writes to no buffer that we still hold
        views = (private.view_of(each) for each in (before[key], _read(key)))
        return not np.may_share_memory(*views)

    mine = [key in before and has_changed(key) for key in keys]
    done = list(map(all, zip(*world.current().allgather(mine, "a failed step"))))
    for key, is_changed, is_done in zip(keys, mine, done):
        if is_changed and not is_done:
            private.assign_variable(_store.handles[key], before[key], _store.dtypes[key])
    return done


def fetched(key: Key, shape: tuple[int, ...], running: int | None) -> np.ndarray:
    """On rank 0, with no order: the whole value, as it was before the step that is running."""
    parts = [rows(key, running), *tasks.ask_workers(rows, key, running)]
    return np.concatenate(parts, key[1], arrays.aligned(shape, parts[0].dtype))


def rows(key: Key, running: int | None) -> np.ndarray:
    now = _read(key)  # first: if that step has not begun here after this, it had not before
    step = _store.step
    return private.view_of(step.before.get(key, now) if step.number == running else now)


def _read(key: Key) -> Tensor:
    return private.read_variable(_store.handles[key], _store.dtypes[key])
