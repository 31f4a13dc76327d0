"""Time our allreduce against the MPI library's own, on the ranks that it is launched with.

    mpirun -n 4 matex bench --json bench.json

Contenders take turns, and a time is the slowest rank's. The table has medians, and the spread is
half the range between the quartiles.
"""

import argparse
import contextlib
import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from matex_comm import startup
from matex_comm.runtime import connection, world
from matex_comm.runtime.arrays import Reduction
from matex_comm.runtime.errors import MatexError

Contenders = dict[str, Callable[[], object]]
_ROUND_SECONDS = 0.02
_COPIES = 5  # of a tensor on each rank: the input, the output, MPI's own, and our two buffers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--largest", type=int, default=256, help="in MiB (default: 256)")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each (default: 7)")
    parser.add_argument("--json", metavar="FILE", help="also write the times here")


def main(args: argparse.Namespace) -> int:
    startup.engage(per_rank=True)
    if world.current().size == 1:
        raise MatexError("There is only one rank. Run it as `mpirun -n 2 matex bench`.")
    if args.largest < 1 or args.rounds < 2:
        raise MatexError("--largest must be at least 1, and --rounds at least 2.")
    sizes = [4**power for power in range(1, 20) if 4**power <= args.largest << 20]
    _require_memory(args.largest, sizes[-1])
    results: dict[str, Any] = {}
    if speaks := world.current().rank == 0:
        print(f"{world.current().size} ranks, {connection.library_name()}. Times in microseconds.")
    for size in sizes:
        results[f"allreduce of {size} B"] = _compare(one_tensor(size), args.rounds)
    results["500 tensors of 1 KiB"] = _compare(many_tensors(), args.rounds)
    results["pack and unpack"] = _compare(packing(min(args.largest, 64) << 20), args.rounds)
    hidden = _share_hidden(min(args.largest, 16) << 20, args.rounds)
    if not speaks:
        return 0
    for name, times in results.items():
        reference = statistics.median(next(iter(times.values())))
        print(f"{name:<26}", "  ".join(_cell(who, own, reference) for who, own in times.items()))
    print(f"Communication hidden behind an equal time away from MPI: {hidden:.0%}")
    if args.json:
        Path(args.json).write_text(json.dumps(results | {"share hidden": hidden}, indent=1))
    return 0


def _require_memory(largest: int, size: int) -> None:
    """Refuse on all ranks together, before any has allocated a thing."""
    ranks = world.current()
    neighbours = ranks.hosts.count(ranks.hosts[ranks.rank])
    rooms = ranks.numbers(_memory_for_each(neighbours), "the free memory")
    if _COPIES * size > (room := min(rooms)):
        raise MatexError(
            f"--largest {largest} needs {_COPIES * size >> 20} MiB on each rank, but "
            f"{ranks.name(rooms.index(room))} has {room >> 20} MiB. Pass --largest "
            f"{room // _COPIES >> 20} or less."
        )


def _memory_for_each(ranks: int) -> int:
    """The least of what the host has free, what the job's cgroups allow, and `ulimit -v`."""
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        free.append(
            int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
        )
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path("/sys/fs/cgroup", controllers, name.lstrip("/"))
            for folder in (group, *group.parents):
                for limit in ("memory.max", "memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        free.append(int((folder / limit).read_text()))
    own, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(min(free) // ranks, own) if own > 0 else min(free) // ranks


def _cell(name: str, seconds: list[float], reference: float) -> str:
    low, middle, high = statistics.quantiles(seconds, n=4)
    return (
        f"{name} {1e6 * middle:9.1f} ±{(high - low) / 2 / middle:3.0%} ({reference / middle:4.1f}x)"
    )


def one_tensor(size: int) -> Contenders:
    comm = connection.load_mpi().COMM_WORLD
    x, out = np.ones(size // 4, "f"), np.empty(size // 4, "f")
    return {
        "MPI": lambda: comm.Allreduce(x, out),
        "ours": lambda: Reduction([x]).wait(),
        "ours, copied out": lambda: Reduction([x]).wait([out]),
    }


def many_tensors() -> Contenders:
    comm = connection.load_mpi().COMM_WORLD
    xs, outs = ([np.ones(256, "f") for _ in range(500)] for _ in range(2))
    return {
        "MPI, one each": lambda: [comm.Allreduce(x, out) for x, out in zip(xs, outs)],
        "ours, one each": lambda: [Reduction([x]).wait([out]) for x, out in zip(xs, outs)],
        "ours, fused": lambda: Reduction(xs).wait(outs),
    }


def packing(size: int) -> Contenders:
    """Packing is one pass with the sum, so the whole trip is set against a copy in and one out."""
    x, middle, out = (np.ones(size // 4, "f") for _ in range(3))
    xs, outs = np.split(x, 64), np.split(out, 64)

    def copy_twice() -> None:
        np.copyto(middle, x)
        np.copyto(out, middle)

    return {"memcpy twice": copy_twice, "pack, sum, unpack": lambda: Reduction(xs).wait(outs)}


def _share_hidden(size: int, rounds: int) -> float:
    x = np.ones(size // 4, "f")
    alone = statistics.median(_compare({"": lambda: Reduction([x]).wait()}, rounds)[""])

    def overlapped() -> None:
        reduction = Reduction([x])
        time.sleep(alone)
        reduction.wait()

    times = _compare({"both": overlapped, "away": lambda: time.sleep(alone)}, rounds)
    return max(
        0.0, 1 - (statistics.median(times["both"]) - statistics.median(times["away"])) / alone
    )


def _compare(contenders: Contenders, rounds: int) -> dict[str, list[float]]:
    repeats = {}
    for name, function in contenders.items():
        function()
        repeats[name] = max(1, int(_ROUND_SECONDS / _time(function, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            times[name].append(_time(function, repeats[name]))
    return times


def _time(function: Callable[[], object], repeats: int) -> float:
    world.current().numbers(0, "a benchmark")
    begin = time.perf_counter_ns()
    for _ in range(repeats):
        function()
    return (
        max(world.current().numbers(time.perf_counter_ns() - begin, "a benchmark")) / 1e9 / repeats
    )
