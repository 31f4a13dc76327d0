"""What `matex plan` prints."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from matex_comm.forecast import model
from matex_comm.forecast.costs import SHARED, Place, milliseconds, totals
from matex_comm.forecast.model import Cluster, Forecast, Rehearsal

_MOST_PARTS, _LEAST_SHARE = 12, 0.01


class Part(NamedTuple):
    place: Place
    seconds: float  # in one process
    divided: float  # the share of it that the ranks divide


@dataclass
class Report:
    rehearsals: list[Rehearsal]  # of 1 rank, and then of ever more
    cluster: Cluster

    @cached_property
    def forecasts(self) -> list[Forecast]:
        return [model.forecast(rehearsal, self.cluster) for rehearsal in self.rehearsals]

    def gain(self, forecast: Forecast) -> float:
        return self.forecasts[0].seconds / forecast.seconds

    @cached_property
    def parts(self) -> list[Part]:
        """The largest, and then all others as one."""
        alone, parallel = self.rehearsals[:2]
        everything = totals(parallel.costs, lambda cost: cost.place)
        shared = totals((c for c in parallel.costs if c.kind in SHARED), lambda cost: cost.place)

        def divided(place: Place) -> float:
            """As a share of one process's time, which has every rank's part in it."""
            part, whole = shared.get(place, 0), everything.get(place, 0) - shared.get(place, 0)
            return parallel.ranks * part / (parallel.ranks * part + whole) if part else 0

        parts = [Part(p, s, divided(p)) for p, s in totals(alone.costs, lambda c: c.place).items()]
        shown = [p for p in parts[:_MOST_PARTS] if p.seconds >= _LEAST_SHARE * alone.seconds]
        if len(rest := parts[len(shown) :]) < 2:
            return parts
        seconds = sum(part.seconds for part in rest)
        share = sum(part.seconds * part.divided for part in rest) / seconds
        return [*shown, Part(Place(f"{len(rest)} smaller parts", ""), seconds, share)]

    def assumptions(self) -> str:
        link, cluster = self.cluster.link, self.cluster
        return (
            f"{_count(cluster.ranks_per_host, 'rank')} of {_count(cluster.cores, 'core')} on each "
            f"host, and links of {8e-9 * link.bandwidth:.3g} Gbit/s and {1e6 * link.latency:.3g} µs"
        )

    def advice(self) -> str:
        enough, last = model.enough(self.forecasts), self.forecasts[-1]
        if enough.ranks == 1:
            return "Little is gained with more than one rank."
        if enough is last:
            return f"The gain still grows at {last.ranks} ranks."
        return f"Little is gained past {enough.ranks} ranks."

    def _caveats(self) -> str:
        crowding = (
            f"Two real ranks here each took {self.cluster.crowding:.2f} times as long as one with "
            "the host to itself, which is counted. More may slow each other more."
            if self.cluster.crowding
            else "The ranks of a host also slow each other, which could not be timed here."
        )
        return (
            "A projection takes all cores for as fast as these, and leaves out stragglers and "
            f"congestion, so expect less. {crowding * (self.cluster.ranks_per_host > 1)}"
        )

    def text(self) -> str:
        step = self.rehearsals[0].seconds
        parts = [
            [*place, milliseconds(seconds), f"{seconds / step:.0%}", f"{divided:.0%}"]
            for place, seconds, divided in self.parts
        ]
        forecasts = [
            [
                str(each.ranks),
                str(self.cluster.hosts(each.ranks)),
                *map(milliseconds, (each.seconds, each.waiting)),
                f"{self.gain(each):.1f}",
                f"{self.gain(each) / each.ranks:.0%}",
                f"{each.memory / 1e6:,.0f}",
                {1: "measured", 2: "estimate"}.get(each.ranks, "projection"),
            ]
            for each in self.forecasts
        ]
        splits = [
            [str(each.ranks), each.splits if each.divided else "not at all"]
            for each in self.rehearsals[1:]
        ]
        header = ["Ranks", "Hosts", "Step, ms", "Link, ms", "Gain", "Efficiency", "MB a rank", ""]
        cores = _count(self.cluster.cores, "core")
        return "\n\n".join(
            [
                f"A step takes {milliseconds(step)} ms in one process on {cores}.",
                _table(["Where it goes", "Line", "ms", "Share", "Divided"], parts, left=(0, 1)),
                f"With {self.assumptions()}:",
                _table(header, forecasts, left=(7,)),
                _table(["Ranks", "How they divide a step"], splits, left=(1,)),
                self.advice(),
                textwrap.fill(self._caveats(), 90),
            ]
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _table(header: list[str], rows: list[list[str]], left: Sequence[int]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if place in left else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in (header, *rows)
    )
