"""Finds out, by trial, whether and how our collectives can run inside an XLA program."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import devices, private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.partition.emission import programs

HOST, STAGED, NCCL = "the host's memory", "pinned buffers", "NCCL"
_WHAT = "a trial of collectives inside XLA"
_TRIAL_ELEMENTS = 1 << 16


@functools.cache
def transport() -> str | None:
    """What the collectives go through, or None. All ranks call this together, and agree."""
    gpu = devices.taken()
    if failure := _on_any_rank(_register) or _on_any_rank(_try_collectives):
        say = log.notice if gpu else log.info
        say(f"A compiled step runs as many XLA programs, with our collectives between: {failure}.")
        return None
    gpus = world.current().allgather(gpu, _WHAT)
    if not all(gpus) or len(set(gpus)) < len(gpus):  # NCCL refuses ranks that share a GPU
        return STAGED if gpu else HOST
    if failure := _start_nccl() or _on_any_rank(_try_collectives):
        _core.give_nccl_up()
        log.notice(f"NCCL is not used ({failure}), so collectives pass through the host's memory.")
        return STAGED
    return NCCL


def _on_any_rank(attempt: Callable[[], object]) -> str | None:
    """The first failure."""
    try:
        attempt()
        failure = None
    except (OSError, tf.errors.OpError) as error:
        failure = str(error).strip().splitlines()[0]
    return next(filter(None, world.current().allgather(failure, _WHAT)), None)


def _register() -> None:
    for platform in [b"Host", b"CUDA"] if tf.config.get_visible_devices("GPU") else [b"Host"]:
        if platform == b"CUDA" and not devices.taken():
            raise OSError("the CUDA driver did not start")
        _core.register_with_xla(private.XLA_LIBRARY, programs.TARGET.encode(), platform)


def _start_nccl() -> str | None:
    identities: list[bytes] = []
    if failure := _on_any_rank(lambda: identities.append(_core.load_nccl(_nccl_library()))):
        return failure
    identity = world.current().broadcast(identities[0], _WHAT)
    return _on_any_rank(lambda: _core.start_nccl(identity))


def _nccl_library() -> str:
    """The one that `tensorflow[and-cuda]` installs, or else the system's."""
    name, package = "libnccl.so.2", importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations or []) if package else []
    paths = (Path(folder, "nccl", "lib", name) for folder in folders)
    return next((str(path) for path in paths if path.exists()), name)


def _try_collectives() -> None:
    """Each kind of call, on uneven shares of whole numbers, whose sums are exact."""
    ranks = world.current()
    graph = ir.Graph([ir.argument(name, tf.float32) for name in ("x", "rows")])
    b, (x, rows) = ir.Builder(graph), (arg.outputs[0] for arg in graph.args)
    start, stop = ranks.rank + bool(ranks.rank), ranks.rank + 2
    token, span = b.order_token(), b.constant([start, stop, ranks.size + 1, ranks.size], tf.int64)
    b.node("MatexStart", token, b.constant(1, tf.float64), [x], what=_WHAT)
    graph.outputs = [
        b("MatexSum", token, span, [x], what=_WHAT),
        b("MatexGather", token, span, rows, what=_WHAT),
        b("MatexWait", token, token, [x], what=_WHAT),
    ]
    programs.compile_whole(graph)
    numbers = np.arange(_TRIAL_ELEMENTS, dtype=np.float32) % 251
    table = np.add.outer(np.arange(ranks.size + 1, dtype=np.float32), numbers[:1000])
    total = ranks.size * numbers + ranks.size * (ranks.size - 1) // 2
    with private.record.stop_recording():
        given = [tf.constant(numbers + ranks.rank), tf.constant(table[start:stop])]
        results = writing.Registered(graph)(given)
    if not all(map(np.array_equal, results, (total, table, total))):
        raise OSError("a trial gave a wrong sum")
