"""Prints what the busiest pretend host sends for each collective, as its own TCP sockets count."""

import collections
import contextlib
import json
import os
import socket
import stat
import struct

import numpy as np

from matex_comm import _core
from matex_comm.runtime import connection, launcher, world
from matex_comm.runtime.arrays import bytes_of

FLOAT, SCATTER, GATHER = _core.TYPES["float32"], 1, 2
# Where Linux's `struct tcp_info` has these.
DATA_SEGMENTS_OUT, BYTES_SENT, BYTES_RETRANSMITTED, RETRANSMISSIONS = 156, 200, 208, 100
link = connection.connect(launcher.detect())
RANK, SIZE, HOSTS = link.world.rank, link.world.size, link.world.hosts
gradient = np.ones(600_000, "f")


def sent():
    """Bytes and segments, since the start."""
    total = np.zeros(2)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)
            for count, form, first, again in [
                (0, "Q", BYTES_SENT, BYTES_RETRANSMITTED),
                (1, "I", DATA_SEGMENTS_OUT, RETRANSMISSIONS),
            ]:
                [[every], [repeated]] = (struct.unpack_from(form, info, n) for n in (first, again))
                total[count] += every - repeated
    return total


def busiest(work, repeats=1):
    work()  # which makes the connections
    _core.meet(0, 0, b"a test")
    before = sent()
    for _ in range(repeats):
        work()
    _core.meet(0, 0, b"a test")
    by_host = collections.defaultdict(float)
    for host, counts in zip(HOSTS, link.world.allgather(sent() - before, "a test")):
        by_host[host] += counts / repeats
    return np.max(list(by_host.values()), axis=0)


def gradient_sizes(work):
    return busiest(work)[0] / gradient.nbytes


def allreduce():
    _core.Allreduce(0, [gradient], FLOAT, 1).wait(True)


def scatter_and_gather():
    cuts, rows = [(1, len(gradient), 4)], gradient[world.rows_of(RANK, len(gradient), SIZE)]
    _core.Allreduce(1, [gradient], FLOAT, 1, SCATTER, cuts).wait(True)
    _core.Allreduce(2, [rows], FLOAT, 1, GATHER, cuts).wait(True)


def blocking_sum(length):
    return lambda: _core.total(bytes_of(np.ones(length, "f")), FLOAT, b"a test")


def segments_of_a_message(size):
    """A transport may answer each message with one of its own, as libfabric's TCP does."""
    data, peer = (
        bytearray(size),
        {0: SIZE - 1, SIZE - 1: 0}.get(RANK, connection.load_mpi().PROC_NULL),
    )
    return busiest(lambda: link.control.Sendrecv_replace(data, peer, source=peer), 300)[1]


counts = {
    "allreduce": gradient_sizes(allreduce),
    "scatter and gather": gradient_sizes(scatter_and_gather),
    "large sum": gradient_sizes(blocking_sum(len(gradient))),
    "large gather": gradient_sizes(
        lambda: _core.allgather(bytes_of(gradient[: len(gradient) // SIZE]), 0, b"a test")
    ),
    "messages of a small sum": busiest(blocking_sum(128), 30)[1] / segments_of_a_message(512),
}
_core.tune(1 << 20, 4, _core.TYPES["bfloat16"])
counts["compressed allreduce"] = gradient_sizes(allreduce)
link.close()
if RANK == 0:
    print(json.dumps(counts))
