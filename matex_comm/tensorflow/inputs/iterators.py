"""The iterators of the script's datasets."""

import atexit
import contextlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from matex_comm.runtime import log, world
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.inputs import chains, lineage, programs, returning
from matex_comm.tensorflow.timing import steps

_divided: "weakref.WeakSet[Any]" = weakref.WeakSet()


def for_loop(original: Any, dataset: Any, *rest: Any) -> Any:
    """AutoGraph would put the loop's body in tf.data, where it could not be divided."""
    if context.can_communicate():
        return private.for_loops[private.Iterator](iter(dataset), *rest)
    return original(dataset, *rest)


def iterate(original: Any, dataset: Any) -> Any:
    copy = divided(dataset, is_of_keras=False)
    iterator = original(copy)
    if tf.executing_eagerly() and lineage.is_divided(tf.data.experimental.to_variant(copy)):
        _divided.add(iterator)
    return iterator


def divided(dataset: Any, is_of_keras: bool) -> Any:
    """Keras saves no iterator, and stops at the first error."""
    variant = tf.data.experimental.to_variant(dataset)
    if not (world.current().served and context.can_divide() and chains.has_costly_work(variant)):
        return dataset
    with or_undivided():
        options, spec = dataset.options(), dataset.element_spec
        is_saved = not is_of_keras and returning.can_be_saved(variant, options)
        reader = chains.Reader.of(variant, is_saved, stops_at_errors=is_of_keras)
        types = [each.dtype for each in private.flat_specs(spec)]
        if (copy := returning.divided(variant, types, reader, options)) is not variant:
            steps.note_divided_input()
            lineage.known(copy).kept["serial"] = dataset  # which owns any tables and variables
            return tf.data.experimental.from_variant(copy, spec)
    return dataset


@contextlib.contextmanager
def or_undivided() -> Iterator[None]:
    """A gap in our knowledge costs time, never the result."""
    try:
        with tf.init_scope():
            yield
    except Exception as error:
        programs.undivided(f"we failed to divide it ({error!r})")
        log.info(traceback.format_exc())


@atexit.register
def _stop_reading_ahead() -> None:
    """A thread of TensorFlow's that calls Python while that shuts down would abort the process."""
    for iterator in list(_divided) if world.current().served else ():
        failing = tf.data.experimental.assert_cardinality(1)
        spent = private.dataset_of(iterator).take(0).apply(failing)
        variant = tf.data.experimental.to_variant(spent)
        tf.raw_ops.MakeIterator(dataset=variant, iterator=private.iterator_resource(iterator))
