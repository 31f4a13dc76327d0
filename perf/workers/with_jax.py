"""The trainer's step on Keras's JAX backend, as one compiled program on all the cores."""

import time
from typing import Any

import jax
import numpy as np
from harness import channel
from harness.workloads import WORKLOADS

from workers import models
from workers.models import keras


class Trainer:
    """It takes the commands of `trainer.Trainer`."""

    def __init__(self) -> None:
        self._step: Any = None
        self._state: Any = None
        self._batch: Any = None

    def build(self, name: str, shares: int) -> channel.Message:
        workload = WORKLOADS[name]
        keras.utils.set_random_seed(0)
        model = models.BUILDERS[name](workload.size)
        optimizer = models.optimizer(workload.adam, workload.decay)
        optimizer.build(model.trainable_variables)

        def loss(weights: Any, others: Any, inputs: Any, labels: Any) -> Any:
            logits, others = model.stateless_call(weights, others, inputs, training=True)
            return keras.ops.sparse_categorical_crossentropy(labels, logits, True).mean(), others

        def step(state: Any, batch: Any) -> Any:
            weights, others, slots = state
            gradients, others = jax.grad(loss, has_aux=True)(weights, others, *batch)
            weights, slots = optimizer.stateless_apply(slots, gradients, weights)
            return weights, others, slots

        groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
        self._state = tuple([variable.value for variable in group] for group in groups)
        self._batch = jax.device_put(models.synthetic_batch(model, workload.batch))
        self._step = jax.jit(step, donate_argnums=0)
        size = sum(weight.nbytes for weight in self._state[0])
        first_step = self.run(1, time.monotonic())["seconds"]
        return {"gradient_bytes": size, "dense_bytes": size, "first_step": first_step}

    def run(self, steps: int, start: float) -> channel.Message:
        channel.sleep_until(start)
        for _ in range(steps):
            self._state = self._step(self._state, self._batch)
        jax.block_until_ready(self._state)
        return {"seconds": (time.monotonic() - start) / steps, "sent": 0}

    def finish(self) -> channel.Message:
        finite = all(np.isfinite(weight).all() for weight in self._state[0])
        self._step = self._state = self._batch = None
        jax.clear_caches()
        return {"checksum": 0, "finite": finite}


if __name__ == "__main__":
    trainer = Trainer()
    channel.serve(trainer.build, trainer.run, trainer.finish)
