"""A thread on each rank that answers the others, and turns stalls and faults into one report."""

import contextlib
import gc
import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from matex_comm import _core
from matex_comm.runtime import log, reports, settings
from matex_comm.runtime.connection import Connection, load_mpi
from matex_comm.runtime.failure.sentinel import Sentinel
from matex_comm.runtime.reports import Whereabouts

_TICK, _ANSWER_SECONDS, _TAG = 0.1, 2.0, 1
_BLOCKED_SECONDS = 0.3  # a rank that has waited this long for one that has failed goes no further
_SUSPENDED_SECONDS = 2.0  # a tick this late means that the process was not running


def grace_seconds() -> float:
    """How long a rank waits for another to do what it has done itself."""
    return settings.current().stall_warn or 60.0


class Watchdog:
    def __init__(self, connection: Connection, sentinel: Sentinel) -> None:
        self.world, self._control, self._sentinel = connection.world, connection.control, sentinel
        self.chores: list[Callable[[], None]] = [sentinel.trim]  # run on every tick
        self.positions: dict[int, int] = {}  # collectives entered, as other ranks last told us
        self.ending = threading.Event()  # some rank has taken on the last word
        self._failed = False
        self.status = ""  # what the script has passed to `sys.exit` or its kin, if a failure
        # Lower ranks speak first, and the others then keep quiet.
        self.deference = 0.5 * math.log2(self.world.rank + 1)
        self._answers: dict[int, Whereabouts] = {}
        self._sends: list[Any] = []
        self._sending = threading.Lock()
        self._last_inquiry = self._fault_seen = self._last_busy = -math.inf
        self._excused = -math.inf  # no wait before this moment counts towards a stall
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="matex-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def tell(self, ranks: Iterable[int], kind: str, value: Any = None) -> None:
        message = (self.world.rank, kind, value)
        with self._sending:
            self._sends = [request for request in self._sends if not request.Test()]
            for rank in ranks:
                if rank != self.world.rank:
                    self._sends.append(self._control.isend(message, rank, _TAG))

    @property
    def has_failed(self) -> bool:
        return self._failed or self.ending.is_set()

    def let_rank_0_finish(self) -> None:
        """Wait until rank 0, which is behind, has failed too or can go no further by itself."""
        self._failed = True
        if self.world.rank == 0 or self._stop.is_set():
            return
        self.tell([0], "position", sys.maxsize)  # this rank takes no more turns
        deadline = time.monotonic() + grace_seconds()
        while time.monotonic() < deadline:
            self._answers.pop(0, None)
            self.tell([0], "flush")
            while 0 not in self._answers and time.monotonic() < deadline:
                if self.ending.wait(_TICK / 2):
                    return
            if (answer := self._answers.get(0)) and answer.waited > _BLOCKED_SECONDS:
                return

    def yield_to_lower_ranks(self) -> bool:
        """After an exception, which most often all ranks share: whether another has reported it."""
        self.let_rank_0_finish()
        return self.ending.wait(self.deference)

    def take_last_word(self, text: str) -> None:
        self.ending.set()
        self._sentinel.hush()
        self.tell(range(self.world.size), "ending")
        log.error(text)
        time.sleep(3 * _TICK)  # for the launcher to pass the text on, and the others to hear

    def end_job(self, text: str) -> NoReturn:
        self.take_last_word(text)
        _flush_files()
        self._sentinel.remove_scratch()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would add a line of its own
        self._control.Abort(1)
        raise SystemExit(1)

    def _run(self) -> None:
        ticked = time.monotonic()
        while not self._stop.wait(_TICK):
            if time.monotonic() - ticked > _SUSPENDED_SECONDS:
                self._excused = time.monotonic()  # a scheduler may suspend a whole job for hours
            try:
                self._since_busy()
                self._listen()
                for chore in self.chores:
                    chore()
                if not self.ending.is_set():
                    self._look()
            except Exception as error:
                self.end_job(f"The watchdog of {self.world.name()} failed: {error!r}")
            ticked = time.monotonic()

    def _listen(self) -> None:
        while message := self._control.improbe(tag=_TAG):
            rank, kind, value = message.recv()
            if kind == "ending":
                self._sentinel.hush()
                self.ending.set()
                if self._failed or _core.watched()[0]:
                    _flush_files()
            elif kind == "flush":
                whereabouts = self._whereabouts()
                if whereabouts.waited > _BLOCKED_SECONDS:
                    _flush_files()
                self.tell([rank], "where", whereabouts)
            elif kind == "where?":
                self._last_inquiry = time.monotonic()
                self.tell([rank], "where", self._whereabouts())
            elif kind == "where":
                self._answers[rank] = value
            elif kind == "position?":
                self.tell([rank], "position", _core.position())
            elif kind == "position":
                self.positions[rank] = max(value, self.positions.get(rank, 0))

    def _since_busy(self) -> float:
        """Patience that is itself waiting for other ranks excuses nothing."""
        now = time.monotonic()
        if self.world.patient and not _core.watched()[0]:
            self._last_busy = now
        return now - self._last_busy

    def _whereabouts(self) -> Whereabouts:
        return Whereabouts.here(self._since_busy(), self._sentinel.last_line(), self.status)

    def _inquire(self) -> dict[int, Whereabouts]:
        self._answers = {self.world.rank: self._whereabouts()}
        self._last_inquiry = time.monotonic()
        self.tell(range(self.world.size), "where?")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(self._answers) < self.world.size and time.monotonic() < deadline:
            time.sleep(_TICK / 10)
            self._listen()
        return self._answers

    def _look(self) -> None:
        waited, what, fault, code = _core.watched()
        if fault:
            self._report_fault(what, fault, code)
        elif waited and not self.world.is_worker:
            if self.status and what == reports.THE_END:
                self._report_exit(waited)
            else:
                self._report_stall(what, waited)

    def _report_fault(self, what: str, fault: str, code: int) -> None:
        if self._fault_seen < 0:
            self._fault_seen = time.monotonic()
        if time.monotonic() - self._fault_seen < 2 * self.deference:
            return
        if fault == "mismatch":
            text = reports.mismatch(self.world, self._inquire())
        elif fault == "memory":
            text = (
                f"{self.world.name()} could not allocate {code} bytes at {what}. Ask for more "
                "memory, raise ulimit -v, or run fewer ranks on each host."
            )
        elif fault == "gpu":
            text = (
                f"CUDA or NCCL gave error {code} on {self.world.name()} at {what}. Run "
                "`matex doctor` under the same launcher, with NCCL_DEBUG=WARN."
            )
        elif fault == "moved":
            text = (
                f"XLA moved a buffer that a collective was using on {self.world.name()}. Turn "
                "jit_compile off, and report it."
            )
        else:
            text = (
                f"MPI failed on {self.world.name()} at {what}: "
                f"{load_mpi().Get_error_string(code)}\nAnother rank or the network may have failed."
            )
        if not self.ending.is_set():
            self.end_job(text)

    def _report_exit(self, waited: float) -> None:
        since_inquiry = time.monotonic() - self._last_inquiry
        if min(waited, since_inquiry) < grace_seconds() + self.deference:
            return
        answers = self._inquire()
        following = all(a.status or a.waiting_at or a.is_busy for a in answers.values())
        if not following and _core.watched()[0] >= waited and not self.ending.is_set():
            self.end_job(reports.early_exit(self.world, self.world.rank, answers))

    def _report_stall(self, what: str, waited: float) -> None:
        warn = settings.current().stall_warn or math.inf
        abort = settings.current().stall_abort or math.inf
        since_inquiry = time.monotonic() - self._last_inquiry
        overdue = min(waited, time.monotonic() - self._excused) - self.deference
        warning = overdue > warn and since_inquiry > max(warn, overdue / 2) + self.deference
        if not warning and not (
            overdue > abort and since_inquiry > _ANSWER_SECONDS + self.deference
        ):
            return
        answers = self._inquire()
        if _core.watched()[0] < waited or self.ending.is_set():
            return
        complete = len(answers) == self.world.size
        own_work = what == reports.THE_END and not self.world.served and complete
        quiet = 0.0 if own_work else min(answer.since_busy for answer in answers.values())
        self._excused = max(self._excused, time.monotonic() - quiet)
        overdue = min(overdue, quiet)
        if overdue <= min(warn, abort):
            return
        text = reports.stall(self.world, answers, what, waited)
        if overdue > abort:
            self.end_job(f"{text}Ending the job: MATEX_STALL_ABORT is {abort:g} s.")
        log.error(text)


def _flush_files() -> None:
    """Write out the buffers of a script that is blocked, and so will never close its files."""
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for stream in [each for each in gc.get_objects() if type(each) in buffered]:
        with contextlib.suppress(OSError, ValueError):
            if stream.seekable() and stream.writable():  # a pipe might block
                stream.flush()
