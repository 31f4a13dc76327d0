"""Trains on a mock of a GPU, by each way that collectives can take.

Usage: mock_gpu.py LIBRARY [FAULT | collectives]
"""

import ctypes
import dataclasses
import functools
import json
import re
import sys
import time
from unittest import mock

import in_place_checks
import mock_cudnn
import mock_nccl
import numpy as np
import tensorflow as tf
from harness import data, keras, layers, plans

import matex_comm
from matex_comm import _core
from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import devices, nccl, private, xla
from matex_comm.tensorflow.partition.accelerators import gpu_ops, programs

PATH, RANK = sys.argv[1], world.current().rank
library = ctypes.CDLL(PATH)
gpu = mock_nccl.Mock(library)
COMPILE = functools.partial(programs.compile_whole, on_gpu=True)


def set_up():
    real = ctypes.CDLL(private.XLA_LIBRARY)
    get = getattr(real, "XLA_FFI_GetApi", None) or real._ZN3xla3ffi12GetXlaFfiApiEv
    get.restype = ctypes.c_void_p
    ctypes.memmove(ctypes.addressof(ctypes.c_void_p.in_dll(library, "real")), get(), 11 * 8)
    tf.constant(0)  # TensorFlow chooses its devices
    private.XLA_LIBRARY = devices.CUDA_DRIVER = PATH
    xla._register, xla.GPU = functools.cache(xla._register), b"CPU"
    tf.config.get_visible_devices = lambda kind=None: ["a GPU"]


def train(compiled=True):
    keras.utils.set_random_seed(1)
    stack = [layers.Embedding(5, 4), layers.Flatten(), layers.Dense(6), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=compiled)
    model.fit(data(14, 3, classes=5), data(14, 2), batch_size=7, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def connect(bus=RANK, path=PATH, fault=None):
    """The transport of programs, and the notices."""
    notices, gpu.fault = [], fault
    ctypes.c_int.in_dll(library, "bus").value = bus
    devices._choice.address = "host", _core.use_cuda(PATH, 0)
    _core.use_nccl(False)
    xla.transport.cache_clear()
    xla._trials.cache_clear()
    nccl._library = lambda: path
    with mock.patch.object(log, "notice", notices.append):
        return {"transport": xla.transport(), "notices": notices}


def run(compiled=True, rewrite=None):
    gpu.calls.clear()
    with plans() as graphs:
        weights = train(compiled)
    return {
        "error": float(np.abs(weights - serial).max()),
        "identical": len(set(world.current().allgather(weights.tobytes(), "the test"))) == 1,
        "calls": dict(gpu.calls),
        "pinned": ctypes.c_long.in_dll(library, "pinned").value,
        "ops": sorted({node.op for graph in graphs for node in graph.walk()}),
        "failures": rewrite and in_place_checks.failures(rewrite),
        "staged moves": gpu.calls["cuMemcpyDtoHAsync"],
    }


def step_with_sums(count):
    layer, x = layers.Dense(4), tf.constant(data(8, 4))
    layer.build(x.shape)

    @tf.function(jit_compile=True)
    def step(x):
        for _ in range(count):
            x = layer(x)
            x -= tf.reduce_sum(x, 0)
        return tf.reduce_sum(x)

    step(x)
    return functools.partial(step, x)


def exchanges_in(step):
    before, sums = _core.statistics()["messages"], gpu.calls["ncclAllReduce"]
    step()
    return _core.statistics()["messages"] - before, gpu.calls["ncclAllReduce"] - sums


def error_of_a_table():
    """Many more rows than terms, as in an embedding's gradient under Adam."""
    layer, x, ids = layers.Dense(4), data(8, 4), np.int32([5, 900, 5, -1, 0, 5, 900, 7])
    terms, table = layer(x).numpy(), np.zeros((1000, 4), "float32")
    np.add.at(table, ids[ids >= 0], terms[ids >= 0])
    step = tf.function(
        lambda x, ids: tf.math.unsorted_segment_sum(layer(x), ids, 1000), jit_compile=True
    )
    with plans() as graphs:
        error = float(np.abs(step(tf.constant(x), tf.constant(ids)) - table).max())
    return error, any(node.op == "UnsortedSegmentMin" for node in graphs[0].walk())


def fail(fault):
    module, call = programs._module, programs._custom_call
    if fault == "moved":  # XLA is not told that the call works in place
        programs._module = lambda task: re.sub(r"output_operand_aliases = .*", "", module(task))
    connect()
    gpu.fault = fault
    if fault == "midway" and RANK:  # its program stops before the end
        programs._custom_call = lambda b, t, task: call(b, t, task) if task.pieces else [t]
    if fault == "full":  # the mock has 4 MiB to spare
        in_place_checks.failures(COMPILE, length=1 << 20)
    step_with_sums(1)
    if fault == "midway":
        _core.settle(True)
    if fault == "hang":
        impatient = dataclasses.replace(settings.current(), stall_warn=0, stall_abort=2)
        settings.current = lambda: impatient
    time.sleep(120)


if sys.argv[-1] == "collectives":
    set_up()
    outcome = connect()
    gpu.calls.clear()
    outcome["failures"] = [in_place_checks.failures(f) for f in (COMPILE, gpu_ops.keep_on_gpu)]
    outcome["staged"] = gpu.calls["cuMemcpyDtoHAsync"]
    sys.exit(None if RANK else print(json.dumps(outcome)))
if len(sys.argv) > 2:
    set_up()
    sys.exit(fail(sys.argv[2]))
with matex_comm.alone():
    serial = train()
set_up()
outcomes = {"own": connect() | run(rewrite=COMPILE)}
outcomes["exchanges"] = [exchanges_in(step_with_sums(count)) for count in (1, 6)]
outcomes["table"], outcomes["cudnn"] = error_of_a_table(), mock_cudnn.error_and_rows()
outcomes["not compiled"] = run(False, gpu_ops.keep_on_gpu)
outcomes["shared"] = connect(bus=0) | run(rewrite=COMPILE)
outcomes["missing"] = connect(path="no such library")
outcomes["connection"] = connect(fault="connection") | run()
with mock.patch.object(nccl, "_PATIENCE_SECONDS", 0):
    outcomes["silence"] = connect(fault="silence")
outcomes["wrong"] = connect(fault="wrong sums")
xla._register = lambda: _core.register_with_xla(_core.__file__, b"absent", b"Host")
outcomes["old"] = connect() | run()
if RANK == 0:
    print(json.dumps(outcomes))
