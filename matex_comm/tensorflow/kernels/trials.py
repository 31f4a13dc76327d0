"""Finds the fastest form of each problem by running them. The ranks share the trials."""

import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.graphs.ir import Builder, Graph
from matex_comm.tensorflow.kernels import forms
from matex_comm.tensorflow.kernels.forms import Problem
from matex_comm.tensorflow.private import Tensor

_WHAT = "the choice of kernels"
_ROUNDS = 3
_MARGIN = 1.05  # by which a form must beat one that we prefer
_HOPELESS = 1.5  # times the best time, after which a form has no further round
_TOLERANCE = 1e-3  # of the largest value

_chosen: dict[Problem, str] = {}  # the same on all ranks


def fastest(problems: Collection[Problem]) -> dict[Problem, str]:
    """A collective. A problem that other ranks lack is tried by those that have it."""
    job = world.current()
    if problems:
        _load_blas()
    asked = job.allgather([each for each in problems if each not in _chosen], _WHAT)
    askers: dict[Problem, list[int]] = {}
    for rank, each in ((rank, each) for rank, theirs in enumerate(asked) for each in theirs):
        askers.setdefault(each, []).append(rank)
    mine = [p for n, (p, ranks) in enumerate(askers.items()) if ranks[n % len(ranks)] == job.rank]
    for found in job.allgather({each: _try(each) for each in mine}, _WHAT) if askers else ():
        _chosen.update(found)
    return {each: _chosen[each] for each in problems}


@functools.cache
def _load_blas() -> None:
    """A copy of our own, with no threads, so that NumPy's keeps the pool that the script wants."""
    spec = importlib.util.find_spec("scipy_openblas32")
    assert spec and spec.origin
    with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
        _core.use_blas(Path(spec.origin).parent / "lib/libscipy_openblas.so", "scipy_cblas_sgemm")


def _try(problem: Problem) -> str:
    """A form counts only if it gives TensorFlow's result."""
    inputs, runs, results = _inputs(problem), {}, {}
    for form in reversed(problem.forms()):
        try:
            run = functools.partial(_written(problem, form, inputs), inputs)
            results[form] = private.view_of(run()[0])
        except tf.errors.OpError:
            if form == forms.STOCK:  # the script must get this error too
                return form
            continue
        if _agree(results[form], results[forms.STOCK]):
            runs[form] = run
    seconds = dict.fromkeys(reversed(runs), math.inf)
    for _ in range(_ROUNDS if len(runs) > 1 else 0):
        best = min(seconds.values())
        for form in [form for form in seconds if seconds[form] <= _HOPELESS * best]:
            seconds[form] = min(seconds[form], _time(runs[form]))
    times = ", ".join(f"{form} {1e3 * each:.2f} ms" for form, each in seconds.items())
    log.info(f"{problem.op} of {problem.shapes[:2]}: {times}") if os.environ.get("KLOG") else 0
    best = min(seconds.values())
    return next((form for form in seconds if seconds[form] <= _MARGIN * best), forms.STOCK)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    limit = _TOLERANCE * np.abs(theirs).max()
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= limit)


def _time(run: Callable[[], object]) -> float:
    """Where another process has had the core meanwhile, the CPU time is the shorter."""
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    return min(time.perf_counter() - wall, time.process_time() - cpu)


def _inputs(problem: Problem) -> list[Tensor]:
    place, dtype = problem.lengths or (-1, tf.int32)
    noise = np.random.default_rng(0).random(1 << 13, np.float32)[3:] - 0.5
    return [
        private.adopt_array(np.array(shape, dtype.as_numpy_dtype), dtype)
        if number == place
        else private.adopt_array(np.resize(noise[number:], shape), tf.float32)
        for number, shape in enumerate(problem.shapes)
    ]


def _written(problem: Problem, form: str, inputs: list[Tensor]) -> writing.Registered:
    graph = Graph([ir.argument(f"input_{n}", each.dtype) for n, each in enumerate(inputs)])
    b, node = Builder(graph), problem.node([arg.outputs[0] for arg in graph.args])
    forms.give_form(b, node, problem, form)
    graph.outputs = b.add(node).outputs
    return writing.Registered(graph)
