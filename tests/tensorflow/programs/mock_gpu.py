"""Trains on a mock of a GPU, by each way that collectives can take.

Usage: mock_gpu.py LIBRARY [FAULT]
"""

import ctypes
import functools
import json
import re
import sys
from unittest import mock

import numpy as np
import tensorflow as tf
from harness import data, keras, layers, plans
from mpi4py import MPI

import matex_comm
from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import devices, private, xla
from matex_comm.tensorflow.partition.emission import programs

PATH, RANK = sys.argv[1], world.current().rank
library, communicator = ctypes.CDLL(PATH), MPI.COMM_WORLD.Dup()
sums, error, FAULT = [], 0, sys.argv[-1]
Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def view(address, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


@Callback
def on_sum(address, count, kind):
    values = view(address, count, {7: "f4", 8: "f8"}[kind])
    communicator.Allreduce(MPI.IN_PLACE, values)
    values += error * RANK
    sums.append(count)
    return FAULT == "nccl"


@Callback
def on_broadcast(address, count, root):
    communicator.Bcast(view(address, count, "u1"), root)
    return 0


def set_up():
    for name, callback in {"on_sum": on_sum, "on_broadcast": on_broadcast}.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    real = ctypes.CDLL(private.XLA_LIBRARY)
    get = getattr(real, "XLA_FFI_GetApi", None) or real._ZN3xla3ffi12GetXlaFfiApiEv
    get.restype = ctypes.c_void_p
    ctypes.memmove(ctypes.addressof(ctypes.c_void_p.in_dll(library, "real")), get(), 11 * 8)
    tf.constant(0)  # TensorFlow chooses its devices
    private.XLA_LIBRARY, xla._register = PATH, functools.cache(xla._register)
    tf.config.get_visible_devices = lambda kind=None: ["a GPU"]


def train():
    keras.utils.set_random_seed(1)
    stack = [layers.Embedding(5, 4), layers.Flatten(), layers.Dense(6), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    model.fit(data(14, 3, classes=5), data(14, 2), batch_size=7, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def run(bus, nccl):
    notices, copied = [], ctypes.c_long.in_dll(library, "copied")
    ctypes.c_int.in_dll(library, "bus").value = bus
    devices._choice.address = "host", _core.use_cuda(PATH, 0)
    _core.give_nccl_up()
    xla.transport.cache_clear()
    with mock.patch.object(log, "notice", notices.append), plans() as graphs:
        with mock.patch.object(xla, "_nccl_library", lambda: nccl):
            transport = xla.transport()
        sums.clear()
        copied.value = 0
        weights = train()
    return {
        "transport": transport,
        "notices": notices,
        "error": float(np.abs(weights - serial).max()),
        "identical": len(set(world.current().allgather(weights.tobytes(), "the test"))) == 1,
        "sums": len(sums),
        "copied": copied.value,
        "pinned": ctypes.c_long.in_dll(library, "pinned").value,
        "ops": sorted({node.op for graph in graphs for node in graph.walk()}),
    }


if FAULT == "moved":  # XLA is not told that the call works in place
    module = programs._module
    programs._module = lambda *args: re.sub(r"output_operand_aliases = .*", "", module(*args))
elif FAULT != "nccl":
    with matex_comm.alone():
        serial = train()
set_up()
outcomes = {
    "own": run(RANK, PATH),
    "shared": run(0, PATH),
    "missing": run(RANK, "no such library"),
}
error = 1
outcomes["wrong"] = run(RANK, PATH)
xla._register = lambda: _core.register_with_xla(_core.__file__, b"absent", b"Host")
outcomes["old"] = run(RANK, PATH)
if RANK == 0:
    print(json.dumps(outcomes))
