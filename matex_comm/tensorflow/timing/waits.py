"""How long each rank has waited for the others, which tells a slow rank from a slow link."""

import time
from collections import deque

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.serving import orders

_INTERVAL = 0.25
_readings: deque[tuple[float, list[int]]] = deque(maxlen=256)


def compare(what: str) -> None:
    """A collective, for the places in per-rank mode where the ranks meet now and then anyway."""
    waited = world.current().numbers(_core.statistics()["waited_ns"], what)
    _readings.append((time.monotonic(), waited))


def note() -> None:
    """In served mode, each order has told rank 0."""
    if orders.waited() and time.monotonic() - (_readings[-1][0] if _readings else 0) > _INTERVAL:
        _readings.append((time.monotonic(), orders.waited()))


def shares(since: float) -> list[float]:
    """For each rank, the share of the time that it has waited. Empty until that is known."""
    readings = [reading for reading in _readings if reading[0] >= since]
    if not readings or readings[-1][0] - readings[0][0] < (time.monotonic() - since) / 4:
        return []
    (begin, before), (end, after) = readings[0], readings[-1]
    return [min((b - a) / 1e9 / (end - begin), 1) for a, b in zip(before, after)]
