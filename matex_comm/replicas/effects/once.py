"""Has rank 0 make a call for all ranks."""

import pickle
from collections.abc import Callable
from typing import Any

from matex_comm.replicas.files.mirror import Mirror
from matex_comm.replicas.files.routing import Router
from matex_comm.runtime import log, reports
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.turns import Turns

_REMEDY = "Do it in the script's main thread, or under `if matex_comm.rank() == 0`."


class Once:
    def __init__(self, router: Router, turns: Turns) -> None:
        self.router, self.world, self._turns = router, turns.world, turns
        self._said: set[str] = set()

    @property
    def applies(self) -> bool:
        """A script that knows its rank means what each rank does."""
        router = self.router
        return router.active and not (router.knows_rank or router.thread.untouched)

    def meet(self, what: str | None = None) -> bool:
        """Whether all ranks are at this call. If not, the user hears that each does `what`."""
        if not self.applies:
            return False
        if self.router.in_step and not self.router.thread.in_turn:
            if self._turns.meet():
                return True
            if what and self.world.rank:
                self._say(f"{self.world.name()} {what} by itself, as rank 0 is not at this line.")
        elif what and not self.router.thread.in_turn:
            self.warn(f"a thread or a worker process {what}")
        return False

    def warn(self, deed: str) -> None:
        if self.applies and not self.router.rank:
            self._say(f"{deed}, so that happens {self.world.size} times, once a rank. {_REMEDY}")

    def share(
        self, action: Callable[[], Any], what: str, then: Callable[[], None] | None = None
    ) -> Any:
        """After `meet`: rank 0's result, or its exception. `then` runs on all ranks either way."""
        result = error = None
        with self.world.patience():
            if self.world.rank == 0:
                try:
                    with self.router.setting(untouched=True):
                        result = action()
                except BaseException as raised:
                    error = raised
            packed = self.world.broadcast(self.world.rank or _pack(result, error), what)
            if then:
                then()
        if self.world.rank:
            result, error = pickle.loads(packed)  # type: ignore[arg-type]
        if error:
            raise error
        return result

    def with_files(self, action: Callable[[], Any], what: str, names: list[str]) -> Any:
        """Like `share`, for a call that changes files in the working directory or at `names`."""
        with self.world.patience():
            mirror = Mirror(self.router, names)
        return self.share(action, what, mirror.update)

    def _say(self, text: str) -> None:
        line = reports.script_line()
        # A library's own thread has no line, and is given whichever the script is at.
        if line not in self._said and (self.router.in_step or text not in self._said):
            self._said |= {line, text}
            log.error(f"{line}: {text}")


def _pack(result: Any, error: BaseException | None) -> bytes:
    """Pickling calls an exception's class with its `args`, which not every class takes."""
    for candidate in (error, error and _Rebuilt(error)):
        try:
            packed = pickle.dumps((result, candidate))
            copy = pickle.loads(packed)[1] if error else None
        except Exception:
            continue
        if str(copy) == str(error) or candidate is not error:
            return packed
    lost = MatexError(
        f"Rank 0's outcome, {error or result!r}, cannot be sent to the other ranks. Make the call "
        "under `if matex_comm.rank() == 0`."
    )
    return pickle.dumps((None, lost))


class _Rebuilt:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        fields = {name: _portable(value) for name, value in vars(error).items()}
        return _rebuild, (type(error), tuple(map(_portable, error.args)), fields)


def _portable(value: Any) -> Any:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return str(value)
    return value


def _rebuild(kind: Any, args: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    error: BaseException = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
