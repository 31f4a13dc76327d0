"""Steps that XLA compiles, which hold our collectives."""

import contextlib

import in_place_checks
import tensorflow as tf
from harness import KERAS_3, around, case, data, everywhere, fit, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import xla
from matex_comm.tensorflow.graphs import ir

COMPILED = {"jit_compile": True}
HAS_THE_INTERFACE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 19)


@contextlib.contextmanager
def one_program(expected=True):
    """Each graph divided meanwhile is, or is not, one call that XLA compiles and no other."""
    with plans() as graphs:
        yield
    if world.current().size > 1:
        assert graphs and (xla.transport() or not HAS_THE_INTERFACE)
        for graph in graphs if HAS_THE_INTERFACE else ():
            programs = [body for body in graph.graphs() if body.compiled]
            outside = set(graph.walk()).difference(*(body.walk() for body in programs[:1]))
            left = {node.op for node in outside if "_XlaCompile" in node.attrs}
            left |= {node.op for node in outside} & {"MatexSum", "MatexGather", "MatexStart"}
            assert (bool(programs) and not left) == expected, left
            checked = (n for body in programs for n in body.nodes if n.op == "EnsureShape")
            assert not [node for node in checked if node.inputs[0].node.op == ir.ARGUMENT]


def trained(loss_of, weights, *batches):
    @tf.function(jit_compile=True, reduce_retracing=True)
    def step(*batch):
        with tf.GradientTape() as tape:
            loss = loss_of(*batch)
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(0.05 * tf.convert_to_tensor(gradient))
        return loss

    return [step(*map(tf.constant, batch)) for batch in batches], weights


@case
def four_normalized_blocks_are_one_program():
    blocks = [(layers.Dense(6), layers.BatchNormalization()) for _ in range(4)]
    model, x = around(*sum(blocks, ())), data(23, 6)  # the last batch has one row
    with one_program():
        return fit(model, x, data(23, 2), options=COMPILED), model.predict(x, verbose=0)


@case(keras=3)
def a_programs_large_weights_are_updated_by_the_core():
    model = around(layers.Dense(90), layers.Dense(70), layers.BatchNormalization())
    optimizer = keras.optimizers.AdamW(global_clipnorm=1, use_ema=True)
    with one_program(), plans() as graphs:
        results = fit(model, data(23, 6), data(23, 2), optimizer=optimizer, options=COMPILED)
    if world.current().sharers > 1:
        assert all("MatexUpdate" in {node.op for node in each.walk()} for each in graphs)
    return results


@case(keras=3)
def a_programs_wide_layers_send_no_gradient():
    """The last batch has one row. A norm needs its gradient inside the program."""
    results = []
    for clipnorm in (None, 1):
        model = around(*(layers.Dense(units, "tanh") for units in (520, 530, 540)))
        optimizer = keras.optimizers.SGD(0.05, 0.9, clipnorm=clipnorm)
        with one_program(), plans() as graphs:
            results += fit(model, data(23, 6), data(23, 2), optimizer=optimizer, options=COMPILED)
        if world.current().sharers == world.current().size > 1 and not clipnorm:
            updates = [node for node in graphs[-1].walk() if node.op == "MatexUpdate"]
            assert sum(node.attr("flag") > 0 for node in updates) == 2  # each rank has its rows
    return results


@case(keras=3)
def a_program_draws_xlas_own_numbers():
    model = around(layers.Dropout(0.4), layers.GaussianNoise(0.3))
    with one_program():
        return fit(model, data(22, 6), data(22, 2), options=COMPILED)


@case
def a_program_with_an_embedding_and_a_recurrent_layer():
    stack = [layers.Embedding(9, 4), layers.GRU(5), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    with one_program(KERAS_3):  # Keras 2 sums the embedding's gradient by its unique indices
        return fit(model, data(18, 4, classes=9), data(18, 2), options=COMPILED, epochs=1)


@case
def collectives_in_a_programs_loops_and_branches():
    w = tf.Variable(data(6, 6))

    def loss_of(x, turns):
        def turn(i, h):
            h = tf.tanh(h @ w)
            return i + 1, h - tf.reduce_mean(h, 0) / (2 + tf.reduce_max(h))

        _, h = tf.while_loop(lambda i, _: i < turns, turn, (0, x), maximum_iterations=3)
        flipped = lambda: tf.reduce_sum((h @ w)[::-1] * x)  # noqa: E731
        return tf.cond(turns > 2, flipped, lambda: tf.reduce_mean((h @ w) ** 2))

    with one_program():
        return trained(loss_of, [w], (data(7, 6), 3), (data(7, 6), 2))


@case
def a_program_is_sent_only_its_ranks_rows():
    w, x = tf.Variable(data(600, 2)), data(900, 600)
    spec = tf.TensorSpec([None, 600])
    step = tf.function(lambda x: tf.reduce_mean(tf.tanh(x @ w)), [spec], jit_compile=True)
    with one_program():
        step(x)
    before = _core.statistics()["bytes_sent"]
    result, sent = step(x), _core.statistics()["bytes_sent"] - before
    assert sent < 1.01 * x.nbytes * (1 - 1 / world.current().size) + 1
    return result, step(x[:1])


@case
def sizes_that_depend_on_values_keep_the_collectives_outside():
    w = tf.Variable(data(6, 2))

    def loss_of(x):
        return tf.reduce_sum(tf.sin(tf.boolean_mask(x, x[:, 0] > -0.5) @ w))

    with one_program(expected=False):
        return trained(loss_of, [w], (data(20, 6),))


@case(divided=None)
def moves_and_replicas_inside_a_program():
    if world.current().size == 1 or not HAS_THE_INTERFACE:
        return "none"
    return ", ".join(everywhere(in_place_checks.in_a_program)) or "none"


@case
def a_compiled_function_under_a_tape():
    model, x = around(), tf.constant(data(9, 6))
    forward = tf.function(model, jit_compile=True)

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(forward(x)))
        return tape.gradient(loss, model.trainable_weights)

    return gradients(), tf.function(gradients)()


if __name__ == "__main__":
    main()
