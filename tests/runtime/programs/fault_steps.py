"""Training steps without TensorFlow, for the programs that go wrong on purpose."""

import ctypes
import os
import resource
import signal
import sys
import time

import numpy as np
import psutil

from matex_comm.runtime import world
from matex_comm.runtime.arrays import Reduction

RANKS = world.current()


def step(number=0, size=1000, dtype="float64"):
    """One allreduce, whose every element is checked. Returns the sum's first element."""
    ramp = np.arange(size, dtype=dtype)
    (total,) = Reduction([ramp + number * (RANKS.rank + 1)]).wait()
    if not np.array_equal(total, RANKS.size * ramp + number * sum(range(RANKS.size + 1))):
        print(f"WRONG SUM at step {number}", file=sys.stderr, flush=True)
        raise ArithmeticError("WRONG SUM")
    return int(total[0])


def steps(count, pause=0.0):
    total = 0
    for number in range(count):
        total += step(number)
        time.sleep(pause)
    return total


def fail(how):
    if how == "exception":
        raise ValueError("a bad batch")
    elif how == "sys.exit":
        sys.exit(3)
    elif how == "os._exit":
        os._exit(3)
    elif how == "segfault":
        ctypes.string_at(0)
    elif how == "memory":
        large = np.empty(1 << 28, "f")
        limit = psutil.Process().memory_info().vms + (1 << 28)
        resource.setrlimit(resource.RLIMIT_AS, [limit, limit])
        Reduction([large], slot=1).wait()
    elif how == "stuck":
        time.sleep(600)  # stuck here
    else:
        os.kill(os.getpid(), signal.Signals[how])


def fail_in_a_step(how, rank):
    steps(3)
    bucket = Reduction([np.ones(1 << 18)])
    if RANKS.rank == int(rank):
        fail(how)
    bucket.wait()
    steps(3)


def slow_step(rank, seconds):
    time.sleep(float(seconds) * (RANKS.rank == rank))
    return steps(3)


def known_work(seconds):
    with RANKS.patience():
        time.sleep(seconds * RANKS.rank)
    return steps(3)
