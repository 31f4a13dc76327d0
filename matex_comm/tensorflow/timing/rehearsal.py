"""Runs the script's steps as rank 0 of one job after another, each of another size.

The graphs are the partitioner's own for that job, so whatever it chooses is what is timed.
"""

import ctypes
import gc
import os
import resource
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from matex_comm import _core
from matex_comm.forecast.costs import Cost, Kind, totals
from matex_comm.forecast.model import Cluster, Event, Rehearsal
from matex_comm.runtime import reports, world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow.calls import functions
from matex_comm.tensorflow.served import mirrors
from matex_comm.tensorflow.sessions import runs
from matex_comm.tensorflow.timing import moves, profile, steps

_WINDOW_SECONDS = 2.0  # after which fewer steps will do
_LONGEST_STEP = 3600.0
_FAULTS_A_SECOND, _FEW_FAULTS = 20_000, 1000  # page faults that cost a step a few percent
_EVENTS: dict[str, Any] = {"collective": "sum", "start": "start", "wait": "wait"}


def pretend(ranks: int, cluster: Cluster) -> None:
    """Make this process's job what `connection.connect` would have found."""
    job, hosts = world.current(), cluster.hosts(ranks)
    job.size, job.sharers = ranks, cluster.sharers(ranks)
    job.hosts = [f"host {rank * hosts // ranks}" for rank in range(ranks)]
    job.views = [job.views[0]._replace(host=host) for host in job.hosts]
    link, mebibyte = cluster.link, 1 << 20
    seconds = (link.allreduce(mebibyte, hosts) - link.allreduce(0, hosts)) / mebibyte
    job.byte_seconds = seconds * cluster.speed  # the planner weighs it against these cores


def rehearse(
    jobs: Sequence[tuple[int, Cluster]], count: int, done: Callable[[Rehearsal], None]
) -> steps.Watcher[None]:
    """`pretend` must have made the first job current. Each gets up to `count` timed steps.

    This ends early if the script goes on to train something else, which would not compare.
    """
    yield
    if world.current().local_batches:
        raise MatexError(
            "This script gives each rank a batch of its own, and a plan is for one batch that the "
            "ranks divide. To plan that, set MATEX_BATCH=global."
        )
    _core.record_events()
    done((yield from _measure(jobs[0][0], count)))
    first_steps = set(steps.current().trains)
    for ranks, cluster in jobs[1:]:
        pretend(ranks, cluster)
        _start_afresh()
        yield
        rehearsal = yield from _measure(ranks, count)
        if steps.current().anchor not in first_steps:
            return
        done(rehearsal)


def time_steps(count: int, done: Callable[[float], None]) -> steps.Watcher[None]:
    """In a real job, whose first steps fill its shared memory. All ranks end at the same step."""
    yield
    moments = yield from steps.window(lambda moments: len(moments) > 2 * count)
    done(_typical(moments[count:]))


def _typical(moments: list[float]) -> float:
    return statistics.median(end - begin for begin, end in pairwise(moments))


def _usual(moments: list[float]) -> list[float]:
    """The longest run of steps with no long one in it, such as one that ends an epoch."""
    runs, longest = [moments[:1]], 1.5 * _typical(moments)
    for begin, end in pairwise(moments):
        if end - begin > longest:
            runs.append([])
        runs[-1].append(end)
    return max(runs, key=len)


def _start_afresh() -> None:
    functions.forget_plans()
    runs.forget_plans()
    mirrors.forget_shards()
    watch = steps.current()
    watch.trains.clear()
    watch.splits.clear()
    watch.anchor = None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the last job's peak would pass for this one's


def _measure(ranks: int, count: int) -> steps.Watcher[Rehearsal]:
    before, line, memory = _core.statistics(), reports.script_line(), 0

    def is_enough(moments: list[float], fewest: int) -> bool:
        nonlocal memory
        memory = _resident_bytes()  # the allocator keeps its peak
        has_lasted = moments[-1] - moments[0] >= _WINDOW_SECONDS
        return len(moments) > count or (has_lasted and len(moments) > fewest)

    if count > 1:  # the profiler slows short steps
        moments = yield from _settled(lambda moments: is_enough(moments, 3), 2 * count)
    taken = yield from profile.take(lambda m: is_enough(m, 1), _LONGEST_STEP, _take_events, _usual)
    (collectives, moved), after = _take_events(), _core.statistics()
    moments = moments if count > 1 else taken.moments
    seconds = _typical(moments)

    first, last, profiled = taken.moments[0], taken.moments[-1], len(taken.moments) - 1
    scale = seconds * profiled / (last - first)
    events = [
        Event((at - first) * scale, "update" if kind is Kind.UPDATE else "loading", took * scale)
        for at, kind, took in taken.shared
    ]
    events += [
        Event((each["end"] / 1e9 - first) * scale, _EVENTS[name], each["size"], each["slot"])
        for each in collectives
        if (name := _core.EVENTS[each["event"]]) in _EVENTS and first <= each["end"] / 1e9 <= last
    ]
    events += [e._replace(at=(e.at - first) * scale) for e in moved if first <= e.at <= last]
    sums = totals(taken.costs(line), lambda cost: (cost.kind, cost.place))
    costs = [Cost(kind, place, each * scale) for (kind, place), each in sums.items() if each]
    divided, arithmetic = (after[n] - before[n] for n in ("divided_arithmetic", "arithmetic"))
    share = divided / arithmetic if arithmetic else 0
    events.sort(key=lambda event: event.at)
    return Rehearsal(ranks, seconds, profiled, events, costs, memory, share, steps.splits_text())


def _settled(is_enough: Callable[[list[float]], bool], most: int) -> steps.Watcher[list[float]]:
    """As `steps.window`, but without up to `most` first steps in which the heap still grows."""
    first = faults = 0

    def begin() -> None:
        nonlocal first, faults
        first, faults = 0, resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def has_enough(moments: list[float]) -> bool:
        nonlocal first, faults
        before, faults = faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        is_growing = faults - before > max(
            _FAULTS_A_SECOND * (moments[-1] - moments[-2]), _FEW_FAULTS
        )
        if is_growing and len(moments) <= most + 1:
            first = len(moments) - 1
        return is_enough(moments[first:])

    return (yield from steps.window(has_enough, begin))[first:]


def _take_events() -> tuple[list[dict[str, int]], list[Event]]:
    return _core.take_events(), moves.take()


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
