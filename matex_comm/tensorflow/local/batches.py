"""Finds how many rows a rank has fed to a step, by which its gradients are weighted."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import consistency, context, ops, private
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.private import Tensor

_eager_rows = 1
_traced_inputs: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def call_layer(
    keras: private.Keras, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Note the rows of an outermost call, and give its dropout this rank's own numbers."""
    global _eager_rows
    if any(isinstance(leaf, keras.KerasTensor) for leaf in tf.nest.flatten((args, kwargs))):
        return context.run_solo(original, layer, *args, **kwargs)
    if state.own_draws or context.is_solo() or keras.is_pretending():
        return original(layer, *args, **kwargs)
    leaves = tf.nest.flatten(args)
    arrays = (x for x in leaves if isinstance(x, tf.Tensor) or hasattr(x, "__array__"))
    batch: Any = next((x for x in arrays if tf.TensorShape(x.shape).rank), None)
    if tf.is_symbolic_tensor(batch):
        _traced_inputs[batch.graph] = batch.name
    elif batch is not None:
        _eager_rows = batch.shape[0]
    if (
        layer.built
        and layer.trainable_weights
        and tf.compat.v1.executing_eagerly_outside_functions()
    ):
        consistency.adopt(layer)
    with context.setting(own_draws=True):
        return original(layer, *args, **kwargs)


def require_collectives(variables: dict[int, Any]) -> None:
    if variables and private.in_xla():
        raise MatexError(
            "With local batches, gradients must be averaged, which XLA cannot compile. Remove "
            "jit_compile=True from the tf.function, or move it to model.compile."
        )


def weight(target: Any) -> Tensor:
    """This rank's share of the step's rows."""
    if tf.executing_eagerly():
        count = _eager_rows
    elif private.graph() in _traced_inputs:
        count = tf.shape(private.graph().get_tensor_by_name(_traced_inputs[private.graph()]))[0]
    else:
        count = _rows_fed(target)
    count = tf.cast(count, tf.float64)
    if tf.compat.v1.executing_eagerly_outside_functions():
        count *= taking_part()
    return count / ops.total(count, ops.all_ranks(), "the rows of a step")


@functools.cache
def taking_part() -> Any:
    """1, or 0 while this rank only keeps the others company."""
    with tf.init_scope():
        return private.ResourceVariable(1.0, dtype=tf.float64, trainable=False)


def _rows_fed(target: Any) -> Any:
    """Without Keras, the batch is the first thing fed to the loss that has rows."""
    needed = private.ancestors([tensor.op for tensor in tf.nest.flatten(target)])
    for op in sorted(needed, key=private.op_number):
        if op.type in ("Placeholder", "IteratorGetNext") and op.outputs[0].dtype not in ir.OPAQUE:
            shape = op.outputs[0].shape
            if shape.rank and (shape.rank > 1 or shape[0] is None):
                return tf.shape(op.outputs[0])[0]
    return 1
