"""The time from `fit` to the end of its first step, alone on both cores and at two ranks."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import report
from harness.contenders import CONTENDERS
from harness.jobs import Job, JobError

# The model, its size and the rows of a batch.
CASES = [("resnet50", 64, 12), ("deep", 100, 64), ("deep", 300, 64)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=report.positive, default=3)
    parser.add_argument("--json", type=Path, default=Path("first_step.json"))
    options = parser.parse_args()
    seconds: dict[str, dict[str, list[float]]] = {}
    serial, parallel = (replace(CONTENDERS[n], script="startup.py") for n in ("two_cores", "matex"))
    for name, size, rows in CASES * options.rounds:
        for contender in (serial, parallel):
            with Job(contender, sys.executable) as job:  # A fresh one, which frees no older model.
                replies = job.ask("first_step", name=name, size=size, rows=rows)
                job.check_engaged(replies)
            heat = seconds.setdefault(f"{name} {size}", {})
            heat.setdefault(contender.name, []).append(max(r["seconds"] for r in replies))
    options.json.write_text(json.dumps({"command": sys.argv, "seconds": seconds}, indent=1))
    table = (
        [case, *map(report.with_spread, [*heat.values(), report.speedups(heat, *heat)])]
        for case, heat in seconds.items()
    )
    print(report.markdown(["Model", "Alone, s", "Two ranks, s", "Ratio"], table))


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
