"""Horovod's contender. `PERF_HOROVOD_GROUPS` sets how many groups the gradients travel in."""

import os
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from workers import trainer


class Horovod(trainer.Exchange):
    def __init__(self) -> None:
        hvd.init()
        self.loss_scale = 1 / hvd.size()
        self._groups = int(os.environ.get("PERF_HOROVOD_GROUPS", "0")) or None

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, variables: list[Any]) -> list[Any]:
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum, groups=self._groups)
        return tape.gradient(loss, variables)


if __name__ == "__main__":
    trainer.serve(Horovod())
