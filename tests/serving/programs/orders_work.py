"""What `orders_script.py` has the ranks do."""

import numpy as np

from matex_comm import _core
from matex_comm.runtime import world

notes = []
_in_flight = []  # a step's buckets outlive its failure, as a graph's do


def step(seed, failing):
    """Seeded collectives. `failing` has, by rank, the number of the one before which it fails."""
    job, rng, started = world.current(), np.random.default_rng(seed), []
    for number in range(8):
        if failing.get(job.rank) == number:
            raise ValueError(f"planted {seed}")
        size = int(rng.choice([1, 700, 400_000]))
        if (kind := rng.integers(4)) < 2:
            ones = [np.ones(size, "f")]
            started.append((_core.Allreduce(len(started), ones, _core.TYPES["float32"], 1), ones))
            _in_flight.append(started[-1])
        elif kind == 2:
            assert job.allgather(bytes([job.rank]) * size, "a test")[-1] == bytes([2]) * size
        else:
            assert job.broadcast([job.rank] * size, "a test") == [0] * size
    for bucket, ones in started:
        bucket.wait(True)
        bucket.copy_to(ones)
        assert (ones[0] == job.size).all()
    if failing.get(job.rank) == 8:
        raise ValueError(f"planted {seed}")
    return "fine"


def forget():
    _in_flight.clear()


def drop_a_failed_steps_bucket_within_a_later_step(message):
    earlier = _in_flight.pop() if _in_flight else None
    if world.current().rank == 1:
        _in_flight.append(_core.Allreduce(0, [np.ones(4, "f")], _core.TYPES["float32"], 1))
    del earlier
    raise ValueError(message)


def fail_oddly():
    class Stubborn(Exception):
        pass

    if world.current().rank == 2:
        raise Stubborn("stubborn")


def everyones(value=None):
    job = world.current()
    return job.allgather(job.rank if value is None else len(value), "a test")


def note(text):
    notes.append(text)
    return world.current().allgather(notes, "a test")
