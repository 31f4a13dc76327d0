"""A script that holds a large array and trains on its rows, at the driver's command."""

import numpy as np
import tensorflow as tf
from harness import channel

# Few weights and many rows, so that nearly all that a step sends is its batch.
_ROWS, _FEATURES, _UNITS = 16384, 256, 16
_weights = tf.Variable(tf.zeros((_FEATURES, _UNITS)))
_held: list[np.ndarray] = []


@tf.function(autograph=False)
def _step(rows: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(rows @ _weights - 1))
    _weights.assign_sub(1e-3 * tape.gradient(loss, _weights))


def hold(size: int) -> channel.Message:
    """Replace the array with one of `size` bytes, in whole batches, and at least one."""
    shape = (max(1, size // (4 * _ROWS * _FEATURES)), _ROWS, _FEATURES)
    _held[:] = [np.random.default_rng(0).random(shape, np.float32)]
    return {"bytes": _held[0].nbytes, "matex": channel.matex_engaged()}


def epoch() -> channel.Message:
    for batch in _held[0]:
        _step(tf.constant(batch))
    return {"divided": channel.divided()}


if __name__ == "__main__":
    channel.serve(hold, epoch)
