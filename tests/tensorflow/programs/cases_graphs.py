"""Graphs without Keras models, or from elsewhere; and eager code around divided layers."""

import numpy as np
import tensorflow as tf
from harness import KERAS_3, around, case, data, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world

v1 = tf.compat.v1


def gradients_of(forward, x, weights):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(forward(x)))
    return tape.gradient(loss, weights)


def plain_weights(model):
    return [weight.value if KERAS_3 else weight for weight in model.trainable_weights]


@case
def bare_variables_in_loops_over_a_dataset():
    w = tf.Variable(data(6, 2))
    batches = tf.data.Dataset.from_tensor_slices(data(25, 6)).batch(8)

    def step(total, x):
        w.assign_sub(0.1 * gradients_of(lambda x: x @ w, x, w))
        return total + tf.reduce_mean(x @ w)

    @tf.function
    def epochs():
        total = batches.reduce(0.0, step)
        for x in batches:
            total = step(total, x)
        return total

    return epochs(), w


@case
def one_trace_and_one_plan_for_all_lengths():
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.LSTM(5, return_sequences=True)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack, layers.Dense(9)])
    traces = []

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)])
    def step(tokens):
        traces.append(1)
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, model(tokens))
        return tape.gradient(loss, model.trainable_weights)

    step.get_concrete_function()
    with plans() as graphs:
        results = [step(data(*shape, classes=9)) for shape in [(7, 3), (8, 5), (1, 2), (13, 1)]]
    if world.current().size > 1:
        [graph] = graphs
        in_loops = [
            inner.op for node in graph.nodes for body in node.bodies for inner in body.walk()
        ]
        assert not {"MatexGather", "MatexSum", "MatexStart"} & set(in_loops)
    return results, len(traces)


@case
def a_saved_model_is_fine_tuned():
    module = tf.Module()
    module.w = tf.Variable(data(6, 4))
    module.run = tf.function(lambda x: tf.tanh(x @ module.w), input_signature=[tf.TensorSpec(None)])
    module.run(data(9, 6))
    tf.saved_model.save(module, "module")
    loaded, x = tf.saved_model.load("module"), tf.constant(data(9, 6))
    step = tf.function(lambda: gradients_of(lambda x: loaded.run(x) @ module.w[:4], x, loaded.w))
    return gradients_of(loaded.run, x, loaded.w), step()


@case
def activations_stay_divided_between_a_forward_call_and_its_backward_one():
    model, x = around(layers.Dense(2000, "tanh"), layers.Dropout(0.2)), tf.constant(data(300, 6))
    forward = tf.function(lambda x: model(x, training=True))
    before = _core.statistics()["bytes_sent"]
    results = [gradients_of(forward, x, model.trainable_weights) for _ in range(2)]
    assert _core.statistics()["bytes_sent"] - before < 4 * 300 * 2000 / 4
    return results


@case(divided=0.5)
def jacobians_and_higher_derivatives_through_a_function():
    model, x = around(layers.Dense(3, "tanh")), tf.constant(data(5, 6))
    results = []
    for forward in (tf.function(model), model):
        with tf.GradientTape() as tape:
            y = forward(x)
        results.append(tape.jacobian(y, plain_weights(model)))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = forward(x)
            slopes = inner.batch_jacobian(y, x)
        results.append(outer.gradient(slopes, model.trainable_weights))
    return results


@case(divided=None)
def forward_mode_over_reverse():
    model, x = around(), tf.constant(data(9, 6))
    weights = plain_weights(model)
    with tf.autodiff.ForwardAccumulator(weights, [tf.ones_like(w) for w in weights]) as forward:
        gradients = gradients_of(model, x, weights)
    return forward.jvp(gradients)


@case(keras=3)
def weights_added_late():
    model, x = around(), data(9, 6)
    model(x)
    model.layers[0].enable_lora(2)
    model.layers[0].lora_kernel_b.assign(data(2, 6))
    return gradients_of(model, x, model.trainable_weights)


@case(divided=0.3)
def a_custom_gradient_sees_whole_gradients():
    model, x = around(), tf.constant(data(9, 6))

    @tf.custom_gradient
    def forward(x):
        def backward(dy, variables):
            with tf.GradientTape() as tape:
                y = model(x)
            return None, [tf.clip_by_norm(g, 0.1) for g in tape.gradient(y, variables, dy)]

        return model(x), backward

    return gradients_of(forward, x, model.trainable_weights)


@case
def an_output_that_the_loss_leaves_out_gives_no_gradient():
    inputs = keras.Input((6,))
    trunk = layers.Dense(4)(inputs)
    model = keras.Model(inputs, [layers.Dense(2)(trunk), layers.Dense(3)(trunk)])
    return gradients_of(lambda x: model(x)[0], data(9, 6), model.trainable_weights)


@case(keras=2, divided=0.1)
def a_tensor_in_a_weights_place():
    model, x, scale = around(), data(9, 6), tf.Variable(2.0)
    kernel = model.layers[0].kernel

    def forward(x):
        model.layers[0].kernel = scale * kernel
        return model(x)

    return gradients_of(forward, x, [scale, kernel])


@case(divided=0.5)
def an_error_in_the_graph_reaches_every_rank():
    w = tf.Variable(data(6, 2))
    specs = [tf.TensorSpec([None, 6]), tf.TensorSpec([None, 2])]
    step = tf.function(
        lambda x, y: tf.debugging.check_numerics(x @ w - y, "bad"), input_signature=specs
    )
    poisoned, results = data(9, 6), []
    poisoned[-1] = np.nan
    for x, y in [(data(9, 6), data(8, 2)), (poisoned, data(9, 2)), (data(30, 6), data(30, 2))]:
        try:
            results.append(step(x, y))
        except tf.errors.InvalidArgumentError:
            results.append("refused")
    return results


@case
def a_softmax_over_all_pairs_gathers_only_the_keys():
    """As in TensorFlow Recommenders' retrieval, and in contrastive learning."""
    weights = [tf.Variable(data(6, 3)) for _ in range(2)]

    def losses(x):
        scores = tf.matmul(x @ weights[0], tf.tanh(x @ weights[1]), transpose_b=True)
        rows, columns = tf.unstack(tf.shape(scores))
        entropy = tf.nn.softmax_cross_entropy_with_logits
        both = entropy(tf.eye(rows, columns), scores) + entropy(tf.eye(rows), 2 * scores)
        return both + tf.linalg.diag_part(scores)

    @tf.function(input_signature=[tf.TensorSpec([None, 6])])
    def step(x):
        return gradients_of(lambda x: 0.1 * losses(x), x, weights)

    with plans() as graphs:
        results = [step(data(rows, 6)) for rows in (11, 1)]
    gathered = [n.attr("what") for g in graphs for n in g.walk() if n.op == "MatexGather"]
    assert len(gathered) <= 1, gathered
    return results


def session_run(use_resource):
    """Trains with dropout, and evaluates between the steps, which moves the draws on."""
    v1.set_random_seed(3)
    x, keep = v1.placeholder(tf.float32, [None, 6]), v1.placeholder(tf.float32)
    first, last = (v1.Variable(data(6, n), use_resource=use_resource) for n in (6, 2))
    h = tf.nn.dropout(tf.tanh(x @ first), 1 - keep)
    change = tf.sin if use_resource else lambda h: h + tf.random.normal(tf.shape(h))
    h = v1.cond(keep < 1, lambda: change(h), lambda: h)
    loss = tf.reduce_mean((h @ last) ** 2)
    train, results = v1.train.AdamOptimizer(0.05).minimize(loss), []
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        for rows in (9, 20, 1):
            results.append(session.run([loss, train], {x: data(rows, 6), keep: 0.7})[0])
            results.append(session.run([loss, x], {x: data(8, 6), keep: 1}))
        results.append(session.run([first, tf.random.uniform([3])]))  # seeded by the count of ops
        v1.train.Saver().save(session, "./session")
    with open("session.meta", "rb") as file:
        return results, b"Matex" in file.read()


@case(divided=0.8)
def tf_1_sessions():
    results = []
    for is_modern in (True, False):
        if not is_modern:
            v1.disable_control_flow_v2()
        with tf.Graph().as_default():
            results.append(session_run(use_resource=is_modern))
    v1.enable_control_flow_v2()
    return results


@case(divided=0.8)
def a_tf_1_graph_grows_after_its_first_run():
    """As DeepXDE's does, when it goes from Adam to L-BFGS."""
    with tf.Graph().as_default() as imported:
        tf.constant(1.0, name="one")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.set_random_seed(3)
        x, weights = v1.placeholder(tf.float32, [None, 6]), v1.Variable(data(6, 2))
        count = v1.assign_add(v1.Variable(0), 1).op
        with tf.control_dependencies([count]):
            loss = tf.reduce_mean(tf.sin(x @ weights))
        session.run(v1.global_variables_initializer())
        feeds = {x: data(9, 6)}
        results = [session.run(loss, feeds)]
        results.append(session.run(tf.gradients(loss, [x, weights]), feeds))
        v1.import_graph_def(imported.as_graph_def())
        results.append(session.run(tf.random.uniform([3])))  # seeded by the count of ops
        for op in graph.get_operations():
            readers = [*op._control_outputs, *(r for t in op.outputs for r in t.consumers())]
            results.append(" ".join([op.name, *sorted(reader.name for reader in readers)]))
    return results


if __name__ == "__main__":
    main()
