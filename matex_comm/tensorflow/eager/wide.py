"""Gives a served script's large eager ops all the cores of its host, as they would have alone."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import context, devices, private
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.partition import rules

_LARGE, _HUGE = 1 << 16, 1 << 20  # elements of an input: for a heavy op, and for any other
_FREE = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "Shape", "Size", "Rank")
_OPAQUE = {dtype.as_datatype_enum for dtype in ir.OPAQUE}


def of_ops(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def fast_path(original: Any, eager: Any, op: str, *rest: Any) -> Any:
        least = _LARGE if op in rules.HEAVY else _HUGE
        for each in rest:
            if type(each) is private.EagerTensor and private.count_of(each) >= least:
                if _is_arithmetic(op) and _has_the_host():
                    return _widely(functools.partial(wrapper, original, eager), op, rest)
                break
        return wrapper(original, eager, op, *rest)

    return fast_path


def _widely(run: Callable[..., Any], op: str, rest: tuple[Any, ...]) -> Any:
    """The results return to the device that the script knows, with no copy."""

    def back(results: Any) -> Any:
        return (
            list(map(back, results))
            if isinstance(results, list)
            else run("Identity", None, results)
        )

    with contextlib.suppress(Exception):  # it would name our device, so the op runs once more
        with tf.device(devices.WIDE), context.setting(solo=True):  # forward mode calls functions
            results = run(op, *rest)
        return back(results)
    return run(op, *rest)


@functools.cache
def _is_arithmetic(op: str) -> bool:
    """It has no effect, and holds no function or handle."""
    if (known := private.op_definition(op)) is None or known.is_stateful or op.startswith(_FREE):
        return False
    has_function = any("func" in attr.type for attr in known.attr)
    types = {arg.type for arg in (*known.input_arg, *known.output_arg)}
    return not has_function and _OPAQUE.isdisjoint(types) and "PyFunc" not in op


def _has_the_host() -> bool:
    """Other threads, and Python that a graph calls, may run while the workers compute."""
    is_between_steps = threading.current_thread() is threading.main_thread() and not state.solo
    is_placed = private.device_scope() or private.is_asynchronous()
    return devices.wide_cores() > 0 and is_between_steps and not is_placed
