"""Finds whether a function is quicker divided or on rank 0 alone, by taking turns at both.

The time from one call to the next is what counts, as running alone can slow the script elsewhere:
another function must then send the weights again.
"""

import statistics
import time
from collections.abc import Callable, Generator

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.timing import steps

# A trial costs about as much as the first call did. It waits for so many seconds of calls, or for
# so many times the first call's if that is more.
_PATIENCE, _FIRST_CALLS = 10.0, 20
_LONGEST_WAIT = 60.0  # for the early verdict, which must see divided steps
_LATER = 8  # times as long until each further trial
_TURN_SECONDS, _TURN_CALLS, _ROUNDS = 0.25, 5, 2
_LONGEST_CALL = 0.25  # a longer one may need more memory than one rank has
_FASTEST_RATE = 2.5e10  # multiply-adds a second, of a step on one thread in TensorFlow's kernels
_HOPELESS = 1.5  # times the divided time, after which a turn alone ends at once
_MARGIN = 0.93  # of the divided time, that running alone must beat in every round

Calls = Generator[bool, None, list[float]]  # yields whether each is divided; returns their periods


def is_wanted() -> bool:
    """Times say nothing where ranks share cores, or where a call ends before its GPU does."""
    is_free = settings.current().divide == "auto" and not world.current().any_crowded
    is_free &= not private.determinism.is_op_determinism_enabled()
    return is_free and not tf.config.get_visible_devices("GPU")


class Pace:
    def __init__(self, name: str, clock: Callable[[], float] = time.perf_counter) -> None:
        self._name, self._clock = name, clock
        self._arithmetic = 0.0  # of the latest divided call
        self._decisions = self._decide()

    def divides(self) -> bool:
        """To be asked as each call begins."""
        return next(self._decisions)

    def _decide(self) -> Generator[bool, None, None]:
        divides, first = True, sum((yield from self._calls(True, 0, 1)))
        seconds = max(_PATIENCE, _FIRST_CALLS * min(first, _LONGEST_WAIT))
        while True:
            yield from self._calls(divides, seconds, 2 * _TURN_CALLS)
            deadline = self._clock() + _LONGEST_WAIT
            while steps.is_watching() and self._clock() < deadline:
                yield from self._calls(divides, 0, 1)
            if (found := not (yield from self._is_quicker_alone())) != divides:
                log.info(f"{self._name} is quicker {'divided' if found else 'on rank 0 alone'}.")
            divides, seconds = found, _LATER * seconds

    def _is_quicker_alone(self) -> Generator[bool, None, bool]:
        for _ in range(_ROUNDS):
            divided = statistics.median((yield from self._calls(True, _TURN_SECONDS, _TURN_CALLS)))
            least = self._arithmetic / (_FASTEST_RATE * world.current().threads)
            if not least < _MARGIN * divided < _LONGEST_CALL:
                return False
            _, probe = yield from self._calls(
                False, 0, 2
            )  # the first may have to prepare its graph
            if probe > _HOPELESS * divided:
                return False
            alone = statistics.median((yield from self._calls(False, _TURN_SECONDS, _TURN_CALLS)))
            if alone > _MARGIN * divided:
                return False
        return True

    def _calls(self, divides: bool, seconds: float, fewest: int) -> Calls:
        """Only the latest periods are returned. A pause does not count towards the seconds."""
        periods: list[float] = []
        latest = self._clock()
        while len(periods) < fewest or seconds > 0:
            measures = divides and not periods
            before = _core.statistics()["arithmetic"] if measures else 0
            if not divides:
                _core.count_arithmetic(0, self._arithmetic)
            yield divides
            if measures:
                self._arithmetic = _core.statistics()["arithmetic"] - before
            now = self._clock()
            periods.append(now - latest)
            latest, seconds = now, seconds - min(now - latest, _LONGEST_CALL)
            del periods[:-1000]
        return periods
