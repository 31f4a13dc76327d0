"""Inputs: the serial batches in the serial order, with the costly work divided."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import tensorflow as tf
from harness import around, case, data, fit, keras, layers, main

import matex_comm
from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow.inputs import loaders, windows

Dataset = tf.data.Dataset
tally = []


def counted(x):
    done = tf.numpy_function(lambda n: tally.append(n), [1], [])
    with tf.control_dependencies([done] if isinstance(done, tf.Operation) else []):
        return tf.identity(x)


@contextlib.contextmanager
def each_batch_once(kind, expected):
    """The same for the batches that a kind of loader is asked for."""
    load = kind.load
    tally.clear()
    with mock.patch.object(kind, "load", lambda *args: tally.append(1) or load(*args)):
        yield
    each_once(expected if world.current().size > 1 else 0)


def each_once(expected):
    """The ranks together have computed `expected` rows, and each has had a share."""
    counts = world.current().numbers(len(tally), "a test")
    tally.clear()
    assert sum(counts) == expected and max(counts) <= expected / len(counts) + 14, counts


def is_divided(dataset):
    """Or there is only one rank."""
    return type(iter(dataset)).__module__.startswith("matex") or world.current().size == 1


def plain(elements):
    def dense(leaf):
        leaf = leaf.to_tensor(-1) if isinstance(leaf, tf.RaggedTensor) else leaf
        return tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf

    return tf.nest.map_structure(dense, list(elements))


def outcomes(fetch):
    """What a loop sees that skips bad elements."""
    seen = []
    while True:
        try:
            seen.append(fetch())
        except (StopIteration, tf.errors.OutOfRangeError):
            return seen
        except tf.errors.OpError as error:
            seen.append(type(error).__name__)


def encoded(rows):
    texts = [tf.io.serialize_tensor(row) for row in data(rows, 6)]
    return Dataset.from_tensor_slices((texts, data(rows, 2)))


def parse(text, y):
    return counted(tf.ensure_shape(tf.io.parse_tensor(text, tf.float32), [6])), y


def numbers(count, bad=()):
    return Dataset.from_tensor_slices(["bad" if n in bad else f"{n}" for n in range(count)])


def decode(text):
    """Costly, and with no state."""
    return tf.io.decode_csv(text, [0])[0]


def write_images(count):
    for number in range(count):
        os.makedirs(f"images/{number % 2}", exist_ok=True)
        image = tf.io.encode_png(data(5, 5, 3, classes=255).astype("uint8"))
        tf.io.write_file(f"images/{number % 2}/{number}.png", image)


def image_model():
    stack = [keras.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1)]
    return keras.Sequential(stack)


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


@case(divided=0.8)  # the last batch has two rows
def images_from_a_directory_cached_and_shuffled():
    write_images(18)
    dataset = keras.utils.image_dataset_from_directory("images", batch_size=4, image_size=(4, 4))
    assert is_divided(dataset)
    model = image_model()
    return dataset.class_names, fit(model, dataset), fit(model, dataset.cache().shuffle(9))


@case(divided=0)
def interleave_takes_its_default_order_from_all_the_cores():
    def order(**options):
        pairs = Dataset.range(9).interleave(lambda n: Dataset.from_tensors(n).repeat(2), **options)
        return list(pairs)

    in_graph = tf.function(
        lambda: Dataset.range(4).interleave(Dataset.range).batch(9).get_single_element()
    )
    most = min(2, world.current().serial_cores or len(os.sched_getaffinity(0)))
    calls = [order(num_parallel_calls=n) for n in (None, tf.data.AUTOTUNE, most)]
    return calls, order(cycle_length=tf.data.AUTOTUNE), order(cycle_length=5), in_graph()


@case(divided=0)
def a_loop_skips_the_batches_with_bad_rows():
    dataset = numbers(44, bad=(9, 11, 16, 43)).map(decode).batch(4)
    assert is_divided(dataset)
    eager, traced = iter(dataset), iter(dataset)
    fetch = tf.function(lambda iterator: next(iterator) + 1)
    rows = iter(numbers(40, bad=(0, 17, 18)).map(decode))
    return outcomes(eager.get_next), outcomes(lambda: fetch(traced)), outcomes(rows.get_next)


@case(says=["A divided input pipeline raised an error"], divided=0)
def an_error_behind_a_shuffle_reaches_all_ranks_with_a_notice():
    seen = outcomes(iter(numbers(24, bad=[7]).map(decode).shuffle(5).batch(4)).get_next)
    assert all(theirs == repr(seen) for theirs in world.current().allgather(repr(seen), "a test"))
    return [each for each in seen if isinstance(each, str)]


@case(says=["An input pipeline runs in full on every rank, as `ignore_errors`"], divided=0)
def ignored_errors_in_the_map_and_in_a_truncated_file():
    with tf.io.TFRecordWriter("cut.tfrecord") as writer:
        for text in numbers(41, bad=(3, 20)):
            writer.write(text.numpy())
    with open("cut.tfrecord", "r+b") as file:
        file.truncate(os.path.getsize("cut.tfrecord") - 3)
    rows = tf.data.TFRecordDataset(["cut.tfrecord"] * 2).map(decode)
    assert is_divided(rows.ignore_errors().batch(7))
    return list(rows.ignore_errors().batch(7)), list(rows.batch(7).ignore_errors())


@case(says=["restored from the checkpoint of an undivided one"], divided=0)
def iterators_resume_from_checkpoints():
    def resumed(dataset, saving=contextlib.nullcontext):
        with saving():
            first = iter(dataset)
        seen = [next(first), next(first)]
        path = tf.train.Checkpoint(iterator=first).save("checkpoints/iterator")
        seen.append(next(first))
        second = iter(dataset)
        tf.train.Checkpoint(iterator=second).restore(path).assert_consumed()
        # In a new job all ranks read what rank 0 has saved.
        state = tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=handle(second)))
        state = tf.io.parse_tensor(world.current().broadcast(state.numpy(), "a test"), tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=handle(second), serialized=state)
        return seen, list(second)

    def handle(iterator):
        return tf.nest.flatten(iterator, expand_composites=True)[0]

    rows = numbers(90).map(decode)
    batches = rows.shuffle(20).batch(4)
    filtered = rows.filter(lambda n: n % 3 > 0).shuffle(9).batch(4)
    assert is_divided(batches) and is_divided(filtered)
    return resumed(batches), resumed(filtered), resumed(batches, matex_comm.alone)


@case
def a_filter_and_a_cache_after_the_map():
    kept = encoded(96).map(parse).filter(lambda x, y: x[0] > 0)
    tally.clear()
    results = fit(around(), kept.cache().shuffle(20).batch(12).prefetch(1), epochs=3)
    each_once(96)
    repeated = encoded(48).map(parse).cache().repeat().batch(10)
    tally.clear()
    more = fit(around(), repeated, steps_per_epoch=6)
    each_once(48)
    return results, more


@case(divided=0)
def a_cache_that_one_rank_has_filled_on_its_own():
    dataset = numbers(20).map(decode).cache().batch(6)
    if world.current().rank == 0:
        with matex_comm.alone():
            list(dataset)
    return list(dataset)


@case(divided=0)
def rows_of_varying_length_are_padded_bucketed_ragged_and_unbatched():
    def words(text):
        return tf.strings.to_number(tf.strings.split(counted(text)), tf.int32)

    rows = Dataset.from_tensor_slices([" ".join("1234567"[: n * n % 7 + 1]) for n in range(48)])
    rows, results = rows.map(words), []
    for dataset in (
        rows.padded_batch(5, padding_values=-1),
        rows.ragged_batch(5),
        rows.bucket_by_sequence_length(tf.size, [3], [4, 6]).map(tf.sparse.from_dense),
        rows.unbatch().filter(lambda n: n > 1).batch(30),
        rows.filter(lambda row: tf.size(row) > 9),
        rows.enumerate(),
    ):
        tally.clear()
        results.append(plain(dataset))
        each_once(48)
    return results


@case(divided=0)
def decoding_inside_an_interleave():
    for part in range(4):
        np.savetxt(f"part{part}.txt", 100 * part + np.arange(9 + 2 * part), "%d")
    scale = tf.Variable(2)

    def read(path, label):
        lines = tf.data.TextLineDataset(path).map(lambda line: decode(counted(line)))
        if label > 1:  # for AutoGraph
            label = -label
        return lines.map(lambda n: {"n": n * scale, "label": label}, tf.data.AUTOTUNE).prefetch(2)

    files = Dataset.from_tensor_slices(([f"part{n}.txt" for n in range(4)], tf.range(4)))
    tally.clear()
    batches = list(files.interleave(read, 3, 2, tf.data.AUTOTUNE).batch(5))
    each_once(48)
    return batches


@case(divided=0)
def another_thread_takes_an_iterator_over():
    iterator = iter(numbers(40).map(decode).filter(lambda n: n % 4 > 0).batch(4))
    with ThreadPoolExecutor(1) as pool:
        return next(iterator), pool.submit(list, iterator).result()


@case
def a_loop_over_a_divided_dataset_in_a_graph():
    dataset = encoded(40).map(parse).filter(lambda x, y: x[0] > -1).batch(8)
    weights = tf.Variable(data(6, 2))

    @tf.function
    def epoch(start):
        for x, y in dataset:
            weights.assign_sub(0.01 * tf.matmul(x, tf.matmul(x, weights) - y, transpose_a=True))
        return tf.matmul(start, weights)

    return epoch(data(5, 6)), epoch(data(5, 6))


@case(keras=3)
def a_rank_receives_only_the_rows_that_its_step_reads():
    def wide(text, y):
        x, y = parse(text, y)
        return tf.tile(x, [500]), y

    received, scatter = [], windows._scatter

    def noting(*args):
        parts = scatter(*args)
        received.extend(len(part) for part in parts if part.shape[1:] == (3000,))
        return parts

    size, model = world.current().size, around(inputs=3000)
    options = {"optimizer": keras.optimizers.SGD(1e-4), "epochs": 1}
    fit(model, encoded(4).map(wide).batch(4), **options)
    with mock.patch.object(windows, "_scatter", noting):
        before = _core.statistics()["bytes_sent"]
        results = model.evaluate(encoded(49).map(wide).batch(12), verbose=0)
        assert _core.statistics()["bytes_sent"] - before < 3000 * 4
    # The last batch has fewer rows than there are ranks, so each reads all of it.
    assert received == [*[12 // size] * 4, 1] or size == 1, received

    across = keras.Sequential(
        [keras.Input((3000,)), layers.Lambda(tf.math.cumsum), layers.Dense(2)]
    )
    eager = around(inputs=3000)
    dataset = encoded(24).map(wide).batch(12)
    return (
        results,
        fit(model, encoded(29).map(wide).batch(12), **options),
        fit(across, dataset, optimizer=keras.optimizers.SGD(1e-5), epochs=1),
        fit(eager, dataset, options={"run_eagerly": True}, optimizer=keras.optimizers.SGD(1e-4)),
    )


@case(says=["has a preprocessing_function that uses"])
def image_generators_keep_the_serial_augmentation():
    def scale(image):
        return image * 0.5

    write_images(20)
    source = tf.keras.preprocessing.image.ImageDataGenerator
    images = source(rotation_range=30, horizontal_flip=True, preprocessing_function=scale)
    options = {"target_size": (4, 4), "batch_size": 4}
    frame = pd.DataFrame({"filename": [f"0/{n}.png" for n in range(0, 20, 2)], "y": data(10)})
    model, folder = (
        image_model(),
        images.flow_from_directory("images", class_mode="binary", **options),
    )
    with each_batch_once(loaders._Images, 3 * 5):
        results = [fit(model, folder, epochs=3), np.random.random()]
    rows = images.flow_from_dataframe(
        frame, "images", y_col="y", class_mode="raw", seed=3, **options
    )
    noisy = source(preprocessing_function=lambda image: image + np.random.normal())
    arrays = noisy.flow(data(8, 4, 4, 3), data(8), batch_size=4)
    return results, fit(model, rows), fit(model, arrays, epochs=1), np.random.random()


@case(says=["has costly maps on both sides"], divided=0)
def costly_maps_before_and_after_a_cache():
    texts = numbers(20).map(lambda text: tf.as_string(decode(text) + 1)).cache()
    return list(texts.map(decode).batch(6))


@case(says=["repeats its numbers in each epoch"], divided=0)
def unseeded_draws_in_a_dataset_are_new_in_each_epoch_and_alike_on_all_ranks():
    def draws(_):
        floats = [f([9]) for f in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)]
        picks = tf.random.categorical(tf.zeros([1, 999]), 9)
        return (
            *floats,
            tf.random.uniform([9], 0, 999, "int32"),
            tf.random.shuffle(tf.range(30)),
            picks,
        )

    tf.random.set_seed(None)
    dataset = Dataset.range(2).map(draws).prefetch(1)
    rows = [[draw.numpy().tobytes() for draw in row] for _ in range(3) for row in dataset]
    assert all(theirs == rows for theirs in world.current().allgather(rows, "a test"))
    Dataset.range(2).map(lambda _: tf.random.gamma([], 1.0))
    return [len(set(column)) for column in zip(*rows)]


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
    def epochs(count):
        rows = numbers(240).map(lambda text: (decode(text), tf.random.uniform([], dtype="float64")))
        return np.concatenate([draws for _ in range(count) for _, draws in rows.batch(10)])

    seeded = epochs(1)
    tf.random.set_seed(None)
    return len(set(seeded)), abs(seeded.mean() - 0.5) < 0.08, len(set(epochs(2)))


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
    generated = fit(model, batches(), steps_per_epoch=4)
    with each_batch_once(loaders._Indices, 2 * 6):
        loaded = fit(model, Rows())
    return frames, generated, loaded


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
