"""BatchNormalization over the whole batch: one small sum over ranks, and one in backprop."""

from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import ops
from matex_comm.tensorflow.context import state

Tensor = Any


def whole_moments(mean: Tensor, variance: Tensor, count: Tensor = None) -> tuple[Tensor, Tensor]:
    """Combine the ranks' moments, each over `count` values or else over its rows.

    In float64, so that the spread of the ranks' means does not cancel.
    """
    rows, what = state.rows, f"the moments of a BatchNormalization of shape {mean.shape}"
    m, v = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
    weight = rows.count / rows.total
    if count is not None:
        count = tf.cast(count, tf.float64)
        weight = tf.math.divide_no_nan(count, ops.total(count, rows.span, what))
    both = ops.total(tf.stack([m, v + m * m]) * weight, rows.span, what)
    m, square = tf.unstack(ops.share(both, rows.span, what), 2)
    return tf.cast(m, mean.dtype), tf.cast(square - m * m, variance.dtype)


def moments(original: Any, layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
    mean, variance = original(layer, inputs, *args, **kwargs)
    if state.rows is None:
        return mean, variance
    mask = next(filter(tf.is_tensor, [*args, *kwargs.values()]), None)
    return whole_moments(mean, variance, None if mask is None else tf.math.count_nonzero(mask))


def fused(original: Any, layer: Any, inputs: Tensor, mask: Tensor, training: Any) -> Tensor:
    """Keras 2's single op cannot pause for the other ranks, so this does the same in steps."""
    if state.rows is None:
        return original(layer, inputs, mask=mask, training=training)

    def train() -> Tensor:
        axes = [axis for axis in range(inputs.shape.rank) if axis not in layer.axis]
        x = tf.cast(inputs, layer.moving_mean.dtype)
        mean = tf.reduce_mean(x, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keepdims=True)
        mean, variance = whole_moments(mean, variance)
        count = tf.size(x, tf.int64) // tf.size(mean, tf.int64) // state.rows.count
        count = tf.cast(count * state.rows.total, x.dtype)
        unbiased = variance * count / tf.maximum(count - 1, 1)  # as the fused op stores it
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, unbiased)):
            moving.assign_sub((moving - tf.reshape(value, [-1])) * (1 - layer.momentum))
        beta, gamma = (
            None if weight is None else tf.reshape(weight, tf.shape(mean))
            for weight in (layer.beta, layer.gamma)
        )
        y = tf.nn.batch_normalization(x, mean, variance, beta, gamma, max(layer.epsilon, 1.001e-5))
        return tf.cast(y, inputs.dtype)

    def infer() -> Tensor:
        return original(layer, inputs, mask=mask, training=False)

    if tf.is_tensor(training):
        return tf.cond(training, train, infer)
    return train() if training else infer()
