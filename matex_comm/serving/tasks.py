"""Work that one worker does for rank 0 in the background, beside any order."""

import abc
import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterable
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


class _Office(abc.ABC):
    """One thread, which alone uses the channel. It sleeps the longer, the less has happened."""

    def __init__(self, link: Any, peers: Iterable[int]) -> None:
        self.channel = channel.Channel(link)
        self._outbox: queue.SimpleQueue[tuple[int, int, Any]] = queue.SimpleQueue()
        self._peers = set(peers)  # that have not said farewell
        self._untold = set(self._peers)  # to which we have not said it
        self._thread = threading.Thread(target=self._run, name="matex-tasks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        worked = time.monotonic()
        while self._peers or self._untold or self.channel.is_busy:
            pause = min(max((time.monotonic() - worked) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            is_expecting = self.channel.is_busy or self._is_expecting()
            try:
                rank, number, content = self._outbox.get(timeout=pause if is_expecting else None)
                if rank in self._untold and number == _FAREWELL:
                    self._untold.remove(rank)
                    self.channel.send(rank, number, channel.pack(None))
                elif rank in self._untold:
                    self._send(rank, number, content)
                worked, content = time.monotonic(), None
            except queue.Empty:
                pass
            for message in self.channel.poll():
                worked = time.monotonic()
                if message.number == _FAREWELL:
                    self._part_with(message.source)
                else:
                    self._receive(message)
            message = None  # type: ignore[assignment]

    def _part_with(self, rank: int) -> None:
        self._peers.discard(rank)

    @abc.abstractmethod
    def _is_expecting(self) -> bool:
        """Whether a message may come, so that the thread must poll."""

    @abc.abstractmethod
    def _send(self, rank: int, number: int, content: Any) -> None: ...

    @abc.abstractmethod
    def _receive(self, message: channel.Message) -> None: ...


class _Client(_Office):
    """Rank 0's, which sends tasks and takes their results."""

    def __init__(self, link: Any) -> None:
        self.awaited: dict[int, _Task] = {}  # by number
        self._numbers, self._pid, self._is_open = itertools.count(), os.getpid(), True
        self._workers = range(1, link.size)
        super().__init__(link, self._workers)

    def submit(self, task: _Task, work: orders.Order) -> bool:
        """False if the workers cannot be reached."""
        if can_reach := self._is_open and self._pid == os.getpid():
            self.awaited[number := next(self._numbers)] = task
            self._outbox.put((task.rank, number, work))
        return can_reach

    def close(self) -> None:
        self._is_open = False
        for rank in self._workers:
            self._outbox.put((rank, _FAREWELL, None))
        super().close()
        for task in list(self.awaited.values()):
            if task.running() or task.set_running_or_notify_cancel():
                task.set_exception(_gone())

    def _is_expecting(self) -> bool:
        return bool(self.awaited) or not self._is_open

    def _send(self, rank: int, number: int, content: Any) -> None:
        if not self.awaited[number].set_running_or_notify_cancel():
            del self.awaited[number]
            return
        try:
            parts = channel.pack(content)
        except Exception as error:
            self.awaited.pop(number).set_exception(error)
        else:
            self.channel.send(rank, number, parts)

    def _receive(self, message: channel.Message) -> None:
        task = self.awaited.pop(message.number)
        try:
            result, failure = message.content()
            task.set_exception(pickle.loads(failure)) if failure else task.set_result(result)
        except Exception as error:
            task.set_exception(error)


class _Server(_Office):
    """A worker's, which runs tasks on a pool of threads until rank 0 says farewell."""

    def __init__(self, link: Any) -> None:
        self._pool = ThreadPoolExecutor(world.current().threads, "matex-task")
        super().__init__(link, [0])

    def _is_expecting(self) -> bool:
        return True

    def _part_with(self, rank: int) -> None:
        super()._part_with(rank)
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._outbox.put((rank, _FAREWELL, None))

    def _send(self, rank: int, number: int, content: Any) -> None:
        try:
            parts = channel.pack(content)
        except Exception as error:
            parts = channel.pack((None, orders.portable(error)))
        self.channel.send(rank, number, parts)

    def _receive(self, message: channel.Message) -> None:
        self._pool.submit(self._work, message)

    def _work(self, message: channel.Message) -> None:
        answer: tuple[Any, bytes | None]
        try:
            workers.await_tensorflow()  # which unpickling might otherwise import a second time
            function, args = message.content()
            answer = function(*args), None
        except BaseException as error:
            answer = None, orders.portable(error)
        self._outbox.put((0, message.number, answer))


_office: _Office | None = None


def connect(link: Any) -> None:
    """All ranks call this, with a communicator that nothing else uses."""
    global _office
    _office = _Server(link) if world.current().rank else _Client(link)


def close() -> None:
    """All ranks call this. Tasks that have not ended by now fail."""
    if _office:
        _office.close()


def submit(rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Have that worker run `function(*args)`. This never blocks, and is safe in a finalizer."""
    task = _Task(rank)
    if not (isinstance(_office, _Client) and _office.submit(task, (function, args))):
        task.set_exception(_gone())
    return task


def ask_workers(function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each worker's `function(*args)`, in the order of the ranks."""
    asked = [submit(rank, function, *args) for rank in range(1, world.current().size)]
    return [task.result() for task in asked]


def _gone() -> MatexError:
    return MatexError(
        "The other ranks serve only the script's own process, and only until its end. Do this "
        "there, and not in a forked child."
    )


def longest_wait() -> tuple[float, int]:
    """The seconds for which a thread has been waiting for a task's result, and that task's rank."""
    now = time.monotonic()
    tasks = list(_office.awaited.values()) if isinstance(_office, _Client) else []
    return max(((now - t.awaited_since, t.rank) for t in tasks if t.awaited_since), default=(0, 0))


def statistics() -> dict[str, int]:
    link = _office.channel if _office else None
    return {name: getattr(link, name, 0) for name in ("bytes_sent", "bytes_received")}
