"""`interleave` and `flat_map`: the serial order, and the maps within their functions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import patching, world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import stages
from matex_comm.tensorflow.inputs.stages import Dataset, Tensor

Function = Callable[..., Any]
_THREADS_AN_INPUT = 3  # of a tuned interleave: the input's own, and two that open later ones


def serial_cycle(arguments: dict[str, Any]) -> dict[str, Any]:
    """TensorFlow takes the default `cycle_length`, and so the order of the elements, from the cores
    that the process may use. A rank has only its share of those."""
    cycle, cores = arguments.get("cycle_length"), world.current().serial_cores
    if not cores or (cycle is not None and tf.get_static_value(cycle) != tf.data.AUTOTUNE):
        return {}
    if (calls := arguments.get("num_parallel_calls")) is None:
        return {"cycle_length": cores}
    calls = tf.minimum(tf.cast(calls, tf.int64), cores)
    cycle = tf.where(calls > 0, calls, -(-cores // _THREADS_AN_INPUT))
    return {"cycle_length": cycle, "num_parallel_calls": calls}


def hoist(
    interleave: Callable[[Function], Dataset], function: Function
) -> tuple[Dataset, Function | None]:
    """The interleave without the maps that end its function, and those maps as one function.

    Each row goes with what the maps take from the function around them, such as a file's label.
    """
    maps: list[Dataset] = []

    @patching.as_written
    def peel(dataset: Dataset) -> Dataset:
        while (kind := private.kind_of(dataset)) in ("Map", "ParallelMap", "Prefetch"):
            maps[:0] = [] if kind == "Prefetch" else [dataset]
            [dataset] = private.inputs_of(dataset)
        rows = stages.retyped(dataset, tuple(private.flat_specs(dataset.element_spec)))
        local = [t for stage in maps for t in _captures(stage) if tf.is_symbolic_tensor(t)]
        return tf.data.Dataset.zip((rows, tf.data.Dataset.from_tensors((0, *local)).repeat()))

    def without_maps(*args: Any) -> Dataset:  # AutoGraph converts this, and so the script's
        return peel(function(*args))

    @patching.as_written
    def apply_maps(row: Any, local: tuple[Tensor, ...]) -> Any:
        values = iter(local[1:])
        for stage in maps:
            captures = [next(values) if tf.is_symbolic_tensor(t) else t for t in _captures(stage)]
            row = private.call_concrete(private.functions_of(stage)[0], list(row), captures)
        return private.element_from(maps[-1].element_spec, row)

    rows = interleave(without_maps)
    return rows, apply_maps if maps else None


def _captures(stage: Dataset) -> list[Tensor]:
    return private.functions_of(stage)[0].captured_inputs
