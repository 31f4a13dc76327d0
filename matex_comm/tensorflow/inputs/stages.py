"""Stages of the script's, applied to another dataset without tracing its Python again."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import patching
from matex_comm.tensorflow import private

Dataset = Any
Tensor = Any
Stage = Callable[[Dataset], Dataset]


def mapped(dataset: Dataset, like: Dataset, threads: int | None = None) -> Dataset:
    """`like` is the map to copy."""
    [function] = private.functions_of(like)
    inputs = {"other_arguments": function.captured_inputs, "f": function}
    if threads is None:
        return _copy("MapDataset", dataset, like, preserve_cardinality=True, **inputs)
    inputs |= {"num_parallel_calls": threads, "deterministic": "true"}
    return _copy("ParallelMapDatasetV2", dataset, like, preserve_cardinality=True, **inputs)


def filtered(dataset: Dataset, like: Dataset) -> Dataset:
    [function] = private.functions_of(like)
    inputs = {"other_arguments": function.captured_inputs, "predicate": function}
    return _copy("FilterDataset", dataset, like, **inputs)


def part(dataset: Dataset, place: int) -> Dataset:
    """One member of each tuple."""
    members = dataset.map(patching.as_written(lambda *members: members[place]))
    return retyped(members, dataset.element_spec[place])


def joint_shuffle(shuffle: Dataset) -> Stage:
    """Copies of a new shuffle that count their epochs together with it, whichever is read."""
    size, seed, seed2, reshuffles = private.shuffle_settings(shuffle)
    seeds = {"seed": seed, "seed2": seed2}
    generator = tf.raw_ops.AnonymousSeedGenerator(reshuffle=reshuffles, **seeds).handle
    inputs = {"buffer_size": size, "seed_generator": generator, **seeds}
    return _joint("ShuffleDatasetV3", shuffle, reshuffle_each_iteration=reshuffles, **inputs)


def joint_cache(cache: Dataset) -> Stage:
    """Copies of a new cache that use its memory, whichever fills it."""
    memory = tf.raw_ops.AnonymousMemoryCache().handle
    return _joint("CacheDatasetV2", cache, filename="", cache=memory)


def _joint(op: str, stage: Dataset, **inputs: Any) -> Stage:
    def copy(dataset: Dataset) -> Dataset:
        return _copy(op, dataset, dataset, **inputs)

    [source] = private.inputs_of(stage)
    private.set_variant(stage, tf.data.experimental.to_variant(copy(source)))
    return copy


def _copy(op: str, dataset: Dataset, like: Dataset, **inputs: Any) -> Dataset:
    specs = private.flat_specs(like.element_spec)
    variant = getattr(tf.raw_ops, op)(
        input_dataset=tf.data.experimental.to_variant(dataset),
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        **inputs,
    )
    return tf.data.experimental.from_variant(variant, like.element_spec)


def retyped(dataset: Dataset, spec: Any) -> Dataset:
    """The same tensors, in another structure or with looser shapes."""
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), spec)


def can_pack(dataset: Dataset) -> bool:
    def is_data(spec: Any) -> bool:
        kinds = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec
        return isinstance(spec, kinds) and spec.dtype not in (tf.variant, tf.resource)

    return all(map(is_data, tf.nest.flatten(dataset.element_spec)))


class Packing:
    """Elements as tuples of dense tensors. With `uniform`, each has one shape, and so batches."""

    def __init__(self, spec: Any, uniform: bool) -> None:
        self._spec, self._flat = spec, tuple(private.flat_specs(spec))
        self._encoded = [
            each.dtype == tf.variant or (uniform and not each.shape.is_fully_defined())
            for each in self._flat
        ]

    def pack(self, dataset: Dataset) -> Dataset:
        flat = retyped(dataset, self._flat)
        return self._convert(flat, lambda tensor, _: tf.io.serialize_tensor(tensor))

    def unpack(self, dataset: Dataset) -> Dataset:
        return retyped(self._convert(dataset, tf.io.parse_tensor), self._spec)

    def _convert(self, dataset: Dataset, code: Callable[[Tensor, tf.DType], Tensor]) -> Dataset:
        @patching.as_written
        def convert(*tensors: Tensor) -> tuple[Tensor, ...]:
            parts = zip(tensors, self._flat, self._encoded)
            return tuple(code(t, spec.dtype) if encoded else t for t, spec, encoded in parts)

        return dataset.map(convert) if any(self._encoded) else dataset
