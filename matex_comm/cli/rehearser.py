"""Runs a script for `matex plan`, as one rank of jobs that are not there.

The script may have too few steps for all of them, and is then started again for the rest.
"""

import argparse
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from matex_comm import tensorflow
from matex_comm.cli import run
from matex_comm.forecast.model import Cluster, Rehearsal
from matex_comm.replicas import files
from matex_comm.runtime import connection, patching, world
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.launcher import Launch

Job = tuple[int, Cluster]  # the ranks, and where they run. All jobs give a rank the same cores.
_ORDERS, _ERRORS, _REFUSED = "orders.pickle", "errors.txt", 77


def rehearse(
    command: Sequence[str], jobs: Sequence[Job], steps: int, timeout: float
) -> list[Rehearsal]:
    """One rehearsal for each job. `command` is a script and its arguments."""
    done: list[Rehearsal] = []
    while len(done) < len(jobs):
        if not (more := _start(command, jobs[len(done) :], steps, timeout)):
            raise MatexError(
                f"{command[0]} ended before {2 * steps + 3} training steps in a row had run with "
                "no new trace. A step takes gradients, as in fit, a tf.GradientTape or a TF 1 "
                "optimizer. Let the script train for longer, or lower --steps."
            )
        done += more
    return done


def _start(
    command: Sequence[str], jobs: Sequence[Job], steps: int, timeout: float
) -> list[Rehearsal]:
    with tempfile.TemporaryDirectory(prefix="matex-plan-") as name:
        folder = Path(name)
        (folder / _ORDERS).write_bytes(pickle.dumps((list(jobs), steps)))
        (work := folder / "work").mkdir()
        for entry in Path.cwd().iterdir():
            (work / entry.name).symlink_to(entry)
        script = [os.path.abspath(command[0]), *command[1:]]
        ours = {"MATEX_ENABLE": "0", "MATEX_FILES": "all", "PYTHONDONTWRITEBYTECODE": "1"}
        with open(folder / _ERRORS, "wb") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, name, *script],
                cwd=work,
                env={**os.environ, **ours},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise MatexError(
                f"No end to the steps of {command[0]} after {timeout:g} s. Raise --timeout."
            ) from None
        finally:  # the script's workers too, as it is stopped in mid-run
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        said = (folder / _ERRORS).read_text(errors="replace")
        if process.returncode == _REFUSED:
            raise MatexError(said.splitlines()[-1])
        if process.returncode:
            raise MatexError(f"Status {process.returncode} from {command[0]}:\n{said[-4000:]}")
        sys.stderr.writelines(line for line in said.splitlines(True) if line.startswith("matex: "))
        return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.rehearsal"))]


class _Stage:
    """The script's process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._done, self._leave = folder, 0, os._exit
        self._jobs, self._steps = pickle.loads((folder / _ORDERS).read_bytes())
        self._kerases: list[Any] | None = []  # each may import the other

    def install(self) -> None:
        cores = sorted(os.sched_getaffinity(0))[-self._jobs[0][1].cores :]
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)
        try:
            world.make_current(connection.connect(Launch("matex plan", 0, 1)).world)
        except MatexError as error:
            self._refuse(str(error))
        os.register_at_fork(after_in_child=lambda: world.make_current(world.World()))
        # The private view of the files that ranks other than 0 have.
        files.install(1, Path(tempfile.mkdtemp(dir=self._folder)), contextlib.nullcontext)
        patching.when_imported("tensorflow", self._on_tensorflow)
        patching.when_imported("keras", self._on_keras)
        patching.when_imported("tf_keras", self._on_keras)
        patching.when_imported(
            "matex_comm.readers.dataset", lambda m: patching.wrap(m.DataSet, "__init__", _read_all)
        )

    def _on_tensorflow(self, _: Any) -> None:
        from matex_comm.tensorflow.timing import rehearsal, stand_ins, steps

        tensorflow.install(
            lambda reason: self._refuse(f"There is no plan for a script that {reason}.")
        )
        stand_ins.install()
        rehearsal.pretend(*self._jobs[0])
        steps.start(self._to_the_end(rehearsal.rehearse(self._jobs, self._steps, self._save)))
        waiting, self._kerases = self._kerases or [], None
        for keras in waiting:
            self._on_keras(keras)

    def _on_keras(self, keras: Any) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            self._refuse(f"There is no plan for a script that runs Keras on {backend}.")
        if self._kerases is None:
            tensorflow.install_keras(keras)
        else:
            self._kerases.append(keras)

    def _to_the_end(self, watcher: Any) -> Any:
        """Leave at once, so that the script can neither catch our errors nor run its own end."""
        try:
            yield from watcher
        except MatexError as error:
            self._refuse(str(error))
        except Exception:
            traceback.print_exc(file=sys.__stderr__)
            self._leave(1)
        self._leave(0)

    def _save(self, rehearsal: Rehearsal) -> None:
        with files.untouched():
            (self._folder / f"{self._done:04}.rehearsal").write_bytes(pickle.dumps(rehearsal))
        self._done += 1

    def _refuse(self, reason: str) -> NoReturn:
        os.write(2, f"\n{reason}\n".encode())
        self._leave(_REFUSED)


def _read_all(original: Any, *args: Any, **kwargs: Any) -> None:
    """No other rank is there to read its part of the files."""
    job = world.current()
    size, job.size = job.size, 1
    try:
        original(*args, **kwargs)
    finally:
        job.size = size


def main(folder: str, *command: str) -> int:
    _Stage(Path(folder)).install()
    try:
        return run.main(argparse.Namespace(words=list(command), module=False))
    finally:
        if steps := sys.modules.get("matex_comm.tensorflow.timing.steps"):
            steps.stop()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
