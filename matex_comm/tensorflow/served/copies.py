"""What a rank holds for the script between calls: whole copies on the workers, and shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import arrays, world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.private import Tensor

_SMALL_BYTES = 1 << 14  # such a value travels within its order


class Delivery(NamedTuple):
    """A value that rank 0 is about to send."""

    number: int
    kind: private.VariableKind | None
    value: Tensor

    def label(self) -> tuple[Any, ...]:
        array = private.view_of(self.value)
        content = array if array.nbytes <= _SMALL_BYTES else None
        return self.number, self.kind, self.value.dtype, array.shape, content


@dataclass
class _Shard:
    """This rank's rows. The version before the last stays, for a reader and for a failed step."""

    handle: Tensor
    versions: dict[int, Tensor]
    loaded: int | None = None  # the version that the variable is known to hold


wholes: dict[int, Tensor] = {}  # by the number of the mirror: a handle, or a constant
_shards: dict[int, _Shard] = {}


def send(deliveries: Sequence[Delivery]) -> None:
    for delivery in deliveries:
        if (array := private.view_of(delivery.value)).nbytes > _SMALL_BYTES:
            _core.broadcast(arrays.bytes_of(array), 0, b"the sending of a variable")


def receive(labels: Sequence[tuple[Any, ...]]) -> None:
    for number, kind, dtype, shape, array in labels:
        if array is None:
            array = arrays.aligned(shape, dtype.as_numpy_dtype)
            _core.broadcast(arrays.bytes_of(array), 0, b"the sending of a variable")
        if kind is None:
            wholes[number] = private.adopt_array(array, dtype)
            continue
        if number not in wholes:
            wholes[number] = private.new_variable(kind)
        private.assign_variable(wholes[number], array, dtype)


def free(number: int) -> None:
    wholes.pop(number, None)
    _shards.pop(number, None)
    _core.trim_pool()


def load_shard(number: int, version: int | None, whole: Tensor, dtype: tf.DType) -> Tensor:
    """The handle of a variable with this rank's rows: of that version, or else of `whole`."""
    if version is None:
        array = private.view_of(private.read_variable(whole, dtype))
        mine = array[world.rows_of(world.current().rank, len(array))].copy()
        kind = private.VariableKind(dtype, mine.shape, private.device_type_of(whole))
        version, first = -1, private.adopt_array(mine, dtype)
        _shards[number] = _Shard(private.new_variable(kind), {version: first})
    shard = _shards[number]
    if shard.loaded != version:
        private.assign_variable(shard.handle, shard.versions[version], dtype)
    shard.versions, shard.loaded = {version: shard.versions[version]}, None
    return shard.handle


def keep_shard(number: int, version: int, dtype: tf.DType) -> None:
    """After a step, failed or not."""
    shard = _shards[number]
    shard.versions[version], shard.loaded = private.read_variable(shard.handle, dtype), version


def changed_everywhere(numbers: list[int], version: int) -> list[bool]:
    """After a failed step: whether it has written each variable on all ranks. A collective."""

    def has_changed(number: int) -> bool:  # TensorFlow writes to no buffer that we still hold
        versions = _shards[number].versions if number in _shards else {}
        views = map(private.view_of, versions.values())
        return version in versions and not np.may_share_memory(*views)

    each = world.current().allgather(list(map(has_changed, numbers)), "a failed step")
    return list(map(all, zip(*each)))


def rows(number: int, version: int) -> np.ndarray:
    return private.view_of(_shards[number].versions[version])
