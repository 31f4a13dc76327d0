"""On local batches, each case checks itself against the same work done on one rank alone."""

import sys

import numpy as np
import tensorflow as tf
from harness import around, data, keras, layers

import matex_comm
from matex_comm.runtime import world

RANKS = world.current()
close = np.testing.assert_allclose


def identical(arrays):
    return len(set(RANKS.allgather(b"".join(a.tobytes() for a in arrays), "a test"))) == 1


def twin_of(model):
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    return twin


def gradients_are_weighted_by_rows():
    x = data(12, 6)
    mine = np.split(x, [2, 5])[RANKS.rank]
    model = around()

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    got = [gradients(mine), gradients(mine), tf.function(gradients)(mine)]
    with matex_comm.alone():
        want = gradients(x)
    for each in got:
        for ours, theirs in zip(each, want):
            close(ours, theirs, atol=1e-6)


def variables_may_be_listed_in_any_order():
    x, model = data(12, 6), around(layers.Dense(6), layers.Dense(6))
    order = np.roll(np.arange(8), 2 * RANKS.rank)

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return tape.gradient(loss, [model.trainable_weights[place] for place in order])

    got = [gradients(np.split(x, 3)[RANKS.rank]) for _ in range(2)]
    with matex_comm.alone():
        want = gradients(x)
    for ours, theirs in zip(got[0] + got[1], want * 2):
        close(ours, theirs, atol=1e-6)


def uneven_shards_fit_as_their_union_does():
    x, y = data(23, 6), data(23, 2)
    shards = np.split(np.arange(23), [5, 16])  # 2, 3 and 2 batches of 4
    steps = [np.concatenate([s[4 * i : 4 * i + 4] for s in shards]) for i in range(3)]
    model = around()
    twin = twin_of(model)
    for each in (model, twin):
        each.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", metrics=["mae"])
    mine = x[shards[RANKS.rank]], y[shards[RANKS.rank]]
    got = model.fit(*mine, 4, epochs=2, shuffle=False, validation_data=mine, verbose=0).history
    union = tf.data.Dataset.from_generator(
        lambda: ((x[rows], y[rows]) for rows in steps),
        output_signature=(tf.TensorSpec([None, 6]), tf.TensorSpec([None, 2])),
    )
    with matex_comm.alone():
        want = twin.fit(union, epochs=2, validation_data=(x, y), verbose=0).history
    assert got.keys() == want.keys() and identical(model.get_weights())
    if getattr(keras, "__version__", "").startswith(("3.0.", "3.1.")):
        for logs in (got, want):  # their loss is a mean over batches, whatever their sizes
            del logs["loss"], logs["val_loss"]
    for ours, theirs in zip(
        [*got.values(), *model.get_weights()], [*want.values(), *twin.get_weights()]
    ):
        close(ours, theirs, atol=1e-5)


def dropout_differs_between_ranks():
    model, x = keras.Sequential([keras.Input((50,)), layers.Dropout(0.5)]), tf.ones((4, 50))
    for run in (model, tf.function(model)):
        assert not identical([run(x, training=True).numpy()])


def a_streamed_file_trains_one_model():
    rows = np.c_[np.arange(50) % 2, data(50, 6)]
    if RANKS.rank == 0:
        np.savetxt("rows.csv", rows, delimiter=",")
    matex_comm.barrier()
    dataset = matex_comm.DataSet("csv", train_file="rows.csv", train_batch_size=8, stream=True)
    model = around(layers.BatchNormalization())
    model.compile("sgd", "mse")
    losses = model.fit(dataset.tf_dataset("train"), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and identical([*model.get_weights(), np.array(losses)])


def a_tf_1_session_trains_as_on_the_whole_batch():
    v1, x = tf.compat.v1, data(12, 6)
    for use_resource in (True, False):
        with tf.Graph().as_default(), v1.Session() as session:
            rows = v1.placeholder(tf.float32, [None, 6])
            weights = v1.Variable(tf.random.normal([6, 1]), use_resource=use_resource)
            train = v1.train.GradientDescentOptimizer(0.1).minimize(
                tf.reduce_mean((rows @ weights) ** 2)
            )
            session.run(v1.global_variables_initializer())
            want = RANKS.broadcast(session.run(weights), "a test")
            for _ in range(3):
                session.run(train, {rows: np.split(x, [2, 5])[RANKS.rank]})
                want = want - 0.1 * 2 * x.T @ x @ want / 12
            close(session.run(weights), want, atol=1e-5)


for name in sys.argv[1:]:
    keras.utils.set_random_seed(3)
    globals()[name]()
    print("passed", name)
