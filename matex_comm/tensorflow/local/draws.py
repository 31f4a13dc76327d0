"""On local batches, each rank's dropout and noise are its own, even from equal seeds."""

from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.private import Tensor

_MODULUS = 2**31 - 1


def get_seed(original: Any, op_seed: Any) -> tuple[Any, Any]:
    first, second = original(op_seed)
    ranks = world.current()
    is_own = state.own_draws or (ranks.local_batches and not tf.executing_eagerly())
    if is_own and isinstance(second, int):
        second = (second + 1_000_003 * ranks.rank) % _MODULUS
    return first, second


def skip_ahead(
    original: Any, shape: Any, key: Tensor, counter: Tensor, *args: Any, **rest: Any
) -> Any:
    """For a stateless op. The top of Philox's counter takes the rank."""
    if state.own_draws:
        step = tf.constant([0, world.current().rank], tf.int64)
        counter = tf.bitcast(tf.bitcast(counter, tf.int64) + step, tf.uint64)
    return original(shape, key, counter, *args, **rest)
