"""Wide layers between hosts, whose weights and optimizer state stay in shards from step to step."""

import contextlib
import functools
import inspect
import itertools
import multiprocessing
import threading
import time
from unittest import mock

import numpy as np
import on_workers
import tensorflow as tf
from harness import KERAS_3, around, case, data, everywhere, fit, keras, layers, main

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.serving import orders, tasks
from matex_comm.tensorflow import consistency, private
from matex_comm.tensorflow.served import mirrors, sharded

optimizers = keras.optimizers
ROWS, COLUMNS = 523, 530


def is_stale(variable):
    return mirrors.is_stale(consistency.variable_of(variable).handle)


def assert_sharded(*variables):
    stale = [is_stale(variable) for variable in variables]
    assert all(stale) or world.current().size == 1, stale


def trainer(dtype="float32"):
    kernel = tf.Variable((data(ROWS, COLUMNS) / 20).astype(dtype))
    velocity = tf.Variable(tf.zeros_like(kernel))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.cast(x, dtype) @ kernel) ** 2)
        kernel.assign_sub(velocity.assign(0.9 * velocity + 50 * tape.gradient(loss, kernel)))
        return loss

    return kernel, velocity, lambda: step(data(7, ROWS))


@case(divided=0.6, rtol=1e-3)
def no_weights_or_gradients_travel_until_the_script_reads_them():
    results = []
    for dtype in ("float32", "float64"):  # the core fuses only the first
        kernel, velocity, step = trainer(dtype)
        step()
        before = _core.statistics()["bytes_sent"]
        fetched = tasks.statistics()
        losses = [step() for _ in range(4)]
        assert (
            fetched == tasks.statistics()
            and _core.statistics()["bytes_sent"] - before < ROWS * COLUMNS
        )
        assert_sharded(kernel, velocity)
        results += [losses, kernel, velocity]
    return results


def assert_held(variables, wholes, shards):
    """What each worker has of these variables, in whole copies and in shards, as multiples."""
    handles = [consistency.variable_of(variable).handle for variable in variables]
    size = sum(4 * np.prod(variable.shape) for variable in variables)
    numbers = {mirrors.of_handle(handle).number for handle in handles}
    for whole, cut in everywhere(on_workers.variable_bytes, numbers):
        assert whole == wholes * size
        assert abs(cut * world.current().size / size - shards) < 0.01


def moves_of(calls):
    """The source and the target of each move of a variable, while these run."""
    with mock.patch.object(sharded, "moved", wraps=sharded.moved) as moved:
        results = [call() for call in calls]
    return results, [call.args[0][-2:] for call in moved.call_args_list]


@case(divided=0.6, rtol=1e-3)
def a_worker_has_a_whole_copy_only_while_a_graph_needs_it():
    kernel, velocity, step = trainer()
    results, is_job = [step()], world.current().size > 1
    assert_held([kernel, velocity], wholes=0, shards=1)

    x = data(4000, ROWS)
    validate = tf.function(lambda: tf.reduce_mean(tf.tanh(x @ kernel) ** 2))
    more, moves = moves_of([validate, validate, step, step, validate])
    assert [target for _, target in moves] == [None, None] * is_job
    assert_held([kernel], wholes=1, shards=1)
    assert_held([velocity], wholes=0, shards=1)

    results += [more, step(), kernel.numpy()]
    assert_held([kernel, velocity], wholes=0, shards=1)
    assert_sharded(velocity)
    assert not moves_of([step])[1]

    @tf.function
    def write_whole():  # no variable in a loop is in shards
        for _ in tf.range(2):
            kernel.assign_sub(1e-3 * tf.transpose(x) @ tf.tanh(x @ kernel) / len(x))

    write_whole()
    assert_held([kernel], wholes=1, shards=0)
    results.append(step())
    assert_held([kernel, velocity], wholes=0, shards=1)
    return results, kernel, velocity


def train_with(optimizer):
    kernel = (keras.Variable if KERAS_3 else tf.Variable)(data(ROWS, COLUMNS) / 20)
    optimizer.build([kernel])

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x @ kernel) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, kernel), kernel)])

    for _ in range(3):
        step(data(7, ROWS))
    return kernel


@case(divided=0.1, rtol=2e-3)
def every_optimizer_on_shards():
    results, in_shards = {}, set()
    for name, kind in sorted(vars(optimizers).items()):
        is_optimizer = inspect.isclass(kind) and issubclass(kind, optimizers.Optimizer)
        if not is_optimizer or "Optimizer" in name:
            continue
        # Where a gradient is next to zero, rounding would decide the sign of a whole step.
        options = {"epsilon": 1e-3} if "epsilon" in inspect.signature(kind).parameters else {}
        optimizer = kind(**options, **({"learning_rate": 1e-5} if name == "Lion" else {}))
        kernel = train_with(optimizer)
        in_shards.update([name] if is_stale(kernel) else [])
        results[name] = kernel.numpy(), [variable.numpy() for variable in optimizer.variables]
    assert {"Adam", "AdamW", "Lion", "RMSprop", "SGD"} <= in_shards or world.current().size == 1
    return results


@case(divided=0.6, rtol=1e-3)
def fit_with_validation_a_constraint_averages_and_a_checkpoint():
    last = layers.Dense(520, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.5))
    model = around(layers.Dense(ROWS, "tanh"), layers.Dense(COLUMNS, "tanh"), last)
    optimizer = optimizers.Adam(1e-3, epsilon=1e-3, clipnorm=0.1, use_ema=True)
    kernel = model.layers[2].kernel
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(is_stale(kernel))
    )
    seen = []
    callbacks = [watch, keras.callbacks.ModelCheckpoint("shards.keras")]
    x = data(34, 6)  # the last batch has one row
    options = {"validation_data": (x[:9], x[:9, :2]), "callbacks": callbacks}
    result = fit(model, x, x[:, :2], "mse", optimizer, **options)
    assert all(seen[1:]) or world.current().size == 1
    loaded = keras.models.load_model("shards.keras")
    return result, loaded.get_weights(), [v.numpy() for v in loaded.optimizer.variables]


@case(divided=0.6, rtol=1e-3)
def every_way_to_read_or_write_finds_the_whole():
    kernel, velocity, step = trainer()
    checkpoint, results = tf.train.Checkpoint(kernel=kernel, velocity=velocity), []
    handle = kernel.handle
    for use in [
        lambda: tf.raw_ops.Sum(input=kernel, axis=[0]),
        lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32),
        lambda: tf.gather(velocity, [0, ROWS - 1]),
        tf.function(lambda: tf.ones([4, ROWS]) @ kernel),
        lambda: tf.train.load_variable(
            checkpoint.write("shards"), "kernel/.ATTRIBUTES/VARIABLE_VALUE"
        ),
        lambda: kernel.assign_add(kernel * 0.1) is None,
        lambda: velocity[ROWS - 3].assign(tf.ones(COLUMNS)) is None,
        lambda: checkpoint.read("shards") is None,
    ]:
        results.append(step())
        assert_sharded(kernel, velocity)
        results += [use(), step()]
    return results, kernel, velocity


@case(divided=0.6, rtol=1e-3)
def a_dataset_or_an_alias_from_before_the_first_step_stays_current():
    kernel, velocity, step = trainer()
    dataset = tf.data.Dataset.range(4).map(lambda i: kernel[ROWS - 1 - i] + kernel[i])
    on_demand = tf.data.Options()
    on_demand.autotune.enabled = False  # or TensorFlow reads ahead, in a race with the step
    rows = iter(dataset.with_options(on_demand))
    alias = tf.identity(velocity.handle)
    return [
        (step(), next(rows), tf.raw_ops.ReadVariableOp(resource=alias, dtype=tf.float32))
        for _ in range(3)
    ]


@case(divided=0.6, rtol=1e-3)
def a_thread_reads_the_weights_of_some_step():
    kernel, velocity, step = trainer()
    start, reads, done = kernel.numpy(), [], threading.Event()

    def read():
        while not done.wait(0.002):
            reads.append(kernel.numpy())

    reader, state = threading.Thread(target=read), np.random.get_state()
    reader.start()
    for _ in range(12):
        step()
        time.sleep(0.01)
    done.set()
    reader.join()
    end, history = kernel.numpy(), [start]
    kernel.assign(start), velocity.assign(0 * start), np.random.set_state(state)
    for _ in range(12):
        step()
        history.append(kernel.numpy())
    assert reads
    assert all(any(np.allclose(read, each, 0, 1e-6) for each in history) for read in reads)
    return end, history[-1]


@case(divided=0.6, rtol=1e-3)
def a_threads_writes_during_steps_all_count():
    """A step adds nothing to the first row, which only the thread changes."""
    kernel, bump = tf.Variable(data(ROWS, COLUMNS) / 20), np.zeros((ROWS, COLUMNS), "float32")
    bump[0], x = 1, data(7, ROWS) * (np.arange(ROWS) > 0).astype("float32")
    first = kernel[0]

    @tf.function
    def step():
        kernel.assign_sub(tf.gradients(tf.reduce_mean(tf.tanh(x @ kernel) ** 2), kernel)[0])

    def write():
        for _ in range(20):
            time.sleep(0.002)
            kernel.assign_add(bump)

    step()
    assert_sharded(kernel)
    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        step()
    return kernel[0] - first


@case(divided=0.3, rtol=1e-3)
def a_step_that_fails_before_or_after_its_update():
    kernel, results = tf.Variable(data(ROWS, COLUMNS) / 20), []

    @tf.function
    def step(x, labels, is_fine):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ kernel)
        with tf.control_dependencies([kernel.assign_sub(0.01 * tape.gradient(losses, kernel))]):
            tf.debugging.Assert(is_fine, ["late"])

    for label, is_fine in [(COLUMNS, True), (0, True), (COLUMNS, True), (0, False), (0, True)]:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            step(data(7, ROWS), np.array([1] * 6 + [label]), tf.constant(is_fine))
            results.append(label)
    assert_sharded(kernel)
    return results, kernel


@case(divided=0.6, rtol=1e-3)
def a_forked_child_finds_the_whole():
    kernel, _, step = trainer()
    step()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(kernel.numpy().sum(1)))
    child.start()
    sums = ours.recv()
    child.join()
    return sums


@case(divided=0.3, rtol=1e-3)
def a_guard_that_fails_and_a_batch_of_one_row():
    kernel = tf.Variable(data(ROWS, COLUMNS) / 20)

    @tf.function(input_signature=[tf.TensorSpec([None, n]) for n in (ROWS, COLUMNS)])
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(x @ kernel) - y) ** 2)
        kernel.assign_sub(50 * tape.gradient(loss, kernel))
        return loss

    sizes = [(7, 7), (7, 1), (9, 9), (1, 1), (1, 5), (8, 8)]
    losses = [step(data(rows, ROWS), data(targets, COLUMNS)) for rows, targets in sizes]
    assert_sharded(kernel)
    return losses, kernel


@case(divided=0.3, rtol=1e-3)
def one_function_for_several_variables():
    first, second = (tf.Variable(data(ROWS, COLUMNS) / 20) for _ in range(2))

    @tf.function
    def step(x, kernel):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(x @ kernel) ** 2)
        kernel.assign_sub(50 * tape.gradient(loss, kernel))
        return loss

    losses = [step(data(7, ROWS), kernel) for kernel in (first, second, first, first, second)]
    assert_sharded(first, second)
    return losses, first, second


@case(divided=None)
def a_variable_is_cut_along_any_axis_and_anew_along_another():
    value, axes = data(5, 7, 4), [None, 1, 2, 0, 1]
    if world.current().size == 1:
        return [value] * 2 * (len(axes) - 1)
    kind, results = private.VariableKind(tf.float32, value.shape, "CPU"), []
    for source, target in itertools.pairwise(axes):
        move = sharded.Move(-1, kind, value.shape, source, target)
        own = [move, tf.constant(value)] if source is None else [move]
        with orders.turn() as turn:
            turn.beside((sharded.cut, (move,)), functools.partial(sharded.cut, *own))
        everywhere(sharded.keep_only, -1, target)
        results.append(sharded.fetched((-1, target), value.shape, None))
        results.append(everywhere(sharded.moved, move._replace(source=target, target=None)))
    everywhere(sharded.keep_only, -1, None)
    return results


@case(divided=0.6, rtol=1e-3)
def two_functions_cut_one_variable_along_different_axes():
    kernel = tf.Variable(data(66, 16_001) / 20)

    def trainer_of(rows):
        x = data(rows, 66)

        @tf.function
        def step():
            loss = tf.reduce_mean(tf.tanh(x @ kernel) ** 2)
            kernel.assign_sub(500 * tf.gradients(loss, kernel)[0])
            return loss

        return step

    few, many = trainer_of(24), trainer_of(600)
    losses, moves = moves_of([few, many, many, few])
    assert moves == [(None, 1), (1, 0), (0, 1)] or world.current().size == 1, moves
    assert_held([kernel], wholes=0, shards=1)
    return losses, kernel


@case(divided=0.6, rtol=2e-2)
def mixed_precision_on_shards():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = around(layers.Dense(ROWS, "tanh"), layers.Dense(COLUMNS, "tanh"))
    model.compile(optimizers.SGD(0.01), "mse")
    for _ in range(3):
        model.train_on_batch(data(7, 6), data(7, 2))
    assert_sharded(model.layers[2].kernel)
    return model.get_weights()


if __name__ == "__main__":
    main()
