"""The core's ops, for Python code."""

import functools
import weakref
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import private
from matex_comm.tensorflow.private import Tensor

LOCKSTEP, BUCKETS = 0, 1  # two lanes, so that buckets do not wait behind backprop's collectives

_latest: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


def gather(x: Tensor, span: Tensor, what: str) -> Tensor:
    """All ranks' rows. A span is [start, stop, total, parts]; with one part, ops do nothing."""
    return _on_rows("MatexGather", x, span, what)


def total(x: Tensor, span: Tensor, what: str) -> Tensor:
    """The sum over ranks."""
    if x.dtype in (tf.float16, tf.bfloat16):
        return tf.cast(total(tf.cast(x, tf.float32), span, what), x.dtype)
    return _on_rows("MatexSum", x, span, what)


def rank_0s(x: Tensor, what: str) -> Tensor:
    return _run("MatexAgree", [LOCKSTEP], {"root": tf.constant(0, tf.int64), "x": [x]}, what)[0]


def same(xs: list[Tensor], what: str) -> Tensor:
    """Whether the tensors are bit for bit the same on all ranks."""
    return tf.reshape(_run("MatexSame", [LOCKSTEP], {"x": xs}, what)[0], [])


def start(xs: list[Tensor], slot: int, scale: Tensor) -> Any:
    """Begin the sum of `scale * xs` over ranks. In a graph, returns the op."""
    with private.record.stop_recording():
        return _run("MatexStart", [BUCKETS], {"scale": scale, "x": xs}, "", number=slot)


def wait(xs: list[Tensor], slot: int, first: bool) -> list[Tensor]:
    """The sums that `start` began. The first wait of a step checks that all ranks began them."""
    inputs = {"buckets": _token(BUCKETS), "x": xs}
    what = f"the sum of {len(xs)} gradients of shapes {', '.join(str(x.shape) for x in xs[:6])}"
    sums = list(_run("MatexWait", [LOCKSTEP, BUCKETS], inputs, what, number=slot, flag=first))
    for x, each in zip(xs, sums):
        each.set_shape(x.shape)
    return sums


def all_ranks() -> Tensor:
    """A span for ops that always communicate."""
    return tf.constant([0, 0, 0, world.current().size], tf.int64)


def has_lockstep(graph: Any) -> bool:
    return LOCKSTEP in _latest.get(graph, {})


def begin_sequence() -> None:
    """In a TF 1 graph, the ops that follow may be run without those that came before."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        _latest.pop(private.graph(), None)


def _on_rows(name: str, x: Tensor, span: Tensor, what: str) -> Tensor:
    [y] = _run(name, [LOCKSTEP], {"span": span, "x": [x] if name == "MatexSum" else x}, what)
    if not tf.executing_eagerly() and x.shape.rank and y.shape.rank is None:
        y = tf.ensure_shape(y, [None, *x.shape[1:]])
    return y


def _run(
    name: str,
    lanes: list[int],
    inputs: dict[str, Any],
    what: str,
    number: int = 0,
    flag: int = 0,
) -> Any:
    inputs = {"order": _token(lanes[0]), **inputs}
    attributes = {"what": what[:190], "number": number, "flag": int(flag)}
    if tf.executing_eagerly():
        outputs = private.run_op(name, inputs, attributes)
        return outputs if isinstance(outputs, list | tuple) else [outputs]
    op = private.run_op(name, inputs, attributes)
    # The token orders ops only in graphs that get automatic control edges; backward ones do not.
    latest = _latest.setdefault(op.graph, {})
    for lane in lanes:
        if lane in latest:
            private.run_after(op, op.graph.get_operation_by_name(latest[lane]))
        latest[lane] = op.name
    return op.outputs or op


def _token(lane: int) -> Tensor:
    if tf.compat.v1.executing_eagerly_outside_functions():
        return _token_variable(lane).handle
    return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=f"matex_lane_{lane}")


@functools.cache
def _token_variable(lane: int) -> Any:
    # Made directly, as tf.function would count a tf.Variable among those of its first call.
    with tf.init_scope(), tf.device("CPU:0"):
        return private.ResourceVariable(0, trainable=False, name=f"matex_lane_{lane}")


def register() -> None:
    try:
        _core.register_ops(private.FRAMEWORK_LIBRARY)
    except OSError as error:
        raise MatexError(
            f"Our ops cannot be registered with TensorFlow {tf.__version__}: {error}. We support "
            f"{private.TESTED}. Install one of those, or set MATEX_ENABLE=0."
        ) from None
    tf.RegisterGradient("MatexWait")(lambda op, *cotangents: [None, None, *cotangents])
    for name in ("MatexStart", "MatexSame", "MatexSum"):
        tf.no_gradient(name)
