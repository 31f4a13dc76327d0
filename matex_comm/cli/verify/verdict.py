"""Tells rounding from a fault.

A difference is rounding if it is within the tolerance, or if a control run shows one like it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matex_comm.cli.verify.follower import BEFORE
from matex_comm.cli.verify.record import LOSS, Difference, Place, Record

_MARGIN = 4  # over a control run's difference, which is a sample of one
_UNSTEADY = 0.05  # where serial runs differ by this much in most things, a fault could hide


class Finding(NamedTuple):
    place: Place
    step: int
    name: str
    difference: Difference


@dataclass
class Verdict:
    faults: list[Finding] = field(default_factory=list)  # in the script's order
    rounding: list[Finding] = field(default_factory=list)  # beyond the tolerance
    unsteady: dict[Place, float] = field(default_factory=dict)  # how far serial runs differ there
    largest: dict[Place, float] = field(default_factory=dict)  # of what is not put down to rounding


def findings(serial: Record, other: Record) -> list[Finding]:
    """A run that has left the serial one's course is compared up to there."""
    found: list[Finding] = []
    for key in serial.steps:
        if key not in other.steps:
            strays = [stray for stray in other.steps if stray not in serial.steps]
            how = "is taken only in parallel" if strays else "is taken only alone"
            return [*found, Finding(*[*strays, key][0], "the step", Difference(math.inf, how))]
        found += [Finding(*key, *each) for each in other.steps[key].differences.items()]
    extra = Difference(math.inf, "is taken only in parallel")
    return found + [Finding(*k, "the step", extra) for k in other.steps if k not in serial.steps]


def judge(
    serial: Record, parallel: Record, controls: Sequence[Record], tolerance: float
) -> Verdict:
    noise = _Noise([findings(serial, control) for control in controls])
    verdict = Verdict()
    for each in findings(serial, parallel):
        size, place = each.difference.size, each.place
        if size > tolerance and size <= _MARGIN * (explained := noise.like(each)):
            verdict.rounding.append(each)
            if (usual := explained if math.isinf(size) else noise.usual(place)) > _UNSTEADY:
                verdict.unsteady[place] = usual
            continue
        verdict.largest[place] = max(size, verdict.largest.get(place, 0.0))
        if size > tolerance:
            verdict.faults.append(each)
    return verdict


class _Noise:
    """How far the control runs are from the serial one."""

    def __init__(self, controls: list[list[Finding]]) -> None:
        self._sizes: dict[Place, dict[str, dict[int, float]]] = defaultdict(dict)
        self._usual: dict[Place, float] = {}
        self._strays = False
        for place, step, name, (size, _) in (each for control in controls for each in control):
            by_step = self._sizes[place].setdefault(name, {})
            by_step[step] = max(size, by_step.get(step, 0.0))
            self._strays |= name == "the step"

    def like(self, finding: Finding) -> float:
        if finding.name == "the step":
            return math.inf if self._strays else 0.0
        by_step = self._sizes[finding.place].get(finding.name) or {0: 0.0}
        return max(by_step.get(finding.step, 0.0), statistics.median_low(by_step.values()))

    def usual(self, place: Place) -> float:
        """In training, for the loss or for most values: a few may be all rounding. Else for any."""
        if place not in self._usual:
            sizes = {
                name: statistics.median_low(by_step.values())
                for name, by_step in self._sizes[place].items()
                if not name.endswith(BEFORE)
            }
            typical = statistics.median_low if place.trains else max
            self._usual[place] = max(typical([0.0, *sizes.values()]), sizes.get(LOSS, 0.0))
        return self._usual[place]
