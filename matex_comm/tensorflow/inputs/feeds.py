"""Has each rank compute its own rows of each batch, a few batches ahead.

Alone, a row is computed as it enters a shuffle's buffer, and any error comes then. So it is here:
the feed looks ahead for the batch in which the row will leave, and with that for its rank.
"""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow.inputs import crews, decoding
from matex_comm.tensorflow.inputs.decoding import Rows
from matex_comm.tensorflow.served import resident

T = TypeVar("T")
_BUFFERS_AHEAD = 4  # 2% of a shuffle's rows stay in it longer, and are computed twice


class Pull(NamedTuple):
    """What one fetch does alone."""

    entered: Rows  # it computes these
    batch: Rows  # and gives these, of which there are none at the end
    error: Exception | None = None


@dataclass
class _Fetch:
    pull: Pull
    shares: list[tuple[Rows, Future[Any]]] = field(default_factory=list)
    stacks: list[Future[Any]] = field(default_factory=list)
    error: Exception | None = None
    key: int = field(default_factory=lambda: next(crews.numbers))


class Feed:
    """With `stays`, it gives placeholders. `types` has each leaf's type, or None for its own."""

    def __init__(self, crew: crews.Crew, pulls: Iterator[Pull], types: Any, stays: bool) -> None:
        self._crew, self._pulls, self._types, self._stays = crew, pulls, types, stays
        self._store, self._size = next(crews.numbers), world.current().size
        self._window: collections.deque[Pull] = collections.deque()
        self._ranks: dict[int, int] = {}  # by ticket, for the rows of the batches in the window
        self._stored: set[int] = set()
        self._own: dict[int, Any] = {}  # rows that failed on their ranks, but not here
        self._open: dict[int, _Fetch] = {}
        self._reach = 0

    def batches(self) -> Generator[list[Any], None, None]:
        try:
            for fetch in _ahead(map(self._stack, _ahead(self._fetches()))):
                if fetch.error:
                    raise fetch.error
                if fetch.pull.batch:
                    yield self._batch(fetch)
        finally:
            self._close()

    def _pull(self) -> Pull | None:
        if pull := next(self._pulls, None):
            self._window.append(pull)
            for rank, tickets in enumerate(self._dealt(pull.batch)):
                self._ranks |= dict.fromkeys(tickets, rank)
        return pull

    def _dealt(self, batch: Rows) -> list[list[int]]:
        tickets = list(batch)
        return [tickets[world.rows_of(rank, len(tickets))] for rank in range(self._size)]

    def _fetches(self) -> Iterator[_Fetch]:
        while self._window or self._pull():
            fetch = _Fetch(self._window.popleft())
            self._open[fetch.key] = fetch
            entered, batch, _ = fetch.pull
            self._reach = max(self._reach, _BUFFERS_AHEAD * len(entered))
            waiting = entered | {t: row for t, row in batch.items() if t not in self._stored}
            ready = {t: waiting.pop(t) for t in waiting.keys() & self._ranks.keys()}
            while waiting and len(self._ranks) < self._reach and (pull := self._pull()):
                ready |= {t: waiting.pop(t) for t in pull.batch if t in waiting}
                if len(ready) >= len(batch) and len(waiting) >= len(batch):
                    self._start(fetch, ready, self._store)
                    ready = {}
            self._start(fetch, ready, self._store)
            self._start(fetch, waiting, decoding.NOWHERE)
            for ticket in batch:
                self._stored.remove(ticket)
                del self._ranks[ticket]
            yield fetch

    def _start(self, fetch: _Fetch, rows: Rows, store: int) -> None:
        shares = collections.defaultdict[int, Rows](dict)
        for ticket, row in rows.items():
            shares[self._ranks.get(ticket, ticket % self._size)][ticket] = row
        self._stored.update(rows if store == self._store else ())
        for rank in sorted(shares, reverse=True):
            fetch.shares.append((shares[rank], self._crew.start(rank, shares[rank], store)))

    def _stack(self, fetch: _Fetch) -> _Fetch:
        failed = {t: rows[t] for rows, share in fetch.shares for t in rows.keys() - share.result()}
        for ticket in sorted(failed):
            try:
                self._own[ticket] = self._crew.work(failed[ticket])
            except Exception as error:
                fetch.error = error
                return fetch
        fetch.error = fetch.pull.error
        for rank, tickets in enumerate(self._dealt(fetch.pull.batch)):
            given = {t: self._own.pop(t) for t in self._own.keys() & tickets}
            key = fetch.key if rank and self._stays else None
            if tickets:
                task = _stacked, self._store, tickets, given, self._types, key
                fetch.stacks.append(crews.submit(rank, *task))
        return fetch

    def _batch(self, fetch: _Fetch) -> list[Any]:
        parts = [stack.result() for stack in fetch.stacks]
        shapes = sorted({shape for part in parts for shape in part.shapes})
        if len(shapes) > 1:
            message = f"Cannot batch tensors with different shapes: {shapes[0]} and {shapes[1]}."
            raise tf.errors.InvalidArgumentError(None, None, message)
        del self._open[fetch.key]
        if not self._stays:
            return [np.concatenate(column) for column in zip(*(part.arrays for part in parts))]
        empty = [np.empty((0, *shape), dtype) for shape, dtype in zip(shapes[0], self._types)]
        return resident.placeholders(fetch.key, parts[0].arrays or empty, len(fetch.pull.batch))

    def _close(self) -> None:
        """Each rank forgets what it holds, once it has done what it was asked to."""
        keys, store, size = list(self._open), self._store, self._size
        tasks = [t for f in self._open.values() for t in (*(s for _, s in f.shares), *f.stacks)]
        left = itertools.count(len(tasks), -1)

        def forget(_: object) -> None:
            if not next(left):
                _forget(store, keys)
                for rank in range(1, size):
                    crews.submit(rank, _forget, store, keys)

        for task in tasks:
            task.add_done_callback(forget)
        forget(None)


def _ahead(items: Iterable[T]) -> Iterator[T]:
    """Makes each item before it gives the one before."""
    made: collections.deque[T] = collections.deque()
    for item in items:
        made.append(item)
        if len(made) > 1:
            yield made.popleft()
    yield from made


class _Stack(NamedTuple):
    shapes: set[tuple[tuple[int, ...], ...]]  # of the rows' leaves
    arrays: list[np.ndarray]  # unless they stay


def _stacked(
    store: int, tickets: Sequence[int], given: dict[int, Any], types: Any, key: int | None
) -> _Stack:
    rows = [given.get(t, kept) for t, kept in zip(tickets, decoding.take(store, tickets))]
    shapes = {tuple(map(np.shape, row)) for row in rows}
    if len(shapes) > 1:
        return _Stack(shapes, [])
    arrays = [np.array(column, dtype) for column, dtype in zip(zip(*rows), types)]
    if key is None:
        return _Stack(shapes, arrays)
    resident.keep(key, arrays)
    return _Stack(shapes, [])


def _forget(store: int, keys: list[int]) -> None:
    decoding.discard(store)
    for key in keys:
        resident.drop(key)


Opener = Callable[[], Iterator[list[Any]]]  # begins a pass, whose batches are flat
