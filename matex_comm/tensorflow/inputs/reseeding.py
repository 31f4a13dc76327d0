"""New numbers in each epoch, for the unseeded draws of a dataset's functions.

We give such a draw a seed, so that all ranks agree. But a seeded kernel starts over with each
iterator, so the seed is joined with a count of the iterators that the dataset has had.
"""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import log
from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.context import state

Tensor = Any
_raw = tf.raw_ops
# For each stateful op, by the name of its wrapper: a stateless one, on the same arguments.
STATELESS: dict[str, Callable[..., Tensor]] = {
    "random_uniform": lambda seed, shape, dtype: _raw.StatelessRandomUniform(
        shape=shape, seed=seed, dtype=dtype
    ),
    "random_standard_normal": lambda seed, shape, dtype: _raw.StatelessRandomNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
    "truncated_normal": lambda seed, shape, dtype: _raw.StatelessTruncatedNormal(
        shape=shape, seed=seed, dtype=dtype
    ),
    "random_uniform_int": lambda seed, shape, low, high: _raw.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=low, maxval=high
    ),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "multinomial": lambda seed, logits, count, output_dtype: _raw.StatelessMultinomial(
        logits=logits, num_samples=count, seed=seed, output_dtype=output_dtype
    ),
}
_of_trace: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_counts: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by handle


def trace(original: Any, *args: Any, **kwargs: Any) -> None:
    """A dataset traces one of its functions."""
    if state.invented is not None or not tf.compat.v1.executing_eagerly_outside_functions():
        original(*args, **kwargs)
        return
    with context.setting(invented=set()):
        original(*args, **kwargs)
        if state.invented:
            log.notice(
                "An unseeded draw in an input pipeline repeats its numbers in each epoch, where "
                "alone it has new ones. Use a tf.random.Generator, or a stateless op."
            )


def anew(op: str, otherwise: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    def draw(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        seeds = kwargs.get("seed"), kwargs.get("seed2")
        if seeds not in (state.invented or ()):
            return otherwise(original, *args, **kwargs) if otherwise else original(*args, **kwargs)
        state.invented.remove(seeds)
        ends = tf.constant([0, 2**62], tf.int64)
        stream = _raw.RandomUniformInt(
            shape=[2], minval=ends[0], maxval=ends[1], seed=seeds[0], seed2=seeds[1]
        )
        rest = {key: kwargs[key] for key in kwargs.keys() - {"seed", "seed2", "name"}}
        return STATELESS[op](stream + _count(), *args, **rest)

    return draw


def _count() -> Any:
    graph = private.graph()
    if graph not in _of_trace:
        with tf.init_scope(), tf.device("CPU:0"):
            count = private.ResourceVariable(0, trainable=False, dtype=tf.int64)
        _of_trace[graph] = _counts[id(count.handle)] = count
    return _of_trace[graph]


def count_iterator(dataset: Any) -> None:
    waiting, seen = [dataset] if _counts and not context.is_solo() else [], set()
    while waiting:
        if id(stage := waiting.pop()) not in seen:
            seen.add(id(stage))
            waiting += private.inputs_of(stage)
            for handle in (t for f in private.functions_of(stage) for t in f.captured_inputs):
                if (count := _counts.get(id(handle))) is not None:
                    count.assign_add(1)
