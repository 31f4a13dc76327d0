"""The `MultiWorkerMirroredStrategy` contender. Its optimizer sums the gradients over gRPC."""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from harness import channel

from workers import trainer

# Fixed ports are free: every run has a network namespace of its own.
_ADDRESSES = ["127.0.0.1:20001", "127.0.0.1:20002"]


class Mirrored(trainer.Exchange):
    loss_scale = 1 / len(_ADDRESSES)

    def __init__(self) -> None:
        task = {"type": "worker", "index": channel.rank()}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": _ADDRESSES}, "task": task})
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def scope(self) -> AbstractContextManager[Any]:
        return self._strategy.scope()

    def compile(self, step: Callable[..., None]) -> Callable[..., None]:
        return super().compile(lambda *batch: self._strategy.run(step, batch))


if __name__ == "__main__":
    trainer.serve(Mirrored())
