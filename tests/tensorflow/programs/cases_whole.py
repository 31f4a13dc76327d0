"""Functions that run on rank 0, by turns on its own cores and on all of its host's."""

import contextlib
import itertools
import os
import re
from unittest import mock

import psutil
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main

from matex_comm.runtime import world
from matex_comm.tensorflow import devices
from matex_comm.tensorflow.calls import pacing, whole

HAS_MORE_CORES = world.current().size > 1 and not world.current().any_crowded


@contextlib.contextmanager
def by_turns(copies):
    """So many functions must get a wide copy. One that could be divided runs alone at times."""
    widths, ways = itertools.cycle([False, True, True]), itertools.cycle([True, False, False])

    def divides(pace):
        pace.is_wide = HAS_MORE_CORES and next(widths)
        return next(ways)

    with (
        mock.patch.object(pacing.Width, "is_wide", lambda _: next(widths)),
        mock.patch.object(pacing.Pace, "divides", divides),
        mock.patch.object(whole, "_widen", wraps=whole._widen) as widen,
    ):
        yield
    assert widen.call_count == copies * HAS_MORE_CORES, widen.call_count


def thrice(function, *args):
    return [function(*args) for _ in range(3)]


@contextlib.contextmanager
def on_all_cores():
    """Some work must be done meanwhile by other threads that have all the script's cores."""

    def seconds():
        others = (each for each in psutil.Process().threads() if each.id != os.getpid())
        return sum(
            t.user_time for t in others if os.sched_getaffinity(t.id) == os.sched_getaffinity(0)
        )

    before = seconds()
    yield
    assert not HAS_MORE_CORES or (devices.wide_cores() > 1 and seconds() > before)


@case(divided=None)
def large_eager_ops_have_all_cores_and_the_usual_device():
    x, weights = tf.constant(data(1024, 1024)), tf.Variable(data(1024, 1024) / 32)
    with on_all_cores(), tf.GradientTape() as tape:
        halves = tf.split(tf.tanh(x @ weights), 2)
        best = tf.math.top_k(tf.math.lgamma(x * x + 1))
        loss = tf.reduce_mean(halves[0] * halves[1])
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        product = x @ weights
    results = [*halves, *best, tape.gradient(loss, weights), accumulator.jvp(product)]
    return [each[:2] for each in results], [each.device for each in results]


@case(divided=None)
def a_large_eager_op_fails_in_the_usual_words():
    try:
        tf.matmul(tf.ones([512, 512]), tf.ones([511, 512]))
    except tf.errors.InvalidArgumentError as error:
        return error.message


@case(divided=None)
def a_function_has_all_cores_and_the_usual_device():

    x, function = tf.constant(data(2048, 2048)), tf.function(lambda x: tf.math.lgamma(x * x + 1))
    with by_turns(1):
        function(x)
        with on_all_cores():
            result = function(x)
    return result[:4], result.device, [each.name for each in tf.config.list_logical_devices()]


@case(divided=None)
def variables_loops_and_branches():
    field, count = tf.Variable(data(8, 8)), tf.Variable(0)

    @tf.function
    def relax(turns):
        before, kept = field.read_value(), tf.TensorArray(tf.float32, turns)
        for turn in tf.range(turns):
            if count.assign_add(1) % 2 == 0:
                field.assign(tf.tanh(field + tf.roll(field, 1, 0)))
            else:
                field.scatter_nd_add([[0, 0]], [1.0])
            kept = kept.write(turn, tf.reduce_sum(field))
        return before, kept.stack(), field + 0

    with by_turns(1):
        return thrice(relax, tf.constant(3)), field, count


@case(divided=None)
def tables_text_iterators_and_python():
    table, seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0), []
    rows = iter(tf.data.Dataset.from_tensor_slices(data(6, 4)))

    @tf.function
    def step():
        x = tf.sin(next(rows))
        table.insert("sum", table.lookup(tf.constant("sum")) + tf.reduce_sum(x))
        doubled = tf.numpy_function(lambda x: seen.append(x.copy()) or 2 * x, [x], tf.float32)
        return tf.strings.length(tf.as_string(tf.size(x))), doubled + table.lookup(
            tf.constant("sum")
        )

    with by_turns(1):
        return thrice(step), seen


@case(divided=None)
def a_function_under_a_tape():
    scale, x, results = tf.Variable(data(4)), tf.constant(data(6, 4)), []
    function = tf.function(lambda x: tf.reduce_sum(tf.sin(x * scale)))
    with by_turns(2):
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = function(x)
            scale.assign_sub(tape.gradient(loss, scale))
            results.append(loss)
    return results, scale


@case(divided=None)
def an_error_names_the_scripts_op():
    function = tf.function(lambda ids: tf.gather(tf.range(4.0), ids, name="picking"))

    def failure():
        try:
            function(tf.constant([7]))
        except tf.errors.InvalidArgumentError as error:
            return re.search(r"node '?(\w+)", error.message)[1], "matex" in error.message.split(
                "\n"
            )[-1]

    with by_turns(1):
        return thrice(failure)


@case(divided=None)
def what_a_kernel_keeps_or_xla_compiles_stays_as_it_is():
    seeded = tf.function(lambda x: x + tf.random.normal([4]))
    printing = tf.function(lambda x: tf.compat.v1.Print(x, [x], first_n=0) + 1)
    compiled = tf.function(tf.sin, jit_compile=True)
    with by_turns(0):
        return [thrice(each, tf.constant(data(4))) for each in (seeded, printing, compiled)]


@case(divided=None)
def a_stream_goes_on_whichever_way_its_function_runs():
    weights, x = tf.Variable(data(4, 4)), tf.constant(data(6, 4))
    function = tf.function(lambda x: x @ weights + tf.random.normal([6, 4]))
    with by_turns(1):
        return thrice(function, x) + thrice(function, x)


@case(divided=0.2)
def a_model_trains_the_same_whichever_way_each_step_runs():
    model = around(layers.Dense(80), layers.BatchNormalization(), layers.Dropout(0.3))
    with by_turns(1):
        return fit(model, data(44, 6), data(44, 2), optimizer=keras.optimizers.SGD(0.05, 0.9))


if __name__ == "__main__":
    main()
