"""What `matex plan` draws."""

import textwrap
from typing import Any

from matex_comm.forecast import model
from matex_comm.forecast.costs import milliseconds
from matex_comm.forecast.report import Report


def draw(report: Report, path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Names and paths are the user's text, in which a dollar sign is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        _parts(left, report)
        _gains(right, report)
        for axes in (left, right):
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)


def _parts(axes: Any, report: Report) -> None:
    rows = range(len(report.parts))
    divided = [1e3 * part.seconds * part.divided for part in report.parts]
    whole = [1e3 * part.seconds * (1 - part.divided) for part in report.parts]
    axes.barh(rows, divided, color="tab:blue", label="divided")
    axes.barh(rows, whole, left=divided, color="tab:orange", label="whole on every rank")
    axes.set_yticks(rows, [", ".join(filter(None, part.place)) for part in report.parts])
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    step = milliseconds(report.rehearsals[0].seconds)
    axes.set(xlabel="ms", xlim=0, title=f"A step of {step} ms in one process")
    axes.legend(frameon=False, loc="best")


def _gains(axes: Any, report: Report) -> None:
    ranks = [each.ranks for each in report.forecasts]
    gains = [report.gain(each) for each in report.forecasts]
    axes.plot(ranks, ranks, color="silver", label="ideal")
    axes.plot(ranks, gains, "o--", color="tab:blue", label="projection")
    axes.axvline(model.enough(report.forecasts).ranks, color="tab:orange", linestyle=":")
    for count, gain in zip(ranks, gains):
        axes.annotate(f"{gain:.1f}", (count, gain), (0, 6), textcoords="offset points", ha="center")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, map(str, ranks))
    axes.minorticks_off()
    axes.set(
        xlabel="ranks\n" + textwrap.fill(report.assumptions(), 40), ylabel="gain over one rank"
    )
    axes.set(ylim=(0, 1.3 * max(gains)), title=report.advice())
    axes.legend(frameon=False)
