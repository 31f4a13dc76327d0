"""What we do only to save time: other kernels, sums posted ahead, kept plans, and running alone."""

import itertools
import re
from unittest import mock

import numpy as np
import tensorflow as tf
from harness import KERAS_3, around, case, data, fit, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.serving import tasks
from matex_comm.tensorflow.calls import pacing
from matex_comm.tensorflow.kernels import trials

IS_PARALLEL = world.current().size > 1


def normalized(*last):
    blocks = [(layers.Conv2D(24, 3, padding="same"), layers.BatchNormalization()) for _ in range(3)]
    first = [keras.Input((16, 16, 8)), *sum(blocks, ()), layers.Activation("tanh")]
    return keras.Sequential([*first, *last, layers.GlobalAveragePooling2D(), layers.Dense(2)])


@case(rtol=1e-3)
def kernels_are_chosen_by_trial_and_sums_are_posted_ahead():
    """The last batch leaves a rank one image."""
    before, model = _core.statistics()["posted_ahead"], normalized(layers.MaxPooling2D(3, 2))
    results = fit(model, data(25, 16, 16, 8), data(25, 2))
    if IS_PARALLEL and world.current().threads == 1:
        assert {"Conv2D", "Conv2DBackpropFilter"} <= {each.op for each in trials._chosen}
        # Keras 2's graph has the kernels' gradients after all the sums.
        assert _core.statistics()["posted_ahead"] > before or not KERAS_3
    return results


@case(divided=None)
def the_workers_try_the_kernels_of_a_trace_before_it_is_planned():
    kernel, x = tf.Variable(data(3, 3, 24, 40)), tf.constant(data(12, 20, 20, 24))
    asked, submit = [], tasks.submit

    def convolve(x):
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    def outer(x):
        with mock.patch.object(tasks, "submit", lambda *args: asked.append(submit(*args))):
            result = tf.function(convolve)(x)
        assert [task.result(100) for task in asked] == [None] * IS_PARALLEL
        return result

    known = len(trials._chosen)
    with mock.patch.object(trials, "_try", side_effect=AssertionError):
        result = tf.function(outer, autograph=False)(x)
    assert len(trials._chosen) == known + IS_PARALLEL
    return result


@case
def a_convolution_of_open_channels_may_be_grouped():
    kernel = tf.Variable(data(3, 3, 64, 8))
    specs = [tf.TensorSpec([4, 16, 16, None])]
    function = tf.function(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), input_signature=specs)
    return [function(data(4, 16, 16, channels)) for channels in (64, 128)]


@case(divided=None)
def an_op_fails_while_a_sum_is_posted():
    left, right = (tf.Variable(data(4, 4)) for _ in range(2))

    @tf.function
    def step(x, ids):
        mean = tf.reduce_mean(x @ left, 0)
        other = tf.gather(right, ids) @ left @ right
        return tf.reduce_sum(((x - mean) @ right) * other)

    x, results = tf.constant(data(6, 4)), []
    for ids in ([0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 9], [9, 1, 2, 3, 0, 1], [3] * 6):
        try:
            results.append(step(x, tf.constant(ids)))
        except tf.errors.InvalidArgumentError:
            results.append("failed")
    return results


@case(divided=None)
def work_after_a_branch_of_tf_1_runs_whichever_is_taken():
    weights = tf.constant(data(4, 4))

    def build(x, flag):
        x = 2 * (x @ weights) + 1
        no, yes = tf.raw_ops.Switch(data=x, pred=flag)
        taken, _ = tf.raw_ops.Merge(inputs=[no @ weights + 1, 3 * yes - 1])
        return 2 * (taken @ weights) + 1

    specs = [tf.TensorSpec([6, 4]), tf.TensorSpec([], tf.bool)]
    function, x = tf.compat.v1.wrap_function(build, specs), tf.constant(data(6, 4))
    return [function(x, tf.constant(flag)) for flag in (True, False)]


@case
def a_sweep_plans_once():
    x, y = data(22, 6), data(22, 2)
    with plans() as graphs:
        results = [fit(around(layers.Dense(80)), x, y, optimizer=keras.optimizers.SGD(0.01))]
        planned = len(graphs)
        for rate in (0.02, 0.03):
            results.append(
                fit(around(layers.Dense(80)), x, y, optimizer=keras.optimizers.SGD(rate))
            )
        assert len(graphs) == planned
        results.append(fit(around(layers.Dense(81)), x, y))
        assert len(graphs) == 2 * planned
    return results


@case
def graphs_that_differ_in_a_constant_or_a_stream_keep_their_own():
    weights, x = tf.Variable(data(4, 4)), tf.constant(data(6, 4))
    scaled = [tf.function(lambda x, k=k: k * (x @ weights)) for k in (2.0, 3.0)]
    drawn = [tf.function(lambda x: x @ weights + tf.random.normal([6, 4], seed=1)) for _ in "ab"]
    return [function(x) for function in (scaled + drawn) * 2]


@case(divided=None)
def an_error_in_a_kept_plan_names_the_scripts_op():
    table, weights = tf.constant(data(4, 4)), tf.Variable(data(4, 4))

    def named(name):
        function = tf.function(lambda ids: tf.gather(table, ids, name=name) @ weights)
        function(tf.constant([0, 1, 2, 3]))
        try:
            function(tf.constant([0, 1, 2, 7]))
        except tf.errors.InvalidArgumentError as error:
            return re.search(r"node '?(\w+)", error.message)[1]

    return named("first"), named("second")


@case(divided=0.2)
def a_function_may_change_between_alone_and_divided_at_any_call():
    turns = itertools.cycle([True, False, False, True, True])
    with (
        mock.patch.object(pacing, "is_wanted", return_value=True),
        mock.patch.object(pacing.Pace, "divides", lambda _: next(turns)),
    ):
        model = around(layers.Dense(80), layers.Dropout(0.3), layers.Dense(80))
        x, y, before = data(44, 6), data(44, 2), _core.statistics()["collectives"]
        results = fit(model, x, y, optimizer=keras.optimizers.Adam(), validation_data=(x, y))
    assert (_core.statistics()["collectives"] > before) == IS_PARALLEL
    return results, np.asarray(model(x))


if __name__ == "__main__":
    main()
