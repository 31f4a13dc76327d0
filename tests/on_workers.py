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
    from matex_comm.tensorflow.served import copies, worker

    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    tables = worker._graphs, copies.wholes, copies._shards, worker._kept
    return world.current().allgather((sum(map(len, tables)), resident), "a test")
