"""Keras's `fit`: the same end on all ranks, checks of the weights, and one progress bar."""

from typing import Any

import tensorflow as tf

from matex_comm.runtime import settings, world
from matex_comm.tensorflow import consistency, context


def after_batch(original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    original(callbacks, *args, **kwargs)
    if not world.current().local_batches:
        _share_stop(callbacks, "the end of a training step")


def after_epoch(original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    original(callbacks, *args, **kwargs)
    _share_stop(callbacks, "the end of an epoch")


def _share_stop(callbacks: Any, what: str) -> None:
    """Rank 0 decides: a callback that watches the clock would stop each rank at another step."""
    model = callbacks.model
    if model is not None and not context.is_solo():
        mine = bool(getattr(model, "stop_training", False))
        if bool(world.current().numbers(mine, what)[0]) != mine:
            model.stop_training = not mine


def then_check(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if tf.executing_eagerly() and not context.is_solo():
        consistency.check()


def watch_optimizer(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    is_local = world.current().local_batches and tf.compat.v1.executing_eagerly_outside_functions()
    if not context.is_solo() and (is_local or tf.executing_eagerly()):  # else the plan sees to it
        consistency.watch(optimizer.variables)
    return result


def print_once(original: Any, *args: Any, **kwargs: Any) -> None:
    """Progress bars stay single even after `rank()` has let this rank's own prints through."""
    ranks = world.current()
    if not ranks.rank or ranks.alone or settings.current().output != "rank0":
        original(*args, **kwargs)
