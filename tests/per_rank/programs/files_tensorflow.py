"""File work through TensorFlow and Keras. Each folder starts as in files_plain.py."""

import contextlib
import importlib.util
import os
import sys
import tarfile
from pathlib import Path

from files_cases import attempt, case, engage, run

engage()

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

gfile = tf.io.gfile
X = np.arange(8, dtype="float32").reshape(4, 2) / 8


def items(dataset):
    return [np.asarray(item).tolist() for item in dataset]


def model_of(api):
    model = api.Sequential([api.Input((2,)), api.layers.Dense(1, kernel_initializer="ones")])
    model.compile(api.optimizers.SGD(0.125), "mse")
    return model


def weights(model):
    return [np.round(weight, 4).tolist() for weight in model.get_weights()]


@case
def gfile_calls():
    gfile.makedirs("a/b")
    for path, mode in (("a/b/new.txt", "w"), ("old.txt", "a"), (f"file://{os.getcwd()}/url", "w")):
        with gfile.GFile(path, mode) as stream:
            stream.write("text")
    gfile.copy("tree/a.txt", "a/copy.txt")
    gfile.rename("tree/deep", "a/deep")
    seen = [
        attempt(gfile.copy, "old.txt", "tree/a.txt"),
        attempt(gfile.rename, "old.txt", "tree/a.txt"),
        attempt(gfile.remove, "none"),
        attempt(gfile.stat, "tree/deep"),
        attempt(gfile.listdir, "tree/deep"),
        attempt(gfile.GFile("a/none").read),
        [gfile.GFile(path).read() for path in ("old.txt", "tree/a.txt", "a/deep/b.txt", "url")],
        [sorted(gfile.glob(p)) for p in ("*.txt", "a/*/*.txt", "old.txt", "a/[^b]*", "none/*")],
    ]
    gfile.rmtree("tree")
    walked = sorted((top, sorted(names)) for top, _, names in gfile.walk("a"))
    return seen, walked, gfile.exists("tree"), gfile.isdir("a/b"), sorted(gfile.listdir("."))


@case
def file_datasets():
    for part in "01":
        with tf.io.TFRecordWriter(f"{part}.tfrecord") as writer:
            writer.write(part.encode())
    tf.io.write_file("text/lines.csv", "1,2\n3,4\n")

    @tf.function
    def write(path):
        tf.io.write_file(path, "graph")

    write(tf.constant("old.txt"))
    listed = tf.data.Dataset.list_files("*.tfrecord", shuffle=False)
    table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer("text/lines.csv", tf.string, -2, tf.int64, -1), -1
    )
    return (
        items(listed),
        items(listed.interleave(tf.data.TFRecordDataset)),
        items(tf.data.TextLineDataset(["text/lines.csv", "tree/a.txt"])),
        items(tf.data.experimental.CsvDataset("text/lines.csv", [0, 0])),
        items(tf.data.Dataset.from_tensors("old.txt").map(tf.io.read_file)),
        tf.io.read_file("old.txt").numpy(),
        table.lookup(tf.constant("3,4")).numpy().item(),
    )


@case
def images():
    for label in (0, 1):
        pixels = tf.fill([2, 2, 3], tf.constant(label, tf.uint8))
        tf.io.write_file(f"images/{label}/one.png", tf.io.encode_png(pixels))
    data = keras.utils.image_dataset_from_directory("images", image_size=(1, 1), shuffle=False)
    return [items(part) for part in next(iter(data))]


@case
def stored_datasets():
    first = items(tf.data.Dataset.range(3).cache("numbers"))
    again = items(tf.data.Dataset.range(9).cache("numbers"))
    tf.data.Dataset.range(4).save("saved")
    return first, again, items(tf.data.Dataset.load("saved"))


@case
def read_long_after():
    """A dataset opens its file at each pass, when this rank may have dropped its other copies."""
    Path("lines.txt").write_text("one\ntwo\n")
    lines = tf.data.TextLineDataset("lines.txt")
    if "alone" not in sys.argv:
        os.system("echo three >> lines.txt")
    return items(lines)[:2]


@case
def printed():
    stream = f"file://{os.getcwd()}/old.txt"
    tf.print("eager", output_stream=stream)

    @tf.function
    def traced():
        tf.print("graph", output_stream=stream)

    traced(), traced()
    return Path("old.txt").read_text()


@case
def snapshot():
    rows = [items(tf.data.Dataset.range(4).snapshot("saved")) for _ in range(2)]
    return rows, len(list(Path("saved").glob("*/*/*.shard"))) > 0, len(gfile.glob("saved/*/*"))


@case
def loaders_that_write():
    def load(number):
        with open(f"tree/{number}", "w") as stream:
            stream.write("row")
        return number

    def keep(number):
        np.save(f"tree/{number}.npy", number)

    def both(number):
        with tf.control_dependencies([tf.numpy_function(keep, [number], [])]):
            return tf.identity(number)

    first = tf.data.Dataset.range(4).map(lambda n: tf.numpy_function(load, [n], tf.int64))
    return items(first), items(tf.data.Dataset.range(4).map(both)), sorted(os.listdir("tree"))


@case
def checkpoints():
    value = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(value=value)
    manager = tf.train.CheckpointManager(checkpoint, "kept", max_to_keep=2)
    for _ in range(3):
        value.assign_add(1)
        manager.save()
    tf.function(lambda: checkpoint.write("traced"))()
    checkpoint.restore(manager.checkpoints[0])
    older = int(value)
    checkpoint.read("traced").expect_partial()
    stored = tf.train.load_variable("kept", "value/.ATTRIBUTES/VARIABLE_VALUE")
    return older, int(value), int(stored), manager.checkpoints, sorted(os.listdir("kept"))


@case
def session_saver():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        value = tf.compat.v1.get_variable("value", initializer=5)
        saver = tf.compat.v1.train.Saver()
        session.run(value.initializer)
        path = saver.save(session, "tree/model")
        session.run(value.assign(0))
        saver.restore(session, tf.train.latest_checkpoint("tree"))
        return path, int(session.run(value))


@case
def saved_model():
    module = tf.Module()
    module.value, module.asset = tf.Variable(3), tf.saved_model.Asset("old.txt")
    module.read = tf.function(lambda: tf.io.read_file(module.asset), input_signature=[])
    tf.saved_model.save(module, "exported")
    loaded = tf.saved_model.load("exported")
    return int(loaded.value), loaded.read().numpy(), sorted(os.listdir("exported"))


def train_and_reload(api, names):
    model = model_of(api)
    callbacks = [
        api.callbacks.ModelCheckpoint("best/{epoch}.weights.h5", save_weights_only=True),
        api.callbacks.CSVLogger("old.txt", append=True),
        api.callbacks.TensorBoard("board", write_graph=False),
        api.callbacks.BackupAndRestore("backup"),
    ]
    model.fit(X, X[:, :1], epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    seen = [len(Path("old.txt").read_text().splitlines()), len(os.listdir("board/train"))]
    for name in names:
        model.save(name)
        seen.append(weights(api.models.load_model(name, compile=False)))
    model.load_weights("best/1.weights.h5")
    return seen, weights(model), sorted(os.listdir())


@case
def keras_files():
    return train_and_reload(keras, ["model.keras", "model.h5"])


@case
def keras_2_files():
    if importlib.util.find_spec("tf_keras"):
        import tf_keras

        return train_and_reload(tf_keras, ["model.keras", "model.h5", "folder"])


@case
def failed_save():
    """A save that stops halfway. On rank 0 the file of that name is whole at every moment."""

    class Fragile(keras.layers.Layer):
        def save_own_variables(self, store):
            raise KeyboardInterrupt

    model_of(keras).save("last.keras")
    with contextlib.suppress(KeyboardInterrupt):
        keras.Sequential([keras.Input((2,)), Fragile()]).save("last.keras")


@case
def download():
    os.mkdir("cache")
    origin = os.environ["ARCHIVE_URL"]
    path = keras.utils.get_file("data.tgz", origin, extract=True, cache_dir="cache")
    found = sorted(str(path) for path in Path("cache").rglob("*.txt"))
    with tarfile.open("cache/datasets/data.tgz") as archive:
        return path, found, archive.getnames()


def know_rank():
    """Runs last, since there is no way back."""
    import matex_comm

    os.makedirs("ranks/parts")
    os.chdir("ranks")
    Path("config").write_text("early")
    with open("log", "a", buffering=1) as log:
        rank = matex_comm.rank()
        print(f"rank {rank}", file=log)
    Path(f"parts/{rank}.csv").write_text(str(rank))
    with tf.io.TFRecordWriter(f"parts/{rank}.tfrecord") as writer:
        writer.write(b"record")
    if rank == 0:
        Path("config").write_text("late")
    model = model_of(keras)
    model.fit(
        X, X[:, :1], verbose=0, callbacks=[keras.callbacks.CSVLogger("once.csv", append=True)]
    )
    assert Path("config").read_text() == "late"
    for name in ("common.keras", f"own{rank}.keras", f"draft{rank}.keras"):
        model.save(name)
    os.rename(f"draft{rank}.keras", f"final{rank}.keras")
    tf.train.Checkpoint(value=tf.Variable(rank)).write(f"state{rank}")
    tf.train.Checkpoint(value=tf.Variable(rank)).write("state")
    assert weights(keras.models.load_model(f"own{rank}.keras")) == weights(model)


if __name__ == "__main__":
    run()
    if "ranks" in sys.argv:
        know_rank()
