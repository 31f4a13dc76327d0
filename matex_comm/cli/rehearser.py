"""Starts a script for `matex plan`, where it can change none of the user's files."""

import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matex_comm.cli import sandbox, stage
from matex_comm.forecast.model import Cluster, Rehearsal, forecast
from matex_comm.runtime.errors import MatexError

Job = tuple[int, Cluster]  # the ranks, and where they run. All jobs give a rank the same cores.


@dataclass(frozen=True)
class Script:
    command: Sequence[str]  # its path and its arguments
    steps: int  # to time in each job
    timeout: float  # for each start
    allow_writes: bool = False

    def rehearse(self, jobs: Sequence[Job]) -> list[Rehearsal]:
        """One for each job. A script with too few steps for all is started again for the rest."""
        done: list[Rehearsal] = []
        while len(done) < len(jobs):
            if not (more := self._start([], jobs[len(done) :], jobs[0][1].cores)):
                raise MatexError(
                    f"{self.command[0]} ended before {2 * self.steps + 3} training steps had run "
                    "with no new trace. A step takes gradients, as in fit, a tf.GradientTape or a "
                    "TF 1 optimizer. Let the script train for longer, or lower --steps."
                )
            done += more
        return done

    def calibrate(self, cluster: Cluster, of_two: Rehearsal) -> Cluster:
        """Find how much two real ranks slow each other, if hosts have several and two fit here."""
        launcher, cores = sandbox.find_program("mpirun"), 2 * cluster.cores
        if cluster.ranks_per_host < 2 or not launcher or cores > len(os.sched_getaffinity(0)):
            return cluster
        try:
            timed = self._start([launcher, "-n", "2"], [], cores)
        except MatexError as error:
            print(f"matex: Two real ranks could not be timed. {error}", file=sys.stderr)
            return cluster
        rehearsed = forecast(of_two, cluster).seconds
        return replace(cluster, crowding=max(timed[0] / rehearsed, 1)) if timed else cluster

    def _start(self, launcher: list[str], jobs: Sequence[Job], cores: int) -> list[Any]:
        path, *arguments = self.command
        variables = {"MATEX_ENABLE": str(int(bool(launcher))), "MATEX_DIVIDE": "always"}
        chosen = sorted(os.sched_getaffinity(0))[-cores:]
        with sandbox.opened(self.allow_writes) as box:
            (box.scratch / stage.ORDERS).write_bytes(pickle.dumps((list(jobs), self.steps)))
            command = [sys.executable, "-m", stage.__name__, str(box.scratch)]
            command += [os.path.abspath(path), *arguments]
            status, said = box.run(launcher, command, variables, self.timeout, chosen)
            if status == stage.REFUSED:
                raise MatexError(said.splitlines()[-1])
            if status:
                raise MatexError(f"Status {status} from {path}:\n{said[-4000:]}")
            if not launcher:
                notices = (line for line in said.splitlines(True) if line.startswith("matex: "))
                sys.stderr.writelines(notices)
            results = sorted(box.scratch.glob("*" + stage.RESULT))
            return [pickle.loads(each.read_bytes()) for each in results]
