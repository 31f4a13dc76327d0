"""Chooses the one rank that carries out a save, without a collective.

Any ranks may call a save, so none can wait for all. Each claims it from rank 0 instead. Calls are
the same save if they name the same file, on the same disk, from the same lines, between the same
two collectives. Rank 0 carries out every save that it calls. Another rank does so only on a disk
that rank 0 lacks, inside `alone()`, or once rank 0 has gone past that save: it has named another
file there, or has come to its next collective.
"""

import collections
import contextlib
import itertools
import os
import sys
import tempfile
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from matex_comm import _core
from matex_comm.runtime import settings, world

Disk = tuple[str, int] | None  # a host and a device; None for any that rank 0 sees
_TO_ARBITER, _TAGS = 0, 32_000
_BRIEF_PAUSE, _IDLE_PAUSE, _IDLE_AFTER = 0.002, 0.1, 5.0  # seconds
_REMEMBERED = 4096  # saves; a rank is never more than one collective behind


class Call(NamedTuple):
    progress: int  # -1 for a call that is one rank's own
    lines: int  # a checksum of the call stack
    repeat: int


class Save(NamedTuple):
    disk: Disk
    path: str
    call: Call


class Done(NamedTuple):
    succeeded: bool
    result: Any = None


class Claims:
    """One for each rank, on a communicator that has no other use."""

    def __init__(self, communicator: Any, scratch: Path) -> None:
        self.scratch = scratch  # for what a rank has to write, and nobody will read
        self._communicator, self._world = communicator, world.current()
        self._arbiter = _Arbiter(communicator) if self._world.rank == 0 else None
        self._tags = itertools.cycle(range(1, _TAGS))
        self._disks: dict[int, Disk] = {}
        self._progress, self._repeats = -1, collections.Counter[int]()
        self._own_calls = itertools.count()
        self._inside = threading.local()

    def close(self) -> None:
        if self._arbiter:
            self._arbiter.stop()
            self._arbiter = None

    def once(self, path: str, write: Callable[[], Any], follow: Callable[[Any], Any]) -> Any:
        """Call `write`, or wait until another rank has, and call `follow` with its result."""
        if world.current() is not self._world or getattr(self._inside, "save", False):
            return write()  # in a forked child, or as a part of another save
        with self._world.patience():
            save, self._inside.save = self._identify(path), True
            try:
                done = self._ask("claim", save)
                if done is None:
                    return self._carry_out(save, write)
                return follow(done.result) if done.succeeded else write()  # for its own error
            finally:
                self._inside.save = False

    def _carry_out(self, save: Save, write: Callable[[], Any]) -> Any:
        done = Done(False)
        in_main = threading.current_thread() is threading.main_thread()
        self._world.alone += in_main  # an export may call the model
        try:
            done = Done(True, write())
        finally:
            self._world.alone -= in_main
            self._tell(0, "done", (save, done))
        return done.result

    def _identify(self, path: str) -> Save:
        is_url = "://" in path
        path = path if is_url else os.path.realpath(path)
        return Save(None if is_url else self._disk_of(path), path, self._this_call())

    def _this_call(self) -> Call:
        if self._world.alone:
            return Call(-1, self._world.rank, next(self._own_calls))
        stack = [(f.f_code.co_name, line) for f, line in traceback.walk_stack(sys._getframe())]
        lines, progress = zlib.crc32(repr(stack).encode()), _progress()
        if progress != self._progress:
            self._progress = progress
            self._repeats.clear()
        self._repeats[lines] += 1
        return Call(progress, lines, self._repeats[lines])

    def _disk_of(self, path: str) -> Disk:
        """A disk is shared with rank 0 if that sees a new file of ours on it."""
        host = self._world.hosts[self._world.rank]
        if host == self._world.hosts[0]:
            return None
        folder = os.path.dirname(path)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        device = -1
        with contextlib.suppress(OSError):  # then the save will fail too, or only reads
            if (device := os.stat(folder).st_dev) not in self._disks:
                with tempfile.NamedTemporaryFile(prefix=".matex-", dir=folder) as probe:
                    self._disks[device] = None if self._ask("see", probe.name) else (host, device)
        return self._disks.get(device, (host, device))

    def _ask(self, kind: str, subject: Any) -> Any:
        tag = next(self._tags)
        self._tell(tag, kind, subject)
        while not (answer := self._communicator.improbe(0, tag)):
            time.sleep(_BRIEF_PAUSE)
        return answer.recv()

    def _tell(self, tag: int, kind: str, subject: Any) -> None:
        request = self._communicator.isend((self._world.rank, tag, kind, subject), 0, _TO_ARBITER)
        if self._arbiter:
            self._arbiter.wake.set()
        while not request.Test():
            time.sleep(_BRIEF_PAUSE)


class _Claim(NamedTuple):
    rank: int
    tag: int
    save: Save
    since: float


class _Arbiter:
    """A thread of rank 0 that answers claims: with None to the writer, and later with `Done`."""

    def __init__(self, communicator: Any) -> None:
        self._communicator, self._world = communicator, world.current()
        self._waiting: list[_Claim] = []
        self._under_way: set[tuple[Disk, str]] = set()
        self._done: dict[Save, Done] = {}
        self._own_paths: dict[Call, str] = {}
        self._sends: list[Any] = []
        self._last_heard = self._last_busy = -_IDLE_AFTER
        self._stopped, self.wake = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="matex-saves", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self.wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped:
            self.wake.clear()
            progress, now = _progress(), time.monotonic()  # before the claims that preceded it
            if self._world.patient:
                self._last_busy = now
            while message := self._communicator.improbe(tag=_TO_ARBITER):
                self._last_heard = now
                self._hear(*message.recv())
            self._waiting = [c for c in self._waiting if not self._settle(c, progress, now)]
            self._sends = [request for request in self._sends if not request.Test()]
            self.wake.wait(_BRIEF_PAUSE if now - self._last_heard < _IDLE_AFTER else _IDLE_PAUSE)

    def _hear(self, rank: int, tag: int, kind: str, subject: Any) -> None:
        if kind == "see":
            self._answer(rank, tag, os.path.exists(subject))
        elif kind == "claim":
            self._waiting.append(_Claim(rank, tag, subject, time.monotonic()))
            if rank == 0:
                _remember(self._own_paths, subject.call, subject.path)
        else:
            save, done = subject
            _remember(self._done, save, done)
            self._under_way.discard(save[:2])

    def _settle(self, claim: _Claim, progress: int, now: float) -> bool:
        """Answer a claim, unless it has to wait."""
        save = claim.save
        if claim.rank and save in self._done:
            self._answer(claim.rank, claim.tag, self._done[save])
            return True
        if save[:2] in self._under_way or self._may_yet_call(claim, progress, now):
            return False
        self._under_way.add(save[:2])
        self._answer(claim.rank, claim.tag, None)
        return True

    def _may_yet_call(self, claim: _Claim, progress: int, now: float) -> bool:
        """Whether rank 0 may still come to another rank's save."""
        disk, path, call = claim.save
        is_past = progress > call.progress or self._own_paths.get(call, path) != path
        # It may be waiting for that rank by means that we cannot see, such as mpi4py's.
        is_late = now - max(claim.since, self._last_busy) > (settings.current().stall_warn or 60)
        return not (claim.rank == 0 or disk or is_past or is_late)

    def _answer(self, rank: int, tag: int, answer: Any) -> None:
        self._sends.append(self._communicator.isend(answer, rank, tag))


def _remember(recent: dict[Any, Any], key: Any, value: Any) -> None:
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


def _progress() -> int:
    """The collectives that this rank has begun: at any line, the same number on all ranks."""
    counts = _core.statistics()
    return counts["collectives"] + counts["buckets"]
