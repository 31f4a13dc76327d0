"""Control edges that make a graph on local batches compute while its buckets travel.

TensorFlow's executor may leave every start till the end of backprop, and may block in the next
wait although the optimizer has work. The edges only order ops, and never change a result.
"""

import bisect
from typing import Any

import tensorflow as tf

from matex_comm.runtime import settings, world
from matex_comm.tensorflow import ops, private


def _overlaps() -> bool:
    return world.current().local_batches and settings.current().overlap


def start_promptly(backprop: list[Any], completions: list[Any], starts: list[Any]) -> None:
    """Make backprop go on only after each start. `completions` make the buckets' last gradients."""
    numbers = [private.op_number(op) for op in completions]
    floor = private.op_number(backprop[0]) if backprop else 0
    for op in backprop:
        latest = bisect.bisect_left(numbers, private.op_number(op)) - 1
        sources = [t.op for t in op.inputs if t.dtype.is_floating and t.op.type != "Const"]
        if latest >= 0 and any(floor <= private.op_number(s) <= numbers[latest] for s in sources):
            private.run_after(op, starts[latest])


def over_one_replica(
    original: Any, replica: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Keras's optimizers make this empty sum, whose one op would need all buckets at once."""
    is_empty = private.is_default_strategy(replica.strategy) and isinstance(value, list)
    if is_empty and _overlaps() and all(map(tf.is_symbolic_tensor, value)):
        return list(value)
    return original(replica, reduce_op, value, *args, **kwargs)


def wait_late(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Put each wait after the updates of variables that need only the waits before it."""
    graph = original(*args, **kwargs)
    if not (_overlaps() and ops.has_lockstep(graph)):
        return graph
    waits: list[Any] = []
    needs: dict[Any, int] = {}  # how many waits an op comes after; the waits form a chain
    updates = []
    for op in graph.get_operations():
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        if any(source.type == "MatexStart" for source in earlier):
            earlier += waits[-1:]  # the start may be further down this list, and follows all waits
        if op.type == "MatexWait":
            waits.append(op)
            needs[op] = len(waits)
        elif count := max((needs.get(source, 0) for source in earlier), default=0):
            needs[op] = count
            if private.is_stateful(op):
                updates.append(op)
    for op in updates:
        if needs[op] < len(waits) and not waits[needs[op]].get_attr("flag"):  # of the same step
            private.run_after(waits[needs[op]], op)
    return graph
