"""Print the tables of a run of `training.py`, and draw its plot."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median, quantiles
from typing import Any

from harness.contenders import CONTENDERS, SERIAL, TF_215

Heat = dict[str, list[float]]  # For one model on one link: each contender's step time by round.

_RIVALS = ("one_core", *SERIAL, "released", "matex_stock", "mpi4py", "mirrored")


def positive(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def quartiles(samples: Sequence[float]) -> list[float]:
    return quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3


def with_spread(samples: Sequence[float], scale: float = 1, digits: int = 2) -> str:
    """The median, and half the interquartile range."""
    low, middle, high = (scale * value for value in quartiles(samples))
    return f"{middle:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def heats(run: dict[str, Any], link: str) -> dict[str, Heat]:
    found: dict[str, Heat] = {}
    for result in run["results"]:
        if result["link"] == link:
            found.setdefault(result["model"], {})[result["contender"]] = result["seconds"]
    return found


def speedups(heat: Heat, name: str, baseline: str) -> list[float]:
    """Throughput of `name` over that of `baseline`, round by round; empty if either is absent."""
    return [theirs / ours for ours, theirs in zip(heat.get(name, ()), heat.get(baseline, ()))]


def _ratio(heat: Heat, name: str, baseline: str) -> str:
    ratios = speedups(heat, name, baseline)
    return with_spread(ratios) if ratios else ""


def _best(heat: Heat, names: Iterable[str]) -> str:
    return min(heat.keys() & names, key=lambda name: median(heat[name]), default="")


def _best_horovod(heat: Heat) -> str:
    return _best(heat, [name for name in heat if name.startswith("horovod")])


def _by_model(rows: dict[str, dict[str, str]]) -> str:
    """A table of the columns in which some model has a figure."""
    first = next(iter(rows.values()))
    columns = [column for column in first if any(row[column] for row in rows.values())]
    if not columns:
        return "No pair of contenders to compare."
    return markdown(
        ["Model", *columns], ([model, *(row[c] for c in columns)] for model, row in rows.items())
    )


def _step_times(heat: Heat) -> dict[str, str]:
    return {name: with_spread(heat[name], 1e3, 0) if name in heat else "" for name in CONTENDERS}


def _ratios(heat: Heat) -> dict[str, str]:
    pairs = [
        ("matex", "ceiling"),
        ("matex_local", "ceiling"),
        *(("matex", rival) for rival in _RIVALS),
        ("matex_compiled", "compiled"),
        ("matex_compiled", "compiled_one_core"),
        ("matex_fp16", "matex"),
        ("matex_bf16", "matex"),
        ("matex_tf215", "ceiling_tf215"),
    ]
    cells = {f"{name} / {baseline}": _ratio(heat, name, baseline) for name, baseline in pairs}
    cells["matex / best serial"] = _ratio(heat, "matex", _best(heat, SERIAL))
    return cells | {"matex_tf215 / best horovod": _ratio(heat, "matex_tf215", _best_horovod(heat))}


def _shares_of_peak(run: dict[str, Any], link: str) -> dict[str, str]:
    """Our multiply-adds a second, over those of the run's fastest large product."""
    peak = max((result.get("rate", 0) for result in run["results"]), default=0)
    ours = (r for r in run["results"] if (r["contender"], r["link"]) == ("matex", link))
    return {
        r["model"]: with_spread([r["multiply_adds"] / each / peak for each in r["seconds"]])
        for r in ours
        if peak and r.get("multiply_adds")
    }


def _with_means(rows: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    def mean(column: str) -> str:
        medians = [float(row[column].split()[0]) for row in rows.values() if row[column]]
        return f"{geometric_mean(medians):.2f}" if medians else ""

    return rows | {"Geometric mean": {column: mean(column) for column in next(iter(rows.values()))}}


def _hidden(heat: Heat) -> str | None:
    """The share of communication that overlap hides: what it saves, over what there is to save."""
    if not {"matex", "matex_no_overlap", "ceiling"} <= heat.keys():
        return None
    exposed, ceiling = median(heat["matex_no_overlap"]), median(heat["ceiling"])
    if exposed <= ceiling:
        return None
    share = (exposed - median(heat["matex"])) / (exposed - ceiling)
    return (
        f"overlap hides {share:.0%} of {1e3 * (exposed - ceiling):.0f} ms of communication, "
        f"beside {1e3 * ceiling:.0f} ms of compute"
    )


def tables(run: dict[str, Any]) -> str:
    gradient_bytes = {result["model"]: result["gradient_bytes"] for result in run["results"]}
    divided = {r["model"]: f"{r['divided']:.1%}" for r in run["results"] if r.get("divided")}
    sizes = (
        [model, w["batch"], w["size"], f"{count / 1e6:.1f}", divided.get(model, "")]
        for model, count in gradient_bytes.items()
        for w in [run["workloads"][model]]
    )
    parts = [markdown(["Model", "Global batch", "Input size", "Gradients, MB", "Divided"], sizes)]
    for link, probe in run["links"].items():
        if not (models := heats(run, link)):
            continue
        shares = _shares_of_peak(run, link)
        ratios = {m: _ratios(h) | {"of the peak": shares.get(m, "")} for m, h in models.items()}
        parts += [
            f"### {link}",
            f"MPI measures {1e6 * probe['latency']:.0f} µs, and "
            f"{8e-9 * probe['bandwidth']:.2f} Gbit/s for each rank while both send.",
            "Milliseconds a step (median ± half the interquartile range):",
            _by_model({model: _step_times(heat) for model, heat in models.items()}),
            "Ratios of throughput, taken within each round:",
            _by_model(_with_means(ratios)),
        ]
        parts += [f"{model}: {text}." for model, heat in models.items() if (text := _hidden(heat))]
    parts += [f"Failed: {failure.splitlines()[0]}" for failure in run["failures"]]
    return "\n\n".join(parts)


def plot(run: dict[str, Any], path: Path) -> None:
    """One panel a link: our throughput over each baseline's, with the interquartile range."""
    from matplotlib.figure import Figure

    links = [link for link in run["links"] if heats(run, link)]
    figure = Figure(figsize=(14, 0.8 + 2.6 * len(links)), layout="constrained")
    legend = {}
    for axes, link in zip(figure.subplots(len(links), squeeze=False)[:, 0], links):
        models = heats(run, link)
        for position, heat in enumerate(models.values()):
            bars = {
                "plain python": speedups(heat, "matex", "two_cores"),
                "Horovod (TF 2.15)": speedups(heat, "matex_tf215", _best_horovod(heat)),
                "the best of oneDNN, XLA and JAX": speedups(heat, "matex", _best(heat, SERIAL)),
                "one core": speedups(heat, "matex", "one_core"),
            }
            for index, (label, ratios) in enumerate(bars.items()):
                if ratios:
                    low, middle, high = quartiles(ratios)
                    x, error = position + 0.2 * (index - 1.5), [[middle - low], [high - middle]]
                    legend[label] = axes.bar(x, middle, 0.18, yerr=error, color=f"C{index}")
                    axes.bar_label(legend[label], fmt="%.1f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(models)), [name.replace("_", "\n") for name in models])
        axes.set(title=link, ylabel="ratio of throughput", ymargin=0.15)
    title = "matex-comm at two ranks, against (above 1, matex-comm is faster):"
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, title=title)
    figure.savefig(path, dpi=130)


def _field(result: dict[str, Any]) -> tuple[str, str, bool]:
    """Ratios are taken among the results of one model, link and release of TensorFlow."""
    return result["model"], result["link"], CONTENDERS[result["contender"]].python == TF_215


def load(paths: Sequence[Path]) -> dict[str, Any]:
    """Join runs. A later run replaces a field whole, so no ratio spans two runs."""
    joined: dict[str, Any] = {"workloads": {}, "links": {}, "results": [], "failures": []}
    for path in paths:
        run = json.loads(path.read_text())
        replaced = set(map(_field, run["results"]))
        kept = [old for old in joined["results"] if _field(old) not in replaced]
        joined["results"] = kept + run["results"]
        joined["workloads"] |= run["workloads"]
        joined["links"] |= run["links"]
        joined["failures"] += run["failures"]
    return joined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, help="a .png or .svg file to draw")
    options = parser.parse_args()
    run = load(options.json)
    print(tables(run))
    if options.plot:
        plot(run, options.plot)


if __name__ == "__main__":
    main()
