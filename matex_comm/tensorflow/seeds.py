"""TensorFlow's unseeded random numbers: the same on all ranks, and new in each run."""

import sys
from typing import Any

import tensorflow as tf

from matex_comm.replicas import seeds
from matex_comm.runtime import reports, world
from matex_comm.tensorflow.context import state

Tensor = Any
_MODULUS = 2**31 - 1
_eager_seeds: dict[tuple[Any, ...], tuple[int, int]] = {}


def get_seed(original: Any, op_seed: Any) -> tuple[Any, Any]:
    """Setting a global seed instead would change the numbers of ops that have their own."""
    first, second = original(op_seed)
    ranks = world.current()
    # A kernel with a seed starts over with each iterator, where alone each epoch has new numbers.
    if ranks.size == 1 or (state.own_draws and first is None):
        return first, second
    if is_ours := first is None:
        first, second = _unseeded()
    in_local_graph = ranks.local_batches and not tf.executing_eagerly()
    if (state.own_draws or in_local_graph) and isinstance(second, int):
        second = (second + 1_000_003 * ranks.rank) % _MODULUS
    if is_ours and state.invented is not None and not tf.executing_eagerly():
        state.invented.add((first, second))
    return first, second


def _unseeded() -> tuple[int, int]:
    fresh = 1 + seeds.fresh_bits(30), seeds.fresh_bits(30)
    frame: Any = sys._getframe(3)
    if not (tf.executing_eagerly() and frame.f_code.co_filename.endswith("random_ops.py")):
        return fresh
    # Eagerly, each seed makes a kernel that is kept for good, and whose stream then runs on.
    # So a line of code keeps its seed.
    place = [frame.f_code]
    while frame.f_back and reports.is_library(frame.f_code.co_filename):
        frame = frame.f_back
        place.append(frame.f_lasti)
    return _eager_seeds.setdefault((*place, frame.f_code), fresh)


def shared_ints(original: Any, shape: Any, dtype: Any = tf.int64) -> Tensor:
    seed = [seeds.fresh_bits(30), seeds.fresh_bits(30)]
    return tf.random.stateless_uniform(shape, seed, None, None, dtype)


def forget_kernels(original: Any, *args: Any) -> None:
    """A kernel that is made again begins its stream again, so its seed must be a new one."""
    _eager_seeds.clear()
    original(*args)
