"""Inputs: the serial batches in the serial order, with the costly work divided."""

import os

import numpy as np
import pandas as pd
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main

from matex_comm.runtime import world

Dataset = tf.data.Dataset
tally = []


def counted(x):
    done = tf.numpy_function(lambda n: tally.append(n), [1], [])
    with tf.control_dependencies([done] if isinstance(done, tf.Operation) else []):
        return tf.identity(x)


def each_once(expected):
    """The ranks together have computed `expected` rows, and each has had a share."""
    counts = world.current().numbers(len(tally), "a test")
    tally.clear()
    assert sum(counts) == expected and max(counts) <= expected / len(counts) + 14, counts


def encoded(rows):
    texts = [tf.io.serialize_tensor(row) for row in data(rows, 6)]
    return Dataset.from_tensor_slices((texts, data(rows, 2)))


def parse(text, y):
    return counted(tf.ensure_shape(tf.io.parse_tensor(text, tf.float32), [6])), y


@case
def a_map_then_a_shuffle_and_a_look_at_the_data():
    rows = encoded(40).map(parse, tf.data.AUTOTUNE).shuffle(15)
    dataset = rows.batch(7).map(lambda x, y: (x - tf.reduce_mean(x, 0), y)).prefetch(2)
    looks = list(dataset.take(1)), list(rows.take(2))
    model = around()
    tally.clear()
    model.compile("sgd", "mse")
    model.train_on_batch(data(9, 6), data(9, 2))
    results = fit(model, dataset), model.predict(dataset, verbose=0)
    tally.clear()
    by_hand = list(dataset)
    each_once(40)
    return looks, results, by_hand


@case
def several_steps_to_a_call_on_a_repeated_dataset():
    dataset = encoded(30).shuffle(30).map(parse).repeat().batch(8, drop_remainder=True)
    return fit(around(), dataset, options={"steps_per_execution": 2}, steps_per_epoch=4)


@case(divided=0)
def records_with_strings_and_ragged_features_parsed_by_the_batch():
    with tf.io.TFRecordWriter("rows.tfrecord") as writer:
        for row in range(20):
            example = tf.train.Example()
            example.features.feature["name"].bytes_list.value.append(b"row \xff\0%d" % row)
            example.features.feature["some"].int64_list.value.extend(range(row % 4))
            writer.write(example.SerializeToString())
    fields = {"name": tf.io.FixedLenFeature([], tf.string), "some": tf.io.RaggedFeature(tf.int64)}
    dataset = tf.data.TFRecordDataset("rows.tfrecord").batch(3)
    tally.clear()
    batches = list(dataset.map(lambda records: tf.io.parse_example(counted(records), fields)))
    each_once(7)
    return [(repr(b["name"].numpy().tolist()), b["some"].to_tensor()) for b in batches]


@case
def images_from_a_directory():
    for number in range(18):
        os.makedirs(f"images/{number % 2}", exist_ok=True)
        image = tf.io.encode_png(data(5, 5, 3, classes=255).astype("uint8"))
        tf.io.write_file(f"images/{number % 2}/{number}.png", image)
    dataset = keras.utils.image_dataset_from_directory("images", batch_size=4, image_size=(4, 4))
    assert ("dealing" in type(iter(dataset)).__module__) == (world.current().size > 1)
    stack = [keras.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1)]
    return dataset.class_names, fit(keras.Sequential(stack), dataset)


@case(says=["An input pipeline runs in full on every rank, as `filter` follows the costly map"])
def a_filter_after_the_map():
    return fit(around(), encoded(40).map(parse).filter(lambda x, y: x[0] > 0).batch(5))


@case(says=["keeps a state between rows", "changes `seen`"], divided=0)
def maps_that_keep_a_state():
    count, seen = tf.Variable(0.0), []

    def remember(x):
        seen.append(x)
        return x * len(seen)

    in_graph = encoded(9).map(lambda *row: parse(*row)[0] + count.assign_add(1))
    in_python = Dataset.range(9).map(lambda x: tf.numpy_function(remember, [x], tf.int64))
    return list(in_graph.batch(2)), list(in_python.batch(2))


@case(divided=0)
def a_plain_python_reader_is_divided():
    table = data(12, 3)
    tally.clear()

    def read(index):
        rows = []
        rows.append(np.add(table[index], 1))
        return np.concatenate(rows)

    rows = Dataset.range(12).map(lambda i: tf.numpy_function(read, [counted(i)], tf.float32))
    batches = list(rows.batch(2))
    each_once(12)
    return batches


@case(says=["An input pipeline with random stages is divided"], divided=0)
def ranks_do_not_repeat_each_others_draws():
    dataset = encoded(240).map(lambda *row: 0 * parse(*row)[0][0] + tf.random.uniform([]))
    draws = np.concatenate(list(dataset.batch(10)))
    return len(set(draws)), abs(draws.mean() - 0.5) < 0.08


@case
def generators_frames_and_py_datasets():
    x, y = data(40, 6), data(40, 2)

    def batches():
        rng = np.random.default_rng(0)
        while True:
            rows = rng.choice(40, rng.integers(2, 12))
            yield x[rows], y[rows]

    class Rows(keras.utils.Sequence):
        order = np.arange(40)

        def __len__(self):
            return 6

        def __getitem__(self, i):
            rows = self.order[7 * i : 7 * i + 7]
            return x[rows], y[rows]

        def on_epoch_end(self):
            self.order = np.roll(self.order, 3)

    model = around()
    frames = fit(model, pd.DataFrame(x), pd.DataFrame(y))
    return frames, fit(model, batches(), steps_per_epoch=4), fit(model, Rows())


@case(says=["has workers, so every rank loads every batch"], keras=3)
def a_py_dataset_with_worker_processes():
    x, y = data(24, 6), data(24, 2)

    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return x[6 * i : 6 * i + 6], y[6 * i : 6 * i + 6]

    return fit(around(), Rows(workers=2, use_multiprocessing=True), shuffle=False)


@case(divided=0)
def unseeded_randomness_is_the_same_on_all_ranks_and_still_random():
    tf.random.set_seed(None)
    draw = tf.function(lambda: tf.random.normal([]))
    sources = [
        lambda: float(tf.random.uniform([])),
        lambda: float(draw()),
        lambda: np.random.default_rng().random(),
        lambda: float(tf.random.Generator.from_non_deterministic_state().normal([])),
        lambda: tuple(Dataset.range(30).shuffle(30).as_numpy_iterator()),
    ]
    draws = [[source(), source()] for source in sources]
    assert all(theirs == draws for theirs in world.current().allgather(draws, "a test"))
    trials = set()
    for _ in range(3):
        keras.backend.clear_session()
        trials.add(tuple(tf.random.shuffle(tf.range(30)).numpy()))
    return [a != b for a, b in draws], len(trials), list(Dataset.range(9).shuffle(9, seed=3))


@case(says=["came to hold different data"])
def ranks_with_different_data_all_use_rank_0s():
    x, y, rank = data(30, 6), data(30, 2), world.current().rank
    model = around()
    fitted = fit(model, np.roll(x, rank, 0), y + rank)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - (y + rank)) ** 2)
    order = np.roll(np.arange(12), rank)
    listed = Dataset.from_tensor_slices(order).map(lambda i: counted(i) * 2).batch(3)
    return fitted, tape.gradient(loss, model.trainable_weights), list(listed)


if __name__ == "__main__":
    main()
