"""What a script that knows that it is parallel can ask."""

import contextlib
from collections.abc import Iterator

from matex_comm.runtime import world


def rank() -> int:
    """This process's number, from 0. After this call, every rank's prints and files count."""
    return _asked().rank


def local_rank() -> int:
    """This process's number among the ranks of its host. It has the same effect as `rank`."""
    return _asked().local_rank


def size() -> int:
    """The number of ranks: 1 without a launcher."""
    return world.current().size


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


def _asked() -> world.World:
    return world.current()
