"""Ops that work element by element, or along some axes and apart on the others."""

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition.rules.base import (
    Op,
    Rule,
    Site,
    Unknown,
    broadcast,
    every,
    leading,
    normal,
    rule,
)

UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0e BesselI1e Cast Ceil ComplexAbs Conj Cos
    Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Identity Imag Invert IsFinite IsInf IsNan
    LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square
    StopGradient Tan Tanh ZerosLike
"""
BROADCASTING = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan
    NotEqual Pow RealDiv SelectV2 SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy
"""
OF_ONE_SHAPE = """
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""


@rule(UNARY + OF_ONE_SHAPE)
def _alike(op: Op) -> Rule:
    axes = every(op.rank(0))
    return Rule([axes] * len(op.shapes()), [axes])


@rule(BROADCASTING + "ClipByValue")
def _broadcasting(op: Op) -> Rule:
    if not op.attr("incompatible_shape_error", True):  # unlike shapes would give one scalar
        first, second = op.shapes()
        if first != second and () not in (first, second):
            raise Unknown
    operands, labels, sizes = broadcast(op.shapes())
    return Rule(operands, [labels], [sizes])


@rule("Bitcast")
def _bitcast(op: Op) -> Rule:
    if op.node.inputs[0].dtype.size != op.node.outputs[0].dtype.size:
        raise Unknown
    return _alike(op)


@rule("Select")
def _select(op: Op) -> Rule:
    axes = every(op.rank(1))
    return Rule([axes[: op.rank(0)], axes, every(op.rank(2))], [axes])


@rule("BiasAdd")
def _bias(op: Op) -> Rule:
    channel = normal(1 if op.attr("data_format") == "NCHW" else -1, op.rank(0))
    return Rule([every(op.rank(0)), [channel]], [every(op.rank(0))])


@rule("EnsureShape")
def _ensure_shape(op: Op) -> Rule:
    wanted, traced = op.attr("shape"), op.node.inputs[0].traced_shape()
    if wanted is None or len(wanted) != op.rank(0):
        raise Unknown

    def write(site: Site) -> list[Value]:
        loose = [None if site.along(axis) else size for axis, size in enumerate(wanted)]
        return site.copy(shape=tf.TensorShape(loose))

    # A part cannot be checked against the whole's length, so that must be certain already.
    certain = traced or [None] * len(wanted)
    axes = [axis if size in (None, certain[axis]) else None for axis, size in enumerate(wanted)]
    return Rule([axes], [axes], [op.shape(0)], write=write)


@rule("CheckNumerics CheckNumericsV2 Print")
def _looks_at_all(op: Op) -> Rule:
    return Rule(shapes=[op.shape(0)])


def _apart_from(op: Op, axes: list[int], count: int = 1) -> Rule:
    labels = every(op.rank(0), axes)
    return Rule([labels] * count, [labels], [op.shape(0)])


@rule("Softmax LogSoftmax")
def _softmax(op: Op) -> Rule:
    return _apart_from(op, [op.rank(0) - 1])


@rule("Cumprod CumulativeLogsumexp")
def _along(op: Op) -> Rule:
    return _apart_from(op, op.axes(1, op.rank(0)))


@rule("Cumsum")
def _running_sum(op: Op) -> Rule:
    """Along a cut axis, each rank adds the totals of the ranks before it."""

    def write(site: Site) -> list[Value]:
        if not (rows := site.along(axis)):
            return site.copy()
        b, (x, where), zero = site.b, site.inputs, site.b.constant(0)
        totals = rows.gather(b("Sum", x, where, keep_dims=True), op.rank(0))
        before = b("Cumsum", totals, zero, exclusive=True, reverse=op.attr("reverse"))
        mine = b("GatherV2", before, rows.scalar("place"), zero)
        return [b("AddV2", site.copy()[0], mine)]

    axis, axes = op.axis(1, op.rank(0)), every(op.rank(0))
    if op.node.outputs[0].dtype not in (tf.int32, tf.int64, tf.float32, tf.float64):
        return _along(op)
    return Rule([axes], [axes], write=write, ordered=[axis])


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    rank = op.rank(0)
    labels = every(rank, [normal(op.attr("seq_dim"), rank)])
    return Rule([labels, [normal(op.attr("batch_dim"), rank)]], [labels], [op.shape(0)])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(op: Op) -> Rule:
    return Rule([leading(2), leading(1)], [leading(1), leading(2)], [None, op.shape(0)])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op) -> Rule:
    operands, labels, sizes = broadcast(op.shapes())
    if [len(axes) for axes in operands] != [2, 2]:
        raise Unknown
    inputs = [[axes[0], None] for axes in operands]
    return Rule(inputs, [labels[:1], [labels[0], None]], [sizes[:1], sizes])
