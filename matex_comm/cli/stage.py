"""The script's process under `matex plan`: a rank of jobs that are not there, or of a real pair.

Usage: python -m matex_comm.cli.stage FOLDER SCRIPT [ARGUMENT ...]
"""

import argparse
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from matex_comm import startup, tensorflow
from matex_comm.cli import run
from matex_comm.runtime import connection, patching, world
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.launcher import Launch
from matex_comm.serving import tasks
from matex_comm.startup import modes

ORDERS, RESULT, REFUSED = "orders.pickle", ".result", 77  # a file, a suffix, an exit status
_WORKER = ThreadPoolExecutor(1, "matex-task")


class _Stage:
    def __init__(self, folder: Path) -> None:
        self._folder, self._done = folder, 0
        self._jobs, self._steps = pickle.loads((folder / ORDERS).read_bytes())
        self._kerases: list[Any] | None = []  # each may import the other

    def install(self, command: Sequence[str]) -> None:
        if self._jobs:
            self._connect_to_nobody(modes.is_per_rank(command))
        else:
            startup.engage(command)
            patching.when_imported("tensorflow", self._time_pair)

    def _connect_to_nobody(self, per_rank: bool) -> None:
        try:
            world.make_current(connection.connect(Launch("matex plan", 0, 1), per_rank).world)
        except MatexError as error:
            _refuse(str(error))
        os.register_at_fork(after_in_child=lambda: world.make_current(world.World()))
        tasks.submit = _do_here
        patching.when_imported("tensorflow", self._on_tensorflow)
        patching.when_imported("keras", self._on_keras)
        patching.when_imported("tf_keras", self._on_keras)
        patching.when_imported(
            "matex_comm.readers.dataset", lambda m: patching.wrap(m.DataSet, "__init__", _read_all)
        )

    def _time_pair(self, _: Any) -> None:
        from matex_comm.tensorflow.timing import rehearsal, steps

        steps.start(_then_leave(rehearsal.time_steps(self._steps, self._save)))

    def _on_tensorflow(self, _: Any) -> None:
        from matex_comm.tensorflow.timing import rehearsal, stand_ins, steps

        tensorflow.install()
        stand_ins.install()
        rehearsal.pretend(*self._jobs[0])
        steps.start(_then_leave(rehearsal.rehearse(self._jobs, self._steps, self._save)))
        waiting, self._kerases = self._kerases or [], None
        for keras in waiting:
            self._on_keras(keras)

    def _on_keras(self, keras: Any) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            _refuse(f"There is no plan for a script that runs Keras on {backend}.")
        if self._kerases is None:
            tensorflow.install_keras(keras)
        else:
            self._kerases.append(keras)

    def _save(self, result: object) -> None:
        if world.current().rank == 0:
            (self._folder / f"{self._done:04}{RESULT}").write_bytes(pickle.dumps(result))
        self._done += 1


def _then_leave(watcher: Any) -> Any:
    """At once, so that the script can neither catch our errors nor go on to its own end."""
    try:
        yield from watcher
    except MatexError as error:
        _refuse(str(error))
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    os._exit(0)


def _refuse(reason: str) -> NoReturn:
    os.write(2, f"\n{reason}\n".encode())
    os._exit(REFUSED)


def _do_here(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    """A worker's task, with no worker there."""
    return _WORKER.submit(function, *args)


def _read_all(original: Any, *args: Any, **kwargs: Any) -> None:
    """No other rank is there to read its part of the files."""
    job = world.current()
    size, job.size = job.size, 1
    try:
        original(*args, **kwargs)
    finally:
        job.size = size


def main(folder: str, *command: str) -> int:
    _Stage(Path(folder)).install([sys.executable, *command])
    try:
        return run.main(argparse.Namespace(words=list(command), module=False))
    finally:
        if steps := sys.modules.get("matex_comm.tensorflow.timing.steps"):
            steps.stop()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
