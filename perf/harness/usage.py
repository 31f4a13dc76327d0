"""What a job's processes use, read from outside: a served job's workers run no script to ask."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """Of a rank and its children. Memory is in bytes."""

    cpu_seconds: float
    pss: int  # A page that several processes share counts once in their sum.
    rss: int  # This and the peak are the rank's own.
    peak_rss: int


def find_ranks(launchers: Iterable[int]) -> list[psutil.Process]:
    """The eldest process with each value of PERF_RANK."""
    found: dict[int, psutil.Process] = {}
    for pid in launchers:
        for process in psutil.Process(pid).children(recursive=True):  # parents come first
            with suppress(psutil.NoSuchProcess, KeyError):
                found.setdefault(int(process.environ()["PERF_RANK"]), process)
    return [found[rank] for rank in sorted(found)]


def of_family(rank: psutil.Process) -> Usage:
    family = [rank, *rank.children(recursive=True)]
    status = Path(f"/proc/{rank.pid}/status").read_text()
    return Usage(
        sum(_cpu_seconds(process.pid) for process in family),
        sum(process.memory_full_info().pss for process in family),
        rank.memory_info().rss,
        int(status.split("VmHWM:")[1].split()[0]) << 10,
    )


def _cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) names. /proc counts only in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)
