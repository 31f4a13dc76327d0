"""Rank 0's side of a piece of work that the ranks do row by row."""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.serving import tasks
from matex_comm.tensorflow.inputs import decoding
from matex_comm.tensorflow.inputs.decoding import Reply, Rows, Work
from matex_comm.tensorflow.served.worker import Configuration

numbers = itertools.count()


def submit(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    return tasks.submit(rank, function, *args) if rank else _own_thread().submit(function, *args)


@functools.cache
def _own_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "matex-input")


class Crew:
    """`work` is rank 0's own, and `pickled` is the same for the workers."""

    def __init__(self, work: Work, pickled: bytes) -> None:
        self.work, self.number, ranks = work, next(numbers), range(1, world.current().size)
        task = decoding.load, self.number, pickled, os.getcwd(), Configuration.here().adopt
        loads = [submit(rank, *task) for rank in ranks]
        weakref.finalize(self, _unload, self.number, ranks).atexit = False
        _core.sleep_in_waits()
        self.unable: set[int] = set()
        for rank, load in zip(ranks, loads):
            try:
                load.result()
            except Exception as error:
                self.dismiss(rank, f"it could not load the work ({error!r})")

    def dismiss(self, rank: int, reason: str) -> None:
        self.unable.add(rank)
        log.info(f"Rank 0 computes the input rows of {world.current().name(rank)}, as {reason}.")

    def start(self, rank: int, rows: Rows, store: int | None) -> Future[Rows]:
        return _Share(self, rank, rows, store)


class _Share(Future[Rows]):
    """Gives `Reply.values`, once it is clear that the rank has read what rank 0 would."""

    def __init__(self, crew: Crew, rank: int, rows: Rows, store: int | None) -> None:
        super().__init__()
        self._crew, self._rank, self._files = crew, rank, dict[bytes, bytes]()
        folder = os.getcwd() if rank else ""
        self._arguments = crew.number if rank else crew.work, rows, store, folder
        self._task: Future[Reply] | None = None
        if rank in crew.unable:
            self.set_result({})
        else:
            self._attempt()

    def _attempt(self) -> None:
        task = self._task = submit(
            self._rank, decoding.compute, *self._arguments, dict(self._files)
        )
        task.add_done_callback(self._check)

    def _check(self, task: Future[Reply]) -> None:
        values, self._task = {}, None
        with contextlib.suppress(Exception):  # all its rows then count as failed
            reply = task.result()
            stale = [
                p for p, stamp in reply.stamps.items() if not stamp or stamp != decoding.stamp(p)
            ]
            if any(path in self._files for path in stale):
                self._crew.dismiss(self._rank, "the script's Python finds other files there")
            elif stale:
                self._files |= {path: _contents(path) for path in stale}
                return self._attempt()
            else:
                values = reply.values
        return self.set_result(values)

    def result(self, timeout: float | None = None) -> Rows:
        """The watchdog sees a wait for a task, and names its worker if that stalls."""
        if task := self._task:
            with contextlib.suppress(Exception):
                task.result(timeout)
        return super().result(timeout)


def _contents(path: bytes) -> bytes:
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def _unload(number: int, ranks: range) -> None:
    for rank in ranks:
        tasks.submit(rank, decoding.unload, number)
