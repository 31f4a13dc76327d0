"""Arrays of which each rank holds some rows, and which any rank can read whole by itself.

A read is no collective, so a script may make one on a single rank or in a thread. The other ranks
answer from their watchdogs, or at once if they are reading too.
"""

import itertools
import math
import threading
import time
from typing import Any

import numpy as np

from matex_comm.runtime import settings, world
from matex_comm.runtime.errors import MatexError

_ASK, _TAGS = 0, 32000  # MPI promises tags up to 32767
_PAUSE, _LONGEST_CHORE = 5e-5, 0.5


def rows_of(rank: int, total: int) -> slice:
    """Shared out as a span's are."""
    each, spare = divmod(total, world.current().size)
    return slice(*(each * r + min(r, spare) for r in (rank, rank + 1)))


class Store:
    """All ranks publish the same versions under the same keys, and none runs two ahead."""

    def __init__(self, link: Any) -> None:
        self._link, self._tags, self._lock = link, itertools.count(), threading.RLock()
        self._published: dict[int, dict[int, np.ndarray]] = {}
        self._asked: list[tuple[int, int, int, int]] = []  # by whom, a tag, the key and the version
        self._sends: list[Any] = []
        self._abandoned: list[Any] = []  # MPI may still write to these

    @property
    def is_in_use(self) -> bool:
        return bool(self._published)

    def publish(self, key: int, version: int, rows: np.ndarray) -> None:
        """The version before stays, for a rank that has yet to finish this one."""
        versions = {**self._published.get(key, {}), version: rows}
        self._published[key] = dict(sorted(versions.items())[-2:])

    def keep(self, keys: list[int]) -> None:
        """Forget what no rank can ask for any more. A collective."""
        wanted = set().union(*world.current().allgather(keys, "a count of the shards"))
        self._published = {key: self._published[key] for key in wanted & self._published.keys()}

    def own(self, key: int, version: int) -> np.ndarray:
        return self._published[key][version]

    def read(self, key: int, version: int, total: int) -> np.ndarray:
        job, mine = world.current(), self.own(key, version)
        whole, tag = np.empty((total, *mine.shape[1:]), mine.dtype), 1 + next(self._tags) % _TAGS
        whole[rows_of(job.rank, total)] = mine
        deadline, awaited = time.monotonic() + (settings.current().stall_abort or math.inf), {}
        try:
            for rank in (*range(job.rank + 1, job.size), *range(job.rank)):
                awaited[rank] = self._link.Irecv(_bytes(whole[rows_of(rank, total)]), rank, tag)
                with self._lock:
                    self._sends.append(self._link.isend((job.rank, tag, key, version), rank, _ASK))
            while (self._answer() or awaited) and time.monotonic() < deadline:
                awaited = {rank: request for rank, request in awaited.items() if not request.Test()}
                time.sleep(_PAUSE)
        finally:
            self._abandoned += awaited.values()
        if awaited:
            raise MatexError(
                f"The script reads a variable of which {job.name(min(awaited))} holds some rows, "
                "and that rank has not sent them within MATEX_STALL_ABORT. Check its host."
            )
        return whole

    def serve(self) -> None:
        """A chore for the watchdog."""
        deadline = time.monotonic() + _LONGEST_CHORE
        while self.is_in_use and self._answer() and time.monotonic() < deadline:
            time.sleep(_PAUSE)

    def _answer(self) -> bool:
        """Whether anything is still on its way out."""
        with self._lock:
            while message := self._link.improbe(tag=_ASK):
                self._asked.append(message.recv())
            asked, self._asked = self._asked, []
            for rank, tag, key, version in asked:
                if (rows := self._published.get(key, {}).get(version)) is None:
                    self._asked.append((rank, tag, key, version))
                else:
                    self._sends.append(self._link.Isend(_bytes(rows), rank, tag))
            self._sends = [request for request in self._sends if not request.Test()]
            return bool(self._sends)


def _bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1).view(np.uint8)
