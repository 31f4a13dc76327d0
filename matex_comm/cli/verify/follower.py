"""Notes the serial run's values, or compares another run's with them and then takes them over.

So every step starts from the serial run's state, and rounding never adds up.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from matex_comm.cli.verify import measures
from matex_comm.cli.verify.record import Difference, Folder, Value

BEFORE = ", as the step begins"


class Reading(NamedTuple):
    variable: Any
    name: str
    value: Any
    trainable: bool
    assign: Callable[[Any], object]


class _Taken(NamedTuple):
    """What a variable was last given."""

    digest: str
    ours: Any  # nudged, in a control run
    theirs: Any
    drifts: int


def note(folder: Folder, values: Iterable[tuple[str, Any]]) -> list[Value]:
    noted, uses = [], Counter[str]()
    for name, value in values:
        uses[name] += 1
        noted.append(Value(name + f" ({uses[name]})" * (uses[name] > 1), folder.put(value)))
    return noted


class Follower:
    def __init__(self, folder: Folder, sign: int) -> None:
        self._folder, self._sign = folder, sign
        self._taken: dict[int, _Taken] = {}  # by the variable's id
        self.drifts = 0  # steps that have run without being followed

    def variables(
        self, readings: Sequence[Reading], serial: list[Value], suffix: str = ""
    ) -> dict[str, Difference]:
        if len(readings) != len(serial):
            return _miscounted("variables", len(readings), len(serial))
        found = {}
        for reading, (name, digest) in zip(readings, serial):
            last, ours = self._taken.get(id(reading.variable)), reading.value
            if last and last.digest == digest and np.array_equal(ours, last.ours):
                self._taken[id(reading.variable)] = last._replace(drifts=self.drifts)
                continue
            theirs = self._folder.get(digest)
            if (last.drifts if last else 0) == self.drifts:
                starts = (last.ours, last.theirs) if last else None
                found[name + suffix] = measures.difference(ours, theirs, starts)
            if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
                self._take(reading, digest, theirs)
        return found

    def _take(self, reading: Reading, digest: str, theirs: Any) -> None:
        ours = measures.nudged(theirs, self._sign * reading.trainable, int(digest[:8], 16))
        if not np.array_equal(reading.value, ours):
            reading.assign(ours)
        if (key := id(reading.variable)) not in self._taken:
            weakref.finalize(reading.variable, self._taken.pop, key, None)
        self._taken[key] = _Taken(digest, ours, theirs, self.drifts)

    def results(
        self, ours: Sequence[tuple[str, Any]], serial: list[Value]
    ) -> tuple[dict[str, Difference], list[Any] | None]:
        """The differences, and the serial run's results."""
        if len(ours) != len(serial):
            return _miscounted("results", len(ours), len(serial)), None
        theirs = [self._folder.get(digest) for _, digest in serial]
        pairs = zip(serial, ours, theirs)
        return {value.name: measures.difference(a, b) for value, (_, a), b in pairs}, theirs


def _miscounted(what: str, ours: int, theirs: int) -> dict[str, Difference]:
    return {f"the number of {what}": Difference(np.inf, f"is {ours}, but alone {theirs}")}
