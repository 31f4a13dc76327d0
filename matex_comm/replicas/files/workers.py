"""Threads and child processes keep no order, so their turns go by path and not by count.

Each worker of another rank notes the paths that it has changed. A worker of rank 0 waits until all
of them have noted its path: no rank finds a file that its own workers have yet to make.
"""

import collections
import hashlib
import os
import posix
import re
import time
from os.path import join, normpath
from typing import Any

from matex_comm import _core
from matex_comm.runtime.failure.watchdog import grace_seconds
from matex_comm.runtime.turns import Turns

from .overlay import BYPRODUCT, share

_TAG, _KEY_BYTES = 3, 8
_RANDOM = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_STUCK_SECONDS = 0.05
# Numbers that all processes of a rank share.
KNOWS_RANK, EPOCH, _SHUT, _OPENED, _POSITION, _WANTED, _FIELDS = range(7)


class Gate:
    """Its log holds the paths that this rank has noted or, on rank 0, that all others have."""

    def __init__(self, scratch: str, home: str) -> None:
        self.shared = share(join(scratch, "state"), _FIELDS)
        self._home = join(home, "")  # ranks may start in folders of their own
        self._log = posix.open(join(scratch, "paths"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._keys: set[bytes] = set()
        self._read = self._sent = self._wanted = 0
        self._noted: dict[bytes, set[int]] = collections.defaultdict(set)
        self._sends: list[Any] = []
        self._moved = 0.0

    def note(self, path: str) -> None:
        posix.write(self._log, self._key(path))

    def has(self, path: str) -> bool:
        return bool(self._keys) and self._key(path) in self._keys

    def refresh(self) -> None:
        read = self._read
        data = self._since(read)
        self._keys.update(_split(data))
        self._read = read + len(data)

    def wait(self, path: str) -> None:
        """On rank 0. It also ends when the others cannot go on, or have gone on without it."""
        shared, name = self.shared, path.removeprefix(self._home)
        if not shared[_SHUT] or _RANDOM.search(name) or BYPRODUCT.search(os.path.basename(name)):
            return
        begin, position = time.monotonic_ns(), shared[_POSITION]
        while shared[_SHUT] and not shared[KNOWS_RANK] and shared[_POSITION] < position + 3:
            self.refresh()
            now = time.monotonic_ns()
            if self.has(path) or shared[_OPENED] > begin or now - begin > 1e9 * grace_seconds():
                return
            shared[_WANTED] = now
            time.sleep(0.002)

    def connect(self, turns: Turns) -> None:
        """In a rank's own process: carry the notes to rank 0."""
        self.shared[_SHUT] = 1
        errand = self._send if turns.world.rank else self._collect
        turns.errands.append(lambda: errand(turns))

    def open(self) -> None:
        self.shared[_SHUT] = 0

    def _key(self, path: str) -> bytes:
        name = f"{self.shared[EPOCH]} {normpath(path).removeprefix(self._home)}"
        return hashlib.blake2b(os.fsencode(name), digest_size=_KEY_BYTES).digest()

    def _since(self, offset: int) -> bytes:
        size = posix.fstat(self._log).st_size
        return posix.pread(self._log, size - size % _KEY_BYTES - offset, offset)

    def _send(self, turns: Turns) -> bool:
        data = self._since(self._sent)[:4096]  # small enough to need no answer from rank 0
        self._sent += len(data)
        if data and turns.is_open:
            self._sends = [request for request in self._sends if not request.Test()]
            self._sends.append(turns.control.isend((turns.world.rank, data), 0, _TAG))
        return bool(data)

    def _collect(self, turns: Turns) -> bool:
        shared, now = self.shared, time.monotonic()
        shared[_POSITION] = _core.position()
        if not turns.is_open:
            self.open()
        worked = self._wanted != shared[_WANTED]
        self._wanted = shared[_WANTED]
        while message := turns.control.improbe(tag=_TAG):
            worked, (rank, data) = True, message.recv()
            for key in _split(data):
                self._noted[key].add(rank)
                if len(self._noted[key]) == turns.world.size - 1:
                    posix.write(self._log, key)
                    del self._noted[key]
        if not turns.others_wait(ask=worked):
            self._moved = now
        elif now - self._moved > _STUCK_SECONDS:
            shared[_OPENED] = time.monotonic_ns()
        return worked


def _split(data: bytes) -> list[bytes]:
    return [data[at : at + _KEY_BYTES] for at in range(0, len(data), _KEY_BYTES)]
