"""What matex-comm costs besides time in a step: memory, its drift over a long run, and start-up.

Every figure comes from fresh processes, so that no model inherits the heap of another.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import report
from harness.contenders import MATEX, ONE_CORE, Contender
from harness.jobs import Job, JobError
from harness.workloads import WORKLOADS

_ALLOWANCE = 100e6
_SAMPLES = 10


def _build(job: Job, model: str) -> dict[str, Any]:
    replies = job.ask("build", name=model, shares=1)
    job.check_engaged(replies)
    return replies[0]


def peak_memory(model: str) -> dict[str, Any]:
    """The largest rank's peak resident bytes. Pages that ranks share count in full for each."""
    peaks = {}
    for contender in (ONE_CORE, MATEX):
        with Job(contender, sys.executable) as job:
            peaks["gradient_bytes"] = _build(job, model)["gradient_bytes"]
            job.ask("run", timed=True, steps=4)
            peaks[contender.name] = max(rank.peak_rss for rank in job.usage())
    return peaks


def drift(steps: int) -> list[int]:
    """The resident bytes of all ranks together, after each tenth of a long run."""
    resident = []
    with Job(MATEX, sys.executable) as job:
        _build(job, "tiny")
        for _ in range(_SAMPLES):
            job.ask("run", timed=True, steps=max(1, steps // _SAMPLES))
            resident.append(sum(rank.pss for rank in job.usage()))
    return resident


def startup_seconds(contender: Contender) -> float:
    """From the launch to the end of the first step."""
    began = time.monotonic()
    with Job(replace(contender, script="startup.py"), sys.executable) as job:
        job.check_engaged(job.ask("first_step", name="tiny", size=8, rows=8))
        return time.monotonic() - began


def _memory_table(peaks: dict[str, dict[str, Any]]) -> str:
    rows = []
    for model, peak in peaks.items():
        limit = peak["one_core"] + peak["gradient_bytes"] + _ALLOWANCE
        figures = (peak["gradient_bytes"], peak["one_core"], peak["matex"], limit)
        rows.append([model, *(f"{figure / 1e6:.0f}" for figure in figures)])
    header = ["Model", "Gradients, MB", "Serial peak", "Peak of a rank", "Serial + gradients + 100"]
    return report.markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["mlp", "resnet50"])
    parser.add_argument("--steps", type=report.positive, default=10_000)
    parser.add_argument("--rounds", type=report.positive, default=7, help="of start-ups")
    parser.add_argument("--json", type=Path, default=Path("footprint.json"))
    options = parser.parse_args()

    peaks = {model: peak_memory(model) for model in options.models}
    print(_memory_table(peaks))

    resident = drift(options.steps)
    listed = ", ".join(f"{size / 1e6:.1f}" for size in resident)
    print(f"\nThe job's resident MB after each tenth of {options.steps:,} steps: {listed}")

    rounds = [(startup_seconds(ONE_CORE), startup_seconds(MATEX)) for _ in range(options.rounds)]
    serial, parallel = zip(*rounds)
    extra = [ours - theirs for theirs, ours in rounds]
    print(
        f"\nSeconds from launch to the end of the first step: {report.with_spread(serial)} serial, "
        f"{report.with_spread(parallel)} at two ranks, {report.with_spread(extra)} more."
    )
    startup = {"one_core": serial, "matex": parallel}
    results = {"command": sys.argv, "peaks": peaks, "resident": resident, "startup": startup}
    options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
