"""Checks what the core's TensorFlow kernels add to its collectives, in per-rank mode."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import matex_comm
from matex_comm.runtime import world
from matex_comm.tensorflow import ops, private

SIZE, RANK = matex_comm.size(), matex_comm.rank()
LAST = RANK == SIZE - 1


def run(name, inputs, **attributes):
    return private.run_op(name, {"order": ops._token(0), **inputs}, attributes)


def move(x, *box, adds=0):
    return run("MatexMove", {"box": tf.constant(box, tf.int64), "x": tf.constant(x)}, flag=adds)


def moves():
    rows = np.arange(2 * RANK, 2 * RANK + 2) + 1
    padded = [0, *range(1, 2 * SIZE + 1), 0]
    halo = move(rows, SIZE, 0, 1, 2 * RANK, 2 * RANK - 1, 4)
    assert list(halo) == padded[2 * RANK : 2 * RANK + 4]
    assert move(np.float16(RANK), SIZE, RANK % 2, 1, adds=1) == sum(range(RANK % 2, SIZE, 2))
    assert list(move([LAST], SIZE, 0, 1, RANK, 0, SIZE)) == [False] * (SIZE - 1) + [True]
    assert list(move(rows, 1, 0, 0, 5, 5, -1)) == list(rows)
    assert list(move(rows, 1, 0, 0, 5, 6, 3)) == [rows[1], 0, 0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="sizes of -1 or more"):
        move(rows, 1, 0, 1, 0, 0, -2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="wrong size"):
        move(rows, 1, 0, 1)


def replicas_do_not_count():
    span = tf.constant([RANK, RANK + (not LAST), SIZE - 1, SIZE], tf.int64)
    for length in (3, 300_000):
        x = tf.fill([1, length], np.nan if LAST else RANK + 1.0)
        assert set(ops.total(x, span, "a test").numpy()[0]) == {sum(range(SIZE))}
        assert list(ops.gather(x, span, "a test")[:, -1]) == list(range(1, SIZE))
        ops.start([x], 0, tf.constant(float(not LAST), tf.float64))
        assert set(ops.wait([x], 0, True)[0].numpy()[0]) == {sum(range(SIZE))}


def sums_of_several_tensors():
    span = tf.constant([RANK, RANK + (not LAST), SIZE - 1, SIZE], tf.int64)
    for lengths in ([5, 0, 70], [0, 3, 50_001, 0, 2_100_000, 7], [0]):
        xs = [tf.range(n) + place for place, n in enumerate(lengths)]
        for x, y in zip(xs, run("MatexSum", {"span": span, "x": xs}), strict=True):
            np.testing.assert_array_equal(y, x * (SIZE - 1))


def half(mode, xs, cuts, scale=1):
    attributes = {"mode": mode, "cuts": cuts, "number": 3}
    run("MatexStart", {"scale": tf.constant(scale, tf.float64), "x": xs}, **attributes)
    stand_ins = [tf.zeros([0], x.dtype) for x in xs]
    return run("MatexWait", {"buckets": ops._token(1), "x": stand_ins}, **attributes)


def scatters_and_gathers():
    for dtype in (tf.float32, tf.float16):
        wholes = [tf.cast(tf.reshape(tf.range(70), s), dtype) for s in ([7, 10], [2, 5, 7])]
        rows = [wholes[0][world.rows_of(RANK, 7)], wholes[1][:, world.rows_of(RANK, 5)]]
        cuts, kept = [0, 7, 1, 5], []
        for step in range(3):  # the later steps find the results of the first still in use
            kept.append((half(1, wholes, cuts, step), [x * SIZE * step for x in rows]))
            kept.append((half(2, [x + step for x in rows], cuts), [x + step for x in wholes]))
        kept += [(half(mode, wholes, cuts, -1), wholes) for mode in (1, 2)]
        for got, wanted in kept:
            for x, y in zip(got, wanted, strict=True):
                np.testing.assert_array_equal(x, y, strict=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape declared"):
        half(2, wholes, cuts)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    if RANK == 0:
        print("passed")
