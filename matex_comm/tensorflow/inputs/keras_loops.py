"""Keras's `fit`, `evaluate` and `predict`, which keep their iterators to themselves."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.inputs import chains, image_loaders, iterators, lineage, tickets
from matex_comm.tensorflow.served import resident
from matex_comm.tensorflow.timing import steps

FUNCTIONS = {"fit": "train_function", "evaluate": "test_function", "predict": "predict_function"}


@dataclass
class _Loop:
    model: Any
    function: str
    validation: Any
    batches: Any = None  # the generator of the pass that is under way

    def close(self) -> None:
        batches, self.batches = self.batches, None
        if batches:
            batches.close()

    @property
    def passes_batches_on(self) -> bool:
        """Whether a batch goes straight to a graph, with none of the script's Python between."""
        model = self.model
        is_graph = not (model.run_eagerly or tf.config.functions_run_eagerly())
        function = getattr(model, self.function, None)
        if isinstance(function, private.Function) and self.function != FUNCTIONS["predict"]:
            return False  # before Keras 3.7 it takes the iterator, and would keep one batch
        is_own = private.is_of_keras(private.traced_by(function), "backend")
        return is_graph and is_own and model.steps_per_execution == 1 and context.can_divide()


class _Current(threading.local):
    loop: _Loop | None = None


_current = _Current()


def run(function: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, loop = _current.loop, _Loop(model, function, kwargs.get("validation_data"))
    _current.loop = loop
    try:
        return original(model, *args, **kwargs)
    finally:
        _current.loop = outer
        loop.close()


def keras_2_dataset(original: Any, adapter: Any) -> Any:
    dataset = original(adapter)
    return dataset if tf.distribute.has_strategy() else iterators.divided(dataset, is_of_keras=True)


def keras_3_iterable(original: Any, epochs: Any) -> Any:
    dataset, loop = original(epochs), _current.loop
    if not (world.current().served and loop and isinstance(dataset, tf.data.Dataset)):
        return dataset
    loop.close()
    spec, opener = dataset.element_spec, None
    is_numeric = all(map(_is_numeric, tf.nest.flatten(spec)))
    if is_numeric and loop.passes_batches_on and not _takes_turns(dataset, loop.validation):
        with iterators.or_undivided():
            opener = image_loaders.opener(epochs.data_adapter, spec)
            if not opener and chains.has_costly_work(tf.data.experimental.to_variant(dataset)):
                opener = tickets.opener(dataset)
    if not opener:
        return iterators.divided(dataset, is_of_keras=True)
    steps.note_divided_input()
    loop.batches = opener()
    return _Placeholders(loop, loop.batches, spec)


def _is_numeric(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and (spec.dtype.is_numeric or spec.dtype.is_bool)


def _takes_turns(dataset: Any, other: Any) -> bool:
    """Whether a repeated dataset shares a shuffle, whose seeds a feed would take out of turn."""
    if not isinstance(other, tf.data.Dataset):
        return False
    seeds = tickets.repeated_seeds(tf.data.experimental.to_variant(dataset))
    stages = lineage.stages(tf.data.experimental.to_variant(other))
    return any(stage and stage.seeds in seeds for stage in stages)


class _Placeholders:
    def __init__(self, loop: _Loop, batches: Iterator[list[Any]], spec: Any) -> None:
        self._loop, self._batches, self._spec = loop, batches, spec

    def __iter__(self) -> "_Placeholders":
        return self

    def __next__(self) -> Any:
        if self._loop.batches is not self._batches:
            raise MatexError(
                "Keras read on from an iterator that it had left. This is a bug of ours. "
                "Meanwhile, set MATEX_ENABLE=0."
            )
        if (leaves := next(self._batches, None)) is None:  # Keras would miss a StopIteration
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        if not self._loop.passes_batches_on:
            leaves = resident.completed(leaves)
        return private.element_from(self._spec, leaves)
