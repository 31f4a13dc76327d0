"""A worker's life. It needs neither the script, its modules nor its files."""

import importlib
import os
import sys
import threading

from matex_comm.serving import orders

# What TensorFlow and the libraries under it read. A script may set these before it imports them.
_THEIRS = ("TF_", "XLA_", "CUDA_", "CUDNN_", "NVIDIA_", "NCCL_", "ONEDNN_", "DNNL_")
_at_start = dict(os.environ)
_not_importing = threading.Event()
_not_importing.set()


def serve() -> None:
    """Return when rank 0 has dismissed the workers."""
    while orders.obey():
        if not _not_importing.is_set():
            _import_tensorflow()


def announce_tensorflow() -> None:
    """On rank 0, as the script begins to import it. The workers do so at the same time."""
    with orders.turn() as turn:
        if turn:
            turn.beside((_expect_tensorflow, (changed_environment(),)), bool)


def await_tensorflow() -> None:
    """For a worker's other threads."""
    _not_importing.wait()


def changed_environment() -> dict[str, str | None]:
    """What the script has changed of the variables that bear on TensorFlow."""
    names = (name for name in {**_at_start, **os.environ} if name.startswith(_THEIRS))
    return {n: os.environ.get(n) for n in names if os.environ.get(n) != _at_start.get(n)}


def adopt_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _expect_tensorflow(changes: dict[str, str | None]) -> None:
    adopt_environment(changes)
    _not_importing.clear()


def _import_tensorflow() -> None:
    """It would import Keras, which is a third of its time and memory."""
    hidden = {"keras", "tf_keras"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
        _not_importing.set()
