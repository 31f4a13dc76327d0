"""One of the runs of `matex verify`, in a process of its own.

Usage: python -m matex_comm.cli.verify FOLDER RUN STEPS SCRIPT [ARGUMENT ...]
"""

import argparse
import os
import random
import sys
import traceback
from typing import Any

from matex_comm import startup
from matex_comm.cli import run
from matex_comm.cli.verify.record import SERIAL, Folder
from matex_comm.cli.verify.recorder import Recorder
from matex_comm.runtime import patching, reports


def _seed_numpy(module: Any) -> None:
    module.seed(0)
    module.bit_generator.randbits = random.Random(0).getrandbits


def _watch_frameworks(recorder: Recorder) -> None:
    """Each may import the other, so Keras can be ready before TensorFlow is."""
    ready: list[Any] = []
    waiting: list[Any] = []

    def on_tensorflow(_: Any) -> None:
        from matex_comm.cli.verify.steps import Steps

        ready.append(Steps(recorder))
        for keras in waiting:
            on_keras(keras)

    def on_keras(keras: Any) -> None:
        (ready[0].install_keras if ready else waiting.append)(keras)

    patching.when_imported("tensorflow", on_tensorflow)
    patching.when_imported("keras", on_keras)
    patching.when_imported("tf_keras", on_keras)


def main(folder: str, name: str, steps: str, *command: str) -> int:
    startup.engage([sys.executable, *command])  # only the ranks that run the script go on
    # Two runs of an unseeded script compare only if they are seeded alike.
    random.seed(0)
    patching.when_imported("numpy.random", _seed_numpy)
    recorder, pid = Recorder(Folder(folder), name, int(steps)), os.getpid()

    def on_exception(original: Any, kind: type, error: BaseException, trace: Any) -> None:
        """The rest of the script may count on training that we have cut short."""
        if name == SERIAL and recorder.is_beyond:
            own = [f for f in traceback.extract_tb(trace) if not reports.is_library(f.filename)]
            recorder.end(f"raised {kind.__name__}", f"{own[-1].filename}:{own[-1].lineno}")
        original(kind, error, trace)

    patching.wrap(sys, "excepthook", on_exception)
    _watch_frameworks(recorder)
    try:
        return run.main(argparse.Namespace(words=list(command), module=False))
    except SystemExit as leaving:
        if leaving.code and name == SERIAL and recorder.is_beyond:
            recorder.end(f"exited with {leaving.code!r}", command[0])
        raise
    finally:
        if os.getpid() == pid:
            recorder.save()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
