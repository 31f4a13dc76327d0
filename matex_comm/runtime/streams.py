"""Gives every rank a pipe with the bytes that rank 0 reads from a descriptor."""

import collections
import contextlib
import os
import select
import threading
import time
from typing import Any

_FIRST_TAG, _TAGS = 16, 32000  # MPI promises tags up to 32767
_CHUNK = 1 << 16


class Streams:
    """All ranks call `share` in the same order. The rest happens in a thread for each stream.

    The pipes are real, so threads, `select`, native code and children can all read them.
    """

    def __init__(self, control: Any) -> None:
        self._control, self._count = control, 0
        self._rank, self._size = control.rank, control.size
        self._held: set[int] = set()  # descriptors that would keep a reader from its end of file
        self._live: set[int] = set()  # the tags of the streams that have not ended
        self._sends: collections.deque[Any] = collections.deque()
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._let_go)

    def share(self, descriptor: int) -> None:
        """Put such a pipe in the place of `descriptor`."""
        source = None if self._rank else os.dup(descriptor)
        reading, writing = os.pipe()
        os.dup2(reading, descriptor, os.get_inheritable(descriptor))
        os.close(reading)
        self.connect(source, writing)

    def connect(self, source: int | None, sink: int | None) -> None:
        """Copy from rank 0's `source` to each rank's `sink`, and then close them."""
        tag = _FIRST_TAG + (self._count and 1 + self._count % _TAGS)  # the first may never end
        self._count += 1
        self._live.add(tag)
        self._held.update(end for end in (source, sink) if end is not None)
        work, ends = (self._receive, [sink]) if self._rank else (self._pump, [source, sink])
        threading.Thread(target=work, args=[tag, *ends], name="matex-stream", daemon=True).start()

    def close(self) -> None:
        """End the streams of the other ranks, so that no message is left in MPI. A collective."""
        if self._rank == 0:
            for tag in list(self._live):
                self._send(tag, b"")
        while self._live or not self._flush():
            time.sleep(0.001)

    def _pump(self, tag: int, source: int, sink: int | None) -> None:
        with contextlib.suppress(OSError):  # the reader has left, and the writer learns so too
            while True:
                while not _is_ready(source, select.POLLIN, None if self._flush() else 0.002):
                    pass
                data = os.read(source, _CHUNK)
                if not data:
                    break
                self._send(tag, data)
                while data and sink is not None:
                    data = data[os.write(sink, data) :]
        self._send(tag, b"")
        self._close(source, sink)
        while not self._flush():
            time.sleep(0.002)

    def _send(self, tag: int, data: bytes) -> None:
        with self._lock:
            if tag in self._live:
                self._sends += [self._control.isend(data, r, tag) for r in range(1, self._size)]
            if not data:
                self._live.discard(tag)

    def _flush(self) -> bool:
        with self._lock:
            while self._sends and self._sends[0].Test():
                self._sends.popleft()
            return not self._sends

    def _receive(self, tag: int, sink: int) -> None:
        """Always takes what comes: rank 0 must not wait for a rank that does not read."""
        waiting: collections.deque[bytes] = collections.deque()
        os.set_blocking(sink, False)
        worked = time.monotonic()
        while tag in self._live or waiting:
            while tag in self._live and (message := self._control.improbe(0, tag)):
                worked = time.monotonic()
                if data := message.recv():
                    waiting.append(data)
                else:
                    self._live.discard(tag)
            pause = min(max((time.monotonic() - worked) / 8, 0.0005), 0.1)
            if not waiting:
                time.sleep(pause if tag in self._live else 0)
            elif _is_ready(sink, select.POLLOUT, pause):
                try:
                    data = waiting.popleft()
                    if rest := data[os.write(sink, data) :]:
                        waiting.appendleft(rest)
                except OSError:
                    waiting.clear()
        self._close(sink)

    def _close(self, *descriptors: int | None) -> None:
        for descriptor in descriptors:
            if descriptor is not None:
                self._held.discard(descriptor)
                os.close(descriptor)

    def _let_go(self) -> None:
        self._close(*self._held)


def _is_ready(descriptor: int, event: int, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(seconds and 1000 * seconds))
