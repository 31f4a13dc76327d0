"""The Keras layers whose eager calls may be traced, since that runs none of the script's Python and
leaves none of their own state changed. A test walks `keras.layers`, and compares each with itself.
"""

from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private

_PER_RANK = """
    Conv{}D Conv{}DTranspose DepthwiseConv{}D SeparableConv{}D ConvLSTM{}D SpatialDropout{}D
    AveragePooling{}D MaxPooling{}D GlobalAveragePooling{}D GlobalMaxPooling{}D ConvLSTM{}DCell
    AdaptiveAveragePooling{}D AdaptiveMaxPooling{}D Cropping{}D UpSampling{}D ZeroPadding{}D
"""
_OTHERS = """
    Add Average Concatenate Dot Maximum Minimum Multiply Subtract
    AdditiveAttention Attention GroupedQueryAttention MultiHeadAttention
    RNN GRU LSTM SimpleRNN Bidirectional TimeDistributed
    GRUCell LSTMCell SimpleRNNCell StackedRNNCells ConvLSTMCell
    Activation ELU LeakyReLU PReLU ReLU Softmax Dense EinsumDense Embedding Identity Masking
    BatchNormalization GroupNormalization LayerNormalization RMSNormalization UnitNormalization
    Normalization Rescaling Resizing AlphaDropout Dropout GaussianDropout GaussianNoise
    Flatten Permute RepeatVector Reshape InputLayer Functional Sequential
"""
LISTED = {*_OTHERS.split(), *(name.format(n) for name in _PER_RANK.split() for n in (1, 2, 3))}
_METHODS = ("call", "__call__", "compute_mask")
_CALLED = ("activation", "recurrent_activation", "adjustment")


def _is_built_in(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith(("keras.", "tf_keras."))


def allows(keras: private.Keras, layer: Any, is_within_its_call: bool) -> bool:
    """A model may be the script's own, if all that remains to be run of it is Keras's."""
    parts = private.layers_in(layer)
    calls = [
        call for part in parts if isinstance(part, keras.Model) for call in keras.calls_in(part)
    ]
    for called, arguments in [(layer, ()), *calls]:
        is_layer = isinstance(called, keras.Layer)
        given = tf.nest.flatten(arguments) + ([] if is_layer else private.settings_of(called))
        if holds_a_mask(called) or any(map(callable, given)):
            return False
        if not (is_layer or _is_built_in(type(called))):
            return False
    return all(_is_plain(keras, part) for part in parts[is_within_its_call:])


def holds_a_mask(layer: Any) -> bool:
    """An RNN cell's dropout mask outlives a call, so the cell is traced only with its RNN."""
    return any(
        hasattr(part, "state_size") and not hasattr(part, "cell") and _draws(part)
        for part in [layer, *getattr(layer, "cells", ())]
    )


def _is_plain(keras: private.Keras, layer: Any) -> bool:
    name = type(layer).__name__
    if name not in LISTED or not _is_built_in(type(layer)) or not layer.built:
        return False
    functions = filter(None, (getattr(layer, each, None) for each in (*_METHODS, *_CALLED)))
    tensors = [value for value in vars(layer).values() if isinstance(value, tf.Tensor)]
    if tensors and private.record.should_record_backprop(tensors):  # in a weight's place
        return False
    if layer.activity_regularizer or private.is_rematerialized(layer):
        return False
    # Keras 2 seeds its draws from Python, and TimeDistributed folds time by what it knows of it.
    if not keras.is_3 and _draws(layer):
        return False
    if name == "TimeDistributed" and any(map(_draws_or_normalizes, private.layers_in(layer))):
        return False
    return all(map(_is_built_in, functions))


def _draws(layer: Any) -> bool:
    rates = ("rate", "stddev", "dropout", "recurrent_dropout", "_dropout")
    return any(getattr(layer, name, 0) for name in rates)


def _draws_or_normalizes(layer: Any) -> bool:
    return type(layer).__name__ == "BatchNormalization" or _draws(layer)
