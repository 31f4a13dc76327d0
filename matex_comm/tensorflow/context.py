"""Where the running code stands: on whole batches, in a divided layer, or on its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import ops, private


class State(threading.local):
    solo = False  # this call must not communicate
    rows: Any = None  # set inside an eager layer that runs on this rank's rows
    in_layer = False
    own_draws = False  # random ops must differ from the other ranks'
    invented: Any = None  # while a dataset traces: the seeds that we gave to unseeded ops
    stand_in: Any = None  # the divided form of the function that is being called
    forward_call: Any = None  # what that call has just left for its backward function


state = State()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


def is_solo() -> bool:
    """Only the main thread keeps step with the other ranks."""
    ranks = world.current()
    in_main = threading.current_thread() is threading.main_thread()
    return state.solo or not in_main or ranks.size == 1 or ranks.alone > 0


def can_communicate() -> bool:
    """Whether an op of ours may be added here."""
    return not (is_solo() or state.rows or private.is_saving() or private.in_xla())


def can_divide() -> bool:
    """Whether the ranks hold the same values here, and can share the work on them."""
    return (
        not world.current().local_batches
        and tf.compat.v1.executing_eagerly_outside_functions()
        and can_communicate()
    )


def run_solo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with setting(solo=True):
        return original(*args, **kwargs)


def trace_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Local batches and divided iterators put collectives into the script's own traces. A
    tf.function then keeps a second trace, without them."""
    key = original(*args, **kwargs)
    apart = is_solo() and (world.current().local_batches or ops.any_traced())
    return key._replace(context=(key.context, "solo")) if apart else key
