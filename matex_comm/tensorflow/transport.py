"""Turns arrays and strings into plain tensors that the core can move, and back."""

from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow import private

Tensor = Any


def is_dense(value: object) -> bool:
    """Whether this is a tensor that the core can move."""
    return isinstance(value, tf.Tensor) and value.dtype not in (tf.string, tf.variant, tf.resource)


def as_tensor(value: Any) -> Any:
    """An array as a tensor, as Keras would convert it; anything else as it is."""
    is_array = isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc"
    return tf.convert_to_tensor(value) if is_array else value


def attached(tensor: Tensor) -> dict[str, Any]:
    """What Keras has hung on a tensor."""
    found = {name: getattr(tensor, name, None) for name in (private.MASK, private.LOGITS)}
    return {name: value for name, value in found.items() if value is not None}


def to_plain(tensor: Tensor) -> Tensor:
    if tensor.dtype != tf.string:
        return tensor
    return tf.io.decode_raw(tf.io.serialize_tensor(tensor), tf.uint8)


def from_plain(plain: Tensor, like: Any) -> Tensor:
    """`like` is the original tensor, or its spec."""
    if like.dtype == tf.string:
        letters = tf.gather([bytes([code]) for code in range(256)], tf.cast(plain, tf.int32))
        plain = tf.io.parse_tensor(tf.strings.reduce_join(letters), tf.string)
    return plain if tf.executing_eagerly() else tf.ensure_shape(plain, like.shape)
