"""Keeps the ranks identical in per-rank mode: the same model, and the same weights."""

import itertools
import time
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import context, ops, private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.timing import waits

LONGEST_INTERVAL = 256  # steps between checks of the weights
# A large embedding takes far longer to check than a step takes, so such checks are spaced in time.
_MANY_ELEMENTS, _SHARE_OF_TIME = 1 << 23, 0.01
_serial = itertools.count()
# In the order of first sight, which is the same on all ranks; collection is not.
_watched: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_known: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by id
_interval = _next_check = 1
_affordable_at = 0.0


def variable_of(source: Any) -> Any:
    """TensorFlow's variable, if the source is one or is Keras's wrapping of one."""
    inner = private.backing_variable(source) if hasattr(source, "assign") else None
    return inner if isinstance(inner, tf.Variable) else None


def variables_among(sources: Iterable[Any]) -> list[Any]:
    return [variable for variable in map(variable_of, sources) if variable is not None]


def adopt(model: Any) -> None:
    """On a model's first call: check that all ranks built the same; share rank 0's weights."""
    if id(model) in _known:
        return
    _known[id(model)] = model
    facts: dict[str, Any] = {}
    for place, layer in enumerate(private.layers_in(model)):
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        facts[f"layer {place} of their model"] = f"{type(layer).__name__} {activation}".strip()
    for place, weight in enumerate(model.weights):
        kind = f"{tf.as_dtype(weight.dtype).name}{list(weight.shape)}"
        facts[f"weight {place} of their model"] = kind
    line = "the first call of a model"
    world.current().require_same(facts, line, "Every rank must build the same model.")
    start_alike(model.trainable_weights if world.current().local_batches else model.variables)


def adopt_all(models: Iterable[Any]) -> None:
    """Ranks may call them in different orders, but they built them in the same."""

    def age(model: Any) -> int:
        return min(map(private.age, variables_among(model.variables)), default=0)

    for model in sorted(models, key=age):
        adopt(model)


def start_alike(sources: Iterable[Any]) -> None:
    """Give the variables that are new to the periodic check rank 0's values."""
    if fresh := watch(sources):
        with tf.init_scope(), private.record.stop_recording():
            _put_right([variable for variable in fresh if variable.is_initialized()])


def watch(sources: Any) -> list[Any]:
    """Include these variables in the periodic check. Returns those that are new to it."""
    new = {id(v): v for v in variables_among(sources) if id(v) not in _known}
    fresh = sorted((v for v in new.values() if v.dtype not in ir.OPAQUE), key=private.age)
    for variable in fresh:
        _known[id(variable)] = _watched[next(_serial)] = variable
    return fresh


def trained(sources: Iterable[Any]) -> None:
    if tf.executing_eagerly():
        start_alike(sources)
        _check_if_due()
    elif tf.compat.v1.executing_eagerly_outside_functions():
        watch(sources)


def check() -> None:
    """Compare checksums of the weights, and put any difference right from rank 0."""
    global _interval, _next_check, _affordable_at
    mine, what, began = dict(_watched), "a check of the weights", time.monotonic()
    waits.compare(what)
    _next_check = _core.rounds() + _interval
    report_repairs()
    if not world.current().numbers(began >= _affordable_at, what)[0]:
        return
    if len(set(world.current().numbers(hash(tuple(mine)), what))) > 1:
        shared = set(mine).intersection(*world.current().allgather(list(mine), what))
        mine = {number: variable for number, variable in mine.items() if number in shared}
    with private.record.stop_recording():
        drifted = _put_right(list(mine.values()))
    if drifted:
        report_drift(drifted[0].name)
    _interval = 1 if drifted else min(2 * _interval, LONGEST_INTERVAL)
    _next_check, ended = _core.rounds() + _interval, time.monotonic()
    if not drifted and sum(v.shape.num_elements() or 0 for v in mine.values()) >= _MANY_ELEMENTS:
        _affordable_at = ended + (ended - began) / _SHARE_OF_TIME


def report_drift(name: str) -> None:
    log.notice(
        f"The ranks' copies of '{name}' had drifted apart, so all now have rank 0's. Likely "
        "causes: unlike CPUs, non-deterministic kernels, or the clock."
    )


def report_repairs() -> None:
    if _core.statistics()["repairs"]:
        log.notice(
            "The ranks came to hold different data, so all use rank 0's. Likely causes: unseeded "
            "random numbers, a directory listing, or the clock. If each rank is meant to have its "
            "own data, set MATEX_BATCH=local."
        )


def _put_right(variables: list[Any]) -> list[Any]:
    """Returns the variables that differed."""
    what = "a check of the weights"
    if not variables or ops.same([_raw(v) for v in variables], what):
        return []
    drifted = [v for v in variables if not ops.same([_raw(v)], what)]
    for variable in drifted:
        variable.assign(ops.rank_0s(_raw(variable), what))
    return drifted


def _raw(variable: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _check_if_due() -> None:
    if _core.rounds() >= _next_check and tf.executing_eagerly() and not context.is_solo():
        check()


def after_function(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _check_if_due()
    return result
