"""Walks `keras.layers`: each that eager code divides is compared with its serial self."""

import inspect
import re

import numpy as np
import tensorflow as tf
from harness import KERAS_3, around, case, data, keras, layers, main, plans

from matex_comm.runtime import world
from matex_comm.tensorflow.eager import catalogue

ROWS = 6
MERGES = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
ATTENTION = {"AdditiveAttention", "Attention", "GroupedQueryAttention", "MultiHeadAttention"}
RECURRENT = {"RNN", "GRU", "LSTM", "SimpleRNN", "Bidirectional", "TimeDistributed"}
UNCALLED = {"StackedRNNCells", "InputLayer"}
BY_PARAMETER = {
    "units": 3,
    "filters": 2,
    "kernel_size": 2,
    "pool_size": 2,
    "output_size": 2,
    "rate": 0.4,
    "stddev": 0.3,
    "activation": "softmax",
    "num_heads": 2,
    "key_dim": 2,
    "head_dim": 2,
    "num_query_heads": 2,
    "num_key_value_heads": 1,
    "input_dim": 5,
    "output_dim": 3,
    "axes": -1,
    "dims": (2, 1),
    "n": 2,
    "target_shape": (-1,),
    "scale": 0.5,
    "height": 3,
    "width": 3,
}
SPECIAL = {
    "RNN": lambda: layers.RNN([layers.LSTMCell(3, dropout=0.3), layers.GRUCell(2)]),
    "Bidirectional": lambda: layers.Bidirectional(layers.SimpleRNN(2, recurrent_dropout=0.3)),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "Normalization": lambda: layers.Normalization(mean=[1, 2, 3, 4], variance=[1, 2, 3, 4]),
    "EinsumDense": lambda: layers.EinsumDense("...c,cd->...d", 2),
}
# Settings under which rows meet, on square inputs, where that would go unnoticed.
ACROSS_ROWS = [
    lambda: layers.Softmax(0),
    lambda: layers.LayerNormalization([0, 1, 2]),
    lambda: layers.BatchNormalization(0),
    lambda: layers.Dropout(0.5, noise_shape=(1, ROWS, ROWS)),
    lambda: layers.TimeDistributed(layers.Dropout(0.5)),
    lambda: layers.EinsumDense("abc,cd->bad", (ROWS, ROWS)),
    lambda: layers.Rescaling(np.arange(ROWS).reshape(-1, 1, 1)),
    lambda: layers.Dense(ROWS, lambda x: x - tf.reduce_mean(x, 0)),
    lambda: layers.Dense(ROWS, activity_regularizer="l2"),
    lambda: layers.GRU(ROWS, stateful=True),
]
if not KERAS_3:
    ACROSS_ROWS += [
        lambda: layers.LSTM(ROWS, time_major=True),
        lambda: layers.BatchNormalization(virtual_batch_size=3),
        lambda: layers.BatchNormalization(renorm=True),
    ]
EXPORTED = {
    kind.__name__: kind
    for kind in vars(layers).values()
    if inspect.isclass(kind)
    and issubclass(kind, layers.Layer)
    and not kind.__name__.endswith("Cell")
}


def make(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    parameters = inspect.signature(EXPORTED[name].__init__).parameters
    given = {
        k: BY_PARAMETER[k]
        for k, p in parameters.items()
        if k in BY_PARAMETER and p.default is p.empty
    }
    if "dropout" in parameters and (KERAS_3 or not name.startswith("ConvLSTM")):
        given["dropout"] = 0.3
    return EXPORTED[name](**given)


def in_a_model(layer, name, shape, dtype="float32"):
    """After a layer with weights, without which a call is not worth dividing."""
    inputs = (
        keras.Input(batch_shape=shape, dtype=dtype)
        if KERAS_3
        else keras.Input(shape[1:], shape[0], dtype=dtype)
    )
    if name == "Embedding":
        return keras.Model(inputs, layers.Dense(2)(layer(inputs)))
    x = layers.Dense(shape[-1], dtype=dtype)(inputs)
    if name in ("GroupedQueryAttention", "MultiHeadAttention"):
        return keras.Model(inputs, layer(x, inputs))
    is_pair = name in MERGES | ATTENTION
    return keras.Model(inputs, layer([x, inputs] if is_pair else x))


def try_out(model, x):
    """The results of a second call, and whether the whole model was served as one function."""
    x = tf.constant(x)
    with plans() as graphs:
        model(x, training=True)
    with tf.GradientTape() as tape:
        tape.watch([x] * x.dtype.is_floating)
        y = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
        loss += sum(tf.cast(each, tf.float32) for each in model.losses)
    gradients = tape.gradient(loss, [x] * x.dtype.is_floating + model.trainable_weights)
    is_one = any("Functional" in graph.template.signature.name for graph in graphs)
    return (y, gradients, model.get_weights()), is_one or world.current().size == 1


def rank_for(name):
    if spatial := re.search(r"(\d)D", name):
        return int(spatial[1]) + 2 + name.startswith("ConvLSTM")
    return 4 if name == "Resizing" else 3 if name in {*ATTENTION, *RECURRENT, "Permute"} else 2


def walk(names):
    results, whole = {}, set()
    for number, name in enumerate(names):
        dtype = "float64" if number % 3 == 0 and name != "Resizing" else "float32"
        keras.mixed_precision.set_global_policy(dtype)
        shape = (ROWS, *[4] * (rank_for(name) - 1))
        x = data(*shape, classes=5) if name == "Embedding" else data(*shape).astype(dtype)
        layer = make(name)
        results[name], is_one = try_out(in_a_model(layer, name, shape, x.dtype.name), x)
        draws = any(map(catalogue._draws, layer._flatten_layers()))
        whole.update([name] * (not is_one and (KERAS_3 or not draws)))
    assert len(names) > 15 and not whole, whole
    return results


NAMES = sorted(set(EXPORTED) & catalogue.LISTED - UNCALLED)


@case(rtol=1e-3, divided=0.9 if KERAS_3 else 0.3)
def listed_layers_without_a_grid():
    return walk([name for name in NAMES if rank_for(name) == 2 or "D" not in name[-10:]])


@case(rtol=1e-3, divided=0.9 if KERAS_3 else 0.3)
def listed_layers_on_a_grid():
    return walk([name for name in NAMES if rank_for(name) > 2 and "D" in name[-10:]])


@case(divided=0.2, rtol=1e-3)
def settings_under_which_rows_meet():
    shape = (ROWS, ROWS, ROWS)
    return [try_out(in_a_model(make(), "", shape), data(*shape))[0] for make in ACROSS_ROWS]


@case(keras=3)
def an_activation_of_keras_that_mixes_rows():
    layer = layers.Dense(3, activation=keras.ops.flip)
    layer.build((None, 4))
    return layer(data(ROWS, 4))


@case(keras=3)
def settings_that_change_between_calls():
    dropout, normalization = layers.Dropout(0.2), layers.BatchNormalization()
    model, x, results = around(normalization, dropout), data(ROWS, 6), []
    for change in [
        lambda: None,
        lambda: setattr(dropout, "rate", 0.6),
        lambda: setattr(normalization, "trainable", False),
        lambda: setattr(model.layers[0], "activation", keras.activations.relu),
    ]:
        change()
        results += [model(x, training=True), model(x[:5]), model(x[:4])]
    return results, model.get_weights()


@case(divided=0.5)
def a_layer_takes_training_from_the_scripts_own_model():
    class Own(keras.Model):
        def call(self, x):
            return self.last(self.noise(self.first(x, training=True)))

    model, x = Own(), data(ROWS, 6)
    model.first, model.noise = layers.Dense(6), layers.Dropout(0.5)
    model.last = around(layers.BatchNormalization())
    return [model(x, training=flag) for flag in (False, False, True, None, False, True)]


if __name__ == "__main__":
    main()
