"""A serial training script that builds and times models at the driver's command.

Alone it is the serial contender, and under `mpirun` it is matex-comm's. The rivals run the same
step from files of their own, since they are parallel programs themselves.
"""

import ctypes
import gc
import os
import time
import timeit
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from harness import channel
from harness.workloads import WORKLOADS

from workers import models

_SIDE = 2304  # of the matrices that show the machine's rate


def _release_free_memory() -> None:
    """Some fifteen workers are alive at once, and glibc would keep what each has freed."""
    ctypes.CDLL(None).malloc_trim(0)


class Exchange:
    """What a contender adds to the serial step: here, nothing."""

    # Contenders that sum gradients scale the loss, which spares them a pass over the gradients.
    loss_scale = 1.0

    def scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, variables: list[Any]) -> list[Any]:
        return tape.gradient(loss, variables)

    def compile(self, step: Callable[..., None]) -> Callable[..., None]:
        return tf.function(step, autograph=False, jit_compile="PERF_XLA" in os.environ)


class Trainer:
    """One model at a time. The public methods are the driver's commands."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._model: Any = None
        self._step: Any = None
        self._batch: tuple[Any, ...] = ()

    def build(self, name: str, shares: int, times: int = 1) -> channel.Message:
        """Make the model, take this rank's one of `shares` parts of `times` batches, warm up."""
        exchange, workload = self._exchange, WORKLOADS[name]
        tf.keras.utils.set_random_seed(0)
        with exchange.scope():
            model = models.BUILDERS[name](workload.size)
            optimizer = models.optimizer(workload.adam, workload.decay)
            optimizer.build(model.trainable_variables)

        def step(inputs: Any, labels: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                logits = model(inputs, training=True)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_mean(losses) * exchange.loss_scale
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(exchange.gradients(tape, loss, variables), variables))

        self._model, self._step = model, exchange.compile(step)
        self._batch = tf.nest.map_structure(
            lambda rows: tf.constant(np.split(rows, shares)[channel.rank() % shares]),
            models.synthetic_batch(model, times * workload.batch),
        )
        channel.arithmetic()  # or the steps of the model before would count
        began = time.monotonic()
        self._step(*self._batch)
        first_step, (divided, multiply_adds) = time.monotonic() - began, channel.arithmetic()

        # A full collection among the objects that tracing leaves would land in a timed step.
        gc.collect()
        gc.freeze()
        _release_free_memory()
        embeddings = [x for x in model.layers if isinstance(x, tf.keras.layers.Embedding)]
        gradient_bytes = 4 * sum(int(np.prod(v.shape)) for v in model.trainable_variables)
        return {
            "gradient_bytes": gradient_bytes,
            "dense_bytes": gradient_bytes - 4 * sum(x.count_params() for x in embeddings),
            "first_step": first_step,
            "divided": divided / multiply_adds if multiply_adds else None,
            "multiply_adds": multiply_adds,
            "tensorflow": tf.__version__,
            "matex": channel.matex_engaged(),
        }

    def run(self, steps: int, start: float) -> channel.Message:
        channel.sleep_until(start)
        sent = channel.bytes_sent()
        for _ in range(steps):
            self._step(*self._batch)
        tf.test.experimental.sync_devices()
        return {
            "seconds": (time.monotonic() - start) / steps,
            "sent": (channel.bytes_sent() - sent) / steps,
        }

    def multiply(self) -> channel.Message:
        """The multiply-adds a second of the fastest large product, by NumPy or by TensorFlow."""
        square = np.ones((_SIDE, _SIDE), np.float32)
        products = (
            partial(np.matmul, square, square),
            partial(tf.matmul, *[tf.constant(square)] * 2),
        )
        return {"rate": _SIDE**3 / min(min(timeit.repeat(f, number=1, repeat=4)) for f in products)}

    def finish(self) -> channel.Message:
        """Report a checksum of the weights, and free the model for the other contenders' sake."""
        checksum, finite = 0, True
        for variable in self._model.trainable_variables:
            values = variable.numpy()
            checksum = zlib.crc32(values, checksum)
            finite &= bool(np.isfinite(values).all())
        self._model, self._step, self._batch = None, None, ()
        gc.unfreeze()
        tf.keras.backend.clear_session()
        gc.collect()
        _release_free_memory()
        return {"checksum": checksum, "finite": finite}


def serve(exchange: Exchange) -> None:
    trainer = Trainer(exchange)
    channel.serve(trainer.build, trainer.run, trainer.multiply, trainer.finish)


if __name__ == "__main__":
    serve(Exchange())
