"""Whether the arrays fit. Found out by reading, the kernel would kill the job without a word."""

import contextlib
import math
import resource
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from matex_comm.runtime.errors import MatexError

_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# A control group's limit and use, and the prefix of its statistics, in versions 2 and 1.
_GROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
REMEDY = (
    "Pass stream=True to leave the rows on disk, or give each rank a shard with "
    "MATEX_BATCH=local and enough hosts."
)


def available() -> tuple[float, str]:
    """The bytes that this process may still take, and what sets that limit."""
    return min(_limits(), default=(math.inf, ""))


@dataclass(frozen=True)
class Room:
    """The memory of a rank that will hold one of `parts` equal parts of the rows."""

    parts: int
    free: tuple[float, str] = field(default_factory=available)

    def holds(self, total: float) -> bool:
        return total / self.parts <= self.free[0]

    def require(self, total: float, name: str) -> None:
        if not self.holds(total):
            share = f" on each of {self.parts} ranks" if self.parts > 1 else ""
            raise MatexError(
                f"The arrays of {name} need at least {total / self.parts / 1e6:,.0f} MB{share}, "
                f"but {self.free[1]} leaves {self.free[0] / 1e6:,.0f} MB. {REMEDY}"
            )


def _limits() -> Iterator[tuple[float, str]]:
    with contextlib.suppress(OSError, KeyError):
        host = _numbers(_PROC / "meminfo")
        swap = host["SwapFree"] << 10
        yield (host["MemAvailable"] << 10) + swap, "the host's free memory"
        for free in _groups():
            yield free + swap, "the job's memory limit (cgroup)"
    for limit, use, name in (
        (resource.RLIMIT_AS, "VmSize", "ulimit -v"),
        (resource.RLIMIT_DATA, "VmData", "ulimit -d"),
    ):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError, KeyError):
                yield max(0, most - (_numbers(_PROC / "self/status")[use] << 10)), name


def _groups() -> Iterator[int]:
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (_GROUPS / controllers / each for each in (group, *group.parents)):
            for limit, use, prefix in _GROUP_FILES:
                with contextlib.suppress(OSError, KeyError, ValueError):
                    free = int((folder / limit).read_text()) - int((folder / use).read_text())
                    # The kernel gives up cached files when the group needs the room.
                    stats = _numbers(folder / "memory.stat")
                    yield free + stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}
