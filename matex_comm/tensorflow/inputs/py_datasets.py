"""Has each rank load every Nth batch of a Keras `PyDataset`."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.inputs import dealing, purity


class _Indices:
    """Stands in for the PyDataset, so that Keras's own generator gives its order of batches."""

    def __init__(self, dataset: Any) -> None:
        self.num_batches = dataset.num_batches

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(index, np.int64)


def with_plan(original: Any, adapter: Any) -> Any:
    dataset, source = original(adapter), adapter.py_dataset
    spec = dataset.element_spec
    specs = tf.nest.flatten(spec)
    if not context.can_divide() or not all(isinstance(s, tf.TensorSpec) for s in specs):
        return dataset
    if adapter.enqueuer is not None or source.num_batches is None:
        reason = "is endless or has workers"
    elif impure := purity.impurity(source.__getitem__):
        reason = f"has a __getitem__ that {impure}"
    else:

        def indices() -> Any:
            stand_in = copy.copy(adapter)
            stand_in.py_dataset, stand_in.class_weight = _Indices(source), None
            return private.batches_of(stand_in)

        def load(index: np.ndarray) -> list[np.ndarray]:
            batch = private.standard_batch(adapter, source[int(index)])
            leaves = tf.nest.flatten(batch)
            return [np.asarray(leaf, s.dtype.as_numpy_dtype) for leaf, s in zip(leaves, specs)]

        def batch_at(element: tuple[Any]) -> Any:
            leaves = tf.numpy_function(load, [element[0]], [s.dtype for s in specs])
            return tf.nest.pack_sequence_as(spec, tf.nest.flatten(leaves))

        stream = tf.data.Dataset.from_generator(
            indices, output_signature=(tf.TensorSpec([], tf.int64),)
        )
        return dealing.with_plan(dataset, dealing.Plan(stream, batch_at, batch_at))
    log.notice(f"{type(source).__name__} {reason}, so every rank loads every batch.")
    return dataset
