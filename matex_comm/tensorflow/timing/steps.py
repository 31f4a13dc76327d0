"""Finds the script's training steps, and hands control to a watcher between two of them.

A step runs from one call that takes gradients to the next such call of the same function, session
or tape. Nothing here communicates, and without a watcher each hook only passes its call on.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import reports, world
from matex_comm.tensorflow import consistency, private
from matex_comm.tensorflow.graphs import reading
from matex_comm.tensorflow.timing import waits
from matex_comm.tensorflow.timing.places import Atlas

T = TypeVar("T")
# Resumed as each step begins, with whether the last one was free of first calls, which trace.
Watcher = Generator[None, bool, T]
Wrapper = Callable[..., Any]
_PATIENCE = 16  # other training calls, after which the one that began the steps counts as gone
_NOTHING = contextlib.nullcontext()


@dataclass(eq=False)
class Call:
    source: Any  # a function, or a TF 1 graph
    line: str
    begin: float
    end: float = float("inf")
    divided: float = 0  # multiply-adds
    arithmetic: float = 0


@dataclass
class Watch:
    watcher: Watcher[None]
    atlas: Atlas = field(default_factory=Atlas)
    calls: list[Call] = field(default_factory=list)
    noting_until: float = 0  # the latest end of the profile for which they are noted
    input_line: str = ""
    input_is_divided: bool = False
    trains: dict[Hashable, bool] = field(default_factory=dict)  # for each call that has been seen
    anchor: Hashable = None  # the call with which a step begins
    latest: Hashable = None  # the call that is under way, or the last
    splits: dict[bool, str] = field(default_factory=dict)  # the last plan's, by whether it trains
    missed: int = 0
    depth: int = 0  # of the calls that are under way


_watch: Watch | None = None


def start(watcher: Watcher[None]) -> None:
    global _watch
    _watch = Watch(watcher)
    next(watcher)


def stop() -> None:
    global _watch
    watch, _watch = _watch, None
    if watch and not getattr(watch.watcher, "gi_running", False):  # it may be ending the job
        watch.watcher.close()


def is_watching() -> bool:
    return _watch is not None


def current() -> Watch:
    assert _watch is not None
    return _watch


def window(
    is_enough: Callable[[list[float]], bool], begin: Callable[[], object] = lambda: None
) -> Watcher[list[float]]:
    """The moments between steady steps, from now on. `begin` is called at each fresh start."""
    while True:
        begin()
        moments = [time.monotonic()]
        while (yield):
            moments.append(time.monotonic())
            if is_enough(moments):
                return moments


def longest(moments: list[float]) -> float:
    return max(end - begin for begin, end in pairwise(moments))


def _is_watched() -> bool:
    in_main = threading.current_thread() is threading.main_thread()
    return _watch is not None and in_main and not world.current().alone


def _tick(key: Hashable, trains: Callable[[], bool]) -> None:
    watch = current()
    if watch.depth:
        return
    waits.note()
    watch.latest = key
    if key not in watch.trains:
        watch.trains[key], watch.anchor = trains(), None
    elif watch.trains[key]:
        steady = key == watch.anchor
        watch.missed += 1
        if steady or watch.anchor is None or watch.missed > _PATIENCE:
            watch.anchor, watch.missed = key, 0
            try:
                watch.watcher.send(steady)
            except StopIteration:
                stop()
            watch.trains[key] = True  # though the watcher may have made all calls new again


@contextlib.contextmanager
def _within(watch: Watch, source: Any) -> Iterator[None]:
    call = before = None
    if source is not None and time.monotonic() < watch.noting_until:
        call, before = Call(source, reports.script_line(), time.monotonic()), _core.statistics()
        watch.calls.append(call)
    watch.depth += 1
    try:
        yield
    finally:
        watch.depth -= 1
        if call and before:
            call.end, after = time.monotonic(), _core.statistics()
            call.divided = after["divided_arithmetic"] - before["divided_arithmetic"]
            call.arithmetic = after["arithmetic"] - before["arithmetic"]


def within(source: Any) -> contextlib.AbstractContextManager[None]:
    """Around a call, as `Call` describes its source."""
    return _within(current(), source) if _is_watched() else _NOTHING


def of_function(wrapper: Wrapper) -> Wrapper:
    def call(original: Any, function: Any, *args: Any) -> Any:
        if not (_watch and _is_watched() and tf.executing_eagerly()):
            return wrapper(original, function, *args)
        _tick(private.definition_of(function).signature.name, lambda: _has_gradients(function))
        with within(function):
            return wrapper(original, function, *args)

    return call


def _has_gradients(function: Any) -> bool:
    traces = filter(None, reading.Library([function]).traces())
    return any(_is_gradient(op) for trace in traces for op in reversed(trace.get_operations()))


def _is_gradient(op: Any) -> bool:
    return "gradient_tape/" in op.name or "gradients/" in op.name


def of_session(wrapper: Wrapper) -> Wrapper:
    def run(
        original: Any, session: Any, handle: Any, targets: Any, fetches: Any, *rest: Any
    ) -> Any:
        if _watch and _is_watched():
            key = id(session.graph), *(each.name for each in (*targets, *fetches))
            _tick(key, lambda: _needs_gradients([*targets, *(tensor.op for tensor in fetches)]))
        with within(session.graph):
            return wrapper(original, session, handle, targets, fetches, *rest)

    return run


def _needs_gradients(roots: list[Any]) -> bool:
    return any(map(_is_gradient, private.ancestors(roots)))


def of_tape(wrapper: Wrapper) -> Wrapper:
    def gradient(original: Any, tape: Any, target: Any, sources: Any, *a: Any, **k: Any) -> Any:
        if not (_watch and _is_watched() and tf.executing_eagerly()):
            return wrapper(original, tape, target, sources, *a, **k)
        with within(None):
            gradients = wrapper(original, tape, target, sources, *a, **k)
        variables = map(consistency.variable_of, tf.nest.flatten(sources))
        first = next((variable for variable in variables if variable is not None), None)
        if _watch and first is not None:
            _tick(id(first), lambda: True)
        return gradients

    return gradient


def of_layer(wrapper: Wrapper) -> Wrapper:
    def call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _watch or tf.executing_eagerly():
            return wrapper(original, layer, *args, **kwargs)
        with _watch.atlas.tracing(layer):
            return wrapper(original, layer, *args, **kwargs)

    return call


def of_dataset(wrapper: Wrapper) -> Wrapper:
    def iterate(original: Any, dataset: Any) -> Any:
        if _watch:
            _watch.input_line = _watch.input_line or reports.script_line()
        return wrapper(original, dataset)

    return iterate


def note_divided_input() -> None:
    if _watch:
        _watch.input_line = _watch.input_line or reports.script_line()
        _watch.input_is_divided = True


def new_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _watch:
        _watch.atlas.note_made(layer)
    return original(layer, *args, **kwargs)


def note_plan(plan: Any) -> None:
    if _watch and plan:
        _watch.atlas.note_plan(plan)
        _watch.splits[_watch.trains.get(_watch.latest, False)] = plan.splits_text
        _watch.anchor = None  # a step that plans is no typical one


def splits_text() -> str:
    """How the training step is divided, in words."""
    splits = current().splits
    return splits.get(True) or splits.get(False, "")
