"""Work that one worker does for rank 0 in the background, beside any order."""

import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.serving import channel, orders, workers

_FAREWELL = -1  # in place of a task's number
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2e-4, 0.05


class _Task(Future[Any]):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.awaited_since: float | None = None

    def result(self, timeout: float | None = None) -> Any:
        self.awaited_since = self.awaited_since or time.monotonic()
        return super().result(timeout)


class _Office:
    """One thread, which alone uses the channel. It sleeps the longer, the less has happened."""

    def __init__(self, link: Any) -> None:
        self.channel, self.pid = channel.Channel(link), os.getpid()
        self.outbox: queue.SimpleQueue[tuple[int, int, Any]] = queue.SimpleQueue()
        self.awaited: dict[int, _Task] = {}  # on rank 0, by number
        self.numbers = itertools.count()
        self.is_open = True
        job = world.current()
        self._peers = {0} if job.rank else set(range(1, link.size))  # that have not said farewell
        self._pool = ThreadPoolExecutor(job.threads, "matex-task") if job.rank else None
        self._thread = threading.Thread(target=self._run, name="matex-tasks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.is_open = False
        for rank in () if self._pool else list(self._peers):
            self.outbox.put((rank, _FAREWELL, None))
        self._thread.join()
        for task in list(self.awaited.values()):
            if task.running() or task.set_running_or_notify_cancel():
                task.set_exception(_gone())

    def _run(self) -> None:
        worked, said = time.monotonic(), set[int]()
        while self._peers or self.channel.is_busy or (self._pool and not said):
            pause = min(max((time.monotonic() - worked) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            is_expecting = self._pool or self.awaited or self.channel.is_busy or said
            try:
                rank, number, content = self.outbox.get(timeout=pause if is_expecting else None)
                if rank not in said:
                    self._send(rank, number, content)
                said.update([rank] if number == _FAREWELL else [])
                worked, content = time.monotonic(), None
            except queue.Empty:
                pass
            for message in self.channel.poll():
                worked = time.monotonic()
                self._receive(message)
            message = None  # type: ignore[assignment]

    def _send(self, rank: int, number: int, content: Any) -> None:
        task = self.awaited.get(number)
        if task and not task.set_running_or_notify_cancel():
            del self.awaited[number]
            return
        try:
            parts = channel.pack(content)
        except Exception as error:
            if task:
                self.awaited.pop(number).set_exception(error)
                return
            parts = channel.pack((None, orders.portable(error)))
        self.channel.send(rank, number, parts)

    def _receive(self, message: channel.Message) -> None:
        if message.number == _FAREWELL:
            self._peers.discard(message.source)
            if self._pool:
                self._pool.shutdown(wait=False, cancel_futures=True)
                self.outbox.put((0, _FAREWELL, None))
        elif self._pool:
            self._pool.submit(self._work, message)
        else:
            task = self.awaited.pop(message.number)
            try:
                result, failure = message.content()
                task.set_exception(pickle.loads(failure)) if failure else task.set_result(result)
            except Exception as error:
                task.set_exception(error)

    def _work(self, message: channel.Message) -> None:
        answer: tuple[Any, bytes | None]
        try:
            workers.await_tensorflow()  # which unpickling might otherwise import a second time
            function, args = message.content()
            answer = function(*args), None
        except BaseException as error:
            answer = None, orders.portable(error)
        self.outbox.put((0, message.number, answer))


_office: _Office | None = None


def connect(link: Any) -> None:
    """All ranks call this, with a communicator that nothing else uses."""
    global _office
    _office = _Office(link)


def close() -> None:
    """All ranks call this. Tasks that have not ended by now fail."""
    if _office:
        _office.close()


def submit(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Have that worker run `function(*args)`. This never blocks, and is safe in a finalizer."""
    task = _Task(rank)
    if _office and _office.is_open and _office.pid == os.getpid():
        number = next(_office.numbers)
        _office.awaited[number] = task
        _office.outbox.put((rank, number, (function, args)))
    else:
        task.set_exception(_gone())
    return task


def _gone() -> MatexError:
    return MatexError(
        "The other ranks serve only the script's own process, and only until its end. Do this "
        "there, and not in a forked child."
    )


def longest_wait() -> tuple[float, int]:
    """The seconds for which a thread has been waiting for a task's result, and that task's rank."""
    now, tasks = time.monotonic(), list(_office.awaited.values()) if _office else []
    return max(((now - t.awaited_since, t.rank) for t in tasks if t.awaited_since), default=(0, 0))


def statistics() -> dict[str, int]:
    link = _office.channel if _office else None
    return {name: getattr(link, name, 0) for name in ("bytes_sent", "bytes_received")}
