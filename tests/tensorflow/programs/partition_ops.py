"""For each op that has a rule: a maker of seeded inputs and attributes."""

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow.partition.rules import elementwise

raw = tf.raw_ops
MAKERS = {}  # each gives a function and its arguments


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def length(self):
        return self.one_of(5, 6, 7, 10)

    def shape(self, least=1, most=3):
        return [self.length() for _ in range(self.rng.integers(least, most + 1))]

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.rng.integers(1, rank + 1)]
        return [int(axis) - rank * self.one_of(0, 1) for axis in chosen]

    def flag(self):
        return self.one_of(False, True)

    def values(self, shape, kind="float32"):
        if kind == "bool":
            return self.rng.random(shape) < 0.7
        if kind == "int32":
            return self.below(4, shape) + 1
        made = self.rng.uniform(0.2, 0.9, shape)
        return (made + 1j * self.rng.random(shape) if "complex" in kind else made).astype(kind)

    def below(self, limit, shape):
        return self.rng.integers(limit, size=shape).astype("int32")

    def shrunk(self, shape):
        """A shape that broadcasts to this one."""
        return [self.one_of(1, n, n) for n in shape[self.rng.integers(len(shape)) :]]


def maker(names):
    def register(function):
        for name in names.split():
            MAKERS[name] = lambda d, name=name: function(d, positional(name), name)
        return function

    return register


def positional(name):
    op = getattr(raw, name)
    return getattr(op, "__wrapped__", op)


def kind_for(name):
    if name.startswith("Logical") or name in ("All", "Any"):
        return "bool"
    if name.startswith("Bitwise") or name in ("Invert", "TruncateDiv", "Mean"):
        return "int32"
    return "complex64" if name in ("Angle", "ComplexAbs", "Conj", "Imag", "Real") else "float32"


@maker(elementwise.UNARY + "Softmax LogSoftmax L2Loss")
def _(d, op, name):
    x = d.values(d.shape(1 + ("Softmax" in name)), kind_for(name))
    return (lambda x: op(x, tf.float64)) if name == "Cast" else op, [
        x + 1 if name == "Acosh" else x
    ]


@maker(elementwise.BROADCASTING)
def _(d, op, name):
    shape = d.shape()
    shapes = d.one_of([shape, d.shrunk(shape)], [d.shrunk(shape), shape])
    test = [d.values(d.shrunk(shape), "bool")] * (name == "SelectV2")
    return op, test + [d.values(each, kind_for(name)) for each in shapes]


@maker(elementwise.OF_ONE_SHAPE + "Pack")
def _(d, op, name):
    shape = d.shape()
    axis, inputs = d.axis(len(shape) + 1), [d.values(shape) - 0.5, d.values(shape) - 0.5]
    listed = {"AddN": lambda *xs: op(xs), "Pack": lambda *xs: op(xs, axis)}
    return listed.get(name, op), inputs


MAKERS["Bitcast"] = lambda d: (lambda x: tf.bitcast(x, tf.int32), [d.values(d.shape())])


@maker("ClipByValue")
def _(d, op, name):
    shape = d.shape()
    return op, [d.values(shape), d.values(shape) / 2, d.values(shape) / 2 + 0.4]


@maker("Select")
def _(d, op, name):
    shape = d.shape()
    return op, [d.values(d.one_of(shape, shape[:1]), "bool"), d.values(shape), d.values(shape)]


@maker("BiasAdd BiasAddGrad")
def _(d, op, name):
    shape, layout = d.shape(3, 4), d.one_of("NHWC", "NCHW")
    bias = [d.values(shape[-1 if layout == "NHWC" else 1])] * (name == "BiasAdd")
    return lambda *xs: op(*xs, data_format=layout), [d.values(shape), *bias]


@maker("EnsureShape CheckNumerics CheckNumericsV2")
def _(d, op, name):
    shape = d.shape(2)
    setting = [None, *shape[1:]] if name == "EnsureShape" else "not a number"
    return lambda x: op(x, setting), [d.values(shape)]


@maker("Cumsum Cumprod CumulativeLogsumexp ArgMax ArgMin ExpandDims")
def _(d, op, name):
    shape = d.shape(2)
    axis = d.axis(len(shape))
    return lambda x: op(x, axis), [d.values(shape)]


@maker("ReverseV2 Roll")
def _(d, op, name):
    axes = [d.axis(3)]
    return lambda x: op(x, *[[2]] * (name == "Roll"), axes), [d.values(d.shape(3))]


@maker("MatrixBandPart")
def _(d, op, name):
    return lambda x: [op(x, *band) for band in [(-1, 0), (0, -1), (1, 0)]], [d.values(d.shape(3))]


@maker("MatrixDiagPartV3 MatrixSetDiagV3 MatrixDiagV3")
def _(d, op, name):
    batch, n = d.shape(1, 1), d.length()
    square, tall, diagonal = (d.values([*batch, *rest]) for rest in ([n, n], [n + 2, n], [n]))
    if name == "MatrixDiagV3":
        return lambda v: op(v, 0, -1, -1, 3.0), [diagonal]
    if name == "MatrixDiagPartV3":
        return lambda *xs: [op(x, 0, 0.0) for x in xs], [square, tall]
    return lambda x, y, v: [op(x, v, 0), op(y, v, 0)], [square, tall, diagonal]


@maker("ReverseSequence")
def _(d, op, name):
    shape, (along, batch) = d.shape(3), d.rng.permutation(3)[:2].tolist()
    lengths = d.below(shape[along], shape[batch])
    return lambda x, n: op(x, n, along, batch), [d.values(shape), lengths]


@maker("SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits InTopKV2")
def _(d, op, name):
    shape = d.shape(2, 2)
    labels = d.values(shape) if name.startswith("Softmax") else d.below(shape[1], shape[0])
    return lambda x, y: op(x, y, *[2] * (name == "InTopKV2")), [d.values(shape), labels]


@maker("Sum Mean Max Min All Any Prod EuclideanNorm")
def _(d, op, name):
    shape = d.shape(2)
    axes, keep = d.axes(len(shape))[: len(shape) - (name in ("EuclideanNorm", "Mean"))], d.flag()
    return lambda x: op(x, axes, keep), [d.values(shape, kind_for(name))]


MAKERS["_Moments"] = lambda d: (lambda x: tf.nn.moments(x, [0, 1]), [d.values(d.shape(3)) + 30])
MAKERS["TopKV2"] = lambda d: (lambda x: tf.math.top_k(x, 3), [d.values(d.shape(2))])


@maker("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def _(d, op, name):
    shape = d.shape(3)
    ids = d.below(6, shape[: d.one_of(1, 2)]) - 1
    return lambda x, ids: op(x, ids, 5), [d.values(shape), ids]


MAKERS["ScatterNd"] = lambda d: (
    lambda places, x: tf.scatter_nd(places, x, [3, 2, 5]),
    [d.below(2, [31, 2]), d.values([31, 5])],
)


@maker("SegmentSum SegmentMean SegmentMax SegmentMin")
def _(d, op, name):
    """Long enough for the sums to be the smaller. Some segments are empty, and some span ranks."""
    ids = np.sort(d.below(5, 131)) * 2 + d.one_of(0, 1)
    return op, [d.values([131, *d.shape(0, 2)]), ids]


@maker("DenseBincount")
def _(d, op, name):
    shape, binary = d.shape(2, 2), d.flag()
    weights = d.values([0] if binary else shape)
    return lambda x, w: op(x, 4, w, binary), [d.below(4, shape), weights]


@maker("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _(d, op, name):
    (m, k, n), flags = d.shape(3), (d.flag(), d.flag())
    batch = [] if name == "MatMul" else d.shape(1, 2)
    other = d.shrunk(batch) if "V" in name else batch
    a = d.values(batch + ([k, m] if flags[0] else [m, k]))
    b = d.values(other + ([n, k] if flags[1] else [k, n]))
    return lambda a, b: op(a, b, *[tf.float32] * name.endswith("3"), *flags), [a, b]


@maker("Einsum")
def _(d, op, name):
    equations = [
        "abc,cd->abd",
        "bi,ci->bi",
        "...ab,...bc->...ca",
        "aab,bc->ac",
        "a...,ab->b...",
        "ab->b",
    ]
    equation, sizes = d.one_of(*equations), {letter: d.length() for letter in "abcdi."}
    terms = equation.replace("...", ".").split("->")[0].split(",")
    return lambda *xs: op(xs, equation), [d.values([sizes[k] for k in term]) for term in terms]


def with_gradients(forward, inputs):
    """The op and those of its gradient, each on inputs of its own, so that any can be cut."""

    def run(*args):
        *xs, dy = args
        with tf.GradientTape() as tape:
            tape.watch(xs)
            y = forward(*xs)
        return y, tape.gradient(y, xs, dy)

    result = forward(*inputs)
    return run, [*inputs, np.random.default_rng(0).random(result.shape).astype("float32")]


@maker("Conv2D Conv2DBackpropInput Conv2DBackpropFilter")
@maker(
    "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter"
)
def _convolutions(d, op, name):
    forward = positional("Conv2D" if name.startswith("Conv") else "DepthwiseConv2dNative")
    stride, padding = d.one_of(1, 2), d.one_of("SAME", "VALID")
    inputs = [d.values([*d.shape(3), 2]), d.values([3, 2, 2, 3])]
    return with_gradients(lambda x, w: forward(x, w, [1, stride, stride, 1], padding), inputs)


@maker("Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2")
def _(d, op, name):
    inputs = [d.values([d.length(), 3, 4, 3, 2]), d.values([2, 2, 2, 2, 3])]
    return with_gradients(lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "SAME"), inputs)


PER_IMAGE = {
    "AvgPool AvgPoolGrad": lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME"),
    "MaxPool MaxPoolGrad": lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"),
    "AvgPool3D AvgPool3DGrad": lambda x: tf.nn.avg_pool3d(x[..., None], 2, 2, "SAME"),
    "MaxPool3D MaxPool3DGrad": lambda x: tf.nn.max_pool3d(x[..., None], 2, 2, "SAME"),
    "ResizeBicubic ResizeBicubicGrad": lambda x: tf.image.resize(x, [4, 9], "bicubic"),
    "ResizeBilinear ResizeBilinearGrad": lambda x: tf.image.resize(x, [4, 9]),
    "ResizeNearestNeighbor ResizeNearestNeighborGrad": lambda x: tf.image.resize(
        x, [4, 9], "nearest"
    ),
    "ScaleAndTranslate ScaleAndTranslateGrad": lambda x: tf.image.resize(x, [4, 9], "lanczos3"),
    "DepthToSpace SpaceToDepth": lambda x: tf.nn.space_to_depth(x, 2),
    "LRN LRNGrad": tf.nn.lrn,
    "MirrorPad MirrorPadGrad": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0], [0, 0]], "REFLECT"),
    "SpaceToBatchND BatchToSpaceND": lambda x: tf.space_to_batch(x, [2, 2], [[0, 0], [0, 0]]),
}
for names, forward in PER_IMAGE.items():
    maker(names)(lambda d, *_, f=forward: with_gradients(f, [d.values([d.length(), 6, 6, 3])]))

COLOURS = {
    "AdjustContrastv2": lambda x: tf.image.adjust_contrast(x, 1.5),
    "AdjustHue": lambda x: tf.image.adjust_hue(x, 0.2),
    "AdjustSaturation": lambda x: tf.image.adjust_saturation(x, 0.5),
    "HSVToRGB": tf.image.hsv_to_rgb,
    "RGBToHSV": tf.image.rgb_to_hsv,
    "ExtractImagePatches": lambda x: tf.image.extract_patches(
        x, [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"
    ),
    "MaxPoolGradGrad": lambda x: positional("MaxPoolGradGrad")(
        x, tf.nn.max_pool2d(x, 2, 2, "SAME"), x * x, [1, 2, 2, 1], [1, 2, 2, 1], "SAME"
    ),
}
for name, forward in COLOURS.items():
    MAKERS[name] = lambda d, forward=forward: (forward, [d.values([*d.shape(3), 3])])


@maker("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _(d, op, name):
    shape = [*d.shape(3), 2]
    transforms = d.values([d.one_of(1, shape[0]), 8]) * np.float32([1] * 6 + [0, 0])
    fill = [0.5] * name.endswith("3")
    return lambda x, t: op(x, t, [4, 5], *fill, "BILINEAR"), [d.values(shape), transforms]


@maker("FusedBatchNormV3 FusedBatchNormGradV3")
def _(d, op, name):
    def both(x, *vectors):
        normalize = tf.compat.v1.nn.fused_batch_norm
        fixed = [tf.stop_gradient(vector) for vector in vectors]
        trained = normalize(x, *vectors, *fixed, exponential_avg_factor=0.3)
        frozen = normalize(x, *vectors, *fixed, is_training=False)[0]
        return frozen + trained[0] + tf.stop_gradient(trained[1] + trained[2])

    return with_gradients(both, [d.values([*d.shape(3), 3]), d.values(3), d.values(3)])


@maker("Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve")
def _(d, op, name):
    batch = d.shape(1, 2)
    square = d.values([*batch, 5, 5]) + 6 * np.eye(5, dtype="float32")
    return op, [square] + [d.values([*batch, 5, 6])] * name.endswith("Solve")


@maker(" ".join(i + r + "FFT" + n for i in ("", "I") for r in ("", "R") for n in ("", "2D", "3D")))
def _(d, op, name):
    count = int(name[-2]) if name.endswith("D") else 1
    x = d.values([d.length(), *[6] * count], "float32" if name.startswith("R") else "complex64")
    return lambda x: op(x, *[[6] * count] * ("R" in name)), [x]


@maker("SparseTensorDenseMatMul")
def _(d, op, name):
    places, flags = np.int64([[0, 1], [2, 4], [2, 2], [3, 4], [4, 4], [5, 0]]), (d.flag(), d.flag())
    dense = d.values([6 if flags[0] else 5, 7][:: -1 if flags[1] else 1])
    return lambda v, x: op(places, v, [6, 5], x, *flags), [d.values(6), dense]


@maker("Reshape")
def _(d, op, name):
    a, b, c = d.shape(3)
    pairs = [([a, b, c], [a * b, c]), ([a * b, c], [a, b, c]), ([a, b, c], [-1, b * c])]
    pairs += [
        ([a, b, c], [a, 1, -1]),
        ([a, b, c], [c, b, a]),
        ([1, a, b], [a * b]),
        ([a, b], [b, a]),
    ]
    before, after = d.one_of(*pairs)
    return lambda x: op(x, after), [d.values(before)]


@maker("Squeeze")
def _(d, op, name):
    axes = d.one_of([], [1], [-1, 1])
    return lambda x: op(x, axes), [d.values([d.length(), 1, d.length(), 1])]


@maker("Transpose ConjugateTranspose")
def _(d, op, name):
    order = d.rng.permutation(3).tolist()
    return lambda x: op(x, order), [d.values(d.shape(3), "complex64")]


MAKERS["Fill"] = lambda d: (lambda x: tf.fill(tf.shape(x), x[0, 0]), [d.values(d.shape(2, 2))])
MAKERS["Range"] = lambda d: (
    lambda x: x[:, 0] + tf.cast(tf.range(tf.shape(x)[0]), "float32"),
    [d.values(d.shape(2, 2))],
)


@maker("BroadcastTo")
def _(d, op, name):
    shape = d.shape(2)
    return lambda x, like: op(x, tf.shape(like)), [d.values(d.shrunk(shape)), d.values(shape)]


@maker("Tile")
def _(d, op, name):
    times = [d.one_of(1, 2), d.length(), 1]
    return lambda x: op(x, times), [d.values([d.length(), 1, d.length()])]


@maker("ConcatV2")
def _(d, op, name):
    shape = d.shape(2)
    axis, other = d.axis(len(shape)), list(shape)
    other[axis] = d.length()
    return with_gradients(lambda *xs: op(xs, axis), [d.values(shape), d.values(other)])


@maker("Split SplitV Unpack")
def _(d, op, name):
    shape = d.shape(2)
    axis = d.axis(len(shape))
    shape[axis] = 6
    ways = {"Split": lambda x: op(axis, x, 3), "SplitV": lambda x: op(x, [1, -1, 2], axis, 3)}
    return ways.get(name, lambda x: op(x, 6, axis)), [d.values(shape)]


@maker("Pad PadV2")
def _(d, op, name):
    widths = [[0, 0], [d.one_of(0, 1), 2], [1, 0]]
    d.rng.shuffle(widths)
    return lambda x: op(x, widths, *[3.0] * name.endswith("2")), [d.values(d.shape(3))]


@maker("Slice")
def _(d, op, name):
    shape = d.shape(3)
    pairs = [(0, d.one_of(-1, shape[0])), *(d.one_of((0, n), (1, -1), (0, 3)) for n in shape[1:])]
    return lambda x: op(x, *zip(*pairs)), [d.values(shape)]


@maker("StridedSlice StridedSliceGrad")
def _(d, op, name):
    s = np.s_
    index = d.one_of(
        s[:, 1:], s[..., 0], s[None, :, ::2], s[:, -1, None], s[::-1, :, :3], s[2, ...], s[0:, :4]
    )
    return with_gradients(lambda x: x[index], [d.values(d.shape(3))])


@maker("GatherV2")
def _(d, op, name):
    shape, shared = d.shape(3), d.one_of(0, 1)
    axis, indices = d.one_of(shared, 2, -1), d.below(5, shape[:shared] + d.shape(1, 2))
    return lambda x, i: op(x, i, axis, shared), [d.values(shape), indices]


@maker("ResourceGather")
def _(d, op, name):
    table = tf.Variable(d.values([5, 3]))
    return lambda i: tf.gather(table, i), [d.below(5, d.shape())]


MAKERS["GatherNd"] = lambda d: (
    tf.gather_nd,
    [d.values(d.shape(3)), d.below(5, [*d.shape(1, 2), 2])],
)


@maker("OneHot")
def _(d, op, name):
    axis = d.one_of(-1, 0, 1)
    return lambda i: op(i, 5, 1.0, 0.0, axis), [d.below(5, d.shape(1, 2))]


@maker("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
def _(d, op, name):
    dtype = d.one_of(tf.float16, tf.float32, tf.float64)
    key, counter = np.uint64([7]), np.uint64([d.one_of(0, 2**64 - 3), 5])
    shape = [d.length(), 4, d.one_of(1, 3)]
    return lambda x: op(tf.shape(x), key, counter, 1, dtype), [d.values(shape)]


# The numbers of these depend on how often a kernel has run, or no cut passes them: the tests of
# whole scripts cover them.
UNCUT = {
    *(
        "RandomUniform",
        "RandomUniformInt",
        "RandomStandardNormal",
        "TruncatedNormal",
        "RandomShuffle",
    ),
    *("StatelessRandomUniform", "StatelessRandomNormal", "StatelessRandomUniformIntV2"),
    *("StatelessRandomUniformFullIntV2", "Print", "Switch", "Merge"),
    *("_Recurrent", "_RecurrentGradient"),  # only a GPU has their kernels: see mock_gpu.py
}
SHAPE_ONLY = {
    *("CheckNumerics", "CheckNumericsV2", "Range", "StatelessTruncatedNormalV2"),
}
