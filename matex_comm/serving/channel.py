"""Pickled messages between two ranks, sent and received without ever blocking in MPI.

MPI's own waits spin, so the one thread that uses a channel polls it and sleeps in between.
"""

import collections
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from matex_comm.runtime import arrays, connection

_HEAD, _BODY = 0, 1  # tags: a message's number and the sizes of its parts; those parts
_PIECE_BYTES = 1 << 30  # MPI counts in ints
_SMALL_BYTES = 1 << 15  # such an array is copied into the pickle


class Message(NamedTuple):
    source: int
    number: int
    parts: list[np.ndarray]

    def content(self) -> Any:
        return pickle.loads(self.parts[0].data, buffers=self.parts[1:])


def pack(content: Any) -> list[memoryview]:
    """Large arrays are not copied, so they must stay as they are until they have been sent."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _SMALL_BYTES:
            large.append(buffer.raw())
        return buffer.raw().nbytes <= _SMALL_BYTES

    return [memoryview(pickle.dumps(content, 5, buffer_callback=is_small)), *large]


class Channel:
    def __init__(self, link: Any) -> None:
        self._link, self._mpi = link, connection.load_mpi()
        self._sends: list[Any] = []
        self._arriving: dict[int, collections.deque[tuple[Message, list[Any]]]] = {}  # by source
        self.bytes_sent = self.bytes_received = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._sends or self._arriving)

    def send(self, rank: int, number: int, parts: list[memoryview]) -> None:
        head = np.array([number, *(part.nbytes for part in parts)], np.int64)
        self._sends.append(self._link.Isend(head, rank, _HEAD))
        self._sends += [self._link.Isend(piece, rank, _BODY) for piece in _pieces(parts)]
        self.bytes_sent += int(head[1:].sum())

    def poll(self) -> list[Message]:
        """Move all transfers along, and return what has arrived, in each sender's order."""
        status, arrived = self._mpi.Status(), []
        while matched := self._link.Improbe(tag=_HEAD, status=status):
            head = np.empty(status.Get_count() // 8, np.int64)
            matched.Recv(head)
            parts = [arrays.aligned((size,), np.uint8) for size in head[1:]]
            requests = [self._link.Irecv(piece, status.source, _BODY) for piece in _pieces(parts)]
            waiting = self._arriving.setdefault(status.source, collections.deque())
            waiting.append((Message(status.source, int(head[0]), parts), requests))
            self.bytes_received += int(head[1:].sum())
        for source, waiting in list(self._arriving.items()):
            while waiting and self._mpi.Request.Testall(waiting[0][1]):
                arrived.append(waiting.popleft()[0])
            if not waiting:
                del self._arriving[source]
        self._sends = [request for request in self._sends if not request.Test()]
        return arrived


def _pieces(parts: list[Any]) -> Iterator[Any]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield part[start : start + _PIECE_BYTES]
