"""Batches too small for the ranks, whose samples are cut; and shards for every kind of layer."""

import contextlib
from unittest import mock

import numpy as np
import on_workers
import tensorflow as tf
from harness import case, data, everywhere, fit, keras, layers, main, plans

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import consistency, partition
from matex_comm.tensorflow.served import mirrors

SIZE = world.current().size


@contextlib.contextmanager
def cutting(*words):
    """Small tensors count as large ones meanwhile. Some plan must describe itself so."""
    texts, original = [], partition.partition

    def keep(*args):
        texts.append((plan := original(*args)).splits_text)
        return plan

    everywhere(on_workers.shrink_costs, 1 << 10)
    try:
        with mock.patch.object(partition, "partition", keep):
            yield
    finally:
        everywhere(on_workers.shrink_costs, 1)
    assert SIZE == 1 or any(all(word in text for word in words) for text in texts), texts


def u_net(rank, *shape):
    convolve, transposed = getattr(layers, f"Conv{rank}D"), getattr(layers, f"Conv{rank}DTranspose")
    x = keras.Input(shape)
    top = layers.BatchNormalization()(convolve(4, 3, padding="same", activation="tanh")(x))
    pooled = [getattr(layers, f"{kind}Pooling{rank}D")(2)(top) for kind in ("Max", "Average")]
    low = layers.Concatenate()([convolve(4, 3, strides=2, padding="same")(top), *pooled])
    low = layers.Dropout(0.2)(layers.GroupNormalization(2)(low))
    up = [getattr(layers, f"UpSampling{rank}D")()(low), transposed(4, 3, 2, "same")(low), top]
    return keras.Model(x, layers.Dense(1)(layers.Concatenate()(up)))


@case(rtol=1e-3)
def one_volume():
    model, x = u_net(3, 22, 6, 8, 1), data(3, 22, 6, 8, 1)
    with cutting("each sample"):
        return fit(model, x, x * x, batch_size=1), model.predict(x[:1], verbose=0)


@case(divided=0.5, rtol=1e-3)
def two_fields_from_a_dataset_and_a_last_one_alone():
    """The graph learns its batch size from its first run."""
    model, x = u_net(2, 26, 12, 2), data(7, 26, 12, 2)
    dataset = tf.data.Dataset.from_tensor_slices((x, x[..., :1])).batch(2)
    with cutting("each sample"):
        return fit(model, dataset, shuffle=False)


@case(rtol=1e-3)
def a_mesh_of_the_batch_and_space():
    """Four ranks can share no one axis well."""
    x, kernel = data(2, 6, 6, 16), tf.Variable(data(3, 3, 16, 16) / 15)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME"))
            loss = tf.reduce_mean(y * y) + tf.reduce_max(y)
        kernel.assign_sub(tape.gradient(loss, kernel))
        return loss, y

    with cutting("2 x 2: the batch and each sample"):
        return [step(x) for _ in range(2)], kernel


@case(rtol=1e-3)
def one_sequence():
    x = data(2, 50, 3)
    signal = keras.Input(x.shape[1:])
    h = layers.LayerNormalization()(layers.Conv1D(8, 3, padding="causal", dilation_rate=2)(signal))
    h = h + layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h, use_causal_mask=True)
    model = keras.Model(signal, layers.Dense(3)(layers.SeparableConv1D(8, 3, padding="same")(h)))
    with cutting("each sample"):
        return fit(model, x, np.roll(x, 1, 1), batch_size=1)


@case(divided=0.8, rtol=1e-3)
def one_sequence_after_another_each_of_its_own_length():
    signal = keras.Input((None, 3))
    h = layers.Dense(8)(signal)
    h = h + layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h, use_causal_mask=True)
    model = keras.Model(signal, layers.Dense(3)(h))
    pairs = [(x, x * x) for x in (data(length, 3) for length in (9, 41, 1, 3, 30))]
    specs = (tf.TensorSpec([None, 3]),) * 2
    dataset = tf.data.Dataset.from_generator(lambda: iter(pairs), output_signature=specs)
    with cutting("each sample"):
        return fit(model, dataset.repeat().batch(1), steps_per_epoch=5, shuffle=False)


@case(rtol=1e-3)
def one_compiled_field():
    stack = [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((21, 8, 2)), *stack, layers.Conv2D(2, 3, padding="same")])
    x = data(2, 21, 8, 2)
    with cutting("each sample"):
        return fit(model, x, x, batch_size=1, options={"jit_compile": True})


@case(divided=0.7, rtol=1e-3)
def a_sample_under_an_eager_tape_and_its_jacobian():
    kernel, x = tf.Variable(data(3, 3, 2, 4)), tf.constant(data(1, 17, 9, 2))

    @tf.function
    def forward(x):
        y = tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME"))
        return tf.reduce_mean(tf.reshape(y, [-1, 4]) @ tf.ones([4, 2]), 0)

    with cutting("each sample"):
        with tf.GradientTape(persistent=True) as tape:
            y = forward(x)
        return y, tape.gradient(y, kernel), tape.jacobian(y, kernel)


@case(divided=0.5)
def an_error_in_one_rank_s_part_of_a_sample():
    kernel, table = tf.Variable(data(3, 3, 8, 8)), tf.constant(data(5, 8))

    @tf.function
    def run(x, ids):
        y = tf.nn.conv2d(x, kernel, 1, "SAME") + tf.gather(table, ids)
        return tf.reduce_sum(tf.nn.conv2d(y, kernel, 1, "SAME"))

    x, ids, results = data(1, 16, 8, 8), data(1, 16, 8, classes=5), []
    with cutting("each sample"):
        for wrong in (0, 9, 0):
            try:
                results.append(run(x, np.where(np.arange(16)[:, None] == 11, ids + wrong, ids)))
            except tf.errors.InvalidArgumentError:
                results.append("refused")
    return results


@case(divided=0.4)
def two_rows_keep_two_ranks_busy():
    model, x = (
        keras.Sequential([keras.Input((5,)), layers.Dense(7, "tanh"), layers.BatchNormalization()]),
        data(14, 5),
    )
    return fit(model, x, data(14, 7), batch_size=4)


@case(rtol=1e-3)
def one_graph():
    nodes, edges = 40, 150
    pairs = np.unique(np.random.randint(0, nodes, (edges, 2)), axis=0)
    near, (to, source) = tf.SparseTensor(pairs, data(len(pairs)), (nodes, nodes)), pairs.T
    first, second = tf.Variable(data(3, 8)), tf.Variable(data(8, 8) / 3)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            h = tf.sparse.sparse_dense_matmul(near, tf.tanh(x @ first))
            messages = tf.tanh((tf.gather(h, to) - tf.gather(h, source)) @ second)
            peaks = tf.gather(tf.math.unsorted_segment_max(messages, to, nodes), to)
            loss = tf.reduce_mean(tf.math.unsorted_segment_mean(messages - peaks, to, nodes) ** 2)
        return loss, tape.gradient(loss, [first, second])

    with cutting():
        return step(data(nodes, 3))


@case(divided=0.9, rtol=1e-3)
def edges_with_no_weights_of_their_own():
    weights, (to, source) = tf.Variable(data(4, 8)), data(2, 900, classes=30)

    @tf.function
    def run(x):
        h = x @ weights
        return tf.tanh(h), tf.math.unsorted_segment_sum(tf.gather(h, source), to, 30)

    with cutting(), plans() as graphs:
        result, before = run(data(30, 4)), _core.statistics()["bytes_sent"]
    run(data(30, 4))
    assert _core.statistics()["bytes_sent"] - before < 900 * 8, "the edges' values travelled"
    sums = [n for g in graphs for n in g.nodes if n.op == "MatexMove" and n.attr("flag")]
    assert SIZE == 1 or sums, "each rank went through all the edges"
    return result


def in_shards(variables):
    return [mirrors.is_stale(consistency.variable_of(each).handle) for each in variables]


@case(divided=0.8, rtol=2e-3, keras=3, same_bits=False)
def every_kind_of_layer_stays_in_shards():
    tokens = keras.Input((6,), dtype="int32")
    h = layers.Embedding(3001, 192)(tokens)
    h = layers.Conv1D(192, 3, padding="same")(h + layers.MultiHeadAttention(3, 64)(h, h))
    model = keras.Model(tokens, layers.Dense(2003)(layers.LayerNormalization()(h)))
    optimizer = keras.optimizers.AdamW(1e-3, epsilon=1e-2, global_clipnorm=1.0)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    text = data(8, 7, classes=2003)
    losses = [model.train_on_batch(text[:, :-1], text[:, 1:]) for _ in range(3)]
    large = [v for v in model.weights + optimizer.variables if np.prod(v.shape) > 1 << 15]
    assert SIZE == 1 or (len(large) == 21 and all(in_shards(large))), in_shards(large)
    model.save("whole.keras")
    return losses, model.get_weights(), keras.models.load_model("whole.keras").optimizer.variables


@case(divided=0.5, rtol=1e-3)
def a_narrow_table_is_cut_by_its_rows():
    table, mix = tf.Variable(data(100_003, 3)), tf.constant(data(3, 2))

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            whole = tf.convert_to_tensor(table)
            loss = tf.reduce_sum(tf.tanh(tf.gather(whole, ids) @ mix))
        table.assign_sub(tf.convert_to_tensor(tape.gradient(loss, whole)))
        return loss

    ids = np.int32([0, 100_002, 25_000, 25_001, 7, 7, 50_001, 75_002])
    results, before = [step(ids)], _core.statistics()["bytes_sent"]
    results.append(step(ids))
    assert SIZE == 1 or (
        in_shards([table]) == [True] and _core.statistics()["bytes_sent"] < before + 9999
    )
    for wrong in (-1, 100_003):
        try:
            step(np.int32([*ids[1:], wrong]))
        except tf.errors.InvalidArgumentError as error:
            results.append(str(f"{wrong} is not in [0, 100003)" in error.message))
    return results, table


if __name__ == "__main__":
    main()
