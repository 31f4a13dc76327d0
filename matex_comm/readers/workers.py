"""How rank 0 of a served job divides the reading. Anywhere else, it all happens in place.

A worker only saves time. Whatever it cannot do, rank 0 does again itself, so results and errors
are those of a run alone.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from matex_comm.readers import files
from matex_comm.readers.source import Source, spans
from matex_comm.runtime import log, world

T = TypeVar("T")
Reader = Callable[[int, int], Iterable[T]]  # of the stored records from one number to another

JOB_BYTES = 4 << 20
# The most that rank 0 holds of results that it has not yet taken.
AHEAD_BYTES = 64 << 20


def spread(
    here: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    job_bytes: int,
    there: Callable[..., T] | None = None,
) -> Iterator[T]:
    """`here(*job)` for each job, in order. The ranks take turns, and workers run `there`."""
    ranks = world.current()
    if not ranks.served:
        yield from itertools.starmap(here, jobs)
        return
    from matex_comm.serving import tasks

    ahead: deque[tuple[tuple[Any, ...], int, Future[T] | None]] = deque()
    most = max(1, min(2 * ranks.size, AHEAD_BYTES // job_bytes))
    left_out = {0}

    def finish(job: tuple[Any, ...], rank: int, future: Future[T] | None) -> T:
        if future is not None:
            try:
                return future.result()
            except Exception as error:
                left_out.add(rank)
                log.info(f"Rank 0 reads the part of {ranks.name(rank)} itself: {error}")
        return here(*job)

    for job, rank in zip(jobs, itertools.cycle(range(ranks.size))):
        ahead.append(
            (job, rank, None if rank in left_out else tasks.submit(rank, there or here, *job))
        )
        if len(ahead) >= most:
            yield finish(*ahead.popleft())
    while ahead:
        yield finish(*ahead.popleft())


def read(
    source: Source, reader: Reader[T], rows: range, row_bytes: int, chunk_rows: int = 1
) -> Iterator[T]:
    """What `reader` yields for these stored records of `source`."""
    chunk_bytes = row_bytes * chunk_rows
    if not (world.current().served and source.files) or 2 * chunk_bytes > AHEAD_BYTES:
        yield from reader(rows.start, rows.stop)
        return
    # Pickled together, so that the worker's copy of the reader counts in its copy of the tallies.
    packed = pickle.dumps((reader, source.missing))
    parts = spans(rows.start, rows.stop, row_bytes, chunk_rows, JOB_BYTES)
    for items, tallies in spread(
        lambda start, stop: (list(reader(start, stop)), []),
        ((part.start, part.stop) for part in parts),
        max(JOB_BYTES, chunk_bytes),
        partial(_read_there, packed, files.pin(source.files)),
    ):
        for tally, blocks in zip(source.missing, tallies):
            for row, cells in blocks.items():
                tally.add(row, cells)
        yield from items


def _read_there(
    packed: bytes, pins: files.Pins, start: int, stop: int
) -> tuple[list[Any], list[dict[int, int]]]:
    reader, missing = pickle.loads(packed)
    with files.only(pins):
        return list(reader(start, stop)), [tally.blocks for tally in missing]
