"""How ranks divide rows, and how a fault on one of them stops them all."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from matex_comm.readers import memory
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.world import rows_of

T = TypeVar("T")
# Ranks must name a collective alike, and their paths may differ (copies on each node's own disk).
_COLLECTIVE = "reading the files of a DataSet"


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def allgather(self, obj: Any, what: str, /) -> list[Any]: ...


class Team:
    """Runs work that may fail. Every method is collective: all ranks call it in the same order."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.rank, self.size = ranks.rank, ranks.size

    def share(self, rows: range) -> range:
        return rows[rows_of(self.rank, len(rows), self.size)]

    def keep(self, work: Callable[[], T], what: str) -> T:
        """Run `work` on every rank. Each keeps its own result."""
        cause = fault = None
        try:
            result = work()
        except MatexError as error:
            fault = str(error)
        except MemoryError:
            fault = f"Out of memory while {what}. {memory.REMEDY}"
        except Exception as error:
            cause = error
            fault = (
                f"Failed while {what}: {type(error).__name__}: {error}. "
                "Check that the file is whole and in this format."
            )
        faults = self._ranks.allgather(fault, _COLLECTIVE)
        for rank, fault in enumerate(faults):
            if fault is not None:
                where = "" if all(faults) else f" (Found by rank {rank}.)"
                raise MatexError(fault + where) from cause
        return result

    def gather(self, work: Callable[[], T], what: str) -> list[T]:
        """Run `work` on every rank. All get every result."""
        return self._ranks.allgather(self.keep(work, what), _COLLECTIVE)

    def once(self, work: Callable[[], T], what: str) -> T:
        """Run `work` on rank 0. All get its result."""
        return self.gather(lambda: [work()] if self.rank == 0 else [], what)[0][0]

    def agree(self, work: Callable[[], T], what: str) -> T:
        """Run `work` on every rank, and insist on equal results."""
        results = self.gather(work, what)
        for rank, result in enumerate(results):
            if result != results[0]:
                raise MatexError(
                    f"Ranks differ while {what}: rank 0 has {results[0]}, rank {rank} has "
                    f"{result}. Give every rank the same arguments and the same whole files; "
                    "DataSet divides them."
                )
        return results[0]
