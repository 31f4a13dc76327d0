"""Time a training step at two ranks, for every model, contender and link.

Contenders start once for each link, build each model on command, and take
turns in short rounds, so that a change in the machine's speed falls on all alike. Tables go to
standard output, and the JSON is rewritten after each model. MATEX_* variables reach the workers.

With --against PYTHON, this checkout takes turns only with the matex-comm of that Python, until it
is clear for each model whether its step is more than 3% slower.
"""

import argparse
import json
import os
import platform
import random
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import report
from harness import paired
from harness.contenders import CONTENDERS, PROBE, Contender, default_names
from harness.jobs import Job, JobError
from harness.links import LINKS, Link, Network
from harness.workloads import BY_REQUEST, WORKLOADS

_WARM_STEPS = 4  # Discarded: the heap grows to its size in them.
_MULTIPLIERS = ("two_cores", "onednn_on", "onednn_off")  # They also find the machine's rate.
_PAIR = ("matex", "released")
_TURN_SECONDS = 0.3  # Short, so that both of a pair meet the machine at one speed.


class Tournament:
    """The contenders on one link, and their results."""

    def __init__(self, options: argparse.Namespace, network: Network, link: Link) -> None:
        self._options, self._network, self._link = options, network, link
        self._jobs: dict[str, Job] = {}
        self._playing: list[str] = []
        self.failures: list[str] = []

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()

    def probe_link(self) -> dict[str, Any]:
        with self._start(PROBE) as job:
            return job.ask("probe")[0]

    def play(self, model: str) -> list[dict[str, Any]]:
        """One result for each contender that finished."""
        built = self._build(model)
        results = {
            name: {"model": model, "link": self._link.name, "contender": name}
            | {**built[name], "seconds": [], "link_bytes": []}
            for name in self._playing
        }
        order = random.Random(0)
        for _ in range(0 if self._options.against else self._options.rounds):
            self._take_turns(order.sample(self._playing, len(self._playing)), results)
        if self._options.against:
            self._duel(results)
        for name in list(self._playing):
            with self._forfeit_on_error(name, model):
                results[name]["rss"] = [rank.rss for rank in self._jobs[name].usage()]
                if name in _MULTIPLIERS:
                    results[name] |= self._jobs[name].ask("multiply")[0]
                self._finish(self._jobs[name])
        return [result for name, result in results.items() if name in self._playing]

    def _take_turns(self, names: list[str], results: dict[str, Any], steps: int = 0) -> None:
        for name in names:
            with self._forfeit_on_error(name, results[name]["model"]):
                self._time(self._jobs[name], steps or self._options.steps, results[name])

    def _duel(self, results: dict[str, Any]) -> None:
        """The order is ABBA, which cancels a steady drift in the machine's speed."""
        deadline, names = time.monotonic() + self._options.seconds, list(_PAIR)
        while len(self._playing) == len(_PAIR):
            ours, theirs = (results[name]["seconds"] for name in _PAIR)
            if len(ours) >= paired.FEWEST and (
                paired.ratio(ours, theirs).is_clear or time.monotonic() > deadline
            ):
                return
            quickest = min(each["warm_step"] for each in results.values())
            steps = max(self._options.steps, round(_TURN_SECONDS / quickest))
            self._take_turns(names, results, steps)
            names.reverse()

    def _start(self, contender: Contender) -> Job:
        python = _python(contender, self._options)
        environment = dict(self._link.environment)
        if self._options.gpu:  # All contenders are alive at once, so none may take all the memory.
            environment |= {"PERF_GPU": "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        return Job(contender, python, self._network.prefix, environment)

    def _build(self, model: str) -> dict[str, Any]:
        names = self._options.contenders or default_names(self._link.tcp, model)
        # One that feeds each rank its own rows cannot train on a single sample.
        names = [name for name in names if CONTENDERS[name].shares <= WORKLOADS[model].batch]
        self._playing = [name for name in names if _python(CONTENDERS[name], self._options)]
        built = {}
        for name in list(self._playing):
            began = time.monotonic()
            if name not in self._jobs:
                self._jobs[name] = self._start(CONTENDERS[name])
            job = self._jobs[name]
            with self._forfeit_on_error(name, model):
                replies = job.ask("build", name=model, shares=job.contender.shares)
                job.check_engaged(replies)
                warm = job.ask("run", timed=True, steps=_WARM_STEPS)
                built[name] = replies[0] | {"warm_step": warm[0]["seconds"]}
                print(f"{model}: {name} ready in {time.monotonic() - began:.0f} s", file=sys.stderr)
        return built

    def _time(self, job: Job, steps: int, result: dict[str, Any]) -> None:
        contender, link = job.contender, self._link
        before = self._network.bytes_carried()
        replies = job.ask("run", timed=True, steps=steps)
        carried = (self._network.bytes_carried() - before) / steps
        seconds = max(reply["seconds"] for reply in replies)
        bound_to_link = contender.communicates and (contender.mpi or link.tcp)
        # We may send activations in a gradient's place, so our core's own count is the measure.
        due = min(result["dense_bytes"], replies[0]["sent"] or result["dense_bytes"])
        if bound_to_link and (fault := link.fault(carried, seconds, due)):
            raise JobError(f"{contender.name}: {fault}")
        result["seconds"].append(seconds)
        result["link_bytes"].append(round(carried))

    def _finish(self, job: Job) -> None:
        replies = job.ask("finish")
        if not all(reply["finite"] for reply in replies):
            raise JobError(f"{job.contender.name} ended with weights that are not finite")
        if job.contender.communicates and len({reply["checksum"] for reply in replies}) > 1:
            raise JobError(f"{job.contender.name} ended with different weights on its ranks")

    @contextmanager
    def _forfeit_on_error(self, name: str, model: str) -> Iterator[None]:
        """A contender that fails loses its figures for this model, and restarts for the next."""
        try:
            yield
        except JobError as error:
            print(f"{model}: {error}", file=sys.stderr)
            self.failures.append(f"{model} ({self._link.name}): {error}")
            self._playing.remove(name)
            self._jobs.pop(name).close()


def _python(contender: Contender, options: argparse.Namespace) -> str:
    """Empty if the options do not name the one that it needs."""
    return getattr(options, contender.python) if contender.python else sys.executable


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [name for name in WORKLOADS if name not in BY_REQUEST]
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=models)
    parser.add_argument("--links", nargs="+", choices=LINKS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--rounds", type=report.positive, default=5)
    parser.add_argument("--steps", type=report.positive, help="in a turn (default: 2; against: 1)")
    parser.add_argument("--horovod-python", default="", help="the one that horovod_env.sh builds")
    parser.add_argument("--jax-python", default="", help="one with JAX beside TensorFlow and Keras")
    parser.add_argument("--released-python", default="", help="one with an earlier matex-comm")
    parser.add_argument("--against", metavar="PYTHON", help="compare only with its matex-comm")
    parser.add_argument(
        "--seconds", type=float, default=60, help="of turns a model, with --against"
    )
    parser.add_argument("--gpu", action="store_true", help="let the contenders use the GPUs")
    parser.add_argument("--json", type=Path, default=Path("training.json"))
    options = parser.parse_args()
    if options.against:
        if not shutil.which(options.against):
            parser.error(f"--against {options.against} is no program: name a checkout's Python")
        options.released_python, options.contenders = options.against, list(_PAIR)
    options.steps = options.steps or (1 if options.against else 2)
    options.links = options.links or (["shm"] if options.against else list(LINKS))
    for name in options.contenders or ():
        if not _python(CONTENDERS[name], options):
            parser.error(f"{name} needs --{CONTENDERS[name].python.replace('_', '-')}")
    return options


def _paired_table(run: dict[str, Any]) -> str:
    """A step that is clearly slower becomes a failure of the run."""
    rows = []
    for link in run["links"]:
        for model, heat in report.heats(run, link).items():
            if len(heat) == len(_PAIR):
                found = paired.ratio(*(heat[name] for name in _PAIR))
                times = (report.with_spread(heat[name], 1e3, 1) for name in _PAIR)
                rows.append([model, link, len(heat[_PAIR[0]]), *times, found, found.verdict])
                if found.low > paired.LIMIT:
                    run["failures"].append(f"{model} ({link}): a step takes {found} as long")
    header = ["Model", "Link", "Pairs", "Ours, ms", "Theirs, ms", "Ratio (95%)", "Over 3% slower?"]
    return report.markdown(header, rows)


def main() -> int:
    options = parse_options()
    run: dict[str, Any] = {
        "command": sys.argv,
        "machine": {"platform": platform.platform(), "cores": len(os.sched_getaffinity(0))},
        "settings": {key: value for key, value in os.environ.items() if key.startswith("MATEX_")},
        "workloads": {name: asdict(WORKLOADS[name]) for name in options.models},
        "links": {},
        "results": [],
        "failures": [],
    }
    for link in map(LINKS.__getitem__, options.links):
        with Network() as network:
            network.limit(link)  # before any contender starts, as ours measures its link then
            tournament = Tournament(options, network, link)
            try:
                run["links"][link.name] = tournament.probe_link()
                for model in options.models:
                    run["results"] += tournament.play(model)
                    run["failures"] += tournament.failures
                    tournament.failures.clear()
                    options.json.write_text(json.dumps(run))
            finally:
                tournament.close()
    print(_paired_table(run) if options.against else report.tables(run))
    return 1 if run["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
