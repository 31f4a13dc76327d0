"""The least that a training script does: import TensorFlow and Keras, and `fit` for one step."""

import time

import tensorflow as tf
from harness import channel

from workers import models


def first_step(name: str, size: int, rows: int) -> channel.Message:
    model = models.BUILDERS[name](size)
    model.compile(models.optimizer(), tf.keras.losses.SparseCategoricalCrossentropy(True))
    x, y = models.synthetic_batch(model, 2 * rows - 1)  # Uneven, so the batch size is unknown.
    # Not the end of `fit`, which may wait for tf.data's tuning thread for as long again.
    ends: list[float] = []
    note = tf.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.monotonic())
    )
    began = time.monotonic()
    model.fit(x, y, batch_size=rows, steps_per_epoch=1, verbose=0, callbacks=[note])
    return {"seconds": ends[0] - began, "matex": channel.matex_engaged()}


if __name__ == "__main__":
    channel.serve(first_step)
