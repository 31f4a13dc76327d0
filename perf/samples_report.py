"""The tables and the plot of `samples.py`."""

from pathlib import Path
from typing import Any

import report

Results = dict[str, Any]
# Each model's name, and its input in terms of its size.
_NAMES = {
    "volume": ("3-D U-Net", "{0} × {2} × {2}"),
    "field": ("Global field", "{0} × {1}"),
    "sequence": ("Long sequence", "{0:,}"),
    "operator": ("Fourier operator", "{0}²"),
    "graph": ("Graph network", "{0:,} nodes"),
    "language": ("Language model", "{0} tokens"),
    "resnet50": ("ResNet-50", "{0}²"),
}


def _input(name: str, figures: Results) -> str:
    batch, size = (figures["workload"][key] for key in ("batch", "size"))
    sample = _NAMES[name][1].format(size, 2 * size, size // 2)
    return f"one of {sample}" if name == "graph" else f"{batch} of {sample}"


def _gains(found: Results) -> dict[tuple[str, str], dict[int, float]]:
    """For each model and input: the gain by the number of ranks."""
    gains: dict[tuple[str, str], dict[int, float]] = {}
    for name, by_ranks in found.items():
        for ranks, figures in sorted(by_ranks.items(), key=lambda item: int(item[0])):
            gain = min(figures["alone"]) / min(figures["busiest"])
            gains.setdefault((name, _input(name, figures)), {})[int(ranks)] = gain
    return gains


def _projected(figures: Results) -> dict[int, float]:
    return {int(ranks): figures["alone"] / each for ranks, each in figures["seconds"].items()}


def _by_ranks(gains: dict[tuple[str, str], dict[int, float]]) -> str:
    columns = sorted({ranks for each in gains.values() for ranks in each})
    rows = (
        [_NAMES[name][0], batch, *(f"{each[n]:.1f}" if n in each else "" for n in columns)]
        for (name, batch), each in gains.items()
    )
    return report.markdown(["Model", "Batch", *(f"{n} ranks" for n in columns)], rows)


def _cpu(found: Results) -> str:
    title = "One thread's CPU time over the busiest rank's, with 2 ranks on a host:"
    return f"{title}\n\n{_by_ranks(_gains(found))}"


def _wall(found: Results) -> str:
    rows = (
        [
            _NAMES[name][0],
            _input(name, figures),
            report.with_spread(figures["alone"], 1e3, 0),
            report.with_spread(report.speedups(figures, "together", "alone")),
        ]
        for name, figures in found.items()
    )
    return report.markdown(["Model", "Batch", "One core, ms", "Gain in wall time at 2 ranks"], rows)


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def _memory(found: Results) -> str:
    first, *workers = found["by_rank"]
    added = {"Alone": found["alone"], "The largest worker": max(workers), "Rank 0": first}
    rows = ([who, _megabytes(n), f"{n / found['alone']:.2f}"] for who, n in added.items())
    title = f"{found['parameters'] / 1e6:.0f}M weights under Adam, at {len(workers) + 1} hosts"
    return report.markdown([title, "Adds, MB", "Over alone"], rows)


def _cap(found: Results) -> str:
    rows = [
        ["Alone, with no cap", "Trains", _megabytes(found["uncapped"])],
        ["Alone", "Runs out of memory" if found["fails_alone"] else "Trains", ""],
        [f"{len(found['by_rank'])} ranks", "Trains", _megabytes(max(found["by_rank"]))],
    ]
    name = found["model"]
    title = (
        f"{_NAMES[name][0]}, {_input(name, found)}, under {_megabytes(found['cap'])} MB a process"
    )
    return report.markdown([title, "Outcome", "Largest resident peak, MB"], rows)


def _assumptions(found: Results) -> str:
    link = next(iter(found.values()))
    return (
        f"the forecast of matex plan, for 2 ranks on a host and links of {link['gbit']} Gbit/s "
        f"and {link['latency_us']:g} µs"
    )


def _projection(found: Results) -> str:
    gains = {(name, _input(name, each)): _projected(each) for name, each in found.items()}
    return f"A projection, not a measurement: {_assumptions(found)}.\n\n{_by_ranks(gains)}"


TABLES = {"cpu": _cpu, "wall": _wall, "memory": _memory, "cap": _cap, "projection": _projection}


def tables(results: Results) -> str:
    return "\n\n".join(table(results[part]) for part, table in TABLES.items() if results.get(part))


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, projected = Figure(figsize=(10, 4.8), layout="constrained"), results.get("projection")
    [[measured, *rest]] = figure.subplots(1, 1 + bool(projected), squeeze=False)
    colours = {name: f"C{number}" for number, name in enumerate(_NAMES)}

    def draw(axes: Any, name: str, gains: dict[int, float], style: str, **more: Any) -> None:
        axes.plot(list(gains), list(gains.values()), style, color=colours[name], **more)

    gains = _gains(results["cpu"])
    for (name, batch), each in gains.items():
        style = "o-" if len(each) > 1 else "s"
        draw(measured, name, each, style, label=f"{_NAMES[name][0]}, {batch}", markersize=4)
    measured.set(title="Measured", ylabel="one thread's CPU time over the busiest rank's")
    for axes in rest:
        for name, figures in projected.items():
            batch = _input(name, figures)
            draw(axes, name, _projected(figures), "--", label=f"{_NAMES[name][0]}, {batch}")
            draw(axes, name, gains.get((name, batch), {}), "s", markersize=4)
        axes.set(title="Projection, not a measurement", ylabel="gain in a step's time")
        figure.supxlabel(f"Dashed: {_assumptions(projected)}. Squares are measured.", fontsize=8)
    for axes in (measured, *rest):
        ranks = sorted({int(n) for line in axes.lines for n in line.get_xdata()})
        axes.plot(ranks, ranks, ":", color="grey", label="ideal")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("ranks")
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=110)
