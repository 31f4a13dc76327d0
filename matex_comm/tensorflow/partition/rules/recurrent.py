"""cuDNN's recurrent layers, which treat each sequence of a batch apart."""

from typing import Any

import tensorflow as tf

from matex_comm.tensorflow.graphs import cudnn
from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, rule


def _labels(op: Op, inputs: int) -> tuple[list[Any], list[Any]]:
    """Of the forward op's inputs and of its outputs. A GRU's `c` is a scalar that means nothing."""
    if op.rank(0) != 3 or op.rank(1) != 3:
        raise Unknown
    rows = [None, 0, None] if op.attr("time_major", True) else [0, None, None]
    cell = rows if op.attr("rnn_mode") == "lstm" else None
    return [rows, rows, cell or [], [], [0]][:inputs], [rows, rows, cell]


def _arithmetic(op: Op, passes: int) -> Any:
    count = dims.product([passes, *op.shape(0)[:2], *op.shape(3)])
    return lambda _: count


@rule(cudnn.FORWARD, heavy=True)
def _forward(op: Op) -> Rule:
    inputs, outputs = _labels(op, len(op.facts))
    x, h = op.shapes(2)
    y = [*x[:2], dims.product([h[2], 1 + (op.attr("direction") == "bidirectional")])]
    return Rule(inputs, outputs, [y, h, h if outputs[2] else ()], arithmetic=_arithmetic(op, 1))


@rule(cudnn.BACKWARD, heavy=True)
def _backward(op: Op) -> Rule:
    inputs, outputs = _labels(op, len(op.facts) - 2 * cudnn.RESULTS)
    given = [axes or [] for axes in outputs]
    return Rule(
        [*inputs, *given, *given],
        [*outputs, [None]],
        op.shapes(4),
        arithmetic=_arithmetic(op, 2),
        write=_widen_the_weights_part,
    )


def _widen_the_weights_part(site: Site) -> list[Value]:
    """The parts of a float16 sum are float32."""
    *others, weights = site.copy()
    is_narrow = site.cuts and weights.dtype == tf.float16
    return [*others, site.b.cast(weights, tf.float32) if is_narrow else weights]
