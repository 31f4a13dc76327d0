"""Has the workers choose kernels while rank 0 still traces, as Keras traces a step twice or more.

The problems are those that a divided batch would bring. A wrong guess costs only idle time.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.serving import tasks
from matex_comm.tensorflow import context, kernels
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.kernels import forms, trials
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.served import worker


def after_trace(original: Any, *args: Any, **kwargs: Any) -> Any:
    trace, size = original(*args, **kwargs), world.current().size
    if context.can_divide() and kernels.has_trials() and not tf.config.get_visible_devices("GPU"):
        problems = []
        with contextlib.suppress(Exception):  # the plan will meet the same fault, and report it
            problems = trials.untried(_problems(trace, size))
        for rank in range(1, min(size, len(problems) + 1)):
            work = trials.ahead(problems[rank - 1 :: size - 1])
            tasks.submit(rank, _try, worker.Configuration.here(), work)
    return trace


def _try(configuration: worker.Configuration, work: Callable[[], None]) -> None:
    configuration.adopt()
    work()


def _problems(trace: Any, ranks: int) -> Iterator[forms.Problem]:
    """The batch is taken to be the commonest first length."""
    timed = (op for op in trace.get_operations() if op.type in forms.TIMED)
    shaped = {
        op: [ir.static_shape(each.shape) for each in (*op.inputs, *op.outputs)] for op in timed
    }
    known: dict[Any, Any] = {op: shapes for op, shapes in shaped.items() if all(shapes)}
    rows = statistics.mode([shapes[-1][0] for shapes in known.values()] or [None])
    if rows is not None and rows < ranks:
        return
    for op, shapes in known.items():
        inputs = [ir.argument("", each.dtype).outputs[0] for each in op.inputs]
        parts = [(-(-rows // ranks), *s[1:]) if rows and s[0] == rows else s for s in shapes]
        likely = [tuple(dims.Guess(dims.TYPICAL) if n is None else n for n in s) for s in parts]
        if problem := forms.problem(ir.Node(op.type, "", inputs, op.node_def.attr), likely):
            yield problem
