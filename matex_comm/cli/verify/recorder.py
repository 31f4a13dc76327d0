"""Takes a run through the script's steps, and ends it once all that can be compared has been."""

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from matex_comm.cli.verify import follower
from matex_comm.cli.verify.follower import Follower, Reading
from matex_comm.cli.verify.record import CONTROLS, LOSS, SERIAL, Folder, Place, Record, Step
from matex_comm.runtime import reports, world

_LEAST_PATIENCE = 10.0  # seconds to wait for a step at a new place
_OUTWARD = {
    **dict.fromkeys(
        ["subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"], "runs a command"
    ),
    **dict.fromkeys(["socket.connect", "socket.sendto"], "uses the network"),
    "builtins.input": "asks for input",
}


class Call(NamedTuple):
    action: str
    run: Callable[[], Any]
    read: Callable[[], list[Reading]]  # its variables
    arrays: Callable[[Any], list[tuple[str, Any]]]  # in what `run` returns
    replaced: Callable[[Any, list[Any]], Any] | None = None  # the same, around other arrays
    loss: Callable[[], Any] | None = None  # after `run`, if it trains
    drifts: bool = True  # whether the runs may move apart in it, if it is not followed

    @property
    def trains(self) -> bool:
        return self.loss is not None


class Recorder:
    """The serial run leads: it decides where the script ends, and the others end there too."""

    def __init__(self, folder: Folder, run: str, quota: int) -> None:
        self.sign = CONTROLS.get(run, 0)
        self.share: Callable[[], float] = float
        self.place_is_done = False  # that of the last step
        self.is_beyond = False  # training has had its steps, and may have been cut short
        self._folder, self._run, self._quota = folder, run, quota
        self._serial: Record | None = None if run == SERIAL else folder.get(SERIAL)
        self._follower, self._record = Follower(folder, self.sign), Record()
        self._counts, self._passed_over = Counter[Place](), 0
        self._in_step, self._lock, self._pid = False, threading.RLock(), os.getpid()
        self._origin = time.perf_counter()  # moves on while we compare
        self._patience, self._timer = 0.0, threading.Timer(0, int)
        sys.addaudithook(self._guard)

    def is_listening(self) -> bool:
        in_main = threading.current_thread() is threading.main_thread()
        return in_main and not (self._in_step or world.current().alone) and os.getpid() == self._pid

    def take(self, call: Call) -> Any:
        place = Place(reports.script_line(), call.action, call.trains)
        self._counts[place] += 1
        key, self._in_step = (place, self._counts[place]), True
        self.place_is_done = key[1] >= self._quota
        try:
            if key[1] > self._quota:
                return self._pass_over(call)
            if self._serial and key not in self._serial.steps:
                return self._stray(key, call)
            with self._lock:
                return self._compare(key, call)
        finally:
            self._in_step = False

    def _pass_over(self, call: Call) -> Any:
        self._passed_over += 1
        self._follower.drifts += call.drifts
        if self._serial and self._passed_over > 2 * self._serial.passed_over + self._quota:
            self._end_if_astray()
        if not (self._serial or self._timer.is_alive()):
            self._wait_for_news(10 * max(self._clock(), _LEAST_PATIENCE))  # training may yet come
        return call.run()

    def _stray(self, key: tuple[Place, int], call: Call) -> Any:
        self._record.steps[key] = Step()
        self._end_if_astray()
        return call.run()

    def _end_if_astray(self) -> None:
        if not _has_own_work():
            self.end("takes another course than alone")

    def _compare(self, key: tuple[Place, int], call: Call) -> Any:
        self._timer.cancel()
        step, serial = Step(), self._serial.steps[key] if self._serial else None
        with self._off_the_clock():
            if serial:
                step.differences |= self._follower.variables(
                    call.read(), serial.before, follower.BEFORE
                )
            else:
                step.before = self._note(call.read())
        try:
            returned = call.run()
        except Exception as error:
            self._finish(key, step, call, [("the exception", np.array(type(error).__name__))])
            raise
        with self._off_the_clock():
            arrays = call.arrays(returned)
            count = len(arrays)
            if call.loss:
                step.loss = float(call.loss())
                arrays.append((LOSS, np.array(step.loss)))
        theirs = self._finish(key, step, call, arrays)
        if theirs and call.replaced and not _has_own_work():
            with self._off_the_clock():
                return call.replaced(returned, theirs[:count])
        return returned

    def _finish(
        self, key: tuple[Place, int], step: Step, call: Call, arrays: list[tuple[str, Any]]
    ) -> list[Any] | None:
        """Returns the serial run's results."""
        step.clock, theirs = self._clock(), None
        with self._off_the_clock():
            if self._serial:
                serial = self._serial.steps[key]
                found, theirs = self._follower.results(arrays, serial.results)
                step.differences |= found | self._follower.variables(call.read(), serial.after)
            else:
                step.results = follower.note(self._folder, arrays)
                step.after = self._note(call.read())
        self._record.steps[key], self._record.passed_over = step, self._passed_over
        if call.trains and self.place_is_done and not self.is_beyond:
            self.is_beyond, self._patience = True, max(self._clock(), _LEAST_PATIENCE)
        if not self._serial and self.is_beyond:
            self._wait_for_news(self._patience)
        elif self._serial and self._serial.cut and key == next(reversed(self._serial.steps)):
            self.end("ends alone")
        return theirs

    def _note(self, readings: list[Reading]) -> list[Any]:
        return follower.note(self._folder, ((each.name, each.value) for each in readings))

    def _clock(self) -> float:
        return time.perf_counter() - self._origin

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._origin += time.perf_counter() - began

    def _wait_for_news(self, seconds: float) -> None:
        self._timer = threading.Timer(
            seconds, self.end, [f"came to no new step in {seconds:.0f} s"]
        )
        self._timer.daemon = True
        self._timer.start()

    def _guard(self, event: str, args: tuple[Any, ...]) -> None:
        """A model that we have cut short must not be copied or sent to where the real one goes."""
        if event not in _OUTWARD or not self.is_beyond or os.getpid() != self._pid:
            return
        is_local = event.startswith("socket.") and not isinstance(args[1], tuple)
        if not is_local and (not self._serial or self.is_listening()):
            self.end(_OUTWARD[event])

    def save(self, cut: str = "") -> None:
        with self._lock:
            self._timer.cancel()
            ranks, record = world.current(), self._record
            record.cut = cut
            record.divided, record.local_batches = self.share(), ranks.local_batches
            if not _has_own_work():
                self._folder.save(self._run, record)

    def end(self, why: str, line: str = "") -> NoReturn:
        with self._lock:
            self.save(f"{line or reports.script_line()}, where it {why}")
            os._exit(0)


def _has_own_work() -> bool:
    """In per-rank mode, the other ranks take the serial weights too, but are not judged."""
    return world.current().rank > 0
