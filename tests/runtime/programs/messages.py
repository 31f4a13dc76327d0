"""Brings about, in either mode, the messages that need TensorFlow and that a job survives."""

import json
from unittest import mock

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log, world
from matex_comm.tensorflow import ops, partition, private

v1, keras, RANKS = tf.compat.v1, tf.keras, world.current()
X = np.ones((4, 3), "float32")
SERVED, PER_RANK = [], []


def local_batches():
    return mock.patch.object(RANKS, "local_batches", True)


@SERVED.append
def a_gap_in_the_partitioner():
    with mock.patch.object(partition, "partition", side_effect=KeyError("a gap")):
        assert tf.function(tf.matmul)(X, X.T).numpy().sum() == 48


@SERVED.append
def a_tf_1_loop():
    v1.disable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session() as session:
        [_, x] = v1.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, x @ X[:3]), [0, X])
        assert session.run(x).sum() == 108
    v1.enable_control_flow_v2()


@PER_RANK.append
def a_tensorflow_without_the_c_interface():
    with mock.patch.object(private, "FRAMEWORK_LIBRARY", "./absent.so"):
        ops.register()


@SERVED.append
def a_false_shape():
    weights = tf.Variable(tf.zeros([64, 64]))

    @tf.function(input_signature=[tf.TensorSpec([None, None])])
    def step(x):
        change = tf.sin(x)
        type(change).set_shape.__wrapped__(change, [64, 64])  # unseen by us, as in a SavedModel
        weights.assign_sub(0.1 * change * weights)
        return tf.matmul(X, X.T)

    step(tf.ones([64, 32]))


@PER_RANK.append
def two_steps_at_once():
    for size in (3, 4):
        ops.start([tf.ones([size])], 0, tf.constant(1.0, tf.float64))
    ops.wait([tf.ones([3])], 0, True)


@PER_RANK.append
def unlike_layers():
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(2, ["relu", "tanh"][RANKS.rank])]
    )
    tf.function(lambda x: model(x))(X)


@PER_RANK.append
def unlike_tf_1_variables():
    with local_batches(), tf.Graph().as_default(), v1.Session() as session:
        loss = tf.reduce_sum(X @ v1.get_variable("weights", [3, 1 + RANKS.rank]))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        session.run(train)


@PER_RANK.append
def local_gradients_under_xla():
    weights = tf.Variable(X)

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights)
        return tape.gradient(loss, weights)

    with local_batches():
        step()


said = {}
for case in SERVED if RANKS.served else PER_RANK:
    lines = []
    with mock.patch.object(log, "error", lines.append):
        try:
            case()
        except Exception as error:
            lines.append(f"{type(error).__name__}: {error}")
    said[case.__name__] = "\n".join(lines)
print(json.dumps(said))
