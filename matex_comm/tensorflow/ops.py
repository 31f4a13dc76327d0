"""The core's ops, for Python code, each with its derivative.

A gather is the transpose of a scatter, and a sum that of a share. So each derivative is made of
these same ops, and higher derivatives follow.
"""

import functools
import weakref
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import private

Tensor = Any
LOCKSTEP, BUCKETS = 0, 1  # two lanes, so that buckets do not wait behind backprop's collectives

_latest: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


def scatter(x: Tensor, span: Tensor, token: Tensor = None) -> Tensor:
    """This rank's rows. A span is [start, stop, total, parts]; with one part, ops do nothing."""
    return _on_rows("MatexScatter", x, span, token, "")


def gather(x: Tensor, span: Tensor, what: str, token: Tensor = None) -> Tensor:
    """All ranks' rows."""
    return _on_rows("MatexGather", x, span, token, what)


def total(x: Tensor, span: Tensor, what: str, token: Tensor = None) -> Tensor:
    """The sum over ranks."""
    if x.dtype in (tf.float16, tf.bfloat16):
        return tf.cast(total(tf.cast(x, tf.float32), span, what, token), x.dtype)
    return _on_rows("MatexSum", x, span, token, what)


def share(x: Tensor, span: Tensor, what: str, token: Tensor = None) -> Tensor:
    """A whole tensor that is about to be used with each rank's own rows."""
    return _on_rows("MatexShare", x, span, token, what)


def agree(xs: list[Tensor], what: str, root: Tensor = -1, token: Tensor = None) -> list[Tensor]:
    """The root's tensors. By default they are rank 0's, and are sent only if the ranks' differ."""
    inputs = {"root": tf.cast(root, tf.int64), "x": xs}
    return list(_run("MatexAgree", [LOCKSTEP], inputs, token, what))


def same(xs: list[Tensor], what: str) -> Tensor:
    """Whether the tensors are bit for bit the same on all ranks."""
    return tf.reshape(_run("MatexSame", [LOCKSTEP], {"x": xs}, None, what)[0], [])


def start(xs: list[Tensor], slot: int, scale: Tensor) -> Any:
    """Begin the sum of `scale * xs` over ranks. In a graph, returns the op."""
    with private.record.stop_recording():
        return _run("MatexStart", [BUCKETS], {"scale": scale, "x": xs}, None, "", number=slot)


def wait(xs: list[Tensor], slot: int, first: bool) -> list[Tensor]:
    """The sums that `start` began. The first wait of a step checks that all ranks began them."""
    inputs = {"buckets": _token(BUCKETS), "x": xs}
    what = f"the sum of {len(xs)} gradients of shapes {', '.join(str(x.shape) for x in xs[:6])}"
    return list(_run("MatexWait", [LOCKSTEP, BUCKETS], inputs, None, what, number=slot, flag=first))


def all_ranks() -> Tensor:
    """A span for ops that always communicate."""
    return tf.constant([0, 0, 0, world.current().size], tf.int64)


def any_traced() -> bool:
    """Whether a trace of the script's has ops of ours, as for a divided iterator."""
    return bool(_latest)


def has_lockstep(graph: Any) -> bool:
    return LOCKSTEP in _latest.get(graph, {})


def begin_sequence() -> None:
    """In a TF 1 graph, the ops that follow may be run without those that came before."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        _latest.pop(private.graph(), None)


def _on_rows(name: str, x: Tensor, span: Tensor, token: Tensor, what: str) -> Tensor:
    [y] = _run(name, [LOCKSTEP], {"span": span, "x": [x] if name == "MatexSum" else x}, token, what)
    if not tf.executing_eagerly() and x.shape.rank and y.shape.rank is None:
        y = tf.ensure_shape(y, [None, *x.shape[1:]])
    return y


def _run(
    name: str,
    lanes: list[int],
    inputs: dict[str, Any],
    token: Tensor,
    what: str,
    number: int = 0,
    flag: int = 0,
) -> Any:
    inputs = {"order": _token(lanes[0]) if token is None else token, **inputs}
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


def _parameters(op: Any, cotangent: Tensor) -> tuple[Tensor, Tensor, str, Tensor]:
    what = op.get_attr("what")
    what = what.decode(errors="replace") if isinstance(what, bytes) else what
    what = "the gradient of " + what.removeprefix("the gradient of ") if what else "a gradient"
    return tf.convert_to_tensor(cotangent), op.inputs[1], what, op.inputs[0]


def _like_input(op: Any, cotangent: Tensor) -> list[Tensor]:
    if not tf.executing_eagerly():
        cotangent.set_shape(op.inputs[2].shape)
    return [None, None, cotangent]


def _scatter_gradient(op: Any, cotangent: Tensor) -> list[Tensor]:
    return _like_input(op, gather(*_parameters(op, cotangent)))


def _gather_gradient(op: Any, cotangent: Tensor) -> list[Tensor]:
    dy, span, what, token = _parameters(op, cotangent)
    [dy] = agree([dy], what, token=token)  # labels that differ between ranks show up here
    return _like_input(op, scatter(dy, span, token))


def _total_gradient(op: Any, cotangent: Tensor) -> list[Tensor]:
    return [None, None, share(*_parameters(op, cotangent))]


def _share_gradient(op: Any, cotangent: Tensor) -> list[Tensor]:
    return [None, None, total(*_parameters(op, cotangent))]


def _pass_gradient(op: Any, *cotangents: Tensor) -> list[Tensor]:
    return [None, None, *cotangents]


def _tangents(name: str, attributes: Any, inputs: Any, outputs: Any, tangents: Any) -> list[Tensor]:
    """Forward mode. Every op is linear in its data."""
    ts = [tf.zeros_like(x) if t is None else t for x, t in zip(inputs[2:], tangents[2:])]
    return ts if name == "MatexAgree" else [_on_rows(name, ts[0], inputs[1], None, "a tangent")]


def _vectorize(call: Any) -> Any:
    """For `tf.vectorized_map` and Jacobians: the loop's axis rides behind the rows."""
    name, op = call.op_type, call.op
    token, parameter = call.unstacked_input(0), call.unstacked_input(1)
    xs, stacked = zip(*[call.input(i)[:2] for i in range(2, call.num_inputs)])
    what = op.get_attr("what").decode(errors="replace")
    if name == "MatexAgree":
        ys = agree(list(xs), what, parameter, token)
    else:
        swap = stacked[0] and name in ("MatexScatter", "MatexGather")
        order = tf.concat([[1, 0], tf.range(2, tf.rank(xs[0]))], 0) if swap else None
        x = tf.transpose(xs[0], order) if swap else xs[0]
        y = _on_rows(name, x, parameter, token, what)
        ys = [tf.transpose(y, order) if swap else y]
    return [private.pfor_wrap(y, is_stacked) for y, is_stacked in zip(ys, stacked)]


def register() -> None:
    try:
        _core.register_ops(private.FRAMEWORK_LIBRARY)
    except OSError as error:
        raise MatexError(
            f"Our ops cannot be registered with TensorFlow {tf.__version__}: {error}. We support "
            f"{private.TESTED}. Install one of those, or set MATEX_ENABLE=0."
        ) from None
    for name, gradient in {
        "MatexScatter": _scatter_gradient,
        "MatexGather": _gather_gradient,
        "MatexSum": _total_gradient,
        "MatexShare": _share_gradient,
        "MatexAgree": _pass_gradient,
    }.items():
        tf.RegisterGradient(name)(gradient)
        private.RegisterPFor(name)(_vectorize)
        private.forward_rules[name] = functools.partial(_tangents, name)
    tf.RegisterGradient("MatexWait")(_pass_gradient)
    tf.no_gradient("MatexStart")
    tf.no_gradient("MatexSame")
