"""Where more than rounding could tell a divided graph from the script's own."""

import threading

import numpy as np
import tensorflow as tf
from harness import case, data, main

import matex_comm

ROWS = tf.TensorSpec([None, 4])


@case(rtol=0)
def the_mean_of_equal_numbers_is_that_number():
    weights = tf.ones([4, 3])

    def score(x):
        rewards = 3 * tf.cast((x @ weights)[:, 0] > 0, tf.float32)
        spread = tf.math.reduce_std(rewards), *tf.nn.moments(rewards, [0], keepdims=True)
        return tf.reduce_mean(rewards / 3), tf.reduce_mean(tf.cast(rewards, tf.float16)), spread

    for_any = tf.function(score, input_signature=[ROWS])
    fixed = [tf.function(score)(tf.ones([rows, 4]))[2][0] for rows in (31, 41)]
    return [for_any(tf.ones([rows, 4])) for rows in range(60)], fixed


@case(rtol=0)
def a_float_passes_a_branch_and_a_loop_untouched():
    weights = tf.ones([4, 60])

    @tf.function(input_signature=[ROWS, tf.TensorSpec([60]), tf.TensorSpec([], tf.int32)])
    def choose(x, kept, turns):
        def add(total):
            return total + tf.reduce_sum(x @ weights, 0)

        summed = tf.cond(turns > 0, lambda: tf.reduce_sum(x @ weights, 0), lambda: kept)
        return summed, tf.while_loop(
            lambda i, _: i < turns, lambda i, t: (i + 1, add(t)), (0, kept)
        )

    kept = np.append(data(59), np.float32(-0.0))
    results = choose(tf.ones([9, 4]), kept, 0)
    return results, np.signbit(results[0]), choose(tf.ones([9, 4]), tf.ones(60), 2)


@case
def moments_of_data_with_an_infinity():
    weights, x = tf.ones([4, 3]), data(9, 4)
    x[7, 1] = np.inf

    def moments(x):
        h = x @ weights + [0, 1, 2]
        mean = tf.reduce_mean(h, 0, keepdims=True)
        shift, square = (
            tf.reduce_mean(v, 0, keepdims=True) for v in (h - mean, tf.square(h - mean))
        )
        return tf.nn.moments(h, [0], keepdims=True), mean, square - shift**2

    return tf.function(moments)(x)


@case(divided=0.3)
def one_function_has_one_stream_however_it_is_called():
    weights = tf.ones([4, 2])

    @tf.function(input_signature=[tf.TensorSpec(None)])
    def noisy(x):
        h = x @ weights
        shape = tf.shape(h)
        draws = [
            tf.random.normal(shape),
            tf.random.truncated_normal(shape),
            tf.random.gamma([], h + 1),
        ]
        draws += [tf.cast(tf.random.uniform(shape, 0, 99, tf.int32), tf.float32)]
        return h + sum(draws) + tf.random.shuffle(tf.range(2.0)) + tf.random.uniform(shape)

    results = [noisy(tf.zeros([6, 4])), noisy(tf.zeros([6, 5, 4]))]
    thread = threading.Thread(target=lambda: results.append(noisy(tf.zeros([6, 4]))))
    thread.start(), thread.join()
    with matex_comm.alone():
        results.append(noisy(tf.zeros([6, 4])))
    results.append(noisy(tf.zeros([6, 4])))
    tf.random.set_seed(7)
    return results, noisy(tf.zeros([6, 5, 4]))


@case
def xla_drops_an_assertion():
    weights = tf.Variable(data(4, 2))

    @tf.function(jit_compile=True)
    def step(x):
        tf.debugging.assert_positive(x)
        return tf.reduce_sum(tf.sin(tf.boolean_mask(x, x[:, 0] > -0.5) @ weights))

    return step(data(20, 4))


@case(divided=0.3)
def xla_ignores_the_seeds_of_a_stateful_draw():
    weights = tf.ones([4, 50])

    def noisy(x):
        return [x @ weights + tf.random.normal([9, 50], seed=1) for _ in range(2)]

    def draws():
        return np.stack(tf.function(lambda x: noisy(x), jit_compile=True)(tf.zeros([9, 4])))

    first, second = draws(), draws()
    return len(np.unique([first, second])) > 1700, abs(first.std() - 1) < 0.15


@case
def an_unused_assignment_in_a_wrapped_function_is_pruned():
    count, weights = tf.Variable(0.0), tf.Variable(data(4, 2))

    def step(x):
        count.assign_add(1.0)
        return x @ weights

    return tf.compat.v1.wrap_function(step, [ROWS])(tf.constant(data(9, 4))), count


@case(divided=0.2)
def a_diagonal_once_a_guard_has_failed():
    weights = tf.ones([4, 4])

    @tf.function(input_signature=[ROWS, ROWS])
    def step(x, y):
        both, own = (x @ weights + y)[:, 0], (y @ weights)[:, 0]
        square = tf.linalg.diag(own)
        return tf.linalg.diag(both), tf.linalg.diag_part(tf.linalg.set_diag(square, 2 * own))

    return [step(data(rows, 4), data(others, 4)) for rows, others in [(7, 7), (7, 1), (1, 7)]]


@case
def a_set_shape_that_proves_false():
    weights = tf.Variable(data(4, 2))

    @tf.function(input_signature=[ROWS, ROWS])
    def step(x, y):
        doubled = tf.numpy_function(lambda x: 2 * x, [x], tf.float32)
        doubled.set_shape([8, 4])
        y.set_shape([8, 4])
        return [(each @ weights, tf.reduce_sum(tf.sin(each @ weights), 0)) for each in (doubled, y)]

    return [step(data(rows, 4), data(rows + 1, 4)) for rows in (8, 7, 11, 4)]


@case(rtol=1e-3)
def a_float16_gradient_that_overflows_only_on_some_rows():
    kernel, bias = tf.Variable(tf.zeros([4, 2], tf.float16)), tf.Variable(tf.zeros(2, tf.float16))

    @tf.function
    def gradients(x, dy):
        return tf.gradients(tf.nn.bias_add(x @ kernel, bias), [kernel, bias], dy)

    dy = np.repeat([[40000], [40000], [1], [2], [-40000], [-40000]], 2, 1).astype("float16")
    return gradients(tf.ones([6, 4], tf.float16), dy)[0], gradients(
        tf.ones([6, 4], "float16"), abs(dy)
    )


@case(rtol=0)
def one_variable_under_two_names():
    total = tf.Variable(tf.zeros([64, 64]))

    @tf.function
    def step(variable, x):
        product = tf.matmul(x, x, transpose_a=True)
        variable.assign_add(product)
        total.assign_add(2 * product)

    other = tf.Variable(tf.zeros([64, 64]))
    for variable in (total, other, total):
        step(variable, tf.ones([6, 64]))
    return total, other


if __name__ == "__main__":
    main()
