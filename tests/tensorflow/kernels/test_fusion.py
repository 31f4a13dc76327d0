"""Fused formulas against TensorFlow's own ops."""

import numpy as np
import pytest
import tensorflow as tf

from matex_comm.tensorflow.kernels import fusion


def fuse(graph):
    fusion.fuse(graph, lambda node: True, {})


def values(random, shape):
    return random.normal(size=shape).astype("float32")


def assert_same(got, want, tolerance=2e-5):
    for ours, theirs in zip(got, map(np.asarray, tf.nest.flatten(want)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        room = tolerance * np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=1)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, room)


def some_axes(random, x):
    return [
        axis - random.integers(2) * x.shape.rank
        for axis in range(x.shape.rank)
        if random.integers(2)
    ]


MOVES = [
    lambda r, a, b: a + b,
    lambda r, a, b: a - 0.5 * b,
    lambda r, a, b: a * b,
    lambda r, a, b: a / (1 + tf.square(b)),
    lambda r, a, b: tf.maximum(a, b + 0.1) - tf.minimum(a, 0.3),
    lambda r, a, b: a * tf.math.rsqrt(1 + tf.math.squared_difference(a, b)),
    lambda r, a, b: tf.sqrt(1 + tf.abs(-a)),
    lambda r, a, b: tf.nn.relu(a) + tf.stop_gradient(b),
    lambda r, a, b: tf.where(a >= 0.25, b, 0.5 * a),
    lambda r, a, b: tf.cast(a < 0.2, tf.float32) * b,
    lambda r, a, b: tf.add_n([a, tf.tanh(a), a]),
    lambda r, a, b: tf.reduce_sum(a, some_axes(r, a), keepdims=True) / 16,
    lambda r, a, b: a - tf.reduce_mean(a, some_axes(r, a), keepdims=True),
    lambda r, a, b: tf.reduce_mean(a, list(range(r.integers(a.shape.rank + 1)))),
]


@pytest.mark.parametrize("seed", range(80))
def test_a_generated_formula_and_its_gradient(rewritten, seed):
    """Lengths go past a strip and down to 0 and 1, and each input broadcasts along some axes."""
    random = np.random.default_rng(seed)
    whole = [*random.choice([1, 2, 3, 5], random.integers(3)), *random.choice([1, 3, 40, 300], 2)]
    whole[0] *= seed % 10 > 0
    shapes = [whole, *([n if random.integers(3) else 1 for n in whole][k:] for k in (0, 1, 9))]
    inputs = [values(random, shape) for shape in shapes]

    def function(*given):
        choices, made = np.random.default_rng(seed), list(given)
        with tf.GradientTape() as tape:
            tape.watch(given)
            for move in choices.choice(MOVES, 4 + seed % 30):
                made.append(move(choices, *(made[k] for k in choices.integers(len(made), size=2))))
                made[-1] = tf.clip_by_value(made[-1], -3, 3)
            loss = tf.add_n([tf.reduce_sum(each) for each in made[4:]])
        return (
            made[4::3],
            made[-1] > 0.123,
            tape.gradient(loss, given, unconnected_gradients="zero"),
        )

    got, ops = rewritten(function, inputs, fuse)
    assert fusion.FORMULA in ops
    assert "Sum" not in ops
    assert_same(got, rewritten(function, inputs, lambda graph: None)[0], 1e-3)


def test_a_normalization_with_its_skip_and_activation_is_one_op(rewritten):
    def function(x, skip, gain):
        mean, variance = tf.nn.moments(x, [0, 1], keepdims=True)
        return tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, gain, gain, 1e-3) + skip)

    random = np.random.default_rng(0)
    inputs = [values(random, shape) for shape in ([9, 50, 24], [9, 50, 24], [24])]
    got, ops = rewritten(function, inputs, fuse)
    assert [op for op in ops if op not in ("Const", "Cast", "Identity")] == [fusion.FORMULA]
    assert_same(got, function(*inputs))


def test_values_that_are_no_numbers_go_where_they_do_in_tensorflow(rewritten):
    def function(a, b):
        pairs = [tf.maximum(a, b), tf.minimum(a, b), tf.where(a > b, a, b), a / b, a * b]
        pairs += [tf.nn.relu(a + b), tf.raw_ops.ReluGrad(gradients=a + b, features=a - b)]
        return [2 * each for each in pairs]

    odd = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1])
    inputs = [odd[:, None], odd[None]]
    assert_same(rewritten(function, inputs, fuse)[0], function(*map(tf.constant, inputs)))


def test_a_tile_and_a_reshape_may_move_values(rewritten):
    def function(x):
        return 2 * tf.tile(tf.reshape(tf.reduce_sum(x, 0), [3, -1]), [2, 3])

    x = values(np.random.default_rng(0), [4, 2, 3])
    got, ops = rewritten(function, [x], fuse)
    assert {"Tile", "Reshape"}.isdisjoint(ops)
    assert_same(got, function(x))


def test_what_tensorflows_optimizer_makes_exact_stays_so(rewritten):
    def function(x):
        return tf.math.log(1 + 2 * x), 2 * (tf.exp(x) - 1)

    inputs = [np.float32([1e-10, 1e-12])]
    ours, theirs = (rewritten(function, inputs, each)[0] for each in (fuse, lambda graph: None))
    np.testing.assert_allclose(ours, theirs, 1e-6)


def test_a_long_sum_loses_no_terms(rewritten):
    x = np.full([1 << 20, 3], 0.1, "float32")
    [mean], _ = rewritten(lambda x: tf.reduce_mean(x, 0), [x], fuse)
    np.testing.assert_array_equal(mean, x[0])


def test_shapes_that_do_not_broadcast_give_tensorflows_error(rewritten):
    inputs = [np.ones([2, 3], "float32"), np.ones([4], "float32")]
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"Incompatible shapes: \[2,3\] vs. \[4\]"
    ):
        rewritten(lambda a, b: 2 * (a + b), inputs, fuse)


@pytest.mark.parametrize(
    "add",
    [
        lambda a, b: tf.add_n([a, b]),
        lambda a, b: tf.nn.bias_add(a, b[0]),
        lambda a, b: tf.reduce_sum(a, tf.shape(b)),
    ],
)
def test_an_op_that_would_refuse_these_shapes_still_does(rewritten, add):
    inputs = [np.ones([2, 3], "float32"), np.ones([1, 1], "float32")]
    with pytest.raises(tf.errors.InvalidArgumentError):
        add(*map(tf.constant, inputs))
    with pytest.raises(tf.errors.InvalidArgumentError):
        rewritten(lambda a, b: 2 * add(a, b), inputs, fuse)
