"""Work that all ranks do together at rank 0's word, and may abandon together.

An order is a function of ours and its arguments. It ends with a settlement, so that an error on
any rank is raised in the script, and the job can go on.
"""

import collections
import contextlib
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.serving import interrupts

T = TypeVar("T")
Order = tuple[Callable[..., Any], tuple[Any, ...]]
_QUIET_SECONDS = 1.0  # without an order, after which the workers are told what they may free


class Turn:
    """The right to give orders, which one thread has at a time."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        # Set while the work may wait for the script's Python, which then must not wait for it.
        self.calls_back = False

    def everyone(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function(*args)` on all ranks, and return rank 0's result."""
        return self.beside((function, args), lambda: function(*args))

    def beside(self, order: Order, own_part: Callable[[], T]) -> T:
        """Have the workers carry out the order, while rank 0 does its own part of the work."""
        waiting = [_desk.waiting.popleft() for _ in range(len(_desk.waiting))]
        _core.send_order(pickle.dumps([*waiting, order]), b"the start of a step")

        def work() -> T:
            for function, args in waiting:
                function(*args)
            return own_part()

        result, error = _carry_out(work)
        _desk.last_order = time.monotonic()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or its frames would keep the step's tensors until a collection


@dataclass
class _Desk:
    lock: threading.Lock = field(default_factory=threading.Lock)
    next_in_line: threading.RLock = field(default_factory=threading.RLock)
    turn: Turn | None = None
    waiting: collections.deque[Order] = field(default_factory=collections.deque)
    last_order: float = 0
    waited: list[int] = field(default_factory=list)  # nanoseconds by rank, at the last settlement
    is_closed: bool = False


_desk = _Desk()
os.register_at_fork(after_in_child=lambda: setattr(_desk, "is_closed", True))


@contextlib.contextmanager
def turn() -> Iterator[Turn | None]:
    """None if the workers cannot be had: they have left, or their work waits for this caller."""
    with interrupts.deferred():
        if not _acquire():
            yield None
            return
        try:
            _desk.turn = None if _desk.is_closed else Turn()
            yield _desk.turn
        finally:
            _desk.turn = None
            _desk.lock.release()


def _acquire() -> bool:
    while not _desk.is_closed:
        holder = _desk.turn
        if holder and (holder.calls_back or holder.thread == threading.get_ident()):
            break
        with _desk.next_in_line:  # or a loop of steps would take the lock again and again
            if _desk.lock.acquire(timeout=0.01):
                return True
    return False


def everyone(function: Callable[..., T], *args: Any) -> T:
    """Run `function(*args)` on all ranks, and return rank 0's result."""
    with turn() as mine:
        return required(mine).everyone(function, *args)


def required(mine: Turn | None) -> Turn:
    if mine is None:
        raise MatexError(
            "This needs the other ranks, which cannot serve a forked child, or Python that a "
            "running step has called. Do it in the script's own process, between steps."
        )
    return mine


def later(function: Callable[..., Any], *args: Any) -> None:
    """Have all ranks run this ahead of the next order. It is safe in a finalizer."""
    _desk.waiting.append((function, args))


def flush_if_quiet() -> None:
    """For rank 0's housekeeping, so that memory returns though the script trains no more."""
    if _desk.waiting and not _desk.turn and time.monotonic() - _desk.last_order > _QUIET_SECONDS:
        _desk.last_order = time.monotonic()
        threading.Thread(target=_flush, name="matex-flush", daemon=True).start()


def _flush() -> None:
    with turn() as mine:
        if mine:
            mine.everyone(bool)


def waited() -> list[int]:
    """The nanoseconds that each rank has waited or slept, up to the end of the last order."""
    return _desk.waited


def is_free(seconds: float) -> bool:
    """Whether no other thread has the turn, or gives it up within this time."""
    if free := _desk.lock.acquire(timeout=seconds):
        _desk.lock.release()
    return free


def dismiss() -> None:
    """On rank 0: end `obey` on the workers. From now on all work runs on this rank alone."""
    with interrupts.deferred(), _desk.lock:
        if not _desk.is_closed:
            Turn().everyone(_close)


def _close() -> None:
    _desk.is_closed = True


def obey() -> bool:
    """On a worker: sleep until an order comes, and carry it out. False after the last one."""
    message = _core.await_order()

    def work() -> None:
        for function, args in pickle.loads(message):
            function(*args)

    _carry_out(work)
    return not _desk.is_closed


def _carry_out(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    result = error = None
    try:
        result = work()
    except BaseException as raised:
        error = raised
    if (waited := _core.settle(error is not None)) is not None:
        _desk.waited = waited
        return result, None
    job, is_cause = world.current(), error is not None and not _is_echo(error)
    told = job.allgather(portable(error) if is_cause and job.rank else None, "a failed step")
    if is_cause or job.rank:
        return None, error
    return None, next(map(pickle.loads, filter(None, told)), error)


def _is_echo(error: BaseException) -> bool:
    return isinstance(error, _core.Aborted) or _core.ABORTED_TEXT in str(error)


def portable(error: Any) -> bytes:
    """A worker's exception, pickled for rank 0."""
    try:
        pickle.loads(pickled := pickle.dumps(error))
        return pickled
    except Exception:
        lines = "".join(traceback.format_exception(error))
        return pickle.dumps(RuntimeError(f"On {world.current().name()}:\n{lines}"))
