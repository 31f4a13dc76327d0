"""Keras scripts with faults, served unless MATEX_MODE says otherwise: `faults_keras.py CASE`."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import matex_comm
from matex_comm import _core
from matex_comm.runtime import world

RANK = world.current().rank
X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def new_model(width=5):
    keras.utils.set_random_seed(1)
    layers = [keras.Input([4]), keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def fit(model, *callbacks, epochs=4):
    options = {"batch_size": 12, "shuffle": False, "verbose": 0}
    return model.fit(X, Y, epochs=epochs, callbacks=list(callbacks), **options)


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()


def evaluate_on_rank_0():
    model = new_model()
    fit(model, epochs=1)
    if RANK == 0:
        with matex_comm.alone():
            alone = model.evaluate(X, Y, verbose=0)
    together = model.evaluate(X, Y, verbose=0)
    if RANK == 0:
        print(json.dumps([alone, together]), flush=True)
        model.evaluate(X, Y, verbose=0)  # the habit
    fit(model, epochs=1)


def other_model():
    fit(new_model(5 + RANK))


def divided():
    return _core.statistics()["divided_arithmetic"]


def interrupted_and_then_a_bad_label():
    """Ctrl-C comes to all ranks at some moment of a fit, as from a launcher."""
    model = new_model()
    first = model.get_weights()
    model.compile("sgd", "mse")
    fit(model, epochs=1)
    threading.Timer(0.2, Path("ready").touch).start()
    try:
        fit(model, epochs=100_000 * (matex_comm.size() > 1))
    except KeyboardInterrupt:
        print("interrupted")
    before = divided()
    model.set_weights(first)
    fit(model)
    print(json.dumps({"weights": flat(model), "is divided": divided() > before}))

    labels = np.arange(48) % 3
    labels[-1] = 7  # among the last rank's rows
    classifier = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, "softmax")])
    classifier.compile("sgd", "sparse_categorical_crossentropy")
    try:
        classifier.fit(X, labels, batch_size=12, shuffle=False, verbose=0)
    finally:
        classifier.save("last.keras")
        print(json.dumps({"saved": flat(keras.saving.load_model("last.keras"))}))


def with_manager(until):
    model = new_model()
    model.optimizer.build(model.trainable_variables)
    state = tf.train.Checkpoint(model=model, optimizer=model.optimizer, step=tf.Variable(0))
    manager = tf.train.CheckpointManager(state, "checkpoints", max_to_keep=2)
    state.restore(manager.latest_checkpoint)
    first = int(state.step)
    for step in range(first, until):
        rows = slice(12 * (step % 4), 12 * (step % 4 + 1))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X[rows], training=True) - Y[rows]) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
        state.step.assign_add(1)
        manager.save()
    return {"first step": first, "weights": flat(model)}


def restartable(stage):
    """Stage 1 fails in a callback, stage 2 is ended by a signal after a save, and 3 finishes."""
    stage, model = int(stage), new_model()
    print(json.dumps(with_manager(3 * stage)), flush=True)

    def interrupt(epoch, _):
        print(json.dumps({"epoch": epoch, "weights": flat(model)}), flush=True)
        if (stage, epoch) == (1, 1):
            raise ValueError("a bad callback")
        if (stage, epoch) == (2, 3):
            model.save_weights("last.weights.h5")
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)

    if stage == 3:
        saved = new_model()
        saved.optimizer.build(saved.trainable_variables)
        saved.load_weights("last.weights.h5")
        print(json.dumps({"weights": flat(saved)}))
    backup = keras.callbacks.BackupAndRestore("backup")
    fit(model, backup, keras.callbacks.LambdaCallback(on_epoch_begin=interrupt), epochs=5)
    print(json.dumps({"backup": os.listdir("backup") if Path("backup").exists() else []}))
    print(json.dumps({"weights": flat(model)}))


def uninterrupted():
    """What the three stages come to."""
    model, seen = new_model(), []
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append(flat(model)))
    fit(model, watch, epochs=5)
    print(json.dumps({"epochs": [*seen, flat(model)], "managed": with_manager(9)["weights"]}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
