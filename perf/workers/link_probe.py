"""Measure what MPI gets from a link at two ranks, at the driver's command."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from harness import channel
from mpi4py import MPI


def _median_seconds(operation: Callable[[], object], repeats: int) -> float:
    samples = []
    for _ in range(repeats):
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        operation()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def probe() -> channel.Message:
    """Seconds for the smallest exchange, and bytes a second for a rank while both send."""
    world = MPI.COMM_WORLD
    sent, received = np.ones((2, 16 << 20), np.uint8)

    def exchange(count: int) -> None:
        world.Sendrecv(sent[:count], 1 - world.rank, recvbuf=received[:count])

    return {
        "latency": _median_seconds(lambda: exchange(8), 101),
        "bandwidth": sent.size / _median_seconds(lambda: exchange(sent.size), 5),
    }


if __name__ == "__main__":
    channel.serve(probe)
