"""Where the running code stands: whether it may use the other ranks, and in what."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import private


class State(threading.local):
    solo = False  # this call must not communicate
    in_layer = False
    own_draws = False  # random ops must differ from the other ranks'
    stand_in: Any = None  # what runs the function that is being called
    forward_call: Any = None  # what that call has just left for its backward function


state = State()
_layers: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()  # by trace


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


def is_solo() -> bool:
    """In per-rank mode, only the main thread keeps step with the other ranks. In served mode,
    only TensorFlow's own threads stay out: a graph may need the very thread that called Python."""
    ranks = world.current()
    thread = threading.current_thread()
    is_native = type(thread).__name__ == "_DummyThread"
    in_step = not is_native if ranks.served else thread is threading.main_thread()
    return state.solo or not in_step or ranks.size == 1 or ranks.alone > 0


def can_communicate() -> bool:
    """Whether an op of ours may be added here."""
    return not (is_solo() or private.is_saving() or private.in_xla())


def can_divide() -> bool:
    """Whether there is one batch here, on which the ranks can share the work."""
    return (
        not world.current().local_batches
        and tf.compat.v1.executing_eagerly_outside_functions()
        and can_communicate()
    )


def run_solo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with setting(solo=True):
        return original(*args, **kwargs)


def trace_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Local batches put collectives into the script's own traces. A tf.function then keeps a
    second trace, without them."""
    key = original(*args, **kwargs)
    apart = is_solo() and world.current().local_batches
    return key._replace(context=(key.context, "solo")) if apart else key


def note_layer(layer: Any) -> None:
    """The graph being traced calls this layer."""
    _layers.setdefault(private.graph(), []).append(weakref.ref(layer))


def layers_of(trace: Any) -> list[Any]:
    """Weak references to the Keras layers that a graph calls."""
    return _layers.get(trace, []) if trace else []
