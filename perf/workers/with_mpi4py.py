"""The paper's method: one blocking `Allreduce` for each gradient, as ordered ops of the graph."""

from typing import Any

import numpy as np
import tensorflow as tf
from mpi4py import MPI

from workers import trainer


def _allreduce(gradient: np.ndarray) -> np.ndarray:
    total = np.empty_like(gradient)
    MPI.COMM_WORLD.Allreduce(gradient, total)
    return total


class PerTensor(trainer.Exchange):
    loss_scale = 1 / MPI.COMM_WORLD.size

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, variables: list[Any]) -> list[Any]:
        # Stateful ops run in program order, which gives all ranks the same order of collectives.
        totals = []
        for gradient in reversed(tape.gradient(loss, variables)):
            dense = tf.convert_to_tensor(gradient)
            total = tf.numpy_function(_allreduce, [dense], dense.dtype, stateful=True)
            totals.append(tf.ensure_shape(total, dense.shape))
        return totals[::-1]


if __name__ == "__main__":
    trainer.serve(PerTensor())
