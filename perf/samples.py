"""Measure how well a small batch of large samples, and large weights, are divided.

  cpu         one thread's CPU time over the busiest rank's, with 2 ranks on each pretend host
  wall        a step's time on one core over that at 2 ranks, with a batch of 1
  memory      what a transformer of 50M weights under Adam adds to a process, alone and at 4 hosts
  cap         a sample that, under a cap on each process's memory, only several ranks can train
  projection  the forecast of `matex plan` for up to 256 ranks, which is no measurement

Each part replaces its own figures in the JSON file. The tables and the plot show all of that file.
"""

import argparse
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import report
import samples_report
from harness.contenders import MATEX, ONE_CORE
from harness.jobs import Job, JobError
from harness.workloads import WORKLOADS, Workload

from matex_comm.cli.rehearser import Script
from matex_comm.forecast.model import Cluster, Link, forecast
from matex_comm.runtime.errors import MatexError

Results = dict[str, Any]
_PERF = Path(__file__).absolute().parent
_SAMPLES = ("volume", "field", "sequence")
_MODELS = {name: WORKLOADS[name] for name in (*_SAMPLES, "operator", "graph", "language")}
_MODELS["resnet50"] = replace(WORKLOADS["resnet50_full"], batch=32)
_ENLARGED = {"volume": 128, "field": 360, "sequence": 6144}  # their sizes past 8 ranks
_TOO_LARGE = {"volume": 224, "field": 720, "sequence": 6144}  # and under the cap
_TRIAL = {"volume": 16, "field": 24, "sequence": 128, "operator": 32, "graph": 500}
_TRIAL |= {"language": 4, "resnet50": 32, "language_50m": 4}
_PROJECTED = (16, 32, 64, 128, 256)
_LOSS_TOLERANCE = 1e-3
# For all that is timed: an allocator that keeps its memory, as page faults are not work.
_LEVEL_FIELD = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}
_OUT_OF_MEMORY = "ResourceExhausted|MemoryError|bad_alloc|OOM|[Cc]ould not allocate"


class Bench:
    """The public methods are the parts. Each enters its figures in `found` as it gets them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._rounds = range(options.rounds)

    def cpu(self, found: Results) -> None:
        """The two sides take turns, and each one's least time counts."""
        with _job(1, _LEVEL_FIELD) as alone:
            for ranks in self._options.ranks:
                is_large = ranks > 8
                names = [name for name in self._options.models if name in _SAMPLES or not is_large]
                with _job(ranks, _LEVEL_FIELD, per_host=2) as together:
                    for name in names:
                        pair = _Pair(alone, together, name, self._workload(name, is_large))
                        alones, busiest = zip(*(pair.cpu_seconds() for _ in self._rounds))
                        figures = pair.finish() | {"alone": alones, "busiest": busiest}
                        found.setdefault(name, {})[str(ranks)] = figures
                        _say(f"{name} at {ranks} ranks: {min(alones) / min(busiest):.2f}")

    def wall(self, found: Results) -> None:
        with _job(1, _LEVEL_FIELD) as alone, _job(2, _LEVEL_FIELD) as together:
            for name in filter(_SAMPLES.__contains__, self._options.models):
                pair = _Pair(alone, together, name, replace(self._workload(name), batch=1))
                _, *turns = (pair.step() for _ in range(2 * len(self._rounds) + 2))
                figures = dict(zip(("alone", "together"), zip(*turns)))
                found[name] = pair.finish() | figures

    def memory(self, found: Results) -> None:
        """From the resident memory after a tiny model's step, to its peak."""
        with _job(1) as alone, _job(4, per_host=1) as together:
            _Pair(alone, together, "tiny", WORKLOADS["tiny"]).finish()
            before = [[rank.rss for rank in job.usage()] for job in (alone, together)]
            pair = _Pair(alone, together, "language_50m", self._workload("language_50m"))
            for _ in self._rounds:
                pair.step()
            [added], by_rank = (
                [rank.peak_rss - rss for rank, rss in zip(job.usage(), was)]
                for job, was in zip((alone, together), before)
            )
            found |= pair.finish() | {"alone": added, "by_rank": by_rank}

    def cap(self, found: Results) -> None:
        """RLIMIT_DATA leaves shared memory out, so each rank's resident peak is given too."""
        options = self._options
        name, cap = options.cap_model, options.cap_mb * 10**6
        size = (_TRIAL if options.trial else _TOO_LARGE)[name]
        workload = replace(WORKLOADS[name], batch=1, size=size)
        capped = ["prlimit", f"--data={cap}"]
        with _job(1) as alone, _job(options.cap_ranks, per_host=2, prefix=capped) as together:
            pair = _Pair(alone, together, name, workload)
            pair.step()
            [peak], peaks = ([rank.peak_rss for rank in job.usage()] for job in (alone, together))
            figures = pair.finish() | {
                "model": name,
                "cap": cap,
                "uncapped": peak,
                "by_rank": peaks,
            }
        with _job(1, prefix=capped) as alone:
            alone.connect()
            try:
                alone.ask("build", key="", name=name, workload=asdict(workload))
            except JobError as error:
                if not re.search(_OUT_OF_MEMORY, str(error)):
                    raise
                found |= figures | {"fails_alone": True}
            else:
                found |= figures | {"fails_alone": False}

    def projection(self, found: Results) -> None:
        options = self._options
        os.environ.update(PYTHONPATH=str(_PERF), PERF_RANK="0", CUDA_VISIBLE_DEVICES="")
        cluster = Cluster(Link(options.latency_us * 1e-6, options.gbit * 1e9 / 8), 2)
        with _job(1, _LEVEL_FIELD) as alone:
            for name in filter(_SAMPLES.__contains__, options.models):
                workload = self._workload(name, is_large=True)
                alone.ask("build", key=name, name=name, workload=asdict(workload))
                [step] = alone.ask("run", timed=True, key=name)
                command = [_PERF / "workers" / "rehearsed.py", name, workload.batch, workload.size]
                script = Script(list(map(str, command)), steps=3, timeout=3600)
                rehearsals = script.rehearse([(ranks, cluster) for ranks in _PROJECTED])
                found[name] = {
                    "workload": asdict(workload),
                    "gbit": options.gbit,
                    "latency_us": options.latency_us,
                    "alone": step["seconds"],
                    "seconds": {str(r.ranks): forecast(r, cluster).seconds for r in rehearsals},
                }

    def _workload(self, name: str, is_large: bool = False) -> Workload:
        workload = _MODELS.get(name) or WORKLOADS[name]
        size = _ENLARGED[name] if is_large else workload.size
        size = _TRIAL[name] if self._options.trial else size
        return replace(workload, size=size, batch=size if name == "graph" else workload.batch)


class _Pair:
    """One model, alone and in a job. The serial process keeps it for the next job."""

    def __init__(self, alone: Job, together: Job, name: str, workload: Workload) -> None:
        self._jobs, self._name, self._workload = (alone, together), name, asdict(workload)
        self._key, self._losses = f"{name} {workload}", [[], []]
        for job in self._jobs:
            replies = job.ask("build", key=self._key, name=name, workload=self._workload)
            job.check_engaged(replies)
        [self._built] = replies

    def step(self) -> list[float]:
        """Each side's wall time."""
        replies = [job.ask("run", timed=True, key=self._key)[0] for job in self._jobs]
        self._losses = [reply["losses"] for reply in replies]
        return [reply["seconds"] for reply in replies]

    def cpu_seconds(self) -> list[float]:
        """Of each side's busiest process, in one step. The other side is stopped meanwhile."""
        before = [job.usage() for job in self._jobs]
        self.step()
        return [
            max(now.cpu_seconds - was.cpu_seconds for was, now in zip(earlier, job.usage()))
            for earlier, job in zip(before, self._jobs)
        ]

    def finish(self) -> Results:
        self._jobs[1].ask("drop", key=self._key)
        serial, ours = self._losses
        if not all(math.isclose(*pair, rel_tol=_LOSS_TOLERANCE) for pair in zip(serial, ours)):
            raise JobError(f"{self._name} had the losses {ours}, but alone {serial[: len(ours)]}")
        facts = {name: self._built[name] for name in ("divided", "parameters", "tensorflow")}
        return facts | {"workload": self._workload, "losses": ours}


@contextmanager
def _job(
    ranks: int, environment: dict[str, str] | None = None, per_host: int = 0, **options: Any
) -> Iterator[Job]:
    """Plain Python for one rank. With `per_host`, the ranks may outnumber the cores."""
    contender = replace(MATEX, ranks=ranks, crowded=bool(per_host)) if ranks > 1 else ONE_CORE
    environment = {**(environment or {}), "MATEX_LOG": "error"}  # the early verdict would profile
    if per_host:
        environment["_MATEX_HOSTS"] = ",".join(f"h{rank // per_host}" for rank in range(ranks))
    contender = replace(contender, script="sampler.py", environment=environment)
    with Job(contender, sys.executable, **options) as job:
        yield job


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _machine() -> Results:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"processor": name and name[1], "cores": len(os.sched_getaffinity(0))}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, parts = parser.add_argument, list(samples_report.TABLES)
    add("--parts", nargs="*", choices=parts, default=parts, help="with none, only report")
    add("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    add("--ranks", nargs="+", type=report.positive, default=[2, 4, 8, 16], help="for cpu")
    add("--rounds", type=report.positive, default=3, help="steps to time")
    add("--cap-mb", type=report.positive, default=3000)
    add("--cap-ranks", type=report.positive, default=4)
    add("--cap-model", choices=_TOO_LARGE, default="field")
    add("--gbit", type=report.positive, default=56, help="of the projection's links")
    add("--latency-us", type=float, default=2)
    add("--trial", action="store_true", help="tiny sizes, to see that it runs")
    add("--json", type=Path, help="(default: perf/results/samples.json)")
    add("--plot", type=Path, help="(default: docs/samples.png)")
    options = parser.parse_args()
    if min(*options.ranks, options.cap_ranks) < 2:
        parser.error("--ranks and --cap-ranks take numbers from 2")
    homes = [Path()] * 2 if options.trial else [_PERF / "results", _PERF.parent / "docs"]
    options.json = options.json or homes[0] / "samples.json"
    options.plot = options.plot or homes[1] / "samples.png"
    return options


def main() -> int:
    options, failures = parse_options(), 0
    results = json.loads(options.json.read_text()) if options.json.exists() else {}
    for part in options.parts:
        began, results["machine"] = time.monotonic(), _machine()
        try:
            getattr(Bench(options), part)(results.setdefault(part, {}))
        except (JobError, MatexError) as error:
            _say(f"{part} failed: {error}")
            failures += 1
        finally:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
        _say(f"{part} took {time.monotonic() - began:.0f} s")
    print(samples_report.tables(results))
    if results.get("cpu"):
        samples_report.plot(results, options.plot)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
