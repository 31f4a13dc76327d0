"""Finds out, by trial, how our collectives can run inside an XLA program, and on a GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import devices, nccl, private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.nccl import on_any_rank
from matex_comm.tensorflow.partition.accelerators import gpu_ops, programs

HOST, STAGED, NCCL = "the host's memory", "pinned buffers", "NCCL"
GPU = b"GPU"  # TensorFlow's type of device
_WHAT = "a trial of collectives inside XLA"
_TRIAL_ELEMENTS = 1 << 16


class _Found(NamedTuple):
    no_programs: str | None  # why collectives cannot run inside XLA
    has_nccl: bool = False
    has_gpu_op: bool = False


@functools.cache
def transport() -> str | None:
    """What a program's collectives go through, or None. All ranks call this together, and agree."""
    found, gpu = _trials(), devices.taken()
    if failure := found.no_programs:
        say = log.notice if gpu else log.info
        say(f"A compiled step runs as many XLA programs, with our collectives between: {failure}.")
        return None
    return NCCL if found.has_nccl else STAGED if gpu else HOST


def has_gpu_op() -> bool:
    """Whether NCCL can run the collectives of a graph that is not compiled. A collective."""
    is_eager = all(world.current().numbers(tf.executing_eagerly(), _WHAT))  # as a trial must be
    return is_eager and _trials().has_gpu_op


@functools.cache
def _trials() -> _Found:
    compile_whole = functools.partial(programs.compile_whole, on_gpu=bool(devices.taken()))
    in_a_program = functools.partial(_try_collectives, compile_whole)
    no_programs = on_any_rank(_register) or on_any_rank(in_a_program)
    gpus = world.current().allgather(devices.taken(), _WHAT)
    if not all(gpus) or len(set(gpus)) < len(gpus):  # NCCL refuses ranks that share a GPU
        return _Found(no_programs)
    if failure := nccl.start() or (not no_programs and on_any_rank(in_a_program)):
        _core.use_nccl(False)
        log.notice(f"NCCL is not used ({failure}), so collectives pass through the host's memory.")
        return _Found(no_programs)
    in_a_graph = functools.partial(_try_collectives, gpu_ops.keep_on_gpu)
    if failure := on_any_rank(_register_gpu_op) or on_any_rank(in_a_graph):
        log.notice(f"NCCL is not used ({failure}) for a step that XLA does not compile.")
    return _Found(no_programs, True, not failure)


def _register() -> None:
    for platform in [b"Host", b"CUDA"] if tf.config.get_visible_devices("GPU") else [b"Host"]:
        if platform == b"CUDA" and not devices.taken():
            raise OSError("the CUDA driver did not start")
        _core.register_with_xla(private.XLA_LIBRARY, programs.TARGET.encode(), platform)


@functools.cache
def _register_gpu_op() -> None:
    _core.register_gpu_op(private.FRAMEWORK_LIBRARY, gpu_ops.OP.encode(), GPU)


def _try_collectives(rewrite: Callable[[ir.Graph], None]) -> None:
    """Each kind of call, on uneven shares of whole numbers, whose sums are exact."""
    rank, size = world.current().rank, world.current().size
    numbers = np.arange(_TRIAL_ELEMENTS, dtype=np.float32) % 251
    total = size * numbers + size * (size - 1) // 2
    table = np.add.outer(np.arange(size + 1, dtype=np.float32), numbers[:1000])
    start, stop = rank + bool(rank), rank + 2

    graph = ir.Graph([ir.argument(name, tf.float32) for name in ("x", "rows")])
    b, (x, rows) = ir.Builder(graph), (arg.outputs[0] for arg in graph.args)
    token, span = b.order_token(), b.constant([start, stop, size + 1, size], tf.int64)
    # A halo without the outer columns, so that it is no single run of either tensor.
    box = b.constant([size, 0, 1, start, 0, start - 1, 1, stop - start + 2, 998], tf.int64)
    b.node("MatexStart", token, b.constant(1, tf.float64), [x], what=_WHAT)
    graph.outputs = [
        b("MatexSum", token, span, [x], what=_WHAT),
        b("MatexGather", token, span, rows, what=_WHAT),
        b("MatexMove", token, box, rows, what=_WHAT),
        b("MatexMove", token, box, rows, what=_WHAT, flag=1),
        b("MatexWait", token, token, [x], what=_WHAT),
    ]
    rewrite(graph)
    with private.record.stop_recording():
        given = [tf.constant(numbers + rank), tf.constant(table[start:stop])]
        results = writing.Registered(graph)(given)
    halo = np.pad(table, [(1, 1), (0, 0)])[start : stop + 2, 1:-1]
    if not all(map(np.array_equal, results, (total, table, halo, halo, total))):
        raise OSError("a trial gave a wrong sum")
