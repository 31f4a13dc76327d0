"""Kills, stops or delays a random rank at a random moment, many times. Not part of the test suite.

Each trial must end in the right result, or in a failing status and a message that names the rank.
A served script is never stopped for good: that is no fault, as a debugger does the same.
"""

import argparse
import collections
import contextlib
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from programs.fault_jobs import Job, reports

STEPS, PAUSE = 50, 0.02
SETTINGS = {"MATEX_STALL_WARN": "0", "MATEX_STALL_ABORT": "4"}


class Trial(NamedTuple):
    number: int
    mode: str
    fault: str
    hosts: str
    victim: int
    moment: float  # seconds after the first step; some fall into the exit
    delay: float

    @classmethod
    def draw(cls, seed, number):
        draws = random.Random(f"{seed} {number}")
        hosts = draws.choice(["a,a", "a,b", "a,a,a", "a,a,b", "a,a,b,b"])
        mode, fault = draws.choice(["served", "per_rank"]), draws.choice(["kill", "stop", "delay"])
        return cls(
            number,
            mode,
            fault,
            hosts,
            draws.randrange((mode, fault) == ("served", "stop"), hosts.count(",") + 1),
            draws.uniform(0, 1.15 * STEPS * PAUSE),
            draws.uniform(0.01, 1.5),
        )


def inject(trial, victim):
    time.sleep(trial.moment)
    if trial.fault == "kill":
        victim.kill()
        return
    victim.suspend()
    if trial.fault == "delay":
        time.sleep(trial.delay)
        victim.resume()


def judge(trial, result):
    """The kind of outcome, if it is an acceptable one."""
    hosts = trial.hosts.split(",")
    expected = str(sum(range(STEPS)) * sum(range(len(hosts) + 1)))
    printed, told = result.stdout.split()[:1] == [expected], reports(result)
    assert "WRONG" not in result.stderr, "a wrong sum"
    if result.returncode == 0:
        assert printed and not told, "success without the right result"
        return "the right result"
    assert trial.fault != "delay", "a short delay ended the job"
    if any(f"rank {trial.victim} on {hosts[trial.victim]}" in text for text in told):
        return "a message that names the rank"
    assert printed, "no message names the rank"
    return "the right result, then a failure in the exit"


def attempt(trial):
    """(outcome, seconds from the fault to the end)."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**SETTINGS, "_MATEX_HOSTS": trial.hosts}
        ranks = trial.hosts.count(",") + 1
        program = f"faults_{trial.mode}.py"
        job = Job(Path(folder), program, "target", STEPS, PAUSE, ranks=ranks, env=env)
        result = None
        try:
            job.wait_for("ready")
            with contextlib.suppress(psutil.NoSuchProcess):  # it has already finished
                inject(trial, job.rank(trial.victim))
            struck = time.monotonic()
            result = job.end(timeout=60)
            return judge(trial, result), time.monotonic() - struck
        except AssertionError as error:
            print(f"{trial}: {error}\n{result or ''}", flush=True)
            return "FAILED", 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--only", type=int, help="repeat the trial of this number")
    options = parser.parse_args()
    numbers = range(options.trials) if options.only is None else [options.only]
    trials = [Trial.draw(options.seed, number) for number in numbers]
    tally = collections.defaultdict(list)
    with ThreadPoolExecutor(options.at_once) as pool:
        for trial, (outcome, seconds) in zip(trials, pool.map(attempt, trials)):
            tally[f"{trial.mode} {trial.fault}", outcome].append(seconds)
    for (fault, outcome), times in sorted(tally.items()):
        print(f"{fault:<15}{len(times):>4}  {outcome}, within {max(times):.1f} s")
    return any(outcome == "FAILED" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
