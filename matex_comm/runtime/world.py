"""The ranks of this job, and the collectives on Python objects."""

import contextlib
import itertools
import pickle
import socket
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from matex_comm import _core
from matex_comm.runtime import log, settings
from matex_comm.runtime.errors import MatexError

T = TypeVar("T")


class View(NamedTuple):
    """What decides the GPUs that a rank can see as it starts."""

    host: str
    listed: str | None  # CUDA_VISIBLE_DEVICES
    files: tuple[str, ...]  # the devices that its control group may open


@dataclass
class World:
    """All ranks call the collectives in the same order, each with the same `what`.

    `what` completes the sentence "rank 1 is at ...". A difference ends the job with a report.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    hosts: list[str] = field(default_factory=lambda: [socket.gethostname()])  # by rank
    views: list[View] = field(default_factory=list)  # by rank
    fusion_bytes: int = 4 << 20
    byte_seconds: float = 0  # of a sum between hosts; 0 on one host
    threads: int = 1  # the most that any rank computes on
    cores: list[int] = field(default_factory=list)  # by rank: how many threads it computes on
    crowded: bool = False  # this rank has no core to itself
    any_crowded: bool = False
    serial_cores: int = 0  # that the script would have alone on rank 0's host; 0 if not bound
    sharers: int = 1  # the fewest ranks that share any host's memory
    served: bool = False  # rank 0 alone runs the script, and the others are its workers
    local_batches: bool = False
    patient: int = 0
    alone: int = 0  # depth of `matex_comm.alone()`

    @property
    def is_worker(self) -> bool:
        return self.served and self.rank > 0

    def name(self, rank: int | None = None) -> str:
        rank = self.rank if rank is None else rank
        return f"rank {rank} on {self.hosts[rank]}"

    def numbers(self, number: int, what: str) -> list[int]:
        """Every rank's integer: the cheapest collective."""
        return _core.meet(_signature(what), number, _text(what)) if self.size > 1 else [number]

    def allgather(self, value: T, what: str) -> list[T]:
        if self.size == 1:
            return [value]
        data, sizes = _core.allgather(pickle.dumps(value), _signature(what), _text(what))
        view, ends = memoryview(data), itertools.accumulate(sizes)
        return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends)]

    def broadcast(self, value: T, what: str) -> T:
        """Rank 0's value."""
        if self.size == 1:
            return value
        data = bytearray(pickle.dumps(value) if self.rank == 0 else b"")
        size = self.numbers(len(data), what)[0]
        data = data or bytearray(size)
        _core.broadcast(data, 0, _text(what))
        return value if self.rank == 0 else pickle.loads(data)

    def require_same(self, facts: dict[str, Any], what: str, remedy: str) -> None:
        """Raise on every rank, naming the first fact on which any differs from rank 0."""
        if len(set(self.numbers(_signature(repr(facts)), what))) == 1:
            return
        first, *others = self.allgather(facts, what)
        for rank, theirs in enumerate(others, 1):
            for key in {**first, **theirs}:
                if first.get(key) != theirs.get(key):
                    raise MatexError(
                        f"The ranks disagree on {key}: {self.name(0)} has {first.get(key)}, but "
                        f"{self.name(rank)} has {theirs.get(key)}. {remedy}"
                    )

    @contextlib.contextmanager
    def patience(self) -> Iterator[None]:
        """Mark work that may take long on some ranks, so that the wait for it is no stall."""
        self.patient += 1
        try:
            yield
        finally:
            self.patient -= 1


def _text(what: str) -> bytes:
    return what.encode(errors="backslashreplace")


def _signature(what: str) -> int:
    return zlib.crc32(_text(what))


_world = World()


def current() -> World:
    """A world of one until MPI has started."""
    return _world


def make_current(world: World) -> None:
    global _world
    _world = world


def rows_of(rank: int, total: int, size: int | None = None) -> slice:
    """A rank's consecutive part of so many rows. Parts differ by one row at most, larger first."""
    each, spare = divmod(total, size or _world.size)
    return slice(*(each * r + min(r, spare) for r in (rank, rank + 1)))


def use_local_batches() -> bool:
    """Let each rank feed its own batch from now on, if each runs the script and none forbids it."""
    if _world.served or settings.current().batch == "global":
        return False
    if _world.size > 1 and not _world.local_batches:
        log.notice("DataSet gives each rank a shard, so each rank feeds its own batch.")
    _world.local_batches = True
    return True
