"""Finds the quicker of two ways to run a function, by taking turns at both."""

import abc
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, settings, world
from matex_comm.tensorflow import devices, private
from matex_comm.tensorflow.timing import steps

# Seconds of calls before the first trial: for a function that is divided, and for any other.
_PATIENCE, _LEAST_PATIENCE = 10.0, 0.5
_SET_UPS = 20  # a trial costs about one first call, and so waits for this many times that
_LONGEST_WAIT = 60.0  # for the early verdict, which must see divided steps
_LATER = 8  # times as long as the last wait or trial, until the next
_TURN_SECONDS, _TURN_CALLS, _ROUNDS = 0.25, 5, 2
_MOST_PERIODS = 1000  # that are kept of a turn
_SHORTEST_WIDE = 0.003  # a shorter call has too little for more threads to share
_LONGEST_CALL = 0.25  # a longer one that is divided may need more memory than one rank has
_HARDLY = 0.25  # of its arithmetic, up to which a function does not count as divided
_FASTEST_RATE = 2.5e10  # multiply-adds a second, of a step on one thread in TensorFlow's kernels
_HOPELESS = 1.5  # times the usual way's time, after which the other's turn ends at once
_MARGIN = 0.93  # of the usual way's time, that the other must beat in every round

Clock = Callable[[], float]


def is_wanted() -> bool:
    """Times say nothing where ranks share cores, or where a call ends before its GPU does."""
    is_free = settings.current().divide == "auto" and not world.current().any_crowded
    is_free &= not private.determinism.is_op_determinism_enabled()
    return is_free and not tf.config.get_visible_devices("GPU")


class _Contest(abc.ABC):
    """Its generators yield, as each call begins, whether that call goes the usual way."""

    _WAYS: tuple[str, str]  # the usual one last

    def __init__(self, name: str, clock: Clock) -> None:
        self._name, self._clock = name, clock
        self._decisions = self._decide()

    @abc.abstractmethod
    def _time_to_beat(self) -> Generator[bool, None, float | None]:
        """Take a turn at the usual way. None if the other is not worth trying."""

    def _patience(self) -> Generator[bool, None, float]:
        [first], [second] = (yield from self._calls(True)), (yield from self._calls(True))
        return max(_LEAST_PATIENCE, _SET_UPS * min(first - second, _LONGEST_WAIT))

    def _decide(self) -> Generator[bool, None, None]:
        is_usual, seconds = True, (yield from self._patience())
        while True:
            yield from self._calls(is_usual, seconds, _TURN_CALLS)
            began = self._clock()
            if (found := not (yield from self._other_wins())) != is_usual:
                log.info(f"{self._name} is quicker {self._WAYS[found]}.")
            is_usual, seconds = found, _LATER * max(seconds, self._clock() - began)

    def _other_wins(self) -> Generator[bool, None, bool]:
        for _ in range(_ROUNDS):
            if not (usual := (yield from self._time_to_beat())):
                return False
            _, probe = yield from self._calls(False, 0, 2)  # the first may prepare its graph
            if probe > _HOPELESS * usual or (yield from self._turn(False)) > _MARGIN * usual:
                return False
        return True

    def _turn(self, is_usual: bool) -> Generator[bool, None, float]:
        return statistics.median((yield from self._calls(is_usual, _TURN_SECONDS, _TURN_CALLS)))

    def _calls(
        self, is_usual: bool, seconds: float = 0, fewest: int = 1
    ) -> Generator[bool, None, Sequence[float]]:
        """Returns their periods. A pause, which is one long period, hardly counts as seconds."""
        periods, latest = deque[float](maxlen=_MOST_PERIODS), self._clock()
        while len(periods) < fewest or seconds > 0:
            yield is_usual
            now = self._clock()
            seconds -= min(now - latest, periods[-1]) if periods else 0
            periods.append(now - latest)
            latest = now
        return periods


class Pace(_Contest):
    """Divided, or on rank 0 alone. The time from one call to the next is what counts, as running
    alone can slow the script elsewhere: another function must then send the weights again."""

    _WAYS = "on rank 0 alone", "divided"

    def __init__(self, name: str, clock: Clock = time.perf_counter) -> None:
        super().__init__(name, clock)
        self.is_wide = False  # whether it has all the host's cores when it is alone
        self._arithmetic = 0.0  # of a divided call

    def divides(self) -> bool:
        """To be asked as each call begins."""
        if not (divides := next(self._decisions)):
            _core.count_arithmetic(0, self._arithmetic)
        return divides

    def _is_divided(self) -> Generator[bool, None, bool]:
        """Whether a good part of its arithmetic is, in one call."""
        before = _core.statistics()
        yield True
        after, keys = _core.statistics(), ("arithmetic", "divided_arithmetic")
        self._arithmetic, divided = (after[key] - before[key] for key in keys)
        return divided > _HARDLY * self._arithmetic

    def _patience(self) -> Generator[bool, None, float]:
        seconds = yield from super()._patience()
        return max(seconds, _PATIENCE) if (yield from self._is_divided()) else seconds

    def _time_to_beat(self) -> Generator[bool, None, float | None]:
        is_divided, deadline = (yield from self._is_divided()), self._clock() + _LONGEST_WAIT
        while is_divided and steps.is_watching() and self._clock() < deadline:
            yield True
        usual = yield from self._turn(True)
        self.is_wide = usual > _SHORTEST_WIDE and devices.wide_cores() > 0
        threads = devices.wide_cores() if self.is_wide else world.current().threads
        may_win = self._arithmetic / (_FASTEST_RATE * threads) < _MARGIN * usual
        return usual if not is_divided or (may_win and usual < _LONGEST_CALL) else None


class Width(_Contest):
    """For a function that runs whole: on rank 0's cores, or on all of its host's. Its clock runs
    only during its calls."""

    _WAYS = "on all the cores of rank 0's host", "on rank 0's own cores"

    def __init__(self, name: str) -> None:
        super().__init__(name, lambda: self.seconds)
        self.seconds = 0.0

    def is_wide(self) -> bool:
        """To be asked as each call begins."""
        return not next(self._decisions)

    def _time_to_beat(self) -> Generator[bool, None, float | None]:
        usual = yield from self._turn(True)
        return usual if usual > _SHORTEST_WIDE else None
