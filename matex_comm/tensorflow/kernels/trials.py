"""Finds the fastest form of each problem by running them. The ranks share the trials."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from importlib import metadata

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import cores, world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.graphs.ir import Builder, Graph
from matex_comm.tensorflow.kernels import forms
from matex_comm.tensorflow.kernels.forms import Problem
from matex_comm.tensorflow.private import Tensor

_WHAT = "the choice of kernels"
_ROUNDS = 2
_SET_UP_SECONDS = 0.01  # that a first run may spend before its op
# They keep close calls from changing between runs. TensorFlow's forms lose most on large tensors.
_HANDICAPS = {forms.CORE: 1.0, forms.ONEDNN: 1.05, forms.STOCK: 1.15}
_HOPELESS = 1.5  # times the best time, after which a form has no further round
_TOLERANCE = 1e-3  # of the largest value


@dataclass
class _Ahead:
    """A worker's trials while rank 0 traces."""

    plans: int = 0  # that have begun; the same on all ranks
    found: dict[Problem, str] = field(default_factory=dict)  # of which no other rank knows yet
    lock: threading.Lock = field(default_factory=threading.Lock)  # held for each trial


_chosen: dict[Problem, str] = {}  # the same on all ranks
_ahead = _Ahead()


def untried(problems: Iterable[Problem]) -> list[Problem]:
    return [each for each in dict.fromkeys(problems) if each not in _chosen]


def ahead(problems: Collection[Problem]) -> Callable[[], None]:
    """Work for a worker's other thread, which it gives up once the next plan begins."""
    return functools.partial(_try_ahead, problems, _ahead.plans)


def _try_ahead(problems: Collection[Problem], plans: int) -> None:
    for problem in problems:
        with _ahead.lock:
            if _ahead.plans == plans and not (problem in _chosen or problem in _ahead.found):
                _load_blas()
                _ahead.found[problem] = _try(problem)


def begin_plan() -> None:
    _ahead.plans += 1


def fastest(problems: Collection[Problem]) -> dict[Problem, str]:
    """A collective. A problem that other ranks lack is tried by those that have it."""
    job = world.current()
    with _ahead.lock:
        early, _ahead.found = _ahead.found, {}
        if problems:
            _load_blas()
    for found in job.allgather(early, _WHAT):
        _chosen.update(found)
    askers: dict[Problem, list[int]] = {}
    for rank, asked in enumerate(job.allgather(untried(problems), _WHAT)):
        for each in asked:
            askers.setdefault(each, []).append(rank)
    mine = [p for n, (p, ranks) in enumerate(askers.items()) if ranks[n % len(ranks)] == job.rank]
    for found in job.allgather({each: _try(each) for each in mine}, _WHAT) if askers else ():
        _chosen.update(found)
    return {each: _chosen[each] for each in problems}


@functools.cache
def _load_blas() -> None:
    """A copy of our own, with no threads, so that NumPy's keeps the pool that the script wants."""
    package = metadata.distribution("scipy-openblas32")  # importing it would export its names
    with cores.one_blas_thread():
        _core.use_blas(package.locate_file("scipy_openblas32/lib/libscipy_openblas.so"), "scipy_")


def _try(problem: Problem) -> str:
    """A form counts only if it gives TensorFlow's result."""
    inputs, runs, seconds, results = _inputs(problem), {}, {}, {}
    for form in problem.forms():
        try:
            runs[form] = functools.partial(_written(problem, form, inputs), inputs)
            seconds[form], results[form] = _time(runs[form])
        except tf.errors.OpError:
            if form == forms.STOCK:  # the script must get this error too
                return form
    seconds = {f: seconds[f] for f in results if _agree(results[f], results[forms.STOCK])}
    for slack in (_SET_UP_SECONDS, *[0] * (_ROUNDS - 1)):
        limit = _HOPELESS * min(seconds.values()) + slack
        hopeful = [form for form in seconds if seconds[form] <= limit]
        for form in hopeful if len(hopeful) > 1 else ():
            seconds[form] = min(seconds[form], _time(runs[form])[0])
    return min(seconds, key=lambda form: seconds[form] * _HANDICAPS[form])


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    limit = _TOLERANCE * np.abs(theirs).max()
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= limit)


def _time(run: Callable[[], list[Tensor]]) -> tuple[float, np.ndarray]:
    """Where another process has had the core meanwhile, the CPU time is the shorter."""
    wall, cpu = time.perf_counter(), time.process_time()
    [result] = run()
    return min(time.perf_counter() - wall, time.process_time() - cpu), private.view_of(result)


def _inputs(problem: Problem) -> list[Tensor]:
    place, dtype = problem.integers or (-1, tf.int32)
    whole_numbers = np.random.default_rng(0).integers(-8, 9, 8191)  # so that there are ties
    noise = whole_numbers.astype(problem.dtype.as_numpy_dtype)
    return [
        private.adopt_array(np.array(shape, dtype.as_numpy_dtype), dtype)
        if number == place
        else private.adopt_array(np.resize(noise[number:], shape), problem.dtype)
        for number, shape in enumerate(problem.shapes)
    ]


def _written(problem: Problem, form: str, inputs: list[Tensor]) -> writing.Registered:
    graph = Graph([ir.argument(f"input_{n}", each.dtype) for n, each in enumerate(inputs)])
    b, node = Builder(graph), problem.node([arg.outputs[0] for arg in graph.args])
    graph.outputs = [forms.write(b, node, problem, form)]
    return writing.Registered(graph)
