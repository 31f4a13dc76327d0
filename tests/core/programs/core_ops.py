"""Checks what the core's TensorFlow kernels add to its collectives, in per-rank mode."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import matex_comm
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


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    if RANK == 0:
        print("passed")
