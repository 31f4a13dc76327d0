"""A thread on each rank that answers the others, and turns stalls and faults into one report."""

import contextlib
import gc
import io
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from matex_comm import _core
from matex_comm.runtime import log, reports, settings
from matex_comm.runtime.connection import Connection
from matex_comm.runtime.failure.lifelines import Lifelines
from matex_comm.runtime.failure.sentinel import Sentinel
from matex_comm.runtime.reports import Wait, Whereabouts

_TICK, _ANSWER_SECONDS, _TAG = 0.1, 2.0, 1
_BLOCKED_SECONDS = 0.3  # a rank that has waited this long for one that has failed goes no further
_SUSPENDED_SECONDS = 2.0  # a tick this late means that the process was not running
_LAUNCHER_SECONDS = 3.0  # in which most launchers end a job that has lost a rank
_OUTPUT_SECONDS = 0.3  # in which a launcher passes a rank's output on
_exit = os._exit  # before it is wrapped


def grace_seconds() -> float:
    """How long a rank waits for another to do what it has done itself."""
    return settings.current().stall_warn or 60.0


class Watchdog:
    def __init__(self, connection: Connection, sentinel: Sentinel) -> None:
        """All ranks call this together."""
        self.world, self._control, self._sentinel = connection.world, connection.control, sentinel
        self._lifelines = Lifelines(connection)
        self.chores: list[Callable[[], None]] = [sentinel.trim]  # run on every tick
        # The seconds for which the script has waited for a task, and the worker that has it.
        self.task_wait: Callable[[], tuple[float, int]] = lambda: (0.0, 0)
        self.ending = threading.Event()  # some rank has taken on the last word
        self.status = ""  # what the script has passed to `sys.exit` or its kin, if a failure
        # Lower ranks speak first, and the others then keep quiet.
        self._deference = 0.5 * math.log2(self.world.rank + 1)
        self._answers: dict[int, Whereabouts] = {}
        self._sends: list[Any] = []
        self._sending = threading.Lock()
        self._last_inquiry = self._fault_seen = self._last_busy = -math.inf
        self._excused = -math.inf  # no wait before this moment counts towards a stall
        self._gpu_wait = 0.0  # the seconds for which NCCL has not finished what it was given
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="matex-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def leave(self) -> None:
        """Stop, and let the other hosts know that this rank's exit is no death."""
        self.stop()
        self._lifelines.leave()

    def yield_to_lower_ranks(self) -> bool:
        """After an exception, which most often all ranks share: whether another has reported it.

        Rank 0 may be behind, as it saves, so it gets the time to fail too or to come to a stop.
        """
        deadline = time.monotonic() + grace_seconds()
        while self.world.rank and time.monotonic() < deadline and not self.ending.wait(_TICK):
            if (answer := self._inquire([0]).get(0)) and answer.waited > _BLOCKED_SECONDS:
                break
        return self.ending.wait(self._deference)

    def take_last_word(self, text: str) -> None:
        self._announce_the_end()
        log.error(text)
        time.sleep(_OUTPUT_SECONDS)
        self._inquire()  # a rank that answers has written out its buffers

    def end_job(self, text: str) -> NoReturn:
        self.take_last_word(text)
        _flush_files()
        self.abort(1)

    def abort(self, status: int) -> NoReturn:
        self._announce_the_end()
        time.sleep(_OUTPUT_SECONDS)
        self._sentinel.quit()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would add a line of its own
        self._control.Abort(status)
        _exit(status)

    def _announce_the_end(self) -> None:
        if not self.ending.is_set():
            self.ending.set()
            self._sentinel.hush()
            self._tell(range(self.world.size), "ending")

    def _run(self) -> None:
        ticked = time.monotonic()
        while not self._stop.wait(_TICK):
            if time.monotonic() - ticked > _SUSPENDED_SECONDS:
                self._excused = time.monotonic()  # a scheduler may suspend a whole job for hours
            try:
                for dead in (self._sentinel.first_death(), self._lifelines.first_death()):
                    if dead is not None:
                        self._follow(dead, is_witness=True)
                self._since_busy()
                self._listen()
                for chore in self.chores:
                    chore()
                if not self.ending.is_set():
                    self._look()
            except Exception as error:
                self.end_job(f"The watchdog of {self.world.name()} failed: {error!r}")
            ticked = time.monotonic()

    def _tell(self, ranks: Iterable[int], kind: str, value: Any = None) -> None:
        message = (self.world.rank, kind, value)
        with self._sending:
            self._sends = [request for request in self._sends if not request.Test()]
            for rank in ranks:
                if rank != self.world.rank:
                    self._sends.append(self._control.isend(message, rank, _TAG))

    def _listen(self) -> None:
        while message := self._control.improbe(tag=_TAG):
            rank, kind, value = message.recv()
            if kind == "ending":
                self._sentinel.hush()
                self.ending.set()
                _flush_files()
            elif kind == "died":
                self._follow(value, is_witness=False)
            elif kind == "where?":
                self._last_inquiry = time.monotonic()
                self._tell([rank], "where", self._whereabouts())
            else:
                self._answers[rank] = value

    def _follow(self, dead: int, is_witness: bool) -> NoReturn:
        """Write out all buffers, and exit unless the launcher ends the job first."""
        living = [rank for rank in range(self.world.size) if rank != dead]
        is_news = not self.ending.is_set()
        self.ending.set()
        if self.world.hosts[dead] != self.world.hosts[self.world.rank]:
            self._sentinel.hush()  # on its own host, the dead rank's sentinel has the word
        deadline = time.monotonic() + _LAUNCHER_SECONDS
        _flush_files()
        while time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # MPI may have failed with the rank
                self._tell(living if is_witness else (), "died", dead)
            is_witness = False
            time.sleep(_TICK)
        if is_news and self.world.rank == living[0]:
            log.error(f"{self.world.name(dead)} has died, and the launcher has not ended the job.")
        _flush_files()
        self._sentinel.quit()
        _exit(0 if self.world.served and dead == 0 else 1)  # the script's own status stands

    def _since_busy(self) -> float:
        """Patience that is itself waiting for other ranks excuses nothing."""
        now = time.monotonic()
        if self.world.patient and not _core.watched()[0]:
            self._last_busy = now
        return now - self._last_busy

    def _whereabouts(self) -> Whereabouts:
        return Whereabouts.here(
            self.world, self._since_busy(), self._sentinel.last_line(), self.status
        )

    def _inquire(self, ranks: Iterable[int] = ()) -> dict[int, Whereabouts]:
        """The answers that come in time, from these ranks or else from all."""
        asked = set(ranks or range(self.world.size))
        self._answers = {self.world.rank: self._whereabouts()}
        self._last_inquiry = time.monotonic()
        self._tell(asked, "where?")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not asked <= set(self._answers) and time.monotonic() < deadline:
            time.sleep(_TICK / 10)
            self._listen()
        return dict(self._answers)

    def _wait(self) -> Wait:
        """The longest that this rank is in."""
        (waited, what, _, _), (seconds, worker) = _core.watched(), self.task_wait()
        on_gpu = Wait(self._gpu_wait, "NCCL's collectives on the GPU")
        waits = Wait(waited, what), Wait(seconds, "a task", worker), on_gpu
        return max(waits, key=lambda wait: wait.seconds)

    def _look(self) -> None:
        self._gpu_wait = _core.watch_nccl()
        _, what, fault, code = _core.watched()
        if fault:
            self._report_fault(what, fault, code)
        elif self.world.is_worker or not (wait := self._wait()).seconds:
            return  # a worker waits for the script, which may take any time
        elif self.status and wait.what == reports.THE_END:
            self._report_exit(wait.seconds)
        else:
            self._report_stall(wait)

    def _report_fault(self, what: str, fault: str, code: int) -> None:
        if self._fault_seen < 0:
            self._fault_seen = time.monotonic()
        if time.monotonic() - self._fault_seen < 2 * self._deference:
            return
        if fault == "mismatch":
            text = reports.mismatch(self.world, self._inquire())
        else:
            text = reports.fault(self.world, what, fault, code)
        if not self.ending.is_set():
            self.end_job(text)

    def _report_exit(self, waited: float) -> None:
        since_inquiry = time.monotonic() - self._last_inquiry
        if min(waited, since_inquiry) < grace_seconds() + self._deference:
            return
        answers = self._inquire()
        following = all(a.status or a.waiting_at or a.is_busy for a in answers.values())
        if not following and _core.watched()[0] >= waited and not self.ending.is_set():
            self.end_job(reports.early_exit(self.world, self.world.rank, answers))

    def _report_stall(self, wait: Wait) -> None:
        warn = settings.current().stall_warn or math.inf
        abort = settings.current().stall_abort or math.inf
        since_inquiry = time.monotonic() - self._last_inquiry - self._deference
        overdue = min(wait.seconds, time.monotonic() - self._excused) - self._deference
        warning = overdue > warn and since_inquiry > max(warn, overdue / 2)
        if not warning and not (overdue > abort and since_inquiry > _ANSWER_SECONDS):
            return
        answers = self._inquire()
        if self._wait().seconds < wait.seconds or self.ending.is_set():
            return
        complete = len(answers) == self.world.size
        if self.world.served and not complete:
            quiet = math.inf  # the script's patience is for workers that are at work
        elif wait.what == reports.THE_END and not self.world.served and complete:
            quiet = 0.0  # a rank may have work of its own after the last step
        else:
            quiet = min(answer.since_busy for answer in answers.values())
        self._excused = max(self._excused, time.monotonic() - quiet)
        overdue = min(overdue, quiet)
        if overdue <= min(warn, abort):
            return
        text = reports.stall(self.world, answers, wait)
        if overdue > abort:
            self.end_job(f"{text}Ending the job: MATEX_STALL_ABORT is {abort:g} s.")
        log.error(text)


def _flush_files() -> None:
    """Write out the buffers of a script that will never close its files."""
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for stream in [each for each in gc.get_objects() if type(each) in buffered]:
        with contextlib.suppress(OSError, ValueError):
            if stream.seekable() and stream.writable():  # a pipe might block
                stream.flush()
