"""The tasks by which a rank computes rows, and keeps them for its step."""

import abc
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from matex_comm import _core
from matex_comm.runtime import reports, world

Rows = dict[int, Any]  # by a number that is the row's ticket
Stamp = tuple[int, int] | None  # a file's size and time of change
NOWHERE = -1  # the store for rows that are computed only for their errors


class Work(abc.ABC):
    """Makes a row's values from its description."""

    @abc.abstractmethod
    def __call__(self, row: Any) -> Any: ...

    def attempt(self, rows: Rows) -> Rows:
        """Without those that fail. Rank 0 runs them again, and so meets their errors."""
        values = {}
        for ticket, row in rows.items():
            with contextlib.suppress(Exception):
                values[ticket] = self(row)
        return values


@dataclass
class Reply:
    values: dict[int, Any] = field(default_factory=dict)  # None if kept, and absent if it failed
    stamps: dict[bytes, Stamp] = field(default_factory=dict)  # of the files that it tried to open


_works: dict[int, Work] = {}
_stores: dict[int, dict[int, Any]] = {}
# A file is read in whichever thread TensorFlow picks, so it counts for all the tasks under way.
_running: dict[int, tuple[dict[bytes, bytes], set[bytes]]] = {}


def load(number: int, pickled: bytes, folder: str, configure: Callable[[], None]) -> None:
    configure()
    _core.sleep_in_waits()  # so that rows are computed while a step waits
    _enter(folder)
    _works[number] = pickle.loads(pickled)


def unload(number: int) -> None:
    _works.pop(number, None)


def compute(
    work: int | Work,
    rows: Rows,
    store: int | None,
    folder: str = "",
    files: dict[bytes, bytes] | None = None,
) -> Reply:
    """`files` has the contents of those that this host lacks. The values go to `store`, if any."""
    work = _works[work] if isinstance(work, int) else work
    reply, opened, items = Reply(), set[bytes](), list(rows.items())
    count = min(len(rows), world.current().threads)
    parts = [dict(items[first::count]) for first in range(count)]
    _enter(folder)
    _running[id(reply)] = files or {}, opened
    try:
        for values in (map if count == 1 else _pool().map)(work.attempt, parts):
            reply.values |= values
    finally:
        del _running[id(reply)]
    reply.stamps = {path: stamp(path) for path in list(opened)}
    if store is not None:
        if store != NOWHERE:
            _stores.setdefault(store, {}).update(reply.values)
        reply.values = dict.fromkeys(reply.values)
    return reply


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(world.current().threads, "matex-rows")


def _enter(folder: str) -> None:
    if folder:
        with contextlib.suppress(OSError):  # the stamps then show which files to send
            os.chdir(folder)


def take(store: int, tickets: Sequence[int]) -> list[Any]:
    kept = _stores.get(store, {})
    return [kept.pop(ticket, None) for ticket in tickets]


def discard(store: int) -> None:
    _stores.pop(store, None)


def stamp(path: bytes) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def read(path: bytes) -> bytes:
    """A file's contents, as rank 0 has sent them or else as this host has them."""
    for files, _ in list(_running.values()):
        if path in files:
            return files[path]
    _note(path)
    with open(path, "rb") as file:
        return file.read()


def _note(path: bytes) -> None:
    for _, opened in list(_running.values()):
        opened.add(path)


@functools.cache
def watch_files() -> None:
    """Have rank 0 check the files that the user's Python opens, too."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _running and isinstance(args[0], str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(args[0]))
            if os.path.isfile(path) and not reports.is_library(path):
                _note(os.fsencode(args[0]))

    sys.addaudithook(hook)
