"""Trains a tiny model for many steps, and prints each rank's memory and a digest of its weights."""

import hashlib
import json
import sys

import keras
import numpy as np
import psutil
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world

STEPS, RANKS = int(sys.argv[1]), world.current()
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input([8]), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
rows = np.random.default_rng(0).normal(size=(64, 16, 8)).astype("float32")
batches = [(tf.constant(x), tf.constant(np.sin(x).sum(axis=1, keepdims=True))) for x in rows]


@tf.function
def train(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


for step in range(1, STEPS + 1):
    loss = train(*batches[step % len(batches)])
    if step % (STEPS // 10) == 0:
        counts = _core.statistics()
        mine = {
            "resident": psutil.Process().memory_info().rss,
            "weights": hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest(),
            "share": counts["divided_arithmetic"] / max(counts["arithmetic"], 1),
        }
        sample = {"step": step, "loss": float(loss), "ranks": RANKS.allgather(mine, "a sample")}
        print(json.dumps(sample), flush=True)
