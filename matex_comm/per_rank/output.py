"""Output appears once: the other ranks' goes nowhere."""

import os
import sys
from pathlib import Path

_saved: dict[int, int] = {}


def mute(stderr: Path) -> None:
    """Redirect descriptors, which also reaches native code and child processes."""
    _flush()
    for descriptor, path in ((1, Path(os.devnull)), (2, stderr)):
        _saved[descriptor] = os.dup(descriptor)
        sink = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.dup2(sink, descriptor)
        os.close(sink)


def unmute() -> None:
    _flush()
    while _saved:
        descriptor, original = _saved.popitem()
        os.dup2(original, descriptor)
        os.close(original)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
