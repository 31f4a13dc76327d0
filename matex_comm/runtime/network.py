"""Measures MPI's link between hosts, and compares it with the adapter's own rate."""

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple

from matex_comm.runtime.connection import Connection

ADAPTERS = Path("/sys/class/infiniband")  # also those for RoCE, Omni-Path and EFA
_BYTES, _TRIES, _ENOUGH_SECONDS = 4 << 20, 5, 0.05
_LEAST_SHARE = 0.25  # of the adapter's rate; a narrow PCIe slot alone can halve it


class Speed(NamedTuple):
    measured: float  # these two in Gbit/s
    rated: float = 0
    adapter: str = ""

    def __str__(self) -> str:
        return f"{self.measured:.3g} Gbit/s between hosts"

    def shortfall(self) -> str | None:
        if self.measured >= _LEAST_SHARE * self.rated:
            return None
        return (
            f"MPI moves {self}, far below the {self.rated:g} Gbit/s of the adapter {self.adapter}, "
            "so it may have fallen back to TCP. Open MPI does so where UCX was built without "
            "threads: look for --enable-mt in `ucx_info -v`, and launch with OMPI_MCA_pml=ucx to "
            "make that an error. Or load another of the site's MPI modules."
        )


def measure(link: Connection) -> Speed | None:
    """All ranks call this. Rank 0 gets its speed to the next host, if there is one."""
    ranks = link.world
    peer = next((rank for rank, host in enumerate(ranks.hosts) if host != ranks.hosts[0]), None)
    if peer is None:
        return None
    pair = link.control.Dup()
    seconds = _round_trip(pair, peer - ranks.rank) if ranks.rank in (0, peer) else 0
    pair.Free()
    return None if ranks.rank else Speed(2 * 8e-9 * _BYTES / seconds, *_fastest_adapter())


def _round_trip(pair: Any, other: int) -> float:
    """The best of a few, as the first also connects the two and registers the buffer."""
    data, times, goes_on = bytearray(_BYTES), list[float](), True
    while goes_on:
        begin = time.perf_counter()
        for verb in (pair.Send, pair.Recv) if other else (pair.Recv, pair.Send):
            verb(data, other)
        times.append(time.perf_counter() - begin)
        if other:
            goes_on = len(times) < _TRIES and sum(times[1:]) < _ENOUGH_SECONDS
            pair.send(goes_on, other)
        else:
            goes_on = pair.recv(source=0)
    return min(times)


def _fastest_adapter() -> tuple[float, str]:
    rates = []
    for port in sorted(ADAPTERS.glob("*/ports/*")):
        with contextlib.suppress(OSError, ValueError):
            if "ACTIVE" in (port / "state").read_text():
                rate = (port / "rate").read_text().partition(" ")[0]  # as in "100 Gb/sec (4X EDR)"
                rates.append((float(rate), port.parents[1].name))
    return max(rates, default=(0, ""))
