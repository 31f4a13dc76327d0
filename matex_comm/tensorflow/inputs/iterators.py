"""The iterators of the script's datasets."""

from typing import Any

from matex_comm.tensorflow import context, private


def for_loop(original: Any, dataset: Any, *rest: Any) -> Any:
    """AutoGraph would put the loop's body in tf.data, where it could not be divided."""
    if context.can_communicate():
        return private.for_loops[private.Iterator](iter(dataset), *rest)
    return original(dataset, *rest)
