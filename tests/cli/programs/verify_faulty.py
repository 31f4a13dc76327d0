"""A script for `matex verify` whose parallel run has one planted fault at each marked line."""

import contextlib
import os
import time

import numpy as np
import tensorflow as tf

from matex_comm.serving import orders

keras, layers = tf.keras, tf.keras.layers
PARALLEL = os.environ["MATEX_ENABLE"] == "1"
x, y = (np.random.normal(size=(11, width)).astype("float32") for width in (8, 2))
AS_IF_EVEN = 'lambda site, mean: site.b("Mul", mean, site.b.constant(0.5, mean.dtype))'


@contextlib.contextmanager
def planted(module, name, faulty):
    """In the rules of every rank, as each partitions for itself."""

    def on_all_ranks(source):
        if PARALLEL:
            preface = f"from matex_comm.tensorflow.partition.rules import {module} as m"
            orders.everyone(exec, f"{preface}; {source}", {})

    on_all_ranks(f"m.sound, m.{name} = m.{name}, {faulty}")
    yield
    on_all_ranks(f"m.{name} = m.sound")


def net(*middle, optimizer="adam"):
    first = [keras.Input((8,)), layers.Dense(8, name="first")]
    model = keras.Sequential([*first, *middle, layers.Dense(2, name="last")])
    model.compile(optimizer, "mse")
    return model


normalized = net(layers.BatchNormalization())
with planted("reductions", "_weigh", AS_IF_EVEN):
    normalized.fit(x, y, epochs=9)  # shares of 5 and 6 rows weigh the same
    normalized.compile("sgd", lambda y, guess: tf.reduce_mean(tf.square(y - guess)))
    normalized.evaluate(x, y)  # the same, in a loss

dropping = net(layers.Dropout(0.3))
with planted("draws", "advance", "lambda b, counter, steps: counter"):
    tf.function(lambda x: dropping(x, training=True))(x)  # all ranks draw the same numbers


def scaled(factor):
    """Adam's steps hide the scale of a gradient, and tiny steps hide among the weights."""
    identity = tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: factor * dy))
    return layers.Lambda(identity, output_shape=(8,))


net(scaled(2.0 if PARALLEL else 1.0)).fit(x, y, epochs=9)  # a sum for a mean, under Adam
slow = net(scaled(1.05 if PARALLEL else 1.0), optimizer=keras.optimizers.SGD(1e-4))
slow.fit(x, y, epochs=9)  # a gradient is 5% too large

plain = net()
plain(x[:: -1 if PARALLEL else 1])  # eager rows come back in another order

short = net(layers.Lambda(lambda x: x[: -1 if PARALLEL else None], output_shape=(8,)))
short.predict(x)  # a row is lost

weights = tf.Variable(y[:8], name="moved")


@tf.function
def descend(weights):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(x @ weights - y))
    weights.assign_sub(0.01 * tape.gradient(loss, weights))


for step in range(3):
    descend(weights)  # a weight moves between steps
    weights.assign_add(tf.fill([8, 2], 0.01 * PARALLEL * (step == 1)))


@tf.function
def on_the_clock(rows):
    """No fault of the parallel run's."""
    return rows @ weights


on_the_clock(np.random.default_rng(time.time_ns()).normal(size=(9, 8)).astype("float32"))

v1 = tf.compat.v1
with tf.Graph().as_default(), v1.Session() as session, planted("reductions", "_weigh", AS_IF_EVEN):
    rows = v1.placeholder(tf.float32, [None, 8])
    hidden = rows @ v1.get_variable("weights", initializer=y[:8])
    hidden -= tf.reduce_mean(hidden, 0)
    train = v1.train.RMSPropOptimizer(0.01).minimize(tf.reduce_sum(tf.cos(hidden)))
    session.run(v1.global_variables_initializer())
    session.run(train, {rows: x})  # a session that fetches nothing

for _ in range(1 + PARALLEL):
    plain(x)  # a step too many
