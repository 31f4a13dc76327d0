"""Checks the core against NumPy. All ranks draw the same cases, and know what the others hold."""

import contextlib
import functools
import itertools
import math
import time

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import matex_comm
from matex_comm import _core, scheduler
from matex_comm.runtime import connection, launcher, world
from matex_comm.runtime.arrays import Reduction, bytes_of

SIZE = matex_comm.size()
RANK = world.current().rank
if SIZE == 1:  # we stand aside for a job of one rank, so start the core by hand
    connection.connect(launcher.Launch("a test", 0, 1))
SCATTER, GATHER = 1, 2  # the modes of a bucket
TYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in _core.TYPES]
LENGTHS = st.one_of(st.integers(0, 70), st.integers(0, 5000), st.integers(250_000, 300_000))
seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def values(seed, rank, dtype, length):
    rng = np.random.default_rng([seed, rank])
    if dtype.kind in "iu":  # the whole range, so that sums wrap
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, length, dtype)
    numbers = rng.normal(size=length) * rng.choice(10.0 ** np.arange(-6, 3), length)
    return (numbers + 1j * rng.normal(size=length) if dtype.kind == "c" else numbers).astype(dtype)


def assert_is_sum(got, terms, scale=1):
    if got.dtype.kind in "iu":
        np.testing.assert_array_equal(got, np.sum(terms, axis=0, dtype=got.dtype))
    else:
        exact, info = np.array(terms).astype(complex) * scale, ml_dtypes.finfo(got.dtype)
        room = SIZE * float(info.eps) * abs(exact).sum(0) + float(info.smallest_subnormal)
        assert np.all(abs(got.astype(complex) - exact.sum(0)) <= room)


@seeded
@given(
    tensors=st.lists(st.tuples(st.sampled_from(TYPES), LENGTHS), min_size=1, max_size=8),
    limit=st.sampled_from([0, 100, 4096, 1 << 20, 1 << 30]),
    mean=st.booleans(),
    seed=st.integers(0, 1000),
)
def fused_sums(tensors, limit, mean, seed):
    held = [[values(seed + i, r, *t) for r in range(SIZE)] for i, t in enumerate(tensors)]
    described = [scheduler.Gradient(i, t, t.itemsize * n) for i, (t, n) in enumerate(tensors)]
    buckets = scheduler.plan(described, limit, _core.SLOTS)
    scale = 1 / SIZE if mean else 1
    started = [Reduction([held[k][RANK] for k in b.keys], scale, b.slot) for b in buckets]
    for bucket, reduction in zip(buckets, started):
        for key, got in zip(bucket.keys, reduction.wait()):
            dtype = tensors[key][0]
            assert got.dtype == dtype
            assert len(set(world.current().allgather(got.tobytes(), "a test"))) == 1
            assert_is_sum(got, held[key], scale)


@seeded
@given(lengths=st.lists(LENGTHS, min_size=5, max_size=5), root=st.integers(0, 3))
def gathers_and_broadcasts(lengths, root):
    held = [values(1, r, np.dtype("uint8"), 3 * lengths[r]) for r in range(SIZE)]
    data, sizes = _core.allgather(held[RANK], 0, b"a test")
    assert (data, sizes) == (np.concatenate(held).tobytes(), [len(each) for each in held])
    root %= SIZE
    target = held[root].copy() if root == RANK else np.zeros_like(held[root])
    _core.broadcast(target, root, b"a test")
    np.testing.assert_array_equal(target, held[root])


@settings(seeded, max_examples=25)
@given(dtype=st.sampled_from(TYPES[2:]), length=LENGTHS, seed=st.integers(0, 1000))
def blocking_sums(dtype, length, seed):
    held = [values(seed, rank, dtype, length) for rank in range(SIZE)]
    got = held[RANK].copy()
    _core.total(bytes_of(got), _core.TYPES[dtype.name], b"a test")
    assert len(set(world.current().allgather(got.tobytes(), "a test"))) == 1
    assert_is_sum(got, held)


def collectives_of_several_chunks():
    numbers = np.arange(5_000_003, dtype="i")
    got = numbers + RANK
    _core.total(bytes_of(got), _core.TYPES["int32"], b"a test")
    np.testing.assert_array_equal(got, numbers * SIZE + sum(range(SIZE)))
    got = numbers + RANK
    _core.broadcast(bytes_of(got), SIZE - 1, b"a test")
    np.testing.assert_array_equal(got, numbers + SIZE - 1)
    parts = np.split(numbers, [3_000_000 + 100_000 * rank for rank in range(SIZE - 1)])
    assert _core.allgather(bytes_of(parts[RANK]), 0, b"a test")[0] == numbers.tobytes()


def my_rows(whole):
    return whole[:, world.rows_of(RANK, whole.shape[1], SIZE)].copy()


def start_half(mode, slot, wholes, scale=1):
    """The tensors are cut on the second of three axes. Returns a bucket, and room for results."""
    cuts = [(x.shape[0], x.shape[1], x.shape[2] * x.itemsize) for x in wholes]
    rows, dtype = [my_rows(x) for x in wholes], _core.TYPES[wholes[0].dtype.name]
    given, wanted = (wholes, rows) if mode == SCATTER else (rows, wholes)
    bucket = _core.Allreduce(slot, list(map(bytes_of, given)), dtype, scale, mode, cuts)
    return bucket, [np.full_like(x, 77) for x in wanted]


def results(bucket, outputs):
    bucket.wait(True)
    bucket.copy_to(list(map(bytes_of, outputs)))
    return outputs


SHAPES = st.tuples(st.integers(0, 5), st.integers(1, 20), st.integers(1, 9)) | st.sampled_from(
    [(1, 101, 700), (3001, 11, 1)]
)


@settings(seeded, max_examples=15)
@given(
    buckets=st.lists(
        st.tuples(
            st.integers(0, 2), st.sampled_from(TYPES), st.lists(SHAPES, min_size=1, max_size=3)
        ),
        min_size=1,
        max_size=4,
    )
)
def scatters_and_gathers(buckets):
    _core.tune(1 << 14, 4, 0)  # so that small buckets take many passes
    started = []
    for slot, (mode, dtype, shapes) in enumerate(buckets):
        ranks = [0] * SIZE if mode == GATHER else range(SIZE)
        held = [[values(slot, r, dtype, math.prod(s)).reshape(s) for r in ranks] for s in shapes]
        mine = [each[RANK] for each in held]
        started.append(
            (mode, held, start_half(mode, slot, mine) if mode else Reduction(mine, 1, slot))
        )
    for mode, held, bucket in started:
        for got, each in zip(results(*bucket) if mode else bucket.wait(), held):
            if mode == GATHER:
                np.testing.assert_array_equal(got, each[0])
            else:
                assert_is_sum(got, list(map(my_rows, each)) if mode else each)
    _core.tune(1 << 20, 4, 0)


def scatter_and_gather():
    whole = np.arange(3_000_000, dtype="i").reshape(3, 1000, 1000)
    scatter, gather = start_half(SCATTER, 0, [whole]), start_half(GATHER, 1, [whole])
    assert (results(*scatter)[0] == SIZE * my_rows(whole)).all()
    assert (results(*gather)[0] == whole).all()


def large_sum():
    x = np.ones(100_000, "f")
    _core.total(bytes_of(x), _core.TYPES["float32"], b"a test")
    assert (x == SIZE).all()


def move(x, box, adds, parts=2):
    """`box` is a group, whether it offers, the held start, the wanted start and the wanted size."""
    group, offers, *vectors = box
    y = np.full([n if m == -1 else m for n, m in zip(x.shape, vectors[2])], 77, x.dtype)
    numbers = np.array([parts, group, offers, *itertools.chain(*vectors)], np.int64)
    shape, dtype = np.array(x.shape, np.int64), _core.TYPES[x.dtype.name]
    _core.move(bytes_of(y), bytes_of(x), numbers, shape, dtype, x.itemsize, adds)
    return y


def random_boxes(rng, whole, adds):
    """For each rank: its box, and the shape that it holds. Offers of copies do not overlap."""
    groups, boxes = rng.integers(0, rng.integers(1, 3), SIZE), [None] * SIZE
    for group in set(groups):
        free = [(np.zeros(len(whole), int), np.array(whole, int))]
        for rank in rng.permutation(np.flatnonzero(groups == group)):
            if adds:
                size = rng.integers(0, np.array(whole, int) + 1) if rng.random() < 0.6 else whole
                start, offers = rng.integers(-1, 2, len(whole)), rng.random() < 0.8
            elif offers := bool(free):
                start, size = free.pop(rng.integers(len(free)))
                for axis in rng.permutation(len(whole))[: rng.integers(3)]:
                    cut = rng.integers(0, size[axis] + 1) * (np.arange(len(whole)) == axis)
                    free.append((start + cut, size - cut))
                    size = np.where(np.arange(len(whole)) == axis, cut, size)
            wanted = rng.integers(-1, np.array(whole, int) + 3)
            begin = rng.integers(-2, np.array(whole, int) // 2 + 1)
            full = rng.random(len(whole)) < 0.5
            wanted, begin = np.where(full, whole, wanted), np.where(full, 0, begin)
            boxes[rank] = ((group, offers, start, begin, wanted), tuple(size))
    return boxes


def window(start, size, margin=2):
    return (*(slice(int(a) + margin, int(a) + margin + int(n)) for a, n in zip(start, size)), ...)


@seeded
@given(
    whole=st.lists(st.integers(0, 9), max_size=4) | st.just([30, 3, 40]),
    dtype=st.sampled_from(TYPES),
    adds=st.booleans(),
    seed=st.integers(0, 1000),
)
def moves(whole, dtype, adds, seed):
    boxes = random_boxes(np.random.default_rng(seed), whole, adds)
    box, shape = boxes[RANK]
    wanted = window(box[3], [n if m == -1 else m for n, m in zip(shape, box[4])])
    room = [2 * n + 8 for n in whole]
    for repeat in range(3):  # the first finds the route, and the others use each outbox
        held = []
        for rank, ((group, _, start, *_), size) in enumerate(boxes):
            source = values(seed + repeat, rank if adds else group, dtype, 1009)
            held.append(np.resize(source, room)[window(start, size)].copy())
        total = np.zeros(room, "f" if "float16" in dtype.name else dtype)
        for ((group, offers, start, *_), size), x in zip(boxes, held):
            if offers and group == box[0]:
                total[window(start, size)] += x
        np.testing.assert_array_equal(move(held[RANK], box, adds), total[wanted].astype(dtype))
    alone = np.zeros(room, dtype)
    alone[window(box[2], shape)] = held[RANK]
    np.testing.assert_array_equal(move(held[RANK], box, adds, parts=1), alone[wanted])


def halo(step=0):
    x = np.full((2, 4, 300), RANK + 1 + step, "f")
    y = move(x, (0, 1, [0, 4 * RANK, 0], [0, 4 * RANK - 1, 0], [-1, 6, -1]), False)
    above, below = (RANK + step) * (RANK > 0), (RANK + 2 + step) * (RANK < SIZE - 1)
    assert list(y[1, :, -1]) == [above, *[RANK + 1 + step] * 4, below]


def a_repeated_move_allocates_nothing():
    for step in range(3):
        halo(step)
    before = _core.statistics()
    for step in range(10):
        halo(step)
    after = _core.statistics()
    assert after["allocations"] == before["allocations"]
    assert after["bytes_sent"] - before["bytes_sent"] <= 10 * 2 * 2400


def a_move_follows_one_ranks_change():
    for last in (1, 1, 3, 3, 0, 1):
        size = last if RANK == SIZE - 1 else 2
        y = move(np.arange(5) + 5 * RANK, (0, 1, [5 * RANK], [1], [size]), False)
        assert list(y) == [1, 2, 3][:size]


def collectives_abort():
    for work in (halo, scatter_and_gather, large_sum):
        for culprit in range(SIZE * (SIZE > 1)):
            work()
            if culprit != RANK:
                with pytest.raises(_core.Aborted) as caught:  # it keeps the buckets alive
                    work()
                with pytest.raises(_core.Aborted):
                    halo()
            assert _core.settle(culprit == RANK) is None
            assert culprit == RANK or caught.type is _core.Aborted
            work()
            assert _core.settle(False) is not None


def aborts_at_any_point():
    """With buckets of every mode under way, which the ranks that have failed have not started."""
    whole, kept = np.arange(300_000, dtype="i").reshape(3, 100, 1000), []
    _core.tune(1 << 14, 4, 0)

    def step(rng, failure):
        started = []
        for number, kind in enumerate(rng.integers(0, 5, 6)):
            if number == failure:
                return True
            if kind == 0:
                started.append((Reduction([whole], 1, number).wait, SIZE * whole))
            elif kind <= GATHER:
                wait = functools.partial(results, *start_half(kind, number, [whole]))
                started.append((wait, whole if kind == GATHER else SIZE * my_rows(whole)))
            else:
                (halo if kind == 3 else large_sum)()
            kept.extend(started)
        assert all(np.array_equal(wait()[0], wanted) for wait, wanted in started)
        return failure == 6

    for seed in range(40):
        rng, has_failed = np.random.default_rng(seed), False
        failures = rng.integers(0, 10 * SIZE, SIZE)
        with contextlib.suppress(_core.Aborted):
            has_failed = step(rng, failures[RANK])
        assert (_core.settle(has_failed) is None) == (min(failures) <= 6)
        kept.clear()
    _core.tune(1 << 20, 4, 0)


def a_scale_of_0_ignores_the_input():
    for dtype, junk in [("f", np.nan), ("e", np.inf), ("i", 9)]:
        for counted in range(SIZE):
            x = np.full(1000, 3 if counted == RANK else junk, dtype)
            assert set(Reduction([x], float(counted == RANK)).wait()[0]) == {3}


def every_16_bit_float_survives():
    for dtype in (np.float16, ml_dtypes.bfloat16):
        numbers = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        [got] = Reduction([numbers if RANK == 0 else np.zeros_like(numbers)]).wait()
        np.testing.assert_array_equal(got.astype("f"), numbers.astype("f"))


def a_result_on_loan_is_not_overwritten():
    kept = [Reduction([np.full(1000, step, "f")]).wait()[0] for step in range(4)]
    assert [result[-1] for result in kept] == [step * SIZE for step in range(4)]


def buffers_are_aligned_and_reused():
    arrays = [np.ones(n, "f") for n in (3, 1001, 70_000)]
    assert all(result.ctypes.data % 64 == 0 for result in Reduction(arrays).wait())
    before = _core.statistics()["allocations"]
    for _ in range(20):
        Reduction(arrays).wait()
    assert _core.statistics()["allocations"] == before


def sums_advance_while_the_caller_is_busy():
    reduction = Reduction([np.ones(3 << 20, "f")])
    while not reduction.done:  # the test's time limit ends this if nothing moves the bucket
        time.sleep(0.01)
    assert reduction.wait()[0][-1] == SIZE


HUGE = (1 << 31) + 4099
MARKS = [0, (1 << 31) - 1, 1 << 31, HUGE - 1]


def huge_and_nearly_untouched():
    mine = np.zeros(HUGE, np.uint8)
    mine[MARKS] = RANK + 1
    return mine


def a_huge_sum():
    [got] = Reduction([huge_and_nearly_untouched()]).wait()
    assert np.count_nonzero(got) == 4 and list(got[MARKS]) == [sum(range(SIZE + 1))] * 4


def a_huge_broadcast():
    mine = huge_and_nearly_untouched()
    _core.broadcast(mine, 0, b"a test")
    assert list(mine[MARKS]) == [1] * 4


def a_huge_gather():
    mine = huge_and_nearly_untouched()
    data, sizes = _core.allgather(mine[: 5 if RANK else HUGE], 0, b"a test")
    assert sizes == [HUGE, 5] and data[HUGE - 2 :] == bytes([0, 1, 2, 0, 0, 0, 0])


def compressed_sums_are_close():
    held = [values(2, rank, np.dtype("f"), 400_000) for rank in range(SIZE)]
    before = _core.statistics()["bytes_sent"]
    [got] = Reduction([held[RANK]], 1 / SIZE).wait()
    assert SIZE > 2 or _core.statistics()["bytes_sent"] - before == 2 * 400_000
    assert len(set(world.current().allgather(got.tobytes(), "a test"))) == 1
    mean, room = np.mean(held, 0), 2**-7 * np.abs(held).mean(0) + 1e-7
    assert np.all(abs(got - mean) <= room)
    [rows] = results(*start_half(SCATTER, 1, [held[RANK].reshape(1, -1, 1)], 1 / SIZE))
    mine = world.rows_of(RANK, len(mean))
    assert np.all(abs(rows.ravel() - mean[mine]) <= room[mine])


def traffic_does_not_grow_with_ranks():
    before = _core.statistics()
    [got] = Reduction([np.ones(1 << 20, "f")]).wait()
    after = _core.statistics()
    assert got[-1] == SIZE
    if RANK == 0:
        print(*(after[name] - before[name] for name in ("bytes_sent", "messages")))


if __name__ == "__main__":
    import sys

    for name in sys.argv[1:]:
        globals()[name]()
    world.current().numbers(0, "the end")
    if RANK == 0:
        print("passed")
