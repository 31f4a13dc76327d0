"""Ways to train, and the three invariants: serial gradients, identical weights, one transfer."""

import threading

import numpy as np
import tensorflow as tf
from harness import KERAS_3, around, case, data, fit, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world


def train(step, model, steps=3, rows=10):
    return [step(data(rows, 6), data(rows, 2)) for _ in range(steps)], model.get_weights()


def step_of(model, optimizer=None):
    optimizer = optimizer or keras.optimizers.SGD(0.1)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / 10 + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(
            zip(tf.clip_by_global_norm(gradients, 1)[0], model.trainable_weights)
        )
        return loss, gradients

    return step


@case
def the_script_sees_the_serial_gradient_regularizers_included():
    models = [around(layers.Dense(5, kernel_regularizer="l2")) for _ in range(2)]
    return train(step_of(models[0]), models[0]), train(tf.function(step_of(models[1])), models[1])


@case
def a_gradient_crosses_once_however_often_its_layer_is_called():
    shared = layers.Dense(6, "tanh", kernel_regularizer="l2")
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(6)(shared(shared(inputs))))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(model(x)) * model(2 * x)) + sum(model.losses)
        return tape.gradient(loss, model.trainable_weights)

    results = []
    for run, calls in ((step, 3), (step, 3), (tf.function(step), 1)):  # eagerly, once for each call
        before = _core.statistics()["gradient_bytes"]
        results.append(run(data(9, 6)))
        sent = _core.statistics()["gradient_bytes"] - before
        assert 0.9 < sent / (4 * calls * model.count_params()) <= 1 or world.current().size == 1
    return results


@case
def the_first_bucket_starts_before_the_last_gradient_is_computed():
    model, x = around(layers.Dense(600), layers.Dense(600)), data(9, 6)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    with plans() as graphs:
        results = step(), tf.function(step)()
    assert len(graphs) == 2 or world.current().size == 1
    for nodes in (list(graph.walk()) for graph in graphs):
        first = next(node for node in nodes if node.op == "MatexStart")
        assert any(node.op == "MatMul" and first in node.control for node in nodes)
    return results


@case
def the_optimizer_works_while_later_buckets_travel():
    model = around(layers.Dense(600), layers.Dense(600))

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    optimizer = keras.optimizers.SGD(0.1)
    with plans() as graphs:
        step(data(9, 6))
    if world.current().size > 1:
        waits = [node for node in graphs[-1].nodes if node.op == "MatexWait"]
        assert any("Assign" in n.op or n.op == "MatexUpdate" for n in waits[-1].control)
    return model.get_weights()


@case
def an_eager_loop_whose_backprop_changes():
    model, results = around(layers.Dense(600), layers.Dense(600)), []
    for penalty in (False, False, True, False):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(data(9, 6)) ** 2)
            loss += tf.reduce_sum(model.weights[4] ** 2) if penalty else 0
        results.append(tape.gradient(loss, model.trainable_weights))
    return results


@case
def weights_metrics_and_batches_with_fewer_rows_than_ranks():
    model = around(layers.BatchNormalization(), layers.Dropout(0.2), outputs=1)
    model.add(layers.Activation("sigmoid"))
    x, y = data(23, 6), data(23, classes=2)
    options = {"metrics": [keras.metrics.AUC(name="auc")], "weighted_metrics": ["mae"]}
    by_class = fit(model, x, y, "binary_crossentropy", None, options, class_weight={0: 1, 1: 4})
    return by_class, model.fit(x, y, 21, sample_weight=np.random.rand(23), verbose=0).history


@case(keras=3, same_bits=False)
def optimizer_features_and_several_steps_to_a_call():
    schedule = keras.optimizers.schedules.CosineDecay(0.02, 20)
    optimizer = keras.optimizers.AdamW(schedule, use_ema=True, gradient_accumulation_steps=2)
    model, x = around(), data(60, 6)
    result = fit(model, x, data(60, 2), "mse", optimizer, {"steps_per_execution": 4})
    return result, model.predict(x, batch_size=7, verbose=0)


@case
def large_outputs_are_not_gathered_for_a_loss():
    model = keras.Sequential([keras.Input((20, 3)), layers.Dense(100, "softmax")])
    x, y = data(22, 20, 3), data(22, 20, classes=100)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=7 if KERAS_3 else None)

    @tf.function
    def by_hand(x):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.constant(y), 1 * model(x))
            scores = model(x)
            total = losses + keras.losses.MeanSquaredError()(tf.ones_like(scores), scores)
        return tape.gradient(total, model.trainable_weights), scores

    fitted = fit(model, x, y, loss, options={"metrics": ["accuracy"]})
    before = _core.statistics()["bytes_sent"]
    model.fit(x, y, batch_size=11, epochs=2, verbose=0)
    assert _core.statistics()["bytes_sent"] - before < 4 * 100 * y.size / 4
    return fitted, by_hand(x)


@case
def run_eagerly():
    model = around(layers.BatchNormalization(), layers.Dropout(0.3))
    return fit(model, data(25, 6), data(25, 2), options={"run_eagerly": True})


@case(rtol=2e-2)
def mixed_precision_with_loss_scaling():
    keras.mixed_precision.set_global_policy("mixed_float16")
    return fit(around(layers.BatchNormalization()), data(33, 6), data(33, 2))


@case(divided=0.5)
def float16_overflows_at_the_serial_loss_scale():
    keras.mixed_precision.set_global_policy("mixed_float16")
    model, x, y, finite = around(), data(24, 6), data(24, 2), []

    def gradients(scale):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_mean((tf.cast(model(x), tf.float32) - y) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    for run in (gradients, tf.function(gradients)):
        for scale in tf.constant(2 ** np.arange(12, 22, 0.5), tf.float32):
            finite.append(all(np.isfinite(gradient).all() for gradient in run(scale)))
    assert finite[0] and not finite[-1]
    return finite


@case
def a_gan_with_a_gradient_penalty():
    maker, critic = around(outputs=6), around(layers.LayerNormalization(), outputs=1)

    @tf.function
    def step(real):
        with tf.GradientTape(persistent=True) as tape:
            fake = maker(tf.random.normal(tf.shape(real)))
            with tf.GradientTape() as inner:
                inner.watch(fake)
                score = critic(fake)
            penalty = tf.reduce_mean((tf.norm(inner.gradient(score, fake), axis=1) - 1) ** 2)
            loss = tf.reduce_mean(score - critic(real)) + penalty
        return [tape.gradient(loss, model.trainable_weights) for model in (critic, maker)]

    return step(data(10, 6))


@case(divided=0.5)
def derivatives_of_the_weights_gradient():
    model, x = around(layers.BatchNormalization(), layers.Activation("tanh")), data(10, 6)

    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            norm = tf.linalg.global_norm(inner.gradient(loss, model.trainable_weights))
        return outer.gradient(norm, model.trainable_weights)

    return step(), step(), tf.function(step)()


@case(divided=0.1)
def jacobians_forward_mode_and_tf_gradients():
    model, x = around(), tf.constant(data(5, 6))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = model(x)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as forward:
        tangent = model(x)
    weights = [v.value if hasattr(keras, "ops") else v for v in model.trainable_weights]
    symbolic = tf.function(lambda: tf.gradients(model(x) ** 2, weights))()
    return tape.batch_jacobian(y, x), tape.jacobian(y, weights[0]), forward.jvp(tangent), symbolic


@case
def an_eager_tape_around_a_tf_function():
    inputs = keras.Input((6,))
    branches = [layers.BatchNormalization()(layers.Dense(2)(inputs)) for _ in range(3)]
    model = keras.Model(inputs, layers.Multiply()(branches))
    forward = tf.function(lambda x: model(x, training=True))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sin(forward(data(9, 6))))
    return tape.gradient(loss, model.trainable_weights)


@case
def loops_inside_a_tf_function():
    model, cell = around(), around(layers.Dropout(0.2), outputs=6)
    step = step_of(model)
    step(data(10, 6), data(10, 2))

    @tf.function
    def epoch(dataset):
        total = 0.0
        for x, y in dataset:
            total += step(x, y)[0]
        return total

    @tf.function
    def unrolled(x):
        with tf.GradientTape() as tape:
            for _ in tf.range(3):
                x = cell(x, training=True)
        return tape.gradient(x, cell.trainable_weights)

    dataset = tf.data.Dataset.from_tensor_slices((data(25, 6), data(25, 2))).batch(8)
    return epoch(dataset), model.get_weights(), unrolled(data(7, 6))


@case
def a_module_with_bare_and_unused_variables():
    module = tf.Module()
    module.dense, module.scale, module.unused = layers.Dense(2), tf.Variable(2.0), tf.Variable(1.0)
    results = []
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((module.dense(data(9, 6)) * module.scale) ** 2)
        sources = {"own": [module.scale, module.unused], "dense": module.dense.trainable_weights}
        results.append(tape.gradient(loss, sources))
    return results


@case
def recomputed_gradients():
    block, head = around(outputs=6), around()
    forward = tf.recompute_grad(lambda x: block(x))
    x = tf.constant(data(9, 6))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(head(forward(x)) ** 2)
    return tape.gradient(loss, block.trainable_weights + head.trainable_weights)


@case
def an_overridden_train_step():
    class Autoencoder(keras.Model):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x, training=True) - x) ** 2)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            return {"error": loss}

    inputs = keras.Input((6,))
    return fit(Autoencoder(inputs, layers.Dense(6)(inputs)), data(30, 6), batch_size=8)


@case
def not_a_number_stops_training_as_it_does_alone():
    x = data(30, 6)
    x[20] = np.inf
    stop = [keras.callbacks.TerminateOnNaN()]
    history, _ = fit(around(), x * 0, data(30, 2), epochs=3, callbacks=stop, shuffle=False)
    return len(history["loss"]), np.isnan(history["loss"])


@case
def a_model_called_from_other_threads():
    model, x, results = around(), data(9, 6), {}
    forward = tf.function(model)
    results["main"] = forward(x)

    def work(name):
        results[name] = forward(x), model(x)

    threads = [threading.Thread(target=work, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    results["meanwhile"] = forward(x)
    for thread in threads:
        thread.join()
    return results


if __name__ == "__main__":
    main()
