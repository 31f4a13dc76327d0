"""Check the model of `step_model.py` against runs on limited links, and project to 1,024 nodes."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import report
from harness.contenders import ONE_CORE
from harness.jobs import Job
from harness.links import LINKS
from harness.step_model import Fabric, Profile, step_seconds
from harness.workloads import FULL_SIZE

NODES = (4, 16, 64, 256, 1024)
# Read off the MaTEx paper's charts.
PAPER_AT_16 = {"alexnet": 10.9, "googlenet": 14.7, "inception_v3": 14.5, "resnet50": 15.3}
_WEAK_ROWS = 32


def check(
    run: dict[str, Any], profile_of: Callable[..., Profile], bucket_bytes: int
) -> list[dict[str, Any]]:
    """Predict the measured steps. Only the ceiling and the link's probe inform a prediction."""
    checks = []
    for link, probe in run["links"].items():
        if not LINKS[link].tcp:
            continue
        fabric = Fabric(**probe)
        for model, heat in report.heats(run, link).items():
            for name, overlap in (("matex", True), ("matex_no_overlap", False)):
                if not {name, "ceiling"} <= heat.keys():
                    continue
                workload = run["workloads"][model]
                rows = workload["batch"] // 2
                profile = profile_of(model, workload["size"], rows)
                speed = step_seconds(profile, rows, 1, fabric) / median(heat["ceiling"])
                predicted = step_seconds(profile, rows, 2, fabric, speed, bucket_bytes, overlap)
                checks.append(
                    {"model": model, "link": link, "contender": name}
                    | {"measured": median(heat[name]), "predicted": predicted}
                )
    return checks


def project(model: str, step: Callable[[int, int], float]) -> dict[str, Any]:
    """Speed-ups over one node, given the seconds of a step with so many rows on so many nodes."""
    batch = FULL_SIZE[model].batch
    strong = [step(batch, 1) / step(math.ceil(batch / n), n) if n <= batch else None for n in NODES]
    weak = [n * step(_WEAK_ROWS, 1) / step(_WEAK_ROWS, n) for n in NODES]
    return {"batch": batch, "strong": strong, "weak": weak}


def _check_table(checks: list[dict[str, Any]]) -> str:
    rows = (
        [
            *(c[key] for key in ("model", "link", "contender")),
            *(f"{1e3 * c[key]:.0f}" for key in ("measured", "predicted")),
            f"{c['predicted'] / c['measured'] - 1:+.0%}",
        ]
        for c in checks
    )
    header = ["Model", "Link", "Contender", "Measured, ms", "Predicted, ms", "Error"]
    return report.markdown(header, rows)


def _projection_tables(projected: dict[str, dict[str, Any]]) -> str:
    def cells(speedups: list[float | None]) -> list[str]:
        return ["" if speedup is None else f"{speedup:.1f}" for speedup in speedups]

    nodes = [f"{n:,} nodes" for n in NODES]
    strong = ([m, p["batch"], *cells(p["strong"]), PAPER_AT_16[m]] for m, p in projected.items())
    weak = ([m, *cells(p["weak"])] for m, p in projected.items())
    return "\n\n".join(
        [
            "Projected speed-up at a fixed global batch (blank: fewer rows than nodes):",
            report.markdown(["Model", "Batch", *nodes, "The paper, measured at 16"], strong),
            f"Projected speed-up at {_WEAK_ROWS} rows on each node:",
            report.markdown(["Model", *nodes], weak),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="JSON from training.py")
    parser.add_argument("--models", nargs="+", choices=FULL_SIZE, default=list(FULL_SIZE))
    parser.add_argument("--node-speed", type=report.positive, default=16, help="in cores like ours")
    parser.add_argument("--gbit", type=report.positive, default=56)
    parser.add_argument("--latency-us", type=float, default=2)
    parser.add_argument("--bucket-bytes", type=report.positive, default=4 << 20)
    parser.add_argument("--json", type=Path, default=Path("projection.json"))
    options = parser.parse_args()
    fabric = Fabric(options.latency_us * 1e-6, options.gbit * 1e9 / 8)
    assumed = {"fabric": fabric, "speed": options.node_speed, "bucket_bytes": options.bucket_bytes}

    with Job(replace(ONE_CORE, script="layer_times.py"), sys.executable) as job:

        @cache
        def profile_of(model: str, size: int, *batches: int) -> Profile:
            return job.ask("profile", name=model, size=size, batches=batches)[0]

        checks = check(report.load(options.runs), profile_of, options.bucket_bytes)
        projected = {}
        for model in options.models:
            profile = profile_of(model, FULL_SIZE[model].size, 1, 16)
            projected[model] = project(model, partial(step_seconds, profile, **assumed))

    results = {"command": sys.argv, "checks": checks, "nodes": NODES, "projected": projected}
    options.json.write_text(json.dumps(results, indent=1))
    print(_check_table(checks) if checks else "Unchecked: no run on a limited link was given.")
    print(
        f"\nA projection, not a measurement. It assumes full-size images, nodes as fast as "
        f"{options.node_speed} of these cores, and {options.gbit} Gbit/s at "
        f"{options.latency_us:g} µs. The paper measured other hardware.\n"
    )
    print(_projection_tables(projected))


if __name__ == "__main__":
    main()
