"""Runs a script for `matex verify`, and records its first training steps.

Usage: python -m matex_comm.cli.recorder FOLDER STEPS SCRIPT [ARGUMENT ...]
"""

import argparse
import contextlib
import os
import pickle
import random
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matex_comm import startup
from matex_comm.cli import run
from matex_comm.replicas import files
from matex_comm.runtime import patching, world

SAMPLE = 4096  # values kept of each variable at each step, evenly spaced
RECORD = "record.pickle"


@dataclass
class Record:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    weights: list[list[tuple[str, Any]]] = field(default_factory=list)  # by step: name, sample
    divided: float = 0.0  # the share of the arithmetic


class Recorder:
    """A step is a gradient with respect to variables, or a tf.function's call that takes some."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps, self._record = folder, steps, Record()
        self._variables: dict[int, tuple[str, Any]] = {}
        self._counted, self._began = 0, time.perf_counter()
        self._state: Any = None

    def install(self, tf: Any) -> None:
        from matex_comm.tensorflow import arithmetic, consistency, context, private

        self._tf, self._context, self._private = tf, context, private
        self._share, self._variable_of = arithmetic.share, consistency.variable_of
        tf.random.set_seed(0)
        patching.wrap(tf.GradientTape, "gradient", self._on_gradient)
        patching.wrap(private.Function, "__call__", self._on_function)

    def save(self) -> None:
        if self._state is not None:
            self._record.divided = self._share()
        if world.current().rank == 0:
            with files.untouched():
                (self._folder / RECORD).write_bytes(pickle.dumps(vars(self._record)))

    def _on_gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tf, gradients = self._tf, original(tape, target, sources, *args, **kwargs)
        if self._context.state.rows:  # a divided layer's own tape
            return gradients
        named = [(s, self._variable_of(s)) for s in tf.nest.flatten(sources)]
        named = [(getattr(s, "path", v.name), v) for s, v in named if v is not None]
        if named:
            self._variables.update({id(variable): (name, variable) for name, variable in named})
            if self._state is None:
                with tf.init_scope():
                    self._state = self._private.ResourceVariable([0.0, 0.0], False, dtype="float64")
            loss = sum(tf.cast(tf.reduce_sum(t), tf.float64) for t in tf.nest.flatten(target))
            self._state.assign([self._state[0] + 1, loss])
            self._note_step()
        return gradients

    def _on_function(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._note_step()
        return result

    def _note_step(self) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if self._state is None or not in_main or not self._tf.executing_eagerly():
            return
        count, loss = self._state.numpy()
        if count == self._counted:
            return
        self._counted = count
        self._record.seconds.append(time.perf_counter() - self._began)
        self._record.losses.append(float(loss))
        flat = [(name, variable.numpy().ravel()) for name, variable in self._variables.values()]
        self._record.weights.append([(n, v[:: 1 + v.size // SAMPLE].copy()) for n, v in flat])
        if len(self._record.losses) == self._steps:
            self.save()
            os._exit(0)
        self._began = time.perf_counter()


def _seed_numpy(module: Any) -> None:
    module.seed(0)
    patching.replace(module.bit_generator, "randbits", random.Random(0).getrandbits)


def main(folder: str, steps: str, *command: str) -> int:
    startup.engage()
    # Every process gets the private view of the files that ranks other than 0 have.
    files.install(1, Path(tempfile.mkdtemp(dir=folder)), contextlib.nullcontext)
    # Two runs of an unseeded script compare only if they are seeded alike.
    random.seed(0)
    patching.when_imported("numpy.random", _seed_numpy)
    recorder = Recorder(Path(folder), int(steps))
    patching.when_imported("tensorflow", recorder.install)
    try:
        return run.main(argparse.Namespace(words=list(command), module=False))
    finally:
        recorder.save()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
