"""The Keras layers that are known to treat each row apart, and the calls in which they do.

A test walks `keras.layers`, and compares each of these with its serial self over settings, input
ranks and types. Any other layer runs whole in eager code.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow import private

_PER_RANK = """
    Conv{}D Conv{}DTranspose DepthwiseConv{}D SeparableConv{}D ConvLSTM{}D SpatialDropout{}D
    AveragePooling{}D MaxPooling{}D GlobalAveragePooling{}D GlobalMaxPooling{}D
    AdaptiveAveragePooling{}D AdaptiveMaxPooling{}D Cropping{}D UpSampling{}D ZeroPadding{}D
"""
MERGES = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
ATTENTION = {"AdditiveAttention", "Attention", "GroupedQueryAttention", "MultiHeadAttention"}
RECURRENT = {"RNN", "GRU", "LSTM", "SimpleRNN", "Bidirectional"}
# For each layer, the least rank of an input whose first axis is the batch.
LEAST_RANK = {
    **{name.format(n): n + 2 for name in _PER_RANK.split() for n in (1, 2, 3)},
    **dict.fromkeys([*ATTENTION, *RECURRENT, "TimeDistributed"], 3),
    **dict.fromkeys(
        [
            *MERGES,
            *["Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"],
            *["Dense", "EinsumDense", "Identity", "Masking"],
            *["BatchNormalization", "GroupNormalization", "LayerNormalization"],
            *["RMSNormalization", "UnitNormalization", "Normalization", "Rescaling"],
            *["AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"],
            *["Flatten", "Permute", "RepeatVector", "Reshape"],
            *["GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells", "ConvLSTMCell"],
            *(f"ConvLSTM{n}DCell" for n in (1, 2, 3)),
        ],
        2,
    ),
    "Embedding": 1,
    "Resizing": 4,
}
# Any of these settings makes rows meet, or outlive the call.
_BARRED = (
    *("activity_regularizer", "stateful", "time_major", "quantization_mode"),
    *("virtual_batch_size", "renorm", "adjustment"),
)
# Not float16: a sum of the ranks' gradients would overflow elsewhere than the serial one does.
_TYPES = {"bfloat16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"}
_PARTS = ("cell", "cells", "layer", "forward_layer", "backward_layer")


def is_built_in(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith(("keras.", "tf_keras."))


def is_listed(layer: Any) -> bool:
    is_layer = hasattr(layer, "activity_regularizer")  # `keras.ops` has classes of the same names
    return type(layer).__name__ in LEAST_RANK and is_layer and is_built_in(type(layer))


def is_setting(argument: object) -> bool:
    return argument is None or isinstance(argument, bool | str)


def holds_a_mask(layer: Any) -> bool:
    """An RNN cell's dropout mask outlives a call, so the cell is divided only with its RNN."""
    return any(
        hasattr(part, "state_size") and not hasattr(part, "cell") and _draws_or_normalizes(part)
        for part in [layer, *getattr(layer, "cells", ())]
    )


def allows_call(keras: private.Keras, layer: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """For real or symbolic tensors, all of which begin with the batch's length."""
    others = {name: value for name, value in kwargs.items() if name != "mask"}
    tensors = [leaf for leaf in tf.nest.flatten((args, others)) if not is_setting(leaf)]
    ranks = [len(tensor.shape) for tensor in tensors]
    if not ranks or not all(tf.as_dtype(tensor.dtype).name in _TYPES for tensor in tensors):
        return False
    name = type(layer).__name__
    has_states = name in RECURRENT or name.startswith("ConvLSTM")
    # Tensors of unlike ranks broadcast from their last axes, and Softmax does that with its mask.
    if (len(set(ranks)) > 1 and not has_states) or (
        name == "Softmax" and kwargs.get("mask") is not None
    ):
        return False
    return _allows(keras, layer, ranks[0])


def allows_model(keras: private.Keras, model: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """A Functional or Sequential model of allowed calls, on inputs of the ranks that it knows."""
    calls = keras.calls_in(model)
    if not calls or not args:
        return False
    given, known = tf.nest.flatten(args[0]), tf.nest.flatten(model.inputs)
    if [len(getattr(x, "shape", ())) for x in given] != [len(x.shape) for x in known]:
        return False
    # The script may ask for a gradient with respect to an output, which must then be a leaf.
    outputs = {id(output) for output in tf.nest.flatten(model.outputs)}
    for layer, arguments in calls:
        leaves = [leaf for leaf in tf.nest.flatten(arguments) if not is_setting(leaf)]
        if not all(
            isinstance(leaf, keras.KerasTensor) and id(leaf) not in outputs for leaf in leaves
        ):
            return False
        if isinstance(layer, keras.Model):
            is_plain = _is_untouched(layer) and not layer.activity_regularizer
            if not (is_plain and allows_model(keras, layer, *arguments)):
                return False
        elif holds_a_mask(layer) or not allows_call(keras, layer, *arguments):
            return False
    return True


def _is_untouched(layer: Any) -> bool:
    """The call has no code of the script's, and no tensor that it has put in a weight's place."""
    methods = (getattr(layer, name) for name in ("call", "__call__", "compute_mask"))
    tensors = [value for value in vars(layer).values() if isinstance(value, tf.Tensor)]
    is_watched = tensors and private.record.should_record_backprop(tensors)
    return (
        all(map(is_built_in, methods)) and not is_watched and not private.is_rematerialized(layer)
    )


def _allows(keras: private.Keras, layer: Any, rank: int) -> bool:
    name = type(layer).__name__
    if not is_listed(layer) or rank < LEAST_RANK[name] or not _is_untouched(layer):
        return False
    if any(getattr(layer, setting, None) for setting in _BARRED):
        return False
    if (layer.compute_dtype or "float32") not in _TYPES:
        return False
    if not keras.is_3 and name.startswith("ConvLSTM") and _draws_or_normalizes(layer):
        return False  # it keeps its first dropout mask for good
    return _axes_spare_rows(layer, rank) and _parts_spare_rows(keras, layer, rank)


def _axes_spare_rows(layer: Any, rank: int) -> bool:
    axes = [getattr(layer, name) for name in ("axis", "axes") if hasattr(layer, name)]
    axes += [private.attention_axes(layer) or []]
    if any(axis is None or axis in (0, -rank) for axis in tf.nest.flatten(axes)):
        return False
    name = type(layer).__name__
    if name == "EinsumDense":
        inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
        first = inputs[0]
        is_first = first == outputs[0] and first not in kernel + (layer.bias_axes or "")
        return is_first and (first != "." or rank > len(inputs.strip(".")))
    if name == "Rescaling":
        return max(np.ndim(layer.scale), np.ndim(layer.offset)) < rank
    noise = getattr(layer, "noise_shape", None)
    return name.startswith("Spatial") or noise is None or (len(noise) == rank and noise[0] is None)


def _parts_spare_rows(keras: private.Keras, layer: Any, rank: int) -> bool:
    for name in ("activation", "recurrent_activation"):
        function = getattr(layer, name, None)
        if hasattr(function, "activity_regularizer"):
            if not _allows(keras, function, rank):
                return False
        elif function is not None and not is_built_in(function):
            return False
    parts = [p for name in _PARTS for p in tf.nest.flatten(getattr(layer, name, None) or [])]
    if type(layer).__name__ == "TimeDistributed":
        # It folds or maps time in ways that vary by release, which would reorder the draws.
        if any(map(_draws_or_normalizes, private.layers_in(layer))):
            return False
        rank -= 1
    return all(_allows(keras, part, rank) for part in parts)


def _draws_or_normalizes(layer: Any) -> bool:
    rates = ("rate", "stddev", "dropout", "recurrent_dropout")
    return type(layer).__name__ == "BatchNormalization" or any(getattr(layer, r, 0) for r in rates)
