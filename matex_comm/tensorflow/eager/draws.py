"""Random numbers in a divided layer: on a rank's rows, the ones that they get in the serial run."""

from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow.context import state

Tensor = Any


def draw_and_slice(original: Any, shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    rows = state.rows
    if rows is None:
        return original(shape, *args, **kwargs)
    sizes = tf.cast(shape, tf.int64)
    per_row = sizes[0] // rows.count  # more than 1 where another axis is folded into the batch's
    whole = original(tf.concat([[per_row * rows.total], sizes[1:]], 0), *args, **kwargs)
    return tf.reshape(whole[per_row * rows.start : per_row * rows.stop], shape)


def skip_ahead(
    original: Any,
    shape: Any,
    key: Tensor,
    counter: Tensor,
    alg: Any,
    dtype: Any = tf.float32,
    name: str | None = None,
) -> Tensor:
    """Philox makes 128 bits for each value of its counter, so a rank can start at its own rows."""
    rows = state.rows
    if rows is None:
        if state.own_draws and world.current().local_batches:
            counter = _advance(counter, 0, world.current().rank)
        return original(shape, key=key, counter=counter, alg=alg, dtype=dtype, name=name)
    group = 2 if tf.as_dtype(dtype) == tf.float64 else 4
    count = tf.reduce_prod(tf.cast(shape, tf.int64))
    first = count // rows.count * rows.start
    counter = _advance(counter, first // group, 0)
    drawn = original([count + first % group], key=key, counter=counter, alg=alg, dtype=dtype)
    return tf.reshape(drawn[first % group :], shape)


def _advance(counter: Tensor, low: Any, high: Any) -> Tensor:
    step = tf.stack([tf.cast(low, tf.int64), tf.cast(high, tf.int64)])
    return tf.bitcast(tf.bitcast(counter, tf.int64) + step, tf.uint64)
