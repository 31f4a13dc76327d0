"""`ImageDataGenerator`'s loaders: rank 0 draws the order and the transforms, as it does alone,
and the ranks read and transform the images."""

import copy
import io
import itertools
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import crews, decoding, feeds, programs
from matex_comm.tensorflow.inputs.feeds import Pull

_SETTINGS = (
    *("image_data_generator", "image_shape", "dtype", "color_mode", "target_size", "interpolation"),
    *("keep_aspect_ratio", "data_format", "save_to_dir", "class_mode", "class_indices"),
)


def can_divide(loader: Any) -> bool:
    if not (world.current().served and private.is_image_loader(loader)):
        return False
    function = loader.image_data_generator.preprocessing_function
    if loader.save_to_dir or (function and not private.is_of_keras(function, "applications")):
        return bool(
            programs.undivided("an image loader saves images, or calls the script's Python")
        )
    return loader.n > 0


class _Image(decoding.Work):
    """Loads one row, as a batch of Keras's own."""

    def __init__(self, loader: Any) -> None:
        self._kind = type(loader)
        self._settings = {
            name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)
        }
        self._globals = self._backend().floatx(), self._backend().image_data_format()

    def _backend(self) -> Any:
        return sys.modules[self._kind.__module__.partition(".")[0]].backend

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend().set_floatx(self._globals[0])
        self._backend().set_image_data_format(self._globals[1])

    def batch(self, columns: dict[str, Any], transform: Any) -> Any:
        loader = types.SimpleNamespace(**self._settings, **columns)
        loader.image_data_generator = copy.copy(loader.image_data_generator)
        loader.image_data_generator.get_random_transform = lambda shape: transform
        if "filepaths" in columns and world.current().rank:
            loader.filepaths = [io.BytesIO(decoding.read(os.fsencode(loader.filepaths[0])))]
        return private.image_batch(self._kind, loader, np.zeros(1, int))

    def __call__(self, row: tuple[dict[str, Any], Any]) -> list[Any]:
        return [leaf[0] for leaf in tf.nest.flatten(self.batch(*row))]


class _Describer:
    """Stands in for a loader, and gives the descriptions of a batch's rows in its place."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._tickets = loader, itertools.count()

    def __len__(self) -> int:
        return len(self._loader)

    num_batches = property(__len__)

    def __getitem__(self, index: int) -> dict[int, Any]:
        loader = self._loader
        shape = getattr(loader, "image_shape", None) or loader.x.shape[1:]
        draw = loader.image_data_generator.get_random_transform
        rows = [(_columns(loader, row), draw(shape)) for row in private.image_rows(loader, index)]
        return {next(self._tickets): row for row in rows}


def _columns(loader: Any, row: int) -> dict[str, Any]:
    """The attributes of a loader that would have only this row."""

    def one(column: Any) -> Any:
        return None if column is None else column[row : row + 1]

    if hasattr(loader, "x"):
        columns = {"x": one(loader.x), "x_misc": [*map(one, loader.x_misc)], "y": one(loader.y)}
    else:
        columns = {"filepaths": one(loader.filepaths)}
        columns["classes"] = one(getattr(loader, "classes", None))
        if loader.class_mode == "raw":
            columns["labels"] = one(loader.labels)
        elif loader.class_mode == "multi_output":
            columns["labels"] = [*map(one, loader.labels)]
    return {**columns, "sample_weight": one(loader.sample_weight)}


def _feed(loader: Any, epoch: Callable[[Any], Iterable[Any]], leaves: Any, stays: bool) -> Any:
    work = _Image(loader)
    pulls = (Pull(rows, rows) for rows in epoch(_Describer(loader)))
    return feeds.Feed(crews.Crew(work, pickle.dumps(work)), pulls, leaves, stays).batches()


def _returned(loader: Any, epoch: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """An epoch's batches, as the loader itself would give them."""
    structure = private.image_batch(type(loader), loader, np.zeros(0, int))
    leaves = [leaf.dtype for leaf in tf.nest.flatten(structure)]
    for batch in _feed(loader, epoch, leaves, stays=False):
        yield tf.nest.pack_sequence_as(structure, batch)


def _keras_3_epoch(original: Any, adapter: Any) -> Callable[[Any], Iterable[Any]]:
    def epoch(describer: _Describer) -> Iterable[Any]:
        stand_in = copy.copy(adapter)
        stand_in.py_dataset = describer
        return original(stand_in)

    return epoch


def keras_3_batches(original: Any, adapter: Any) -> Iterator[Any]:
    if not can_divide(adapter.py_dataset):
        return original(adapter)
    batches = _returned(adapter.py_dataset, _keras_3_epoch(original, adapter))
    return (private.standard_batch(adapter, batch) for batch in batches)


def keras_2_batches(original: Any, adapter: Any, loader: Any, *pool: Any) -> Callable[[], Any]:
    workers, uses_processes, _ = pool
    if workers > 1 or uses_processes or not can_divide(loader):
        return original(adapter, loader, *pool)
    return lambda: _returned(loader, lambda describer: original(adapter, describer, *pool)())


def opener(adapter: Any, spec: Any) -> feeds.Opener | None:
    """For Keras 3, if the adapter's batches can stay on the ranks."""
    loader = adapter.py_dataset if private.has_batches(adapter) else None
    if not can_divide(loader) or adapter.enqueuer or adapter.class_weight is not None:
        return None
    leaves = [leaf.dtype.as_numpy_dtype for leaf in tf.nest.flatten(spec)]
    epoch = _keras_3_epoch(private.batches_of, adapter)

    def batches() -> Iterator[list[Any]]:
        try:
            yield from _feed(loader, epoch, leaves, stays=True)
        except Exception as error:
            _raise_as_alone(error)

    return batches


def _raise_as_alone(error: Exception) -> None:
    """TensorFlow turns a generator's exception into one of its own."""

    def fail() -> None:
        raise error

    tf.raw_ops.PyFunc(input=[], token=private.python_functions.insert(fail), Tout=[])
