"""Random numbers. A rank's rows get the very numbers that they get in the serial run."""

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.graphs.streams import advance
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, leading, rule

_PHILOX = ([1], [3])  # by name, or as the choice that TensorFlow's own kernels make


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _stateless(op: Op) -> Rule:
    """Each value of the counter gives 128 bits, so a rank can begin at its own rows."""
    sizes, group = op.sizes(0), 2 if op.node.outputs[0].dtype == tf.float64 else 4
    row = dims.product(size for size in sizes[1:] if size is not None)
    is_philox = op.sizes(3) in _PHILOX and op.facts[2].shape == (2,)
    if not is_philox or dims.factor_of(row) % group:
        return Rule(shapes=[sizes])

    def write(site: Site) -> list[Value]:
        if site.rows is None:
            return site.copy()
        b, (shape, key, counter, algorithm) = site.b, site.inputs
        mine, start = (b.cast(site.scalar(name), tf.int64) for name in ("mine", "start"))
        before = b("Mul", b("Div", b("Prod", b.cast(shape, tf.int64), b.constant(0)), mine), start)
        steps = b("Div", before, b.constant(group, tf.int64))
        return site.copy([shape, key, advance(b, counter, steps), algorithm])

    axes = leading(len(sizes))
    return Rule([], [axes], [sizes], {0: axes}, write=write)


@rule(
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniform
    StatelessRandomNormal StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2
    StatelessTruncatedNormalV2"""
)
def _drawn_whole(op: Op) -> Rule:
    return Rule(shapes=[op.sizes(0)])


@rule("RandomShuffle")
def _shuffle(op: Op) -> Rule:
    return Rule(shapes=[op.shape(0)])
