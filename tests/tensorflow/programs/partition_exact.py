"""Seeded graphs on whole numbers, in which any difference at all is a fault.

They have infinities, control flow, draws, errors, a variable under two names, and lengths that
break a plan's guards.
"""

import numpy as np
import tensorflow as tf

WIDTH = 4
DTYPE = tf.float64


def small(x):
    """Keeps whole numbers far from the last that a float can hold."""
    return tf.where(tf.math.is_finite(x), tf.math.floormod(x, 7) - 3, x)


def finite(x):
    return tf.where(tf.math.is_finite(x), x, tf.ones_like(x))


def whole(draw):
    return tf.floor(4 * tf.cast(draw, DTYPE))


def means(a, b, w):
    mean = tf.reduce_mean(a @ w, 0)
    return b + tf.cast(a >= mean, DTYPE) + tf.floor(mean) + tf.floor(16 * tf.reduce_mean(a))


def equal_rows(a, b, w):
    rows = tf.cast(finite(a @ w) * 0 + w[0], tf.float32)
    mean, variance = tf.nn.moments(rows, [0], keepdims=True)
    return a + tf.cast((rows - mean) + tf.sign(variance), DTYPE)


def sum_or_keep(a, b, w):
    kept = w[0] / 3
    chosen = tf.cond(tf.reduce_sum(b) > 0, lambda: tf.reduce_sum(a @ w, 0), lambda: kept)
    return a + tf.cast(chosen == kept, DTYPE)


def accumulate(a, b, w):
    def turn(i, x, total):
        return i + 1, small(x @ w), total + tf.reduce_sum(x, 0)

    turns = tf.shape(a)[0] % 3
    _, x, total = tf.while_loop(lambda i, *_: i < turns, turn, (0, a, tf.zeros(WIDTH, DTYPE)))
    return x + total


def draws_in_a_loop(a, b, w):
    def turn(i, x):
        return i + 1, small(x @ w) + whole(tf.random.uniform(tf.shape(x), seed=3))

    return tf.while_loop(lambda i, _: i < 2, turn, (0, a), parallel_iterations=1)[1]


def asserts(a, b, w):
    with tf.control_dependencies([tf.debugging.assert_less(finite(a @ w), tf.cast(19, DTYPE))]):
        return a + 1


def picks(a, b, w):
    """Now and then an index is out of range, on one rank's rows."""
    return a + tf.gather(w, tf.cast(abs(finite(a @ w))[:, 0], tf.int32) // 5)


def some_rows(a, b, w):
    return a + tf.reduce_sum(tf.boolean_mask(a, (a @ w)[:, 0] > 0) @ w, 0)


def as_text(a, b, w):
    return tf.strings.to_number(tf.strings.as_string(finite(a @ w)), DTYPE) @ w


def in_python(a, b, w):
    flipped = tf.numpy_function(lambda x: x[::-1].copy(), [a @ w], DTYPE)
    flipped.set_shape([11, WIDTH])  # true of some calls
    return tf.compat.v1.placeholder_with_default(flipped @ w, [None, WIDTH])


def segments(a, b, w):
    ids = tf.cast(abs(finite(a[:, 0])), tf.int32) % 3
    return a + tf.gather(tf.math.unsorted_segment_sum(a @ w, ids, 3), ids)


def on_integers(a, b, w):
    x = tf.cast(finite(a), tf.int32) @ tf.cast(w, tf.int32)
    count = tf.cond(
        tf.shape(a)[0] > 5, lambda: tf.reduce_sum(x, 0), lambda: tf.ones(WIDTH, tf.int32)
    )
    return tf.cast(x + count + tf.reduce_mean(tf.concat([x, x[:0], [count]], 0), 0), DTYPE)


# Each takes two tensors of [rows, WIDTH] and a weight, and gives another such tensor.
DRAWS = [
    lambda a, b, w: a @ w + whole(tf.random.normal(tf.shape(a), seed=1)),
    lambda a, b, w: a @ w + tf.cast(tf.random.uniform(tf.shape(a), 0, 5, tf.int32, 2), DTYPE),
    lambda a, b, w: a + tf.random.poisson([], abs(finite(a @ w)), DTYPE, seed=4),
    lambda a, b, w: tf.gather(a, tf.random.shuffle(tf.range(tf.shape(a)[0]), seed=5)) @ w,
    draws_in_a_loop,
]
MOVES = [
    lambda a, b, w: a @ w,
    lambda a, b, w: a * b + w[0],
    lambda a, b, w: a @ tf.matmul(b, b, transpose_a=True),
    lambda a, b, w: tf.matmul(a, b, transpose_b=True) @ b,
    lambda a, b, w: tf.cumsum(a @ w) + tf.reduce_sum(b, 0),
    lambda a, b, w: a - tf.reduce_max(b @ w, 0) + tf.reduce_min(a @ w),
    lambda a, b, w: a + tf.cast(tf.reduce_any(a @ w > 9, 0), DTYPE) + tf.reduce_prod(tf.sign(b), 0),
    lambda a, b, w: tf.linalg.diag((a @ w + b)[:, 0]) @ (a + b),
    lambda a, b, w: a + tf.linalg.diag_part(tf.matmul(a, a @ w, transpose_b=True))[:, None],
    lambda a, b, w: tf.reshape(tf.reshape(a, [-1, 2]) @ w[:2, :2], [-1, WIDTH]),
    lambda a, b, w: tf.concat([a, b @ w], 0)[: tf.shape(a)[0]],
    lambda a, b, w: tf.debugging.check_numerics(a @ w, "not finite"),
    lambda a, b, w: tf.switch_case(tf.shape(a)[0] % 2, [lambda: a @ w, lambda: a - b]),
    lambda a, b, w: tf.map_fn(lambda x: x @ w, tf.stack([a, a * a]))[1],
    lambda a, b, w: a + tf.cast(tf.argmax(finite(a @ w), 1), DTYPE)[:, None],
    *(means, equal_rows, sum_or_keep, accumulate, asserts, picks, some_rows, as_text, in_python),
    *(segments, on_integers, *DRAWS),
]


def batch(rng, rows):
    x = rng.integers(-2, 3, (rows, WIDTH)).astype(DTYPE.name)
    if rows and rng.random() < 0.2:
        x[rng.integers(rows), rng.integers(WIDTH)] = rng.choice([np.inf, -np.inf])
    return x


class Graph:
    """It begins with the move `first`, so that each gets its turn."""

    def __init__(self, seed, first):
        rng = np.random.default_rng(seed)
        self.weights = [tf.Variable(finite(batch(rng, WIDTH))) for _ in range(2)]
        self.total, self.other = (tf.Variable(tf.zeros([WIDTH, WIDTH], DTYPE)) for _ in range(2))
        self.moves = [int(m) % len(MOVES) for m in [first, *rng.integers(999, size=3)]]
        self.draws = any(MOVES[move] in DRAWS for move in self.moves)
        self.failure = ""
        self._choices = rng.integers(99, size=(len(self.moves), 2))
        rows = tf.TensorSpec([None, WIDTH], DTYPE)
        self._function = tf.function(self._step, autograph=False).get_concrete_function(
            rows, rows, self.other
        )

    def _step(self, x, y, passed):
        made = [y, x @ self.weights[0]]
        for move, (other, weight) in zip(self.moves, self._choices):
            weight = tf.convert_to_tensor(self.weights[weight % 2])
            made.append(small(MOVES[move](made[-1], made[other % len(made)], weight)))
        # The writes come after all that may fail.
        with tf.control_dependencies(made):
            change = tf.matmul(finite(made[-1]), finite(made[-1]), transpose_a=True)
        passed.assign_add(change)
        self.total.assign_add(2 * change)
        return made[2:]

    def run(self, x, y, aliased):
        """Its results or its kind of error, and then its variables."""
        try:
            results = self._function(x, y, self.total if aliased else self.other)
        except tf.errors.OpError as error:
            self.failure = error.message[-400:]
            return [type(error).__name__, self.total.numpy(), self.other.numpy()]
        return [each.numpy() for each in [*results, self.total, self.other]]
