"""The arrays in what a call returns, and the same structure around other arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow import private


def arrays(returned: Any, names: Sequence[str] = ()) -> list[tuple[str, Any]]:
    """`names` has one for each leaf of the structure, or none."""
    leaves = tf.nest.flatten(returned)
    names = names or [f"result {n + 1}" if leaves[1:] else "the result" for n in range(len(leaves))]
    return [(name, np.asarray(p)) for name, leaf in zip(names, leaves) for p in _parts(leaf)]


def _parts(leaf: Any) -> Iterator[Any]:
    if not isinstance(leaf, tf.experimental.Optional):
        yield from filter(_is_plain, tf.nest.flatten(leaf, expand_composites=True))
    elif leaf.has_value():  # as Keras 3 returns several steps' results
        for inner in tf.nest.flatten(leaf.get_value()):
            yield from _parts(inner)


def _is_plain(part: Any) -> bool:
    if isinstance(part, tf.Tensor):
        return part.dtype not in (tf.variant, tf.resource)
    return isinstance(part, np.ndarray | np.generic | float)


def replaced(returned: Any, values: list[Any]) -> Any:
    """Left as it is where a tape watches it, or where it holds more than arrays."""
    parts = tf.nest.flatten(returned, expand_composites=True)
    present = [part for part in parts if part is not None]
    tensors = [part for part in present if isinstance(part, tf.Tensor)]
    if len(present) != len(values) or not all(map(_is_plain, present)):
        return returned
    if private.record.should_record_backprop(tensors) or private.in_forward_mode(tensors):
        return returned
    theirs = iter(values)
    parts = [None if part is None else _like(part, next(theirs)) for part in parts]
    return tf.nest.pack_sequence_as(returned, parts, expand_composites=True)


def _like(part: Any, value: Any) -> Any:
    if np.array_equal(part, value):
        return part
    if isinstance(part, tf.Tensor):
        return tf.constant(value)
    return value if isinstance(part, np.ndarray) else type(part)(value)
