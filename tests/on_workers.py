"""What tests have the workers of a served job do. It is on the path of every rank."""

import importlib
import os
import sys
import zlib

from matex_comm.runtime import world


def set_link(byte_seconds):
    world.current().byte_seconds = byte_seconds


def call(folder, module, function, *args):
    """Call a function of a test's own module."""
    sys.path.append(folder)
    return getattr(importlib.import_module(module), function)(*args)


def digest(tensor):
    return zlib.crc32(tensor.numpy().tobytes())


def differing(digests):
    """The numbers of the variables of which some worker's copy lacks this digest."""
    from matex_comm.tensorflow import private
    from matex_comm.tensorflow.served import copies

    def differs(number):
        handle = copies.wholes[number]
        dtype = private.describe_resource(handle)[1].dtype
        return digest(private.read_variable(handle, dtype)) != digests[number]

    mine = list(filter(differs, digests)) if world.current().rank else []
    return set().union(*world.current().allgather(mine, "a test"))


def holdings():
    """For each rank: how many graphs, copies and activations it holds, and its resident bytes."""
    from matex_comm.tensorflow.served import copies, sharded, worker

    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    tables = worker._graphs, copies.wholes, sharded._store.handles, worker._kept
    return world.current().allgather((sum(map(len, tables)), resident), "a test")


def variable_bytes(numbers):
    """For each worker: the bytes that it has of these variables, in whole copies and in shards."""
    from matex_comm.tensorflow import private
    from matex_comm.tensorflow.served import copies, sharded

    def size(handle):
        kind = private.describe_resource(handle)[1]
        return private.read_variable(handle, kind.dtype).numpy().nbytes

    store = sharded._store
    whole = sum(size(handle) for number, handle in copies.wholes.items() if number in numbers)
    cut = sum(size(handle) for (number, _), handle in store.handles.items() if number in numbers)
    cut += sum(old.numpy().nbytes for (n, _), old in store.step.before.items() if n in numbers)
    return world.current().allgather((whole, cut), "a test")[1:]


def shrink_costs(factor):
    """Plans that are made from now on take tensors for so many times as large as they are."""
    from matex_comm.tensorflow.partition.planning import costs
    from matex_comm.tensorflow.partition.rules import draws

    for module, name in (costs, "LARGE"), (costs, "LATENCY"), (draws, "_SHORTEST_RUN"):
        setattr(module, name, _usual.setdefault(name, getattr(module, name)) / factor)


_usual = {}
