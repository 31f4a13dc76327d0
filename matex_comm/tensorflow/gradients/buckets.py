"""Runs backprop, and sums the variables' gradients over the ranks as it goes.

In a graph the scheduler's plan becomes start and wait ops, once. Eagerly, TensorFlow's gradient
callback feeds the scheduler while backprop runs.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from matex_comm import _core, scheduler
from matex_comm.runtime import settings, world
from matex_comm.tensorflow import ops, private
from matex_comm.tensorflow.gradients import ordering
from matex_comm.tensorflow.private import Tensor

# For a set of variables: which variable each of backprop's variable reads completed, last time.
_arrivals: dict[Hashable, tuple[dict[int, int], list[scheduler.Bucket]]] = {}
_MOST_ARRIVALS = 64


def summed(
    compute: Callable[[], list[Any]], variables: dict[int, Any], scale: Tensor, overlap: bool = True
) -> list[Any]:
    """The gradients from `compute`. Those at the places of `variables` are scaled and summed, in
    that order, which all ranks must share."""
    overlap = overlap and settings.current().overlap
    if tf.executing_eagerly() and overlap and variables:
        gradients, sums = _overlap_eagerly(compute, variables, scale)
    else:
        begin = 0 if tf.executing_eagerly() else private.op_count()
        gradients = compute()
        sums = _sum({i: gradients[i] for i in variables}, scale, begin if overlap else None)
    for i in variables:
        if isinstance(slices := gradients[i], tf.IndexedSlices):
            values = slices.values * tf.cast(scale, slices.dtype)
            scaled = tf.IndexedSlices(values, slices.indices, slices.dense_shape)
            sums[i] = _joined(scaled, "a sparse gradient")
    return [sums.get(i, gradient) for i, gradient in enumerate(gradients)]


def _joined(gradient: Any, what: str) -> Any:
    """Slices are kept, as in the serial run: optimizers and clipping treat repeated rows apart."""
    everyone = ops.all_ranks()
    gathered = [ops.gather(part, everyone, what) for part in (gradient.values, gradient.indices)]
    return tf.IndexedSlices(*gathered, gradient.dense_shape)


def _plan(gradients: dict[int, Tensor], first_slot: int = 0) -> list[scheduler.Bucket]:
    described = [
        scheduler.Gradient(key, g.dtype, (g.shape.num_elements() or 0) * g.dtype.size)
        for key, g in gradients.items()
    ]
    buckets = scheduler.plan(described, world.current().fusion_bytes, _core.SLOTS // 2)
    return [scheduler.Bucket(first_slot + bucket.slot, bucket.keys) for bucket in buckets]


def _wait(buckets: list[scheduler.Bucket], gradients: dict[int, Tensor]) -> dict[int, Tensor]:
    sums: dict[int, Tensor] = {}
    for bucket in buckets:
        totals = ops.wait([gradients[key] for key in bucket.keys], bucket.slot, first=not sums)
        sums.update(zip(bucket.keys, totals))
    return sums


def _sum(
    gradients: dict[int, Any], scale: Tensor, backprop_begins: int | None, first_slot: int = 0
) -> dict[int, Tensor]:
    """Sum the dense gradients. `backprop_begins` counts the graph's ops before backprop's."""
    dense = {key: g for key, g in reversed(gradients.items()) if isinstance(g, tf.Tensor)}
    in_graph = not tf.executing_eagerly()
    if in_graph:
        dense = dict(sorted(dense.items(), key=lambda item: private.op_number(item[1].op)))
    backprop = private.graph().get_operations()[backprop_begins:] if in_graph else []
    buckets = _plan(dense, first_slot)
    after = [g.op for g in dense.values()] if in_graph and backprop_begins is None else []
    with tf.control_dependencies(after):
        starts = [ops.start([dense[key] for key in b.keys], b.slot, scale) for b in buckets]
    if in_graph and backprop_begins is not None:
        ordering.start_promptly(backprop, [dense[b.keys[-1]].op for b in buckets], starts)
    return _wait(buckets, dense)


def _overlap_eagerly(
    compute: Callable[[], list[Any]], variables: dict[int, Any], scale: Tensor
) -> tuple[list[Any], dict[int, Tensor]]:
    """Start buckets from inside backprop, trusting that it runs as it did the last time.

    A gradient that then proves not to be the final one is sent again, so a change costs time only.
    """
    signature = tuple((key, id(variable.handle)) for key, variable in variables.items())
    completes, buckets = _arrivals.get(signature, ({}, []))
    reads: list[int | None] = []
    early: dict[int, Tensor] = {}
    thread = threading.current_thread()
    dispatcher = scheduler.Dispatcher(
        buckets, lambda b: ops.start([early[key] for key in b.keys], b.slot, scale)
    )

    def callback(differentiate: Any, op_name: str, *rest: Any) -> Any:
        result = differentiate(op_name, *rest)
        if op_name == "ReadVariableOp" and threading.current_thread() is thread:
            gradient, key = tf.nest.flatten(result)[0], completes.get(len(reads))
            reads.append(private.serial_number(gradient))
            if (
                key in variables
                and isinstance(gradient, tf.Tensor)
                and gradient.dtype == variables[key].dtype
            ):
                early[key] = gradient
                dispatcher.arrived(key)
        return result

    private.set_gradient_callback(callback)
    try:
        gradients = compute()
    finally:
        private.set_gradient_callback(None)
    started = buckets[: dispatcher.started]
    sums = {
        key: total for key, total in _wait(started, early).items() if gradients[key] is early[key]
    }
    rest = {key: gradients[key] for key in variables if key not in sums}
    sums |= _sum(rest, scale, None, first_slot=len(started))

    dense = [key for key in variables if isinstance(gradients[key], tf.Tensor)]
    final = {private.serial_number(gradients[key]): key for key in dense}
    latest = {final[read]: place for place, read in enumerate(reads) if read in final}
    arrivals = dict(sorted((place, key) for key, place in latest.items()))
    if arrivals != completes:
        if len(_arrivals) >= _MOST_ARRIVALS:
            _arrivals.clear()
        _arrivals[signature] = arrivals, _plan({key: gradients[key] for key in arrivals.values()})
    return gradients, sums
