"""Hooks TensorFlow's gradients. On local batches, the script sees their mean over the ranks."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import consistency, context, ops, private
from matex_comm.tensorflow.gradients import buckets
from matex_comm.tensorflow.local import batches

_inside = False  # a gradient that is part of another's computation leaves the mean to that one


def gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    return _differentiate(lambda s: original(tape, target, s, *args, **kwargs), target, sources)


def jacobian(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    return _differentiate(
        lambda s: original(tape, target, s, *args, **kwargs), target, sources, overlap=False
    )


def graph_gradients(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    sources = list(xs) if isinstance(xs, list | tuple) else [xs]
    return _differentiate(lambda s: original(ys, s, *args, **kwargs), ys, sources)


def _differentiate(
    compute: Callable[[Any], Any], target: Any, sources: Any, overlap: bool = True
) -> Any:
    if context.is_solo() or _inside:
        return compute(sources)
    flat = tf.nest.flatten(sources)
    if not world.current().local_batches:
        gradients = compute(sources)
        if tf.executing_eagerly():
            consistency.trained(flat)
        return gradients
    # In the order of their creation, as the ranks may list them in different orders.
    found = {i: variable for i, s in enumerate(flat) if (variable := _variable(s)) is not None}
    variables = dict(sorted(found.items(), key=lambda item: private.age(item[1])))
    batches.require_collectives(variables)
    if not (variables and context.can_communicate()):
        return compute(sources)

    def as_part() -> list[Any]:
        global _inside
        _inside = True
        try:
            return compute(flat)
        finally:
            _inside = False

    ops.begin_sequence()
    means = buckets.summed(as_part, variables, batches.weight(target), overlap)
    consistency.trained(flat)
    return tf.nest.pack_sequence_as(sources, means)


def _variable(source: Any) -> Any:
    in_tf1 = tf.is_symbolic_tensor(source) and source.op.type in ("VariableV2", "VarHandleOp")
    return source if in_tf1 else consistency.variable_of(source)
