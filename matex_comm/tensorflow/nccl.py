"""Starts NCCL on all ranks, or on none."""

import importlib.util
import threading
import time
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import devices

_WHAT = "the start of NCCL"
_PATIENCE_SECONDS, _ABORT_SECONDS = 120, 10


def on_any_rank(attempt: Callable[[], object]) -> str | None:
    """The first failure."""
    try:
        attempt()
        failure = None
    except (OSError, tf.errors.OpError) as error:
        failure = str(error).strip().splitlines()[0]
    return next(filter(None, world.current().allgather(failure, "a trial on the GPUs")), None)


def start() -> str | None:
    """A collective. Returns why NCCL cannot be used.

    NCCL connects the ranks only in its first collective, where one may fail while the others wait
    for it. So we probe with a communicator that does not block, and so can be aborted. Such a one
    starts a thread for each call, so training gets a second one.
    """
    if failure := on_any_rank(lambda: _core.load_nccl(_library(), devices.CUDA_DRIVER)):
        return failure
    failure = _join(blocking=False) or _outcome(_core.probe_nccl(), "its first collective")
    ending = threading.Thread(target=_core.abort_nccl, name="matex-nccl", daemon=True)
    ending.start()
    ending.join(_ABORT_SECONDS)
    failure = failure or _join(blocking=True)
    _core.use_nccl(not failure)
    return failure


def _library() -> str:
    """The one that `tensorflow[and-cuda]` installs, or else the system's."""
    name, package = "libnccl.so.2", importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations or []) if package else []
    paths = (Path(folder, "nccl", "lib", name) for folder in folders)
    return next((str(path) for path in paths if path.exists()), name)


def _join(blocking: bool) -> str | None:
    ranks, made = world.current(), list[bytes]()
    if failure := on_any_rank(lambda: made.append(b"" if ranks.rank else _core.nccl_identity())):
        return failure
    return _outcome(_core.start_nccl(ranks.broadcast(made[0], _WHAT), blocking), "its start")


def _outcome(state: int, what: str) -> str | None:
    """Wait until all ranks have finished, or any has failed."""
    ranks, deadline = world.current(), time.monotonic() + _PATIENCE_SECONDS
    while True:
        if state == _core.IN_PROGRESS:
            state = _core.poll_nccl()
        is_late = state == _core.IN_PROGRESS and time.monotonic() > deadline
        states = ranks.numbers(-1 if is_late else state, _WHAT)
        for rank, theirs in enumerate(states):
            if theirs not in (0, _core.IN_PROGRESS):
                how = f"gave error {theirs}" if theirs > 0 else f"took over {_PATIENCE_SECONDS} s"
                return f"{what} {how} on {ranks.name(rank)}"
        if not any(states):
            return None
        time.sleep(0.01)
