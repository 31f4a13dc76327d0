"""Per-rank mode with one batch for all ranks, each of which has run the script its own way."""

import time

import numpy as np
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main

from matex_comm.runtime import world


def gradients_of(forward, x, weights):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(forward(x)))
    return tape.gradient(loss, weights)


@case
def fit_with_statistics_and_dropout():
    return fit(around(layers.BatchNormalization(), layers.Dropout(0.3)), data(25, 6), data(25, 2))


@case
def variables_listed_in_another_order_on_each_rank():
    model, x = around(layers.Dense(6), layers.Dense(6)), tf.constant(data(9, 6))
    order = np.roll(np.arange(8), 2 * world.current().rank)

    def step():
        found = gradients_of(model, x, [model.trainable_weights[place] for place in order])
        return dict(zip(order.tolist(), map(tf.identity, found)))

    return step(), step(), tf.function(step)()


@case(says=["as the ranks traced different graphs"], divided=0)
def graphs_that_differ_between_ranks_run_whole():
    x, stack = tf.constant(data(32, 6)), [layers.Dense(6) for _ in range(3)]
    for layer in stack:
        layer.build(x.shape)
    listed = [stack[place] for place in np.roll(np.arange(3), world.current().rank)]
    kernels = [layer.kernel for layer in stack]
    return tf.function(lambda: gradients_of(lambda x: [f(x) for f in listed], x, kernels))()


@case
def rank_0_decides_when_to_stop():
    model = around()

    def stop(batch, logs):
        model.stop_training = batch == 1 - min(world.current().rank, 1)

    callback = keras.callbacks.LambdaCallback()
    callback.on_train_batch_end = stop
    return fit(model, data(50, 6), data(50, 2), callbacks=[callback])


@case(says=["had drifted apart"])
def drift_is_put_right_from_rank_0():
    model = around()

    def nudge(epoch, logs):
        model.weights[1].assign(model.weights[1] + (time.time() % 1 if world.current().rank else 0))

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=nudge)]
    return fit(model, data(22, 6), data(22, 2), callbacks=callbacks)


@case
def initial_weights_come_from_rank_0():
    keras.utils.set_random_seed(world.current().rank)
    model = around()
    keras.utils.set_random_seed(0)
    return gradients_of(model, data(9, 6), model.trainable_weights), model.get_weights()


@case(says=["came to hold different data"])  # last, as each later check would say it again
def ranks_with_other_data_take_rank_0s():
    x, y = data(22, 6), data(22, 2)
    return fit(around(), x + world.current().rank, y)


if __name__ == "__main__":
    main()
