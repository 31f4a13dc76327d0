"""Has each rank load every Nth batch of a Keras `PyDataset` or `Sequence`.

Every rank goes through the epoch as Keras would, but only to describe the batches. So the loader's
counters and NumPy's random numbers move on as they do alone.
"""

import copy
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log, patching
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.inputs import purity, shards, stages
from matex_comm.tensorflow.inputs.stages import Dataset, Tensor


class _Indices:
    """Stands in for a loader, and gives a description in place of each batch."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @property
    def num_batches(self) -> int:
        return self.loader.num_batches

    def __len__(self) -> int:
        return len(self.loader)

    def __getitem__(self, index: int) -> tuple[bytes]:
        return (pickle.dumps(self.describe(index)),)

    def describe(self, index: int) -> Any:
        return index

    def load(self, description: Any) -> Any:
        return self.loader[description]

    def obstacle(self) -> str | None:
        reason = purity.impurity(self.loader.__getitem__)
        return reason and f"has a __getitem__ that {reason}"


class _Images(_Indices):
    """For `ImageDataGenerator`'s loaders, a batch is its rows and the transform of each."""

    def describe(self, index: int) -> Any:
        rows = private.image_rows(self.loader, index)
        shape = getattr(self.loader, "image_shape", None) or self.loader.x.shape[1:]
        draw = self.loader.image_data_generator.get_random_transform
        return rows, [draw(shape) for _ in rows]

    def load(self, description: Any) -> Any:
        rows, transforms = description[0], iter(description[1])
        loader = copy.copy(self.loader)
        loader.image_data_generator = copy.copy(loader.image_data_generator)
        loader.image_data_generator.get_random_transform = lambda shape: next(transforms)
        return private.image_batch(loader, rows)

    def obstacle(self) -> str | None:
        if self.loader.save_to_dir:
            return "saves its images"
        function = self.loader.image_data_generator.preprocessing_function
        reason = function and purity.impurity(function)
        return reason and f"has a preprocessing_function that {reason}"


def py_dataset(original: Any, adapter: Any) -> Dataset:
    """Keras 3."""
    dataset, loader = original(adapter), adapter.py_dataset

    def epoch(indices: _Indices) -> Iterable[tuple[bytes]]:
        stand_in = copy.copy(adapter)
        stand_in.py_dataset, stand_in.class_weight = indices, None
        return private.batches_of(stand_in)

    is_plain = adapter.enqueuer is None and loader.num_batches is not None
    _plan(dataset, adapter, loader, epoch if is_plain else None)
    return dataset


def sequence(original: Any, adapter: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Keras 2."""
    original(adapter, loader, *args, **kwargs)

    def epoch(indices: _Indices) -> Iterable[tuple[bytes]]:
        return private.sequence_batches(adapter, indices)

    is_plain = kwargs.get("workers", 1) <= 1 and not kwargs.get("use_multiprocessing")
    _plan(adapter.get_dataset(), adapter, loader, epoch if is_plain else None)


def _plan(
    dataset: Dataset, adapter: Any, loader: Any, epoch: Callable[[_Indices], Any] | None
) -> None:
    spec = dataset.element_spec
    specs = tuple(tf.nest.flatten(spec))
    if not context.can_divide() or not all(isinstance(s, tf.TensorSpec) for s in specs):
        return
    indices = (_Images if private.is_image_loader(loader) else _Indices)(loader)
    if epoch is None or (reason := indices.obstacle()):
        reason = reason if epoch else "is endless or has workers"
        log.info(f"{type(loader).__name__} {reason}, so every rank loads every batch.")
        return

    def load(description: bytes) -> list[np.ndarray]:
        batch = private.standard_batch(adapter, indices.load(pickle.loads(description)))
        leaves = zip(private.leaves_of(spec, batch), specs)
        return [np.asarray(leaf, s.dtype.as_numpy_dtype) for leaf, s in leaves]

    @patching.as_written
    def batch_of(description: Tensor) -> tuple[Tensor, ...]:
        leaves = tf.nest.flatten(tf.numpy_function(load, [description], [s.dtype for s in specs]))
        return tuple(tf.ensure_shape(leaf, s.shape) for leaf, s in zip(leaves, specs))

    signature = (tf.TensorSpec([], tf.string),)
    with context.setting(solo=True):
        stream = tf.data.Dataset.from_generator(lambda: epoch(indices), output_signature=signature)
    plan = shards.Plan(stream, batched=True, exact=False)
    shards.with_plan(dataset, plan.then(lambda some: stages.retyped(some.map(batch_of), spec)))
