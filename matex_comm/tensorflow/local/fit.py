"""`fit` and `evaluate` on local batches: shards of uneven length, and metrics over all ranks."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import patching, world
from matex_comm.tensorflow import context, ops, private
from matex_comm.tensorflow.local import batches

_WHAT = "the start of a training step"
_datasets: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _announce_step() -> None:
    """Tell the ranks whose data has run out that there is another step."""
    everyone = ops.all_ranks()
    span = tf.where(batches.taking_part() > 0, everyone, tf.ones_like(everyone))
    ops.total(tf.constant(1), span, _WHAT)


def make_train_function(
    keras: private.Keras, original: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Make Keras's function around our step. The step may be looked up now, or only when traced."""
    is_made = model.train_function is not None and not any([*args, *kwargs.values()])
    if is_made or not world.current().local_batches:
        return original(model, *args, **kwargs)
    step, compiled = model.train_step, bool(model.jit_compile) and not model.run_eagerly

    @patching.as_written
    def ours(data: Any) -> Any:
        return _step(private.with_autograph(step), compiled, data)

    @contextlib.contextmanager
    def in_place() -> Iterator[None]:
        attributes, flag = vars(model), model.jit_compile
        own = attributes.get("train_step")
        attributes["train_step"] = ours
        private.set_jit_compile(model, False)
        try:
            yield
        finally:
            private.set_jit_compile(model, flag)
            attributes.update(train_step=own) if own else attributes.pop("train_step")

    with in_place():
        original(model, *args, **kwargs)
    function = model.train_function

    def run(iterator: Any) -> Any:
        if isinstance(iterator, private.Iterator):
            _datasets[model] = private.dataset_of(iterator)
        with contextlib.nullcontext() if keras.binds_step_at_once else in_place():
            return function(iterator)

    vars(model)["train_function"] = functools.update_wrapper(run, function, updated=())
    return run


def _step(step: Any, compiled: bool, data: Any) -> Any:
    """XLA cannot compile collectives, so it is asked for whatever it can compile between them."""
    if context.is_solo():
        return (
            tf.function(step, jit_compile=True, autograph=False)(data) if compiled else step(data)
        )
    _announce_step()
    with tf.xla.experimental.jit_scope() if compiled else contextlib.nullcontext():
        return step(data)


def logs_of_all_ranks(original: Any, model: Any, logs: Any) -> Any:
    """Keras asks for these once, after the last step of an epoch or an evaluation."""
    ranks = world.current()
    if not ranks.local_batches or context.is_solo():
        return original(model, logs)
    if model in _datasets:
        _keep_company(model)
        _pool([v for v in model.non_trainable_weights if "moving_" in v.name], 1 / ranks.size)
    _pool(_metric_variables(model), 1)  # Keras's metrics are sums, so that they can be merged
    mine = original(model, logs)
    everyone = ranks.allgather({k: np.asarray(v) for k, v in mine.items()}, "an epoch's metrics")
    pooled = {metric.name for metric in model.metrics}
    return {
        name: value
        if name in pooled or all(np.array_equal(theirs[name], value) for theirs in everyone)
        else np.mean([theirs[name] for theirs in everyone], axis=0).tolist()
        for name, value in mine.items()
    }


def _keep_company(model: Any) -> None:
    """Join the steps that other ranks have left, on a batch that counts for nothing."""
    dataset = _datasets[model]
    untouched = [*_metric_variables(model), *model.non_trainable_weights]
    while ops.total(tf.constant(0), ops.all_ranks(), _WHAT):
        values = [variable.numpy() for variable in untouched]
        batches.taking_part().assign(0)
        with contextlib.suppress(tf.errors.OutOfRangeError):  # with steps_per_execution
            model.train_function(iter(dataset.take(1)))
        batches.taking_part().assign(1)
        for variable, value in zip(untouched, values):
            variable.assign(value)
    del _datasets[model]


def _metric_variables(model: Any) -> list[Any]:
    return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


def _pool(variables: list[Any], scale: float) -> None:
    for variable in variables:
        value = tf.cast(tf.convert_to_tensor(variable), tf.float64) * scale
        pooled = ops.total(value, ops.all_ranks(), "an epoch's metrics")
        variable.assign(tf.cast(pooled, variable.dtype))
