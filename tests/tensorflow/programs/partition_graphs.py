"""Seeded graphs of several ops, with their gradients, for the partitioner's engine."""

import numpy as np
import tensorflow as tf

WIDTH = 4


def rows(x):
    return tf.cast(tf.shape(x)[0], x.dtype)


def recur(a, b, w):
    """Through a tensor list, as an RNN does."""
    steps = tf.TensorArray(a.dtype, 3).unstack(tf.stack([a, tf.sin(a), a * b]))

    def turn(t, state, seen):
        state = tf.tanh(state @ w + steps.read(t))
        return t + 1, state, seen.write(t, state)

    start = 0, tf.zeros_like(a * b), tf.TensorArray(a.dtype, 3)
    return tf.reduce_mean(tf.while_loop(lambda t, *_: t < 3, turn, start)[2].stack(), 0)


def until_small(a, b, w):
    """The ranks must all take the same number of turns."""
    return tf.while_loop(
        lambda x: tf.reduce_max(tf.abs(x)) > 0.3, lambda x: [tf.tanh(x @ w) / 4], [a]
    )[0]


def normalize(a, b, w):
    mean, variance = tf.nn.moments(a, [0], keepdims=True)
    return (a - mean) * tf.math.rsqrt(variance + 0.1)


@tf.custom_gradient
def clipped(w):
    return tf.identity(w), lambda dy: tf.clip_by_value(dy, -0.05, 0.05)


def with_slope(a, b, w):
    with tf.GradientTape() as tape:
        tape.watch(a)
        y = tf.sin(a @ w)
    return tape.gradient(y, a)


def some_rows(a, b, w):
    """A length that depends on divided values."""
    chosen = tf.boolean_mask(a, (a @ w)[:, 0] > 0)
    return a + tf.reduce_sum(tf.sin(chosen @ w), 0)


# Each takes two tensors of [rows, WIDTH] and a weight, and gives another such tensor.
MOVES = [
    lambda a, b, w: tf.tanh(a @ w),
    lambda a, b, w: tf.transpose(tf.matmul(w, a, transpose_b=True)),
    lambda a, b, w: a * b + w[0],
    lambda a, b, w: a @ clipped(w),
    lambda a, b, w: a / rows(a) + tf.range(rows(a))[:, None] / 9,
    lambda a, b, w: a[::-1] + b[:1],
    lambda a, b, w: tf.nn.softmax(tf.matmul(a, b, transpose_b=True)) @ b,
    lambda a, b, w: a @ tf.matmul(b, b, transpose_a=True) / rows(b),
    lambda a, b, w: tf.nn.softmax(a, 0) + tf.cumsum(b, 1),
    lambda a, b, w: a - tf.reduce_max(b) + tf.reduce_sum(a, 1, keepdims=True),
    lambda a, b, w: tf.reshape(tf.reshape(a, [-1, 2]) @ w[:2, :2], [-1, WIDTH]),
    lambda a, b, w: tf.reshape(tf.transpose(a @ w), tf.shape(a)),
    lambda a, b, w: tf.concat([a, a @ w], 1)[:, 2:6],
    lambda a, b, w: tf.split(tf.concat([a, tf.sin(a)], 0) @ w, 2)[1],
    lambda a, b, w: a * tf.random.stateless_normal(tf.shape(a), [1, 2], dtype=a.dtype),
    lambda a, b, w: a + tf.gather(w, tf.argmax(a, 1)),
    lambda a, b, w: tf.debugging.check_numerics(a @ w, "not a number"),
    lambda a, b, w: tf.cond(tf.reduce_mean(b) > 0, lambda: tf.sin(a @ w), lambda: a * 2),
    lambda a, b, w: tf.switch_case(tf.shape(a)[0] % 2, [lambda: a @ w, lambda: tf.cos(a)]),
    lambda a, b, w: tf.function(lambda x: tf.sin(x @ w))(a),
    lambda a, b, w: tf.map_fn(lambda x: x @ w, tf.stack([a, a * a]))[1],
    recur,
    until_small,
    normalize,
    with_slope,
    some_rows,
]


def graph(seed, first):
    """A function of two batches. It begins with the move `first`, so that each gets its turn."""
    rng = np.random.default_rng(seed)
    weights = [tf.Variable(rng.normal(0, 0.5, (WIDTH, WIDTH))) for _ in range(2)]
    moves = [
        (MOVES[m % len(MOVES)], rng.integers(99, size=2))
        for m in [first, *rng.integers(999, size=3)]
    ]

    def run(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            made = [y, x @ weights[0]]
            for move, (other, weight) in moves:
                weight = tf.convert_to_tensor(weights[weight % 2])
                made.append(move(made[-1], made[other % len(made)], weight))
            loss = tf.reduce_mean((made[-1] - y) ** 2) + tf.reduce_sum(weights[0] ** 2)
        gradients = tape.gradient(loss, [x, *weights], unconnected_gradients="zero")
        return loss, made[-1], [tf.convert_to_tensor(gradient) for gradient in gradients]

    return run
