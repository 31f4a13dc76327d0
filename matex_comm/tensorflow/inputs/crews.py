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
from matex_comm.tensorflow.calls.worker import Configuration
from matex_comm.tensorflow.inputs import decoding
from matex_comm.tensorflow.inputs.decoding import Reply, Work

numbers = itertools.count()


def submit(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    return tasks.submit(rank, function, *args) if rank else _own_thread().submit(function, *args)


@functools.cache
def _own_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "matex-input")


class Crew:
    """`work` is rank 0's own, and `pickled` is the same for the workers."""

    def __init__(self, work: Work, pickled: bytes) -> None:
        self.work, self._number, ranks = work, next(numbers), range(1, world.current().size)
        task = decoding.load, self._number, pickled, os.getcwd(), Configuration.here().adopt
        loads = [submit(rank, *task) for rank in ranks]
        weakref.finalize(self, _unload, self._number, ranks).atexit = False
        _core.sleep_in_waits()
        self._unable: set[int] = set()
        for rank, load in zip(ranks, loads):
            try:
                load.result()
            except Exception as error:
                self._dismiss(rank, f"it could not load the work ({error!r})")

    def _dismiss(self, rank: int, reason: str) -> None:
        self._unable.add(rank)
        log.info(f"Rank 0 computes the input rows of {world.current().name(rank)}, as {reason}.")

    def start(self, rank: int, rows: dict[int, Any], store: int | None) -> Future[dict[int, Any]]:
        """Gives `Reply.values`, once it is clear that the rank has read what rank 0 would."""
        result: Future[dict[int, Any]] = Future()
        files: dict[bytes, bytes] = {}
        folder = os.getcwd() if rank else ""

        def attempt() -> None:
            work = self._number if rank else self.work
            task = submit(rank, decoding.compute, work, rows, store, folder, dict(files))
            task.add_done_callback(check)

        def check(task: Future[Reply]) -> None:
            values = {}
            with contextlib.suppress(Exception):  # all its rows then count as failed
                reply = task.result()
                stale = [p for p, s in reply.stamps.items() if not s or s != decoding.stamp(p)]
                if any(path in files for path in stale):
                    self._dismiss(rank, "the script's Python finds other files there")
                elif stale:
                    files.update({path: _contents(path) for path in stale})
                    return attempt()
                else:
                    values = reply.values
            return result.set_result(values)

        if rank in self._unable:
            result.set_result({})
        else:
            attempt()
        return result


def _contents(path: bytes) -> bytes:
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def _unload(number: int, ranks: range) -> None:
    for rank in ranks:
        tasks.submit(rank, decoding.unload, number)
