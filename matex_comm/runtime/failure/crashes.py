"""Puts off a rank's crash, since the launcher kills all the others as soon as one has died."""

import ctypes
import os
import signal
from collections.abc import Callable
from typing import Any

from matex_comm.runtime import patching

_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_handlers: list[Any] = []  # C holds no reference


def hold(wait: Callable[[], object]) -> None:
    """Call `wait` before this process dies of a fault, or of a signal that it sends to itself."""
    libc, pid = ctypes.CDLL(None), os.getpid()
    stops = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]

    def crash(number: int) -> None:
        for each in _FATAL:
            libc.signal(each, None)
        try:
            if os.getpid() == pid:
                wait()
        finally:
            libc["raise"](number)

    def raise_signal(original: Any, number: int) -> None:
        return kill(lambda _, number: original(number), pid, number)

    def kill(original: Any, target: int, number: int) -> None:
        own = target == pid and number in stops and os.getpid() == pid
        if own and signal.getsignal(number) == signal.SIG_DFL:
            wait()
        return original(target, number)

    _handlers.append(ctypes.CFUNCTYPE(None, ctypes.c_int)(crash))
    for number in _FATAL:
        libc.signal(number, _handlers[-1])
    patching.wrap(os, "kill", kill)
    patching.wrap(signal, "raise_signal", raise_signal)
