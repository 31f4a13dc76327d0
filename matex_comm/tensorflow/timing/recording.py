"""Records some steps: the ops by TensorFlow's profiler, and the script's Python by samples."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.forecast.costs import Kind
from matex_comm.runtime import reports
from matex_comm.tensorflow import private

_MARK = "matex-comm's clock"
_SAMPLE_SECONDS = 0.002
_SWITCH_SECONDS = 1e-4  # or a sample would wait for the next op, and never land in plain Python
# What the script is doing, by the library's functions that are running. The first match holds.
_DOINGS = (
    ({"train_step", "test_step", "predict_step"}, Kind.EAGER),
    ({"predict", "evaluate"}, Kind.PREDICT),
    ({"fit", "train_on_batch", "predict_on_batch", "call_flat", "_call", "_run"}, Kind.OVERHEAD),
    ({"__next__", "get_next"}, Kind.OVERHEAD),
)
_FRAMEWORKS = ("tensorflow.", "keras.", "tf_keras.")


class Event(NamedTuple):
    begin: float  # by `time.monotonic`
    end: float
    title: str  # for an op, its type
    op: str  # the op's name; empty if it is none
    in_pipeline: bool  # on one of tf.data's threads


class Sample(NamedTuple):
    at: float
    kind: Kind
    line: str


class Recording:
    """It ends by itself after `limit` seconds, as the steps may have ended."""

    _running: "Recording | None" = None

    def __init__(self, limit: float) -> None:
        self.samples: list[Sample] = []
        self._trace, self._ended = b"", threading.Event()
        self._session = private.ProfilerSession()
        # On a GPU an op's time on the host says nothing. Without events, whole calls still count.
        if tf.config.get_visible_devices("GPU"):
            self._session = None
        else:
            try:
                with _hushed():
                    self._session.start("", {})
            except tf.errors.OpError:  # the script is taking a profile of its own
                self._session = None
        with tf.profiler.experimental.Trace(_MARK):
            self._marked = time.monotonic()
        self.is_whole = False  # whether it lasted until `end`
        self._thread = threading.Thread(target=self._run, args=[limit], daemon=True)
        self._thread.start()
        Recording._running = self

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        Recording._running = None

    def events(self) -> Iterator[Event]:
        trace = private.Trace.FromString(self._trace)
        marks = [event.timestamp_ps for event in trace.trace_events if event.name == _MARK]
        pipeline = {
            (number, thread)
            for number, device in trace.devices.items()
            for thread, resource in device.resources.items()
            if resource.name.startswith("tf_data")
        }
        for event in trace.trace_events if marks else ():
            begin = self._marked + (event.timestamp_ps - marks[0]) / 1e12
            name, _, kind = event.args.get("long_name", "").rpartition(":")
            yield Event(
                begin,
                begin + event.duration_ps / 1e12,
                event.name,
                name if kind == event.name else "",
                (event.device_id, event.resource_id) in pipeline,
            )

    def _run(self, limit: float) -> None:
        usual, deadline = sys.getswitchinterval(), time.monotonic() + limit
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while not self._ended.wait(_SAMPLE_SECONDS) and time.monotonic() < deadline:
                self.samples.append(_sample())
            self.is_whole = self._ended.is_set()
        finally:
            sys.setswitchinterval(usual)
            if self._session:
                with _hushed(), contextlib.suppress(tf.errors.OpError):
                    self._trace = self._session.stop()


def make_way(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A process has one profiler, and the script's use of it comes first."""
    if running := Recording._running:
        running.end()
        running.is_whole = False
    return original(*args, **kwargs)


def _sample() -> Sample:
    at, line, functions, in_framework = time.monotonic(), "", set(), False
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, number in traceback.walk_stack(innermost):
        if not reports.is_library(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{number}"
            break
        if frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            in_framework = True
            functions.add(frame.f_code.co_name)
    if "fit" in functions:  # its validation is none of the script's calls
        functions.discard("evaluate")
    if functions == {"error_handler"}:  # a call has returned, and its input pipeline is closing
        return Sample(at, Kind.OVERHEAD, line)
    kinds = (kind for names, kind in _DOINGS if names & functions)
    return Sample(at, next(kinds, Kind.EAGER if in_framework else Kind.PYTHON), line)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The profiler announces itself on standard error. All other lines are passed on."""
    stderr, held = os.dup(2), os.memfd_create("matex-stderr")
    os.dup2(held, 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        lines = os.pread(held, os.fstat(held).st_size, 0).splitlines(keepends=True)
        os.close(held)
        os.close(stderr)
        if others := [line for line in lines if b"profiler_session.cc" not in line]:
            os.write(2, b"".join(others))
