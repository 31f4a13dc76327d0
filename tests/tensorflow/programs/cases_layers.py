"""Walks `keras.layers`: each that eager code divides is compared with its serial self."""

import inspect

import numpy as np
import tensorflow as tf
from harness import KERAS_3, case, data, keras, layers, main

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.eager import catalogue

ROWS = 6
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
        return keras.Model(inputs, layer(inputs))
    x = layers.Dense(shape[-1], dtype=dtype)(inputs)
    if name in ("GroupedQueryAttention", "MultiHeadAttention"):
        return keras.Model(inputs, layer(x, inputs))
    is_pair = name in catalogue.MERGES | catalogue.ATTENTION
    return keras.Model(inputs, layer([x, inputs] if is_pair else x))


def try_out(model, x):
    """The results, and whether the model was divided as one run."""
    before, x = _core.statistics()["collectives"], tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch([x] * x.dtype.is_floating)
        y = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) + sum(
            tf.cast(each, tf.float32) for each in model.losses
        )
    assert _core.statistics()["collectives"] > before or world.current().size == 1
    gradients = tape.gradient(loss, [x] * x.dtype.is_floating + model.trainable_weights)
    is_one_run = catalogue.allows_model(private.Keras(keras), model, [x], {})
    return (y, gradients, model.get_weights()), is_one_run


@case(rtol=1e-3)
def every_listed_layer_at_each_rank_and_type():
    results, runs = {}, set()
    names = sorted(set(EXPORTED) & set(catalogue.LEAST_RANK) - {"StackedRNNCells"})
    for number, name in enumerate(names):
        least = catalogue.LEAST_RANK[name] + name.startswith("ConvLSTM") + (name == "Permute")
        is_free = least == 2 and name not in ("RepeatVector", "Dot", "Normalization")
        ranks = (
            [2, least]
            if name in ("Attention", "AdditiveAttention")
            else [least, least + 2]
            if is_free
            else [least]
        )
        for rank in ranks + [2] * (name == "Embedding"):
            dtype = "float64" if (number + rank) % 3 == 0 and name != "Resizing" else "float32"
            keras.mixed_precision.set_global_policy(dtype)
            shape = (ROWS, *[4] * (rank - 1))
            x = data(*shape, classes=5) if name == "Embedding" else data(*shape).astype(dtype)
            if rank == 2 and name in catalogue.ATTENTION and not KERAS_3:
                continue  # Keras 2 refuses it
            results[name, rank], is_one_run = try_out(
                in_a_model(make(name), name, shape, x.dtype.name), x
            )
            runs.update([name] * is_one_run)
    assert len(names) > 60 and runs == set(names), set(names) - runs
    return results


@case(divided=0.2, rtol=1e-3)
def settings_under_which_rows_meet():
    results = []
    for make_layer in ACROSS_ROWS:
        shape = (ROWS, ROWS, ROWS)
        result, is_one_run = try_out(in_a_model(make_layer(), "", shape), data(*shape))
        assert not is_one_run, len(results)
        results.append(result)
    return results


if __name__ == "__main__":
    main()
