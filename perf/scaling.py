"""A rank's CPU time at N ranks on N times the batch, over one process's on the batch itself.

It shows what does not divide, on a machine with fewer cores than ranks. Ranks that share a core
sleep while they wait; what CPU time their waits do take is counted against them.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import report
from harness.contenders import MATEX, ONE_CORE
from harness.jobs import Job, JobError
from harness.workloads import BY_REQUEST, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [name for name in WORKLOADS if name not in BY_REQUEST]
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=models)
    parser.add_argument("--ranks", type=report.positive, default=8)
    parser.add_argument("--rounds", type=report.positive, default=3)
    parser.add_argument("--json", type=Path, default=Path("scaling.json"))
    options = parser.parse_args()
    seconds: dict[str, dict[str, list[float]]] = {}
    crowd = replace(MATEX, ranks=options.ranks, crowded=True)
    with Job(ONE_CORE, sys.executable) as alone, Job(crowd, sys.executable) as ranks:
        for model in options.models:
            heat = seconds[model] = {ONE_CORE.name: [], crowd.name: []}
            for job in (alone, ranks):
                job.check_engaged(job.ask("build", name=model, shares=1, times=job.contender.ranks))
                job.ask("run", timed=True, steps=2)
            for job in (alone, ranks) * options.rounds:
                before = job.usage()
                job.ask("run", timed=True, steps=1)
                spent = (now.cpu_seconds - was.cpu_seconds for was, now in zip(before, job.usage()))
                heat[job.contender.name].append(max(spent))
            for job in (alone, ranks):
                job.ask("finish")
    options.json.write_text(json.dumps({"command": sys.argv, "seconds": seconds}))
    table = (
        [model, *(report.with_spread(each, 1e3, 0) for each in heat.values()), ratio]
        for model, heat in seconds.items()
        for ratio in [report.with_spread(report.speedups(heat, *heat))]
    )
    print(report.markdown(["Model", "One process, ms", "The busiest rank, ms", "Ratio"], table))


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
