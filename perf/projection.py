"""Check the step model of `matex plan` against measured runs, and project the paper's networks."""

import argparse
import functools
import json
import os
import sys
from pathlib import Path
from statistics import median
from typing import Any

import report
from harness import links
from harness.contenders import MATEX, PROBE
from harness.jobs import Job
from harness.workloads import FULL_SIZE, WORKLOADS

from matex_comm.cli.rehearser import Script
from matex_comm.forecast.costs import OPTIMIZER
from matex_comm.forecast.model import Cluster, Link, forecast

NODES = (16, 64, 256)
# Read off the MaTEx paper's charts.
PAPER_AT_16 = {"alexnet": 10.9, "googlenet": 14.7, "inception_v3": 14.5, "resnet50": 15.3}
_PERF = Path(__file__).absolute().parent
# One node's batch is timed in pieces, as all of it takes minutes and tens of GB. Small ones would
# flatter AlexNet, since each piece reads all its weights.
_PIECES = dict.fromkeys(FULL_SIZE, 8) | {"alexnet": 2}


def _script(model: str, batch: int, size: int, steps: int) -> Script:
    command = [str(_PERF / "workers" / "rehearsed.py"), model, str(batch), str(size)]
    return Script(command, steps, timeout=3600)


def check(model: str, link: links.Link, steps: int) -> dict[str, Any]:
    """Predict a step at two ranks, between two turns of a real job. Of that job, only the probe of
    its link informs the prediction."""
    script = _script(model, WORKLOADS[model].batch, WORKLOADS[model].size, steps)
    with links.Network() as network:
        network.limit(link)
        start = functools.partial(Job, python=sys.executable, prefix=network.prefix)
        with start(PROBE, environment=link.environment) as probe:
            cluster = Cluster(Link(**probe.ask("probe")[0]), ranks_per_host=1 if link.tcp else 2)
        with start(MATEX, environment=link.environment) as job:

            def turn() -> list[float]:
                return [job.ask("run", True, steps=2)[0]["seconds"] for _ in range(steps + 1)][1:]

            job.ask("build", name=model, shares=1)
            measured = turn()
            [rehearsal] = script.rehearse([(2, cluster)])
            calibrated = script.calibrate(cluster, rehearsal)
            measured += turn()
    return {
        "model": model,
        "link": link.name,
        "measured": median(measured),
        "rehearsed": forecast(rehearsal, cluster).seconds,
        "predicted": forecast(rehearsal, calibrated).seconds,
    }


def project(model: str, cluster: Cluster, steps: int) -> dict[str, Any]:
    """Speed-ups over one node, with one rank on each."""
    batch, size = FULL_SIZE[model].batch, FULL_SIZE[model].size
    [piece] = _script(model, batch // _PIECES[model], size, steps).rehearse([(1, cluster)])
    update = sum(cost.seconds for cost in piece.costs if cost.place.label == OPTIMIZER)
    alone = (_PIECES[model] * (piece.seconds - update) + update) / cluster.speed
    jobs = [(nodes, cluster) for nodes in NODES if nodes <= batch]
    rehearsals = _script(model, batch, size, steps).rehearse(jobs)
    forecasts = [forecast(rehearsal, cluster) for rehearsal in rehearsals]
    return {
        "batch": batch,
        "one_node": alone,
        "seconds": [each.seconds for each in forecasts],
        "link": [each.waiting for each in forecasts],
        "speedups": [alone / each.seconds for each in forecasts],
    }


def _check_table(checks: list[dict[str, Any]]) -> str:
    rows = (
        [
            *(c[key] for key in ("model", "link")),
            *(f"{1e3 * c[key]:.0f}" for key in ("measured", "predicted")),
            *(f"{c[key] / c['measured'] - 1:+.0%}" for key in ("predicted", "rehearsed")),
        ]
        for c in checks
    )
    header = ["Model", "Link", "Measured, ms", "Predicted, ms", "Error", "Without the real pair"]
    return report.markdown(header, rows)


def _projection_table(projected: dict[str, dict[str, Any]]) -> str:
    def cells(speedups: list[float]) -> list[str]:
        return [f"{speedup:.1f}" for speedup in speedups] + [""] * (len(NODES) - len(speedups))

    rows = ([m, p["batch"], *cells(p["speedups"]), PAPER_AT_16[m]] for m, p in projected.items())
    nodes = [f"{n} nodes" for n in NODES]
    return report.markdown(["Model", "Batch", *nodes, "The paper, measured at 16"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", nargs="*", choices=WORKLOADS, default=[], help="these models")
    parser.add_argument("--links", nargs="+", choices=links.LINKS, default=["shm", "1gbit"])
    parser.add_argument("--models", nargs="*", choices=FULL_SIZE, default=list(FULL_SIZE))
    parser.add_argument("--node-speed", type=report.positive, default=16, help="in cores like ours")
    parser.add_argument("--gbit", type=report.positive, default=56)
    parser.add_argument("--latency-us", type=float, default=2)
    parser.add_argument("--steps", type=report.positive, default=5, help="as for matex plan")
    parser.add_argument("--json", type=Path, default=Path("projection.json"))
    options = parser.parse_args()
    os.environ.update(PYTHONPATH=str(_PERF), PERF_RANK="0", CUDA_VISIBLE_DEVICES="")
    link = Link(options.latency_us * 1e-6, options.gbit * 1e9 / 8)
    cluster = Cluster(link, speed=options.node_speed)

    pairs = ((model, links.LINKS[name]) for model in options.check for name in options.links)
    checks = []
    for pair in pairs:
        checks.append(check(*pair, options.steps))
        print(checks[-1], file=sys.stderr)
    projected = {model: project(model, cluster, options.steps) for model in options.models}

    results = {"command": sys.argv, "checks": checks, "nodes": NODES, "projected": projected}
    options.json.write_text(json.dumps(results, indent=1))
    print(_check_table(checks) if checks else "Unchecked: no model was named with --check.")
    if projected:
        print(
            f"\nA projection of speed-ups, not a measurement. It assumes full-size images, nodes "
            f"as fast as {options.node_speed} of these cores, and {options.gbit} Gbit/s at "
            f"{options.latency_us:g} µs. The paper measured other hardware.\n"
        )
        print(_projection_table(projected))


if __name__ == "__main__":
    main()
