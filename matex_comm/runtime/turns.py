"""Orders the ranks around a side effect, without a collective that some of them might skip."""

import sys
import threading
import time
from array import array
from collections.abc import Callable
from typing import Any

from matex_comm import _core
from matex_comm.runtime.failure.watchdog import Watchdog, grace_seconds

Turn = tuple[int, int]  # the collectives before it, and its place since the last of them
_TAG = 2
_BLOCK = 1 << 24  # places that are set aside for one save
_ARRIVED, _REFUSED, _MEETING = (sys.maxsize - n for n in (2, 1, 0))
_DOOMED = True  # rank 0's note when it will not meet because some rank has failed
_BURST = 0.004  # seconds within which a rank's turns go to rank 0 as one
_LONG = 0.02  # seconds after which a rank says that it waits


class Turns:
    """`with turns():` holds rank 0 back from a change until the others have their own view of it.

    A rank that has gone on to the next collective has passed every turn before it. So a change
    that some ranks skip costs a moment, and never a hang.
    """

    def __init__(self, control: Any, watchdog: Watchdog) -> None:
        self.control, self.world, self._watchdog = control, watchdog.world, watchdog
        self.turn: Turn = (0, 0)
        self.note: Any = None  # what came with rank 0's latest announcement
        # Run by a thread of ours. Each returns whether it had work, and is then run again sooner.
        self.errands: list[Callable[[], bool]] = []
        peers = [0] if self.world.rank else range(1, self.world.size)
        self._heard: dict[int, Turn] = dict.fromkeys(peers, (0, 0))
        self._slowest: Turn = (0, 0)
        self._waiting: dict[int, bool] = {}
        self._idle_at: Turn = (-1, 0)  # after which rank 0 last said that it waits
        self._asked = self._said = 0.0
        self._passed: Turn = (0, 0)
        self._told: Turn = (0, 0)
        self._words = array("q", bytes(32))
        self._sends: list[Any] = []
        self._lock = threading.RLock()
        self._closed, self._wake = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="matex-turns", daemon=True)
        self._thread.start()

    def __call__(self) -> "Turns":
        return self

    def __enter__(self) -> None:
        position = _core.position()
        self.turn = (position, self.turn[1] + 1 if position == self.turn[0] else 1)
        if self._slowest < self.turn and not self.world.rank:
            self._wait(self.turn, (position, self.turn[1] - 1))

    def __exit__(self, *exception: object) -> None:
        if not self.world.rank:
            return
        if time.monotonic() - self._said > _BURST:
            self._say(self.turn)
        else:  # the thread will speak for the whole burst
            self._passed = self.turn
            if not self._wake.is_set():
                self._wake.set()

    @property
    def is_open(self) -> bool:
        return not (self._closed.is_set() or self._watchdog.ending.is_set())

    @property
    def is_level(self) -> bool:
        """Whether no turn has been taken since the last collective."""
        return self.turn[0] != _core.position()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()
        self._receive()

    def await_end_of_block(self) -> None:
        """Hold rank 0 back until the others have called `end_block`."""
        if not self.world.rank:
            self._wait(self._end_of_block(), self.turn)

    def end_block(self) -> None:
        """Bring the counts together after a call within which they may differ."""
        self.turn = self._end_of_block()
        self._say(self.turn)

    def announce(self, note: Any) -> None:
        """On rank 0: its latest turn is over."""
        self._say(self.turn, note=note)

    def await_rank_0(self) -> bool:
        """On another rank: whether rank 0 has come to the end of this rank's latest turn."""
        turn = max(self.turn, (_core.position(), 0))
        self._say(turn)
        level = self._wait(turn, turn)
        self._say(turn)
        return level

    def await_idle_rank_0(self, enough: Callable[[], bool]) -> None:
        """On another rank: wait until `enough()`, or until rank 0 needs this rank to go on."""
        turn = max(self.turn, (_core.position(), 0))
        self._say(turn)
        self._wait((turn[0], _MEETING), turn, enough=lambda: enough() or self._idle_at >= turn)
        self._say(turn)

    def meet(self) -> bool:
        """Whether all ranks have come to such a call, and may now enter a collective.

        After a long wait the answer is yes, as it is in a collective that a stall is reported.
        """
        here = (_core.position(), _MEETING)
        if self.world.rank:
            self._say(here, waiting=True)
            in_time = self._wait((here[0], _REFUSED), here, patient=True)
            if self.note is _DOOMED:
                self._watchdog.ending.wait(2 * grace_seconds())
            if self.note is _DOOMED or self._watchdog.has_failed:
                raise SystemExit(1)  # the job is failing, and rank 0 makes the call by itself
            return self.is_open and (self._heard[0] == here or not in_time)
        self._wait(here, (here[0], _ARRIVED), patient=True)
        gone = any(turn != here and self._has_left(r, here) for r, turn in self._heard.items())
        met = self.is_open and not gone
        doomed = not met and sys.maxsize in self._watchdog.positions.values()
        self._say(here if met else (here[0], _REFUSED), note=doomed and _DOOMED)
        return met

    def others_wait(self, ask: bool) -> bool:
        """On rank 0: whether no other rank can go on before this one does."""
        here = (_core.position(), 0)
        busy = [
            rank
            for rank, turn in self._heard.items()
            if not (self._has_left(rank, here) or (self._waiting.get(rank) and turn >= here))
        ]
        self._ask(busy if ask else [])
        return not busy

    def _end_of_block(self) -> Turn:
        position, place = max(self.turn, (_core.position(), 0))
        return position, (place // _BLOCK + 1) * _BLOCK

    def _has_left(self, rank: int, turn: Turn) -> bool:
        return max(self._watchdog.positions.get(rank, 0), self._heard[rank][0]) > turn[0]

    def _wait(
        self, turn: Turn, done: Turn, patient: bool = False, enough: Callable[[], bool] = bool
    ) -> bool:
        """Whether the peers came to `turn` in time. `done` is how far this rank has come."""
        # A script that knows its rank may have the others polling for the very file.
        limit = 2.0 if self.world.script_knows_rank and not patient else grace_seconds()
        begin, said = time.monotonic(), False
        while self.is_open:
            self._receive()
            behind = [r for r, t in self._heard.items() if t < turn and not self._has_left(r, turn)]
            if not behind or enough():
                self._receive()  # what a rank said before it left
                return True
            waited = time.monotonic() - begin
            if waited > limit:
                break
            if waited > _LONG:
                self._ask(behind)
                if not said:
                    said = True
                    self._say(done, waiting=True)
            time.sleep(min(max(waited / 8, 0.001), 0.01))
        return False

    def _ask(self, ranks: list[int]) -> None:
        if ranks and time.monotonic() - self._asked > 0.1:
            self._asked = time.monotonic()
            self._watchdog.tell(ranks, "position?")

    def _say(self, turn: Turn, waiting: bool = False, note: Any = None) -> None:
        if not self.is_open:
            return
        with self._lock:
            self._said, self._told = time.monotonic(), max(turn, self._told)
            if self.world.rank:
                words = array("q", (self.world.rank, *turn, waiting))
                self._sends.append(self.control.Isend(words, 0, _TAG))
            else:
                message = (turn, waiting, note)
                self._sends += [self.control.isend(message, rank, _TAG) for rank in self._heard]

    def _receive(self) -> None:
        with self._lock:
            if self.world.rank:
                while message := self.control.improbe(0, _TAG):
                    turn, waiting, note = message.recv()
                    self._idle_at = turn if waiting else self._idle_at
                    self.note = note or self.note
                    self._heard[0] = max(turn, self._heard[0])
                return
            words = self._words
            while message := self.control.Improbe(tag=_TAG):
                message.Recv(words)
                rank, position, place, waiting = words
                self._heard[rank] = max((position, place), self._heard[rank])
                self._waiting[rank] = bool(waiting)
            self._slowest = min(self._heard.values())

    def _run(self) -> None:
        worked = 0.0
        while not self._closed.is_set():
            if self._wake.wait(min(max((time.monotonic() - worked) / 16, 0.002), 0.1)):
                self._closed.wait(_BURST)
                self._wake.clear()
            with self._lock:
                if self._passed > self._told:
                    self._say(self._passed)
                self._sends = [request for request in self._sends if not request.Test()]
            self._receive()
            if sum(errand() for errand in self.errands) or self._sends:
                worked = time.monotonic()
