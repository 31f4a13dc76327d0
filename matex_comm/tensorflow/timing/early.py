"""The early verdict: rank 0 watches the first steps, and speaks if the run gains little.

It decides alone, so that no rank can fall out of step over it, and then stops watching.
"""

import functools
import time
import timeit
import traceback
from collections import deque

import numpy as np

from matex_comm import _core
from matex_comm.forecast import verdict
from matex_comm.forecast.costs import Cost, Kind, Place
from matex_comm.runtime import log, reports, settings, world
from matex_comm.tensorflow.timing import profile, steps, waits

WATCH_SECONDS, PROFILE_SECONDS = 3.0, 0.5
_WATCH_STEPS, _LONGEST_WATCH = 4, 60.0
# A profile can cost a second. So a run that does a fair amount of arithmetic is watched for longer.
_FAIR_RATE, _FAIR_WATCH = 0.06, 7  # as a share of this rank's peak; times as long


def begin() -> None:
    job = world.current()
    if job.rank == 0 and job.size > 1 and settings.current().log != "error":
        steps.start(_harmless(_judge(job)))


def _harmless(watcher: steps.Watcher[None]) -> steps.Watcher[None]:
    try:
        yield from watcher
    except Exception:  # advice is never worth a job
        log.info(traceback.format_exc())


@functools.cache
def _peak(threads: int) -> float:
    """The multiply-adds a second of this rank's cores, on one large product."""
    left, right = np.ones((256 * threads, 384), "float32"), np.ones((384, 384), "float32")
    return left.size * len(right) / min(timeit.repeat(lambda: left @ right, number=1, repeat=5))


def _judge(job: world.World) -> steps.Watcher[None]:
    yield
    counts: deque[dict[str, float]] = deque(maxlen=1)

    def now() -> dict[str, float]:
        return {**_core.statistics(), "cpu": time.process_time()}

    def since(name: str) -> float:
        return now()[name] - counts[0][name]

    def rate(seconds: float) -> float:
        seconds = min(seconds, since("cpu")) if job.crowded else seconds  # others had the core
        return since("divided_arithmetic") / job.size / seconds / _peak(job.threads)

    def is_enough(moments: list[float]) -> bool:
        lasted = moments[-1] - moments[0]
        if lasted < WATCH_SECONDS or len(moments) <= _WATCH_STEPS:
            return False
        if lasted < _FAIR_WATCH * WATCH_SECONDS and rate(lasted) > _FAIR_RATE:
            return False
        # Where gradients are summed, the ranks compare their waits now and then.
        return not since("rounds") or bool(waits.shares(moments[0])) or lasted > _LONGEST_WATCH

    moments = yield from steps.window(is_enough, lambda: counts.append(now()))
    seconds, shares, line = (
        moments[-1] - moments[0],
        waits.shares(moments[0]),
        reports.script_line(),
    )
    step, divided = seconds / (len(moments) - 1), since("divided_arithmetic")
    if job.local_batches:
        costs = [Cost(Kind.DIVIDED, Place("", line), step)]
        if shares and verdict.is_poor(costs := verdict.with_waits(costs, shares, job, line), job):
            log.notice(verdict.notice(costs, job, step))
        return
    # At this rate of arithmetic enough of a step must be divided work, and no profile is needed.
    is_quick = rate(seconds) > verdict.POOR
    if is_quick or not (job.served or divided):  # it may be each rank's own work
        return
    if steps.current().input_is_divided:  # a rank that waits is then loading
        shares = []
    taken = yield from profile.take(
        lambda m: m[-1] - m[0] >= PROFILE_SECONDS,
        limit=5 + 5 * step,
        # A rare step, such as an epoch's last, would fill so short a profile.
        longest=2 * steps.longest(moments) + PROFILE_SECONDS / 4,
    )
    for located in (False, True):
        costs = taken.costs(line, located)
        costs = verdict.with_waits(costs, shares, job, line) if shares else costs
        if not verdict.is_poor(costs, job):
            return
    log.notice(verdict.notice(costs, job, step, steps.splits_text() if divided else ""))
