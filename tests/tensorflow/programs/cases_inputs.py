"""Inputs: the serial batches in the serial order, with the costly work divided."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import tensorflow as tf
from harness import KERAS_3, around, case, data, fit, keras, layers, main

from matex_comm.runtime import world
from matex_comm.serving import tasks
from matex_comm.tensorflow.inputs import crews, decoding, programs
from matex_comm.tensorflow.served import resident

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
WORKERS = range(1, world.current().size)
programs.ROW_SECONDS = programs.BYTE_SECONDS = 0  # or these small rows would stay on rank 0


@contextlib.contextmanager
def computed(rows=1, stay=False):
    """Each worker computes a fair part of at least so many rows, or with 0, none at all. With
    `stay`, Keras 3 leaves them there."""
    started, start = [], crews.Crew.start

    def noting(crew, rank, *args):
        started.append((rank, start(crew, rank, *args)))
        return started[-1][1]

    with (
        mock.patch.object(crews.Crew, "start", noting),
        mock.patch.object(resident, "placeholders", wraps=resident.placeholders) as placeholders,
    ):
        yield
    for worker in WORKERS:
        count = sum(len(share.result()) for rank, share in started if rank == worker)
        assert count >= rows / (2 * len(WORKERS) + 2) if rows else not count, (worker, count)
        assert placeholders.called == (stay and KERAS_3)


def bits(elements):
    """Floats would be compared only to within rounding."""

    def digest(leaf):
        leaf = leaf.to_tensor(-1) if isinstance(leaf, tf.RaggedTensor) else leaf
        array = np.asarray(tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf)
        return hashlib.sha1(repr((array.dtype, array.tolist())).encode()).hexdigest()

    return tf.nest.map_structure(digest, list(elements))


def outcomes(fetch):
    """What a loop sees that skips bad elements."""
    seen = []
    while True:
        try:
            seen += bits([fetch()])
        except (StopIteration, tf.errors.OutOfRangeError):
            return seen
        except tf.errors.OpError as error:
            seen.append(type(error).__name__)


def steps_until_error(dataset, **options):
    steps = []
    counter = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: steps.append(step)
    )
    try:
        fit(around(), dataset, callbacks=[counter], **options)
    except tf.errors.OpError as error:
        return steps, type(error).__name__
    return steps, "no error"


def encoded(rows, bad=()):
    texts = [b"bad" if n in bad else tf.io.serialize_tensor(data(6)).numpy() for n in range(rows)]
    return Dataset.from_tensor_slices((texts, data(rows, 2)))


def parse(text, y):
    return tf.ensure_shape(tf.io.parse_tensor(text, tf.float32), [6]) / 3, y


def numbers(count, bad=()):
    return Dataset.from_tensor_slices(["bad" if n in bad else f"{n}" for n in range(count)])


def decode(text):
    """Costly, and with no state."""
    return tf.io.decode_csv(text, [0])[0]


def write_images(count):
    paths = [f"images/{number % 2}/{number}.png" for number in range(count)]
    for path in paths:
        tf.io.write_file(path, tf.io.encode_png(data(6, 6, 3, classes=255).astype("uint8")))
    return paths


def load(path):
    return tf.image.resize(tf.io.decode_png(tf.io.read_file(path), 3), (5, 5)) / 255


def augment(image):
    image = tf.image.random_crop(tf.image.random_flip_left_right(image), (4, 4, 3))
    return tf.image.random_hue(tf.image.random_brightness(image, 0.3), 0.2)


def image_model():
    stack = [keras.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1)]
    return keras.Sequential(stack)


def as_seen_by_keras(dataset):
    """The first leaf of each batch, as a step gets it."""
    shape = tf.nest.flatten(dataset.element_spec)[0].shape[1:]
    return bits(
        [keras.Sequential([keras.Input(shape), layers.Flatten()]).predict(dataset, verbose=0)]
    )


@case
def a_map_then_a_shuffle_and_a_look_at_the_data():
    rows = encoded(40).map(parse, AUTOTUNE).shuffle(15)
    dataset, model = rows.batch(7).prefetch(2), around()
    looks = bits(dataset.take(1)), bits(rows.take(2))
    with computed(3 * 40, stay=True):
        results = fit(model, dataset), model.predict(dataset, verbose=0)
    with computed(3 * 40):
        centred = dataset.map(lambda x, y: (x - tf.reduce_mean(x, 0), y))
        return looks, results, fit(model, centred), bits(dataset)


@case(divided=None)
def stages_that_only_order_the_rows():
    rows, seen = encoded(50).shuffle(50).map(parse).map(lambda x, y: (x * 7, y)), []
    for dataset in (
        rows.shuffle(4).batch(8, drop_remainder=True),
        rows.skip(7).shuffle(99).take(30).batch(4, num_parallel_calls=2).shuffle(3),
        rows.shard(2, 1).repeat(2).batch(6).map(lambda x, y: (tf.cast(x, "float64") / 255, y)),
    ):
        with computed(60, stay=True):
            seen += as_seen_by_keras(dataset), as_seen_by_keras(dataset)
    return seen, as_seen_by_keras(rows.take(2).batch(1))


@case
def a_repeated_shuffle_goes_on_as_alone_after_a_fit_that_stops_within_a_pass():
    dataset = encoded(120).map(parse).shuffle(120).repeat().batch(6)
    model = around()
    with computed(120, stay=True):
        return [fit(model, dataset, steps_per_epoch=3) for _ in range(2)]


@case
def several_steps_to_a_call_and_eager_steps():
    dataset = encoded(32).shuffle(30).map(parse).batch(8)
    with computed(4 * 32):
        several = fit(around(), dataset, options={"steps_per_execution": 2})
        return several, fit(around(), dataset, options={"run_eagerly": True})


@case(keras=3)
def a_step_function_of_the_scripts_own_sees_the_rows():
    model, sums = around(), []
    model.make_predict_function()
    function = model.predict_function
    model.predict_function = lambda data: sums.append(data[0][0].numpy().sum()) or function(data)
    with computed(24):
        return model.predict(encoded(24).map(parse).batch(12), verbose=0), sums


@case(divided=0)
def records_with_strings_and_ragged_features_parsed_by_the_batch():
    with tf.io.TFRecordWriter("rows.tfrecord") as writer:
        for row in range(30):
            example = tf.train.Example()
            example.features.feature["name"].bytes_list.value.append(b"row \xff%d\0" % row)
            example.features.feature["some"].int64_list.value.extend(range(row % 4))
            writer.write(example.SerializeToString())
    fields = {"name": tf.io.FixedLenFeature([], tf.string), "some": tf.io.RaggedFeature(tf.int64)}
    records = tf.data.TFRecordDataset("rows.tfrecord")
    with computed(40):
        batches = bits(records.batch(3).map(lambda some: tf.io.parse_example(some, fields)))
        return batches, bits(records.map(lambda one: tf.io.parse_single_example(one, fields)))


@case(divided=0.8)  # the last batch has two rows
def images_from_a_directory_rescaled_cached_and_shuffled():
    write_images(18)
    dataset = keras.utils.image_dataset_from_directory("images", batch_size=4, image_size=(4, 4))
    model, rescale = image_model(), layers.Rescaling(0.5)
    with computed(2 * 18, stay=True):
        plain = fit(model, dataset.map(lambda x, y: (rescale(x), y)))
    with computed(18):
        return dataset.class_names, plain, fit(model, dataset.cache().shuffle(9))


@case(divided=None)
def maps_give_the_serial_bits():
    table = tf.constant(data(300, 3))

    def inner(path):
        return tf.exp(load(path) / 7) * 3 * 5 + table[:5]

    def branching(path):
        image = load(path)
        return image / 255 if image[0, 0, 0] > 0.5 else tf.map_fn(lambda row: row / 7, image)

    paths, seen = Dataset.from_tensor_slices(write_images(12)), []
    for function in (inner, tf.function(inner), branching):
        with computed(12):
            seen += bits(paths.map(function))
        with computed(12, stay=True):
            seen += as_seen_by_keras(paths.map(function).batch(6))
    return seen


@case(divided=None)
def seeded_flips_crops_and_colours_have_the_serial_values():
    paths, seen = Dataset.from_tensor_slices(write_images(18)).shuffle(18), []
    for rows in (paths.map(lambda path: augment(load(path))), paths.map(load).map(augment)):
        dataset = rows.repeat(2).batch(6)
        with computed(4 * 18):
            seen += bits(dataset), bits(dataset)
        # A `repeat` that is read past its end takes one more seed, and Keras 2 leaves that to a
        # race with TensorFlow's own prefetch.
        dataset = dataset if KERAS_3 else rows.batch(6)
        with computed(2 * 18 * (1 + KERAS_3), stay=True):
            seen += as_seen_by_keras(dataset), as_seen_by_keras(dataset)
    return seen


@case(says=["several passes share the draws before"], divided=None)
def draws_that_depend_on_the_row_or_on_other_passes_have_the_serial_values():
    generator, flip = tf.random.Generator.from_seed(3), layers.RandomFlip(seed=1)

    def dependent(path):
        image = load(path)
        if tf.random.uniform([]) > 0.5:
            image = tf.image.random_contrast(image, 0.5, 2)
        noise = tf.random.normal(tf.shape(tf.where(image > 0.5)))
        return flip(image, training=True) + generator.normal([]), noise

    paths = Dataset.from_tensor_slices(write_images(18))
    with computed(18):
        seen = bits(paths.map(dependent))
    restarted = paths.map(lambda path: augment(load(path))).take(6).repeat(3)
    with computed(18):
        seen += bits(restarted), as_seen_by_keras(restarted.batch(6))
    with computed(0):
        drawn = paths.map(lambda path: (path, tf.random.uniform([])))
        return seen, bits(drawn.map(lambda path, n: augment(load(path)) + n).take(3).repeat(3))


@case(divided=0)
def unseeded_draws_are_new_in_each_epoch():
    def draws(text):
        floats = [f([9]) for f in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)]
        floats += tf.random.gamma([9], 0.2), tf.random.poisson([9], 50.0)
        return [each + tf.cast(decode(text), "float32") for each in floats]

    tf.random.set_seed(None)
    dataset = Dataset.from_tensors("0").repeat(6).map(draws)
    with computed(18):
        rows = [row for _ in range(3) for row in bits(dataset)]
    return [len(set(column)) for column in zip(*rows)]


@case(divided=0)
def interleave_takes_its_default_order_from_all_the_cores():
    def order(**options):
        pairs = Dataset.range(9).interleave(lambda n: Dataset.from_tensors(n).repeat(2), **options)
        return list(pairs)

    in_graph = tf.function(
        lambda: Dataset.range(4).interleave(Dataset.range).batch(9).get_single_element()
    )
    most = min(2, world.current().serial_cores or len(os.sched_getaffinity(0)))
    calls = [order(num_parallel_calls=n) for n in (None, AUTOTUNE, most)]
    return calls, order(cycle_length=AUTOTUNE), order(cycle_length=5), in_graph()


@case(divided=0)
def a_caught_error_costs_the_rows_that_it_costs_alone():
    def drawing(text):
        return tf.cast(decode(text), "float32") + tf.random.uniform([])

    texts, seen = numbers(44, bad=(0, 9, 11, 16, 17, 43)), []
    paths = Dataset.from_tensor_slices([*write_images(9), "absent.png"] * 2)
    checked = texts.map(lambda text: tf.as_string(tf.strings.to_number(text, tf.int32)))
    for dataset in (
        texts.map(decode),
        texts.map(decode).batch(4),
        texts.map(decode).shuffle(5).batch(4),
        texts.map(decode, 2).filter(lambda n: n % 3 > 0).batch(4),
        texts.map(decode).batch(4).ignore_errors(),
        texts.map(drawing).batch(4),
        texts.map(decode).map(lambda n: tf.random.uniform([]) + tf.cast(n, "float32")).batch(4),
        checked.map(decode).batch(4),
        paths.map(load).batch(4),
        paths.map(load, AUTOTUNE).batch(4),
        paths.map(load).map(tf.square).batch(4),
    ):
        with computed(18):
            seen.append(outcomes(iter(dataset).get_next))
    traced, fetch = iter(texts.map(decode).batch(4)), tf.function(lambda rows: next(rows) + 1)
    return seen, outcomes(lambda: fetch(traced))


@case(divided=None)
def an_error_ends_a_fit_at_the_step_at_which_it_does_alone():
    rows = encoded(60, bad=[41]).map(parse)
    uneven = numbers(24).map(lambda text: (tf.ones([6 + decode(text) // 23]), tf.ones([2])))
    with computed(60, stay=True):
        return [
            steps_until_error(rows.batch(6)),
            steps_until_error(rows.shuffle(20).batch(6)),
            steps_until_error(rows.shuffle(30).take(12).batch(6)),
            steps_until_error(rows.take(42).batch(8, drop_remainder=True), epochs=1),
            steps_until_error(uneven.batch(6)),
        ]


@case(divided=0)
def ignored_errors_in_the_map_and_in_a_truncated_file():
    with tf.io.TFRecordWriter("cut.tfrecord") as writer:
        for text in numbers(41, bad=(3, 20)):
            writer.write(text.numpy())
    os.truncate("cut.tfrecord", os.path.getsize("cut.tfrecord") - 3)
    rows = tf.data.TFRecordDataset(["cut.tfrecord"] * 2).map(decode)
    with computed(3 * 80):
        ignored = bits(rows.ignore_errors().batch(7)), bits(rows.batch(7).ignore_errors())
        return ignored, outcomes(iter(rows.batch(7)).get_next)


@case
def a_filter_and_a_cache_after_the_map():
    kept = encoded(96).map(parse).filter(lambda x, y: x[0] > 0).cache()
    with computed(96):
        results = fit(around(), kept.shuffle(20).batch(12).prefetch(1), epochs=3)
    with computed(0):
        again = bits(kept)
    with computed(48):
        repeated = encoded(48).map(parse).cache().repeat().batch(10)
        return results, again, fit(around(), repeated, steps_per_epoch=6)


@case(divided=0)
def rows_of_varying_length_are_padded_bucketed_ragged_and_unbatched():
    def words(text):
        return tf.strings.to_number(tf.strings.split(text), tf.int32)

    rows = Dataset.from_tensor_slices([" ".join("1234567"[: n * n % 7 + 1]) for n in range(48)])
    rows, results = rows.map(words), []
    for dataset in (
        rows.padded_batch(5, padding_values=-1),
        rows.ragged_batch(5),
        rows.bucket_by_sequence_length(tf.size, [3], [4, 6]).map(tf.sparse.from_dense),
        rows.unbatch().filter(lambda n: n > 1).batch(30),
        rows.filter(lambda row: tf.size(row) > 9),
        Dataset.zip((rows, rows.skip(3))).enumerate(),
        rows.concatenate(rows.take(2)),
    ):
        with computed(48):
            results.append(bits(dataset))
    return results


@case(divided=None)
def decoding_inside_an_interleave():
    for part in range(4):
        np.savetxt(f"part{part}.txt", 100 * part + np.arange(9 + 2 * part), "%d")

    def read(path, label):
        lines = tf.data.TextLineDataset(path).map(decode)
        if label > 1:  # for AutoGraph
            label = -label
        return lines.map(lambda n: tf.cast([n, label], "float32"), AUTOTUNE).prefetch(2)

    files = Dataset.from_tensor_slices(([f"part{n}.txt" for n in range(4)], tf.range(4)))
    plain = files.flat_map(lambda path, _: tf.data.TextLineDataset(path).map(decode))
    with computed(2 * 48, stay=True):
        seen = as_seen_by_keras(files.interleave(read, 3, 2, AUTOTUNE).batch(6))
        return seen, as_seen_by_keras(plain.map(lambda n: tf.stack([n, n])).batch(6))


@case(divided=0)
def an_iterator_that_cannot_be_saved_alone_cannot_be_saved_divided():
    count = tf.Variable(1)
    draws = tf.random.uniform, tf.random.normal, tf.random.truncated_normal
    states = [
        *(functools.partial(draw, []) for draw in draws),
        *(functools.partial(draw, [], 1.0) for draw in (tf.random.gamma, tf.random.poisson)),
        lambda: count + 1,
        *(
            functools.partial(call, int, [], tf.int64)
            for call in (tf.numpy_function, tf.py_function)
        ),
    ]
    refusals = []
    for state in states:
        dataset = numbers(12).map(lambda text, state=state: (decode(text), state()))
        with computed(12):
            list(iterator := iter(dataset))
        try:
            tf.train.Checkpoint(iterator=iter(dataset), spent=iterator).write("iterator")
        except tf.errors.FailedPreconditionError:
            refusals.append(len(refusals))
    assert len(refusals) == len(states), refusals
    return refusals


@case(divided=0)
def another_thread_takes_an_iterator_over():
    iterator = iter(numbers(40).map(decode).filter(lambda n: n % 4 > 0).batch(4))
    with computed(40), ThreadPoolExecutor(1) as pool:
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

    with computed(80):
        return epoch(data(5, 6)), epoch(data(5, 6))


@case(divided=None)
def files_that_a_worker_lacks_or_that_differ_are_sent():
    """The same descriptor names another file in each process."""
    first, second, *others = write_images(12)
    descriptors = [os.dup2(os.open(path, os.O_RDONLY), 700 + n) for n, path in enumerate(others)]
    for worker in WORKERS:
        decoy = tasks.submit(worker, os.open, os.path.abspath(first), os.O_RDONLY).result()
        for descriptor in descriptors[:5]:
            tasks.submit(worker, os.dup2, decoy, descriptor).result()
    rows = Dataset.from_tensor_slices([second, *(f"/proc/self/fd/{n}" for n in descriptors)])
    with computed(11):
        seen = bits(rows.map(load))
    with computed(11, stay=True):
        return seen, as_seen_by_keras(rows.map(load).shuffle(5).batch(6))


@case(divided=0)
def a_file_with_a_constant_name_is_read_anew_in_each_epoch():
    scale = lambda: decode(tf.io.read_file("scale"))  # noqa: E731
    reads, seen = (scale, tf.function(scale)), []
    datasets = [numbers(12).map(lambda text, f=f: decode(text) * f()) for f in reads]
    with computed(48):
        for text in ("2", "3"):
            Path("scale").write_text(text)
            seen += map(list, datasets)
    return seen


@case(says=["Part of an input pipeline runs on rank 0 alone, as a map takes less time"], divided=0)
def a_cheap_map_stays_on_rank_0():
    with mock.patch.object(programs, "ROW_SECONDS", 60), computed(0):
        return list(numbers(12).shuffle(9).map(decode))


@case(says=["calls the script's Python"])
def image_generators_keep_the_serial_augmentation():
    write_images(20)
    source = tf.keras.preprocessing.image.ImageDataGenerator
    scale = keras.applications.mobilenet.preprocess_input
    images = source(rotation_range=30, horizontal_flip=True, preprocessing_function=scale)
    options, model = {"target_size": (4, 4), "batch_size": 4}, image_model()
    frame = pd.DataFrame({"filename": [f"0/{n}.png" for n in range(0, 20, 2)], "y": data(10)})
    folder = images.flow_from_directory("images", class_mode="binary", **options)
    rows = images.flow_from_dataframe(
        frame, "images", y_col="y", class_mode="raw", seed=3, **options
    )
    arrays = images.flow(data(8, 4, 4, 3), data(8), batch_size=4, sample_weight=data(8) ** 2)
    results = []
    for loader in (folder, rows, arrays):
        with computed(2 * loader.n, stay=True):
            results += fit(model, loader), np.random.random()
    with computed(2 * 20):
        results += fit(model, folder, class_weight={0: 1.0, 1: 2.0}), np.random.random()
    noisy = source(preprocessing_function=lambda image: image + np.random.normal())
    with computed(0):
        results += fit(model, noisy.flow(data(8, 4, 4, 3), data(8), batch_size=4), epochs=1)
    return results, np.random.random()


@case(divided=0)
def costly_maps_before_and_after_a_cache():
    texts = numbers(30).map(lambda text: tf.as_string(decode(text) + 1)).cache()
    with computed(60):
        return list(texts.map(decode).batch(6))


@case(says=["Python or a variable comes before", "checkpoint would differ"], divided=0)
def state_and_the_scripts_python_stay_on_rank_0():
    count, seen = tf.Variable(0), []

    def remember(n):
        seen.append(n)
        return np.int32(n * len(seen))

    in_graph = numbers(18).map(lambda text: decode(text) + count.assign_add(1))
    in_python = numbers(18).map(lambda text: tf.numpy_function(remember, [decode(text)], "int32"))
    with computed(36):
        results = bits(in_graph.batch(2)), list(in_python.batch(2))
    generated = Dataset.from_generator(
        lambda: "123456", output_signature=tf.TensorSpec([], "string")
    )
    untuned = tf.data.Options()
    untuned.autotune.enabled = False
    with computed(0):
        return (
            results,
            list(generated.map(decode)),
            list(numbers(9).map(decode).with_options(untuned)),
        )


@case(
    says=["a map's Python cannot be sent", "Rank 0 computes the input rows of rank 1"], divided=None
)
def stateless_python_is_divided_without_its_module():
    def mapped(function):
        call = lambda n: tf.numpy_function(function, [n], tf.float32, stateful=False)  # noqa: E731
        return Dataset.range(12).map(lambda n: tf.ensure_shape(call(n), [3]))

    Path("own_module.py").write_text("SCALE = 1\ndef scaled(row): return SCALE * row")
    with mock.patch.object(sys, "path", [os.getcwd()]):
        module = importlib.import_module("own_module")
    module.SCALE, table, lock = 2, data(12, 3), threading.Lock()
    with computed(12):
        seen = bits(mapped(lambda n: module.scaled(table[n])))
    with computed(12, stay=True):
        seen += as_seen_by_keras(mapped(lambda n: table[n]).batch(6))
    np.save("table.npy", table), np.save("decoy.npy", -table)
    os.dup2(os.open("table.npy", os.O_RDONLY), 699)
    for worker in WORKERS[:1]:
        decoy = tasks.submit(worker, os.open, os.path.abspath("decoy.npy"), os.O_RDONLY).result()
        tasks.submit(worker, os.dup2, decoy, 699).result()
    seen += as_seen_by_keras(mapped(lambda n: np.load("/proc/self/fd/699")[n]).batch(6))
    with computed(0):
        return seen, bits(mapped(lambda n: lock and table[n]))


@case
def generators_frames_and_py_datasets_stay_on_rank_0():
    x, y = data(40, 6), data(40, 2)

    def batches():
        rng = np.random.default_rng(0)
        while True:
            rows = rng.choice(40, rng.integers(3, 12))
            yield x[rows], y[rows]

    class Rows(keras.utils.Sequence):
        def __len__(self):
            return 6

        def __getitem__(self, i):
            return x[7 * i : 7 * i + 7] + data(1), y[7 * i : 7 * i + 7]

    model = around()
    with computed(0):
        frames = fit(model, pd.DataFrame(x), pd.DataFrame(y))
        return frames, fit(model, Rows()), fit(model, batches(), steps_per_epoch=4, epochs=1)


@case(says=["Rows runs on rank 0 alone, as it cannot be sent"])
def a_loader_that_allows_processes_is_divided():
    x, y = data(36, 6), data(36, 2)
    processes = {"workers": 2, "use_multiprocessing": True}
    made, fitted = (processes, {}) if KERAS_3 else ({}, processes)

    class Rows(keras.utils.Sequence):
        order = np.arange(36)

        def __len__(self):
            return 6

        def __getitem__(self, i):
            rows = self.order[6 * i : 6 * i + 6]
            return x[rows], y[rows]

        def on_epoch_end(self):
            self.order = np.roll(self.order, 3 * KERAS_3)

    model, locked = around(), Rows(**made)
    locked.lock = threading.Lock()
    with computed(12):
        results = fit(model, Rows(**made), shuffle=False, **fitted)
    with computed(0):
        return results, fit(model, locked, shuffle=False, epochs=1, **fitted)


@case(keras=3)
def the_ranks_hold_no_rows_after_a_fit():
    with computed(24, stay=True):
        results = fit(around(), encoded(99).map(parse).shuffle(30).batch(6), steps_per_epoch=2)
    for worker in WORKERS:
        kept = f"len(__import__('sys').modules['{decoding.__name__}']._stores)"
        assert any(tasks.submit(worker, eval, kept).result() == 0 for _ in range(500))
    return results


if __name__ == "__main__":
    main()
