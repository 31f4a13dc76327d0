"""What a rank does on the signals that a launcher passes on to all ranks."""

import contextlib
import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from matex_comm import _core
from matex_comm.runtime import patching

_SHARED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PATIENCE = 2.0  # seconds: with no collective by then, nothing is training, and the handler runs


def set_up(is_worker: bool) -> None:
    """A worker ignores them, as it ends when the script does. A script gets back those that MPI's
    libraries have taken behind Python's back: UCX takes SIGHUP, and MPICH SIGUSR1."""
    for number in _SHARED:
        handler = signal.SIG_IGN if is_worker else signal.getsignal(number)
        with contextlib.suppress(ValueError, TypeError):  # not the main thread, or not Python's
            signal.signal(number, handler)


class Relay:
    """In per-rank mode, runs the script's handlers at the same point on every rank.

    A signal reaches the ranks at different steps, and a handler that saves or stops would put them
    out of step. So a rank puts its signal off, and the next collective raises it on all of them.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._handled: dict[int, float] = {}
        self._deadline, self._forced, self._pid = math.inf, 0, os.getpid()
        self._on = True
        patching.wrap(signal, "signal", self._set)
        patching.wrap(signal, "getsignal", lambda get, n: self._as_given(n, get(n)))
        if threading.current_thread() is threading.main_thread():
            for number in _SHARED:
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, handler)

    def switch_off(self) -> None:
        self._on = False

    def tick(self) -> None:
        if time.monotonic() > self._deadline:
            self._deadline = math.inf
            if number := _core.withdraw_signal():
                self._forced = number
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _as_given(self, number: int, handler: Any) -> Any:
        return self._handlers[number] if handler == self._relay else handler

    def _set(self, original: Any, number: int, handler: Any) -> Any:
        shared = number in _SHARED and callable(handler)
        previous = self._as_given(number, original(number, self._relay if shared else handler))
        self._handlers[number] = handler
        return previous

    def _relay(self, number: int, frame: FrameType | None) -> None:
        ours = self._on and os.getpid() == self._pid
        if not ours or number in (_core.take_agreed_signal(), self._forced):
            _core.withdraw_signal()
            self._forced, self._handled[number] = 0, time.monotonic()
            self._handlers[number](number, frame)
        elif time.monotonic() - self._handled.get(number, -math.inf) > _PATIENCE:
            # Any sooner, it is this rank's own copy of the signal that was just handled.
            _core.put_off_signal(number)
            self._deadline = time.monotonic() + _PATIENCE
