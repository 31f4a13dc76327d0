"""The verdict in words, and the picture of the losses."""

import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterable

from matex_comm.cli.verify.record import LOSS, Place, Record, Step
from matex_comm.cli.verify.verdict import Finding, Verdict

_MOST_NAMES = 3


def lines(alone: Record, parallel: Record, verdict: Verdict, ranks: int) -> list[str]:
    counts = Counter(place for place, _ in alone.steps)
    names = {place: _name(place) for place in counts}
    width = max(map(len, names.values()))
    said = [f"{'':{width}}  Steps  Largest difference"]
    for place, count in counts.items():
        size = verdict.largest.get(place, 0.0)
        said.append(f"{names[place]:{width}}  {count:5}  {size:.1e}")
    said.append(f"\nWork divided: {parallel.divided:.0%} of the arithmetic")
    place = _main_place(alone)
    if all(times := [_seconds(record, place) for record in (alone, parallel)]):
        said.append(
            f"Speed-up:     {times[0] / times[1]:.2f} ({1e3 * times[0]:.1f} ms a step alone on all "
            f"cores, {1e3 * times[1]:.1f} ms at {ranks} ranks)"
        )
    if excused := [each for each in verdict.rounding if each.place not in verdict.unsteady]:
        said.append(f"Rounding:     {_some(excused)} (as far apart between serial runs)")
    if alone.cut:
        said.append(f"Not compared: the script from {_short(alone.cut)}")
    return said


def partings(verdict: Verdict) -> list[str]:
    """One line for each place, on its first step that differs."""
    said = []
    for place in dict.fromkeys(each.place for each in verdict.faults):
        here = [each for each in verdict.faults if each.place == place]
        step = min(each.step for each in here)
        first = [each for each in here if each.step == step]
        first.sort(key=lambda each: (each.name != LOSS, -each.difference.size))
        size, how = first[0].difference
        others = f"; also {_some(first[1:])}" if first[1:] else ""
        said.append(
            f"The runs part at step {step}, in {first[0].name} ({_name(place)}): it "
            f"{how if math.isinf(size) else f'differs by {size:.1e}'}{others}."
        )
    return said


def doubts(verdict: Verdict) -> list[str]:
    return [
        f"Even two serial runs differ at {_name(place)}"
        + (f", by {size:.0%}" if math.isfinite(size) else "")
        + ", so a fault could hide there. Seed what the script draws, and take nothing from the "
        "clock. If the model magnifies rounding so much, try it in float64."
        for place, size in verdict.unsteady.items()
    ]


def plot(alone: Record, parallel: Record, ranks: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, place = figure.subplots(), _main_place(alone)
    for record, style in (
        (alone, {"label": "alone", "linewidth": 4, "color": "silver"}),
        (parallel, {"label": f"{ranks} ranks", "linewidth": 1.2, "color": "tab:blue"}),
    ):
        losses = [math.nan if s.loss is None else s.loss for s in _steps(record, place)]
        axes.plot(range(1, len(losses) + 1), losses, **style)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path)


def _main_place(record: Record) -> Place:
    counts = Counter(place for place, _ in record.steps)
    return max(counts, key=lambda place: (place.trains, counts[place]))


def _steps(record: Record, place: Place) -> list[Step]:
    return [step for (where, _), step in record.steps.items() if where == place]


def _seconds(record: Record, place: Place) -> float:
    """From the end of one step to the end of the next, once they are warm; 0 if unknown."""
    clocks = [step.clock for step in _steps(record, place) if step.clock]
    gaps = [later - earlier for earlier, later in itertools.pairwise(clocks)]
    return statistics.median_low(gaps[1:] or gaps or [0.0])


def _name(place: Place) -> str:
    return f"{_short(place.line)}: {place.action}"


def _short(text: str) -> str:
    return text.removeprefix(os.getcwd() + os.sep)


def _some(found: Iterable[Finding]) -> str:
    names = list(dict.fromkeys(each.name for each in found))
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
