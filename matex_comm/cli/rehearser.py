"""Starts a script for `matex plan`, where it can change none of the user's files."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matex_comm.cli import stage
from matex_comm.forecast.model import Cluster, Rehearsal, forecast
from matex_comm.runtime.errors import MatexError

Job = tuple[int, Cluster]  # the ranks, and where they run. All jobs give a rank the same cores.
_GRACE_SECONDS = 10
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Script:
    command: Sequence[str]  # its path and its arguments
    steps: int  # to time in each job
    timeout: float  # for each start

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
        search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        launcher, cores = shutil.which("mpirun", path=search), 2 * cluster.cores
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
        ours = {"MATEX_ENABLE": str(int(bool(launcher))), "MATEX_FILES": "all"}
        ours |= {"PYTHONHASHSEED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        chosen = sorted(os.sched_getaffinity(0))[-cores:]
        with tempfile.TemporaryDirectory(prefix="matex-plan-") as name:
            folder = Path(name)
            (folder / stage.ORDERS).write_bytes(pickle.dumps((list(jobs), self.steps)))
            (work := folder / "work").mkdir()
            for entry in Path.cwd().iterdir():
                (work / entry.name).symlink_to(entry)
            python = [sys.executable, "-m", stage.__name__, name]
            with open(folder / "errors.txt", "w+", errors="replace") as errors:
                process = subprocess.Popen(
                    [*launcher, *python, os.path.abspath(path), *arguments],
                    cwd=work,
                    env={**os.environ, **ours},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    start_new_session=True,
                    preexec_fn=lambda: os.sched_setaffinity(0, chosen),
                )
                status = self._wait(process)
                errors.seek(0)
                said = errors.read()
            if status == stage.REFUSED:
                raise MatexError(said.splitlines()[-1])
            if status:
                raise MatexError(f"Status {status} from {path}:\n{said[-4000:]}")
            if not launcher:
                notices = (line for line in said.splitlines(True) if line.startswith("matex: "))
                sys.stderr.writelines(notices)
            return [pickle.loads(p.read_bytes()) for p in sorted(folder.glob("*" + stage.RESULT))]

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        # The script has a session of its own, which a signal to us would leave running.
        usual = {each: signal.signal(each, lambda n, _: sys.exit(128 + n)) for each in _ENDINGS}
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            raise MatexError(
                f"No end to the steps of {self.command[0]} after {self.timeout:g} s. Raise "
                "--timeout."
            ) from None
        finally:
            process.terminate()  # a launcher then ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError):  # the workers of a script cut short
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for each, handler in usual.items():
                signal.signal(each, handler)
