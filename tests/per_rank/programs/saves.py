"""Saves and logs in per-rank mode. Each case checks itself, in a folder of its own."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import matex_comm
from matex_comm import barrier

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

RANK, SIZE = matex_comm.rank(), matex_comm.size()
X, Y = np.ones((8, 2), "float32"), np.ones((8, 1), "float32")


def marked(mark=RANK):
    """A model whose weights tell which rank saved it."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((2, 1), mark, "float32")])
    model.compile("sgd", "mse")
    return model


def mark_in(path):
    model = marked(-1)
    model.load_weights(path)
    return model.get_weights()[0][0, 0]


def late(rank):
    time.sleep(0.5 * (rank == RANK))


def all_save_and_load_at_once():
    model = marked()
    for slow in (0, 1):
        late(slow)
        model.save(f"{slow}.keras")
        assert keras.models.load_model(f"{slow}.keras").get_weights()[0][0, 0] == 0
        late(slow)
        model.save_weights(filepath=Path(f"{slow}.weights.h5"))
        assert mark_in(f"{slow}.weights.h5") == 0
    keras.models.save_model(model, "function.keras")
    assert mark_in("function.keras") == 0


def only_some_save():
    model = marked()
    for savers in ([0], [1], [1, 2]):
        if RANK in savers:
            model.save_weights("some.weights.h5")
        barrier()
        assert mark_in("some.weights.h5") in savers
        barrier()


def a_guarded_save_comes_before_one_of_all():
    model = marked(7)
    if RANK == 0:
        model.save_weights("twice.weights.h5")
        late(0)
    marked().save_weights("twice.weights.h5")
    assert mark_in("twice.weights.h5") == 0


def each_saves_to_a_path_of_its_own():
    marked().save_weights(f"{RANK}.weights.h5")
    assert mark_in(f"{RANK}.weights.h5") == RANK


def rank_0_waits_by_other_means():
    if RANK == 1:
        with matex_comm.alone():
            marked().save_weights("alone.weights.h5")
        marked().save_weights("awaited.weights.h5")
        Path("ready").touch()
    while not Path("ready").exists():
        time.sleep(0.1)
    assert mark_in("alone.weights.h5") == mark_in("awaited.weights.h5") == 1


def a_failed_save_raises_everywhere():
    with np.testing.assert_raises((OSError, tf.errors.OpError)):
        marked().save("/dev/null/model.keras")


def exports():
    marked().export("exported")
    loaded = tf.saved_model.load("exported")
    assert float(loaded.serve(X)[0, 0]) == 0
    module = tf.Module()
    module.mark = tf.Variable(RANK)
    tf.saved_model.save(module, "module")
    assert int(tf.saved_model.load("module").mark) == 0


def checkpoints():
    mark = tf.Variable(RANK)
    checkpoint = tf.train.Checkpoint(mark=mark)
    assert checkpoint.save("plain/c") == "plain/c-1" and checkpoint.write("plain/w") == "plain/w"
    manager = tf.train.CheckpointManager(checkpoint, "managed", max_to_keep=2)
    assert [manager.save() for _ in range(3)] == [f"managed/ckpt-{n}" for n in (2, 3, 4)]
    assert manager.checkpoints == ["managed/ckpt-3", "managed/ckpt-4"]
    assert int(checkpoint.save_counter) == 4 and len(list(Path("managed").glob("*.index"))) == 2
    checkpoint.restore(manager.latest_checkpoint)
    assert int(mark) == 0


def a_tf_1_saver_and_log():
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        mark, saver = v1.Variable(RANK), v1.train.Saver()
        session.run(mark.initializer)
        saver.restore(session, saver.save(session, "./model", global_step=3))
        assert session.run(mark) == 0 and saver.last_checkpoints == ["./model-3"]
        v1.summary.FileWriter("logs", graph).close()
    barrier()
    assert len(os.listdir("logs")) == 1


def summaries():
    for folder in ("all", f"own{RANK}"):
        with tf.summary.create_file_writer(folder).as_default():
            tf.summary.scalar("rank", RANK, step=0)
            tf.summary.flush()
    barrier()
    for folder, rank in (("all", 0), (f"own{RANK}", RANK)):
        (events,) = Path(folder).iterdir()
        *_, last = tf.compat.v1.train.summary_iterator(str(events))
        assert tf.make_ndarray(last.summary.value[0].tensor) == rank


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


def callbacks():
    def fit(*more):
        kinds, model = keras.callbacks, marked(0)
        chosen = [
            kinds.ModelCheckpoint("new/{epoch}.weights.h5", save_weights_only=True),
            kinds.BackupAndRestore("backup"),
            kinds.CSVLogger("log.csv", append=True),
            kinds.TensorBoard("board", write_graph=False),
        ]
        return model, model.fit(X, Y, 4, epochs=4, callbacks=[*chosen, *more], verbose=2)

    with np.testing.assert_raises(InterruptedError):
        fit(Crash())
    model, history = fit()
    assert history.epoch == [2, 3] and mark_in("new/4.weights.h5") == model.get_weights()[0][0, 0]
    barrier()
    assert len(Path("log.csv").read_text().splitlines()) == 5 and len(os.listdir("new")) == 4
    assert len(os.listdir("board/train")) == 2 and not list(Path().glob("backup/**/*.*"))


def a_download():
    Path(f"source{RANK}").write_text(str(RANK))
    late(0)
    origin = Path(f"source{RANK}").absolute().as_uri()
    assert Path(keras.utils.get_file("file", origin, cache_dir=".")).read_text() == "0"


def a_disk_that_rank_0_lacks():
    """Ranks 1 and 2 are on another host, where `local` is another disk."""
    marked().save_weights("../local/model.weights.h5")
    mark = mark_in("../local/model.weights.h5")
    assert mark in ([0] if RANK == 0 else [1, 2])
    assert os.listdir("../local") == ["model.weights.h5"]


for name in sys.argv[1:]:
    os.makedirs(name, exist_ok=True)
    os.chdir(name)
    globals()[name]()
    barrier()
    os.chdir("..")
    if RANK == 0:
        print("passed", name, flush=True)
