"""Training steps without TensorFlow, for the programs that go wrong on purpose."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
import zlib

import numpy as np
import psutil

import matex_comm
from matex_comm import _core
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


def what_children_do():
    """The job's size as each kind of child sees it, and the status of each way for one to end."""
    seen = {}
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            seen[method] = pool.apply(matex_comm.size)
    command = [sys.executable, "-c", "import matex_comm; print(matex_comm.size())"]
    seen["subprocess"] = int(subprocess.check_output(command))
    for how in ("sys.exit", "os._exit", "exception", "SIGKILL", "SIGTERM"):
        if not (child := os.fork()):
            fail(how)
        seen[how] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return seen


def slow_step(rank, seconds):
    time.sleep(float(seconds) * (RANKS.rank == rank))
    return steps(3)


def known_work(seconds):
    with RANKS.patience():
        time.sleep(seconds * RANKS.rank)
    return steps(3)


def place():
    """This thread's cores, and the variables that size thread pools."""
    sizes = {n: v for n, v in os.environ.items() if n.startswith(("TF_NUM_", "OMP_NUM_"))}
    return sorted(os.sched_getaffinity(0)), sizes


def vital_signs(weights):
    """Of every rank. In a served job, the weights are those of which the workers have copies."""
    from matex_comm.tensorflow import private
    from matex_comm.tensorflow.served import copies

    if weights is None:
        handles = [each for each in copies.wholes.values() if each.dtype == "resource"]
        weights = [private.read_variable(h, private.describe_resource(h)[1].dtype) for h in handles]
    counts = _core.statistics()
    mine = {
        "resident": psutil.Process().memory_info().rss,
        "weights": [zlib.crc32(np.asarray(weight).tobytes()) for weight in weights],
        "share": counts["divided_arithmetic"] / max(counts["arithmetic"], 1),
    }
    return RANKS.allgather(mine, "a sample")
