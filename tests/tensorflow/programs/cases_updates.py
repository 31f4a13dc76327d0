"""The update of large variables, which the core fuses and the ranks of a host divide."""

import inspect

import numpy as np
import tensorflow as tf
from harness import KERAS_3, around, case, data, fit, keras, layers, link, main, plans

from matex_comm import _core
from matex_comm.runtime import world

optimizers = keras.optimizers


def wide(**options):
    return around(layers.Dense(70, "tanh"), layers.Dense(67, "tanh", **options))


def stepper(model, optimizer):
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - 1) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return step


def state(model, optimizer):
    return model.get_weights(), [variable.numpy() for variable in optimizer.variables]


def assert_fused(graphs):
    ops = {node.op for graph in graphs for node in graph.walk()}
    assert "MatexUpdate" in ops or world.current().size == 1


def train(optimizer, steps=3):
    kernel = tf.Variable(data(70, 67) / 8) if not KERAS_3 else keras.Variable(data(70, 67) / 8)
    model = lambda x: tf.tanh(x @ kernel)  # noqa: E731
    model.trainable_variables = model.trainable_weights = [kernel]
    step = stepper(model, optimizer)
    with plans() as graphs:
        for _ in range(steps):
            step(data(9, 70))
    return graphs, (kernel.numpy(), [variable.numpy() for variable in optimizer.variables])


@case(divided=0.3, rtol=1e-3)
def every_optimizer():
    results, fused = {}, set()
    for name, kind in sorted(vars(optimizers).items()):
        is_optimizer = inspect.isclass(kind) and issubclass(kind, optimizers.Optimizer)
        if is_optimizer and "Optimizer" not in name:
            graphs, results[name] = train(kind())
            fused.update(name for graph in graphs for n in graph.walk() if n.op == "MatexUpdate")
    assert len(results) >= 10
    assert {"Adam", "AdamW", "Lion", "RMSprop", "SGD"} <= fused or world.current().size == 1
    return results


@case
def clipping_decay_averages_and_schedules():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    results = []
    for optimizer in [
        optimizers.SGD(schedule, 0.9, nesterov=True, clipvalue=1e-3),
        optimizers.SGD(0.1, clipnorm=0.01, weight_decay=0.1, use_ema=True),
        optimizers.AdamW(0.01, epsilon=1e-3, amsgrad=True, global_clipnorm=0.01),
    ]:
        graphs, result = train(optimizer)
        assert_fused(graphs)
        results.append(result)
    return results


@case(keras=3)
def accumulation_loss_scaling_and_a_constraint_in_fit():
    inner = optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)
    model = wide(kernel_constraint=keras.constraints.MaxNorm(0.5))
    with plans() as graphs:
        result = fit(model, data(44, 6), data(44, 2), "mse", optimizers.LossScaleOptimizer(inner))
    assert_fused(graphs)
    return result, state(model, inner)


@case
def a_large_embedding():
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(900, 8), layers.Dense(2)]
    )
    optimizer = optimizers.RMSprop(0.01, epsilon=1e-3)
    return fit(model, data(33, 3, classes=900), data(33, 3, 2), "mse", optimizer), state(
        model, optimizer
    )


@case
def tensors_that_the_script_keeps_stay_as_they_were():
    model, optimizer = wide(), optimizers.SGD(0.1, 0.9)
    step, kept = stepper(model, optimizer), []
    for number in range(6):
        step(data(9, 6))
        kept.append((number, tf.convert_to_tensor(model.weights[4]), model.weights[4].numpy()))
        model.weights[4].assign_add(tf.fill([70, 67], 0.01))  # must not reach the others' copies
    assert all(np.array_equal(tensor, copy) for _, tensor, copy in kept)
    return [tensor for _, tensor, _ in kept], state(model, optimizer)


@case
def the_state_is_whole_and_memory_is_used_again():
    model, optimizer = wide(), optimizers.Adam(0.01, epsilon=1e-3)
    step, counts = stepper(model, optimizer), []
    for _ in range(8):
        step(data(9, 6))
        counts.append(_core.statistics()["allocations"])
    assert counts[3] == counts[-1]
    return state(model, optimizer)


@case
def several_updates_in_one_graph():
    first, second = tf.Variable(data(70, 70) / 8), tf.Variable(data(70, 70) / 8)

    @tf.function
    def steps(x):
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.tanh(x @ first) @ second)
            pairs = list(zip(tape.gradient(loss, [first, second]), [first, second]))
            for gradient, weight in pairs:
                weight.assign_sub(gradient)
        return first * second

    return steps(data(9, 70)), steps(data(9, 70)), first, second


@case
def python_within_a_step_reads_the_new_weights():
    kernel = tf.Variable(data(523, 530) / 20)

    @tf.function
    def step(x):
        [gradient] = tf.gradients(tf.reduce_mean(tf.tanh(x @ kernel) ** 2), kernel)
        with tf.control_dependencies([kernel.assign_sub(50 * gradient).read_value()]):
            return tf.py_function(lambda: kernel[0], [], tf.float32)

    return step(data(7, 523)), step(data(7, 523)), kernel


def sent_by(function):
    before = _core.statistics()["bytes_sent"]
    return function(), _core.statistics()["bytes_sent"] - before


@case(divided=0.6, rtol=1e-3)
def wide_layers_send_no_gradient_once_fit_has_shown_its_batch():
    stack = [layers.Dense(601, "tanh"), layers.Dense(515, "tanh")]
    model, x = around(*stack, layers.Dense(520, "tanh", kernel_regularizer="l2")), data(34, 6)
    optimizer = optimizers.AdamW(1e-3, epsilon=1e-3, global_clipnorm=0.5)
    result = fit(model, x, x[:, :2], "mse", optimizer, epochs=1)  # the last batch has one row
    history, sent = sent_by(lambda: model.fit(x, x[:, :2], batch_size=11, verbose=0).history)
    assert sent < 4 * 515 * 520
    return result, history, state(model, optimizer)


@case(divided=0.3)
def on_a_slow_link_activations_travel_for_a_gradient_that_is_only_returned():
    kernel = tf.Variable(data(523, 530) / 20)

    @tf.function
    def gradient_of(x):
        return tf.gradients(tf.reduce_sum(tf.tanh(x @ kernel)), kernel)

    with link(8e-9):
        gradient_of(data(6, 523))
    gradient, sent = sent_by(lambda: gradient_of(data(6, 523)))
    assert sent < 523 * 530
    return gradient


@case(divided=0.6, rtol=1e-3)
def dropout_between_wide_layers_keeps_its_stream():
    model = around(layers.Dense(601), layers.Dropout(0.3), layers.Dense(515))
    with link(8e-9):
        return fit(model, data(23, 6), data(23, 2), optimizer=optimizers.SGD(0.01))


@case(divided=0.6)
def the_script_reads_a_split_gradient_whole():
    kernel = tf.Variable(data(523, 530) / 20)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.tanh(x @ kernel) @ tf.transpose(kernel)) * x)
        gradient = tape.gradient(loss, kernel)
        kernel.assign_sub(gradient * 9)
        return gradient

    return step(data(5, 523)), step(data(5, 523)), kernel


if __name__ == "__main__":
    main()
