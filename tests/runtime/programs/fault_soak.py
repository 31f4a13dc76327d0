"""Trains a tiny model for many steps, and prints each rank's memory and a digest of its weights."""

import json
import sys
import zlib

import keras
import numpy as np
import tensorflow as tf
from fault_steps import vital_signs

from matex_comm.runtime import world
from matex_comm.serving import orders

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
        if RANKS.served:
            ranks = orders.everyone(vital_signs, None)
        else:
            ranks = vital_signs(model.get_weights())
        ranks[0]["weights"] = [zlib.crc32(weight.tobytes()) for weight in model.get_weights()]
        print(json.dumps({"step": step, "loss": float(loss), "ranks": ranks}), flush=True)
