"""Keeps the script's signal handlers out of the middle of an order.

Alone, a handler runs when TensorFlow's call returns. Here it runs when the order has ended.
"""

import _signal  # `signal` turns each number into an enum, which takes ten times as long
import contextlib
import sys
import threading
from collections.abc import Iterator

_NUMBERS = sorted(_signal.valid_signals())


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: dict[int, None] = {}

    def note(number: int, _: object) -> None:
        caught[number] = None

    handlers = {n: h for n, h in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS)) if callable(h)}
    try:
        for number in handlers:
            _signal.signal(number, note)
        yield
    finally:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is note:
                _signal.signal(number, handler)
        with contextlib.ExitStack() as stack:  # each runs, even if an earlier one raises
            for number in reversed(caught):
                stack.callback(handlers[number], number, sys._getframe())
