"""The serial script of `samples.py`. It keeps several models, and notes the loss of each step."""

import gc
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from harness import channel
from harness.workloads import Workload

from workers import models

_steps: dict[str, Callable[[], tf.Tensor]] = {}
_losses: dict[str, list[float]] = {}


def build(key: str, name: str, workload: dict[str, Any]) -> channel.Message:
    """Make a model, unless it is there, and take its first step."""
    if key in _steps:
        return {"matex": channel.matex_engaged()}
    sizes = Workload(**workload)
    tf.keras.utils.set_random_seed(0)
    model = models.BUILDERS[name](sizes.size)
    optimizer, variables = models.optimizer(sizes.adam, sizes.decay), model.trainable_variables
    optimizer.build(variables)
    batch = tf.nest.map_structure(tf.constant, models.synthetic_batch(model, sizes.batch))

    @tf.function(autograph=False)
    def step(inputs: Any, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(inputs, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    channel.divided()  # or the steps of the model before would count
    _steps[key], _losses[key] = lambda: step(*batch), [float(step(*batch))]
    gc.collect()  # or a full collection would land in a timed step
    gc.freeze()
    return {
        "matex": channel.matex_engaged(),
        "divided": channel.divided(),
        "parameters": model.count_params(),
        "tensorflow": tf.__version__,
    }


def run(key: str, start: float) -> channel.Message:
    """One step."""
    channel.sleep_until(start)
    _losses[key].append(float(_steps[key]()))
    return {"seconds": time.monotonic() - start, "losses": _losses[key]}


def drop(key: str) -> channel.Message:
    del _steps[key], _losses[key]
    gc.unfreeze()
    gc.collect()
    return {}


if __name__ == "__main__":
    channel.serve(build, run, drop)
