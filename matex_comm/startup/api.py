"""What a script that knows that it is parallel can ask."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from matex_comm.per_rank import output
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError

T = TypeVar("T")


def rank() -> int:
    """This process's number, from 0. After this call, every rank's prints appear."""
    return _asked("rank").rank


def local_rank() -> int:
    """This process's number among the ranks of its host. It has the same effect as `rank`."""
    return _asked("local_rank").local_rank


def size() -> int:
    """The number of ranks: 1 without a launcher."""
    return world.current().size


def barrier() -> None:
    """Wait until every rank that runs the script has come here."""
    if not world.current().served:
        world.current().numbers(0, "matex_comm.barrier()")


def broadcast(value: T) -> T:
    """Rank 0's value, which has to be picklable. Every rank that runs the script calls this."""
    ranks = world.current()
    return value if ranks.served else ranks.broadcast(value, "matex_comm.broadcast()")


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Run models on this rank by itself, as in `if rank() == 0: with alone(): model.predict(x)`."""
    ranks = world.current()
    ranks.alone += 1
    try:
        with ranks.patience():
            yield
    finally:
        ranks.alone -= 1


def _asked(name: str) -> world.World:
    ranks = world.current()
    if ranks.served:
        raise MatexError(
            f"matex_comm.{name}() was called, but only rank 0 runs this script, so the other "
            "ranks' part would never be done. To run it on every rank, set MATEX_MODE=per-rank. "
            "Otherwise take the call out: prints and files happen once already."
        )
    if ranks.size > 1:
        output.unmute()
    return ranks
