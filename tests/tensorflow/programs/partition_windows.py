"""Ops that read other positions along an axis, with seeded lengths, strides and paddings.

Each maker gives a function and its arguments. The first is a batch, and its axes 1 and 2 are space.
"""

import numpy as np
import tensorflow as tf

nn = tf.nn


def maps(d, rank=2, channels=2):
    return d.values(
        [d.one_of(1, 2, 3), *(d.one_of(4, 7, 8, 12, 13) for _ in range(rank)), channels]
    )


def convolution(d):
    kernel, stride = [d.one_of(1, 2, 3, 4) for _ in "hw"], [d.one_of(1, 1, 2, 3) for _ in "hw"]
    padding = d.one_of("SAME", "SAME", "VALID", [[0, 0], [2, 1], [0, 3], [0, 0]])
    return lambda x, w: nn.conv2d(x, w, stride, padding), [maps(d), d.values([*kernel, 2, 3])]


def dilated(d):
    rank, padding = d.one_of(1, 2, 2), d.one_of("SAME", "VALID")
    rates = [d.one_of(2, 3) for _ in range(rank)]
    inputs = [maps(d, rank), d.values([2] * rank + [2, 3])]
    return lambda x, w: nn.convolution(x, w, 1, padding, dilations=rates), inputs


def volume(d):
    kernel, strides = ([d.one_of(1, 2, 3) for _ in "dhw"] for _ in range(2))
    padding, inputs = d.one_of("SAME", "VALID"), [maps(d, 3), d.values([*kernel, 2, 2])]
    return lambda x, w: nn.conv3d(x, w, [1, *strides, 1], padding), inputs


def depthwise(d):
    stride, padding = d.one_of(1, 2), d.one_of("SAME", "VALID")
    inputs = [maps(d), d.values([3, d.one_of(1, 2), 2, 2])]
    return lambda x, w: nn.depthwise_conv2d(x, w, [1, stride, stride, 1], padding), inputs


def transposed(d):
    x, kernel, stride = maps(d), d.one_of(2, 3, 4), d.one_of(1, 2)
    padding = d.one_of("SAME", "VALID")
    sizes = [n * stride if padding == "SAME" else (n - 1) * stride + kernel for n in x.shape[1:3]]

    def run(x, w):
        return nn.conv2d_transpose(x, w, [tf.shape(x)[0], *sizes, 3], stride, padding)

    return run, [x, d.values([kernel, kernel, 3, 2])]


def pooling(d):
    rank, pool = d.one_of(2, 2, 3), d.one_of(nn.max_pool, nn.avg_pool)
    size, strides = ([d.one_of(1, 2, 3) for _ in range(rank)] for _ in range(2))
    padding = d.one_of("SAME", "SAME", "VALID")
    return lambda x: pool(x, size, strides, padding, "NHWC" if rank == 2 else "NDHWC"), [
        maps(d, rank)
    ]


def patches(d):
    sizes, strides, rates = ([1, d.one_of(1, 2), 2, 1] for _ in range(3))
    padding = d.one_of("SAME", "VALID")

    def run(x):
        return x[0, 0, 0, 0] * tf.stop_gradient(
            tf.image.extract_patches(x, sizes, strides, rates, padding)
        )

    return run, [maps(d)]


def resizing(d):
    x = d.values([d.one_of(1, 2), d.one_of(8, 12), d.one_of(8, 12, 16), 2])
    size = [int(n * d.one_of(0.5, 1.5, 2, 3)) for n in x.shape[1:3]]
    resize = d.one_of(tf.image.resize, tf.compat.v1.image.resize)
    return lambda x: sum(resize(x, size, way) for way in ("nearest", "bilinear", "bicubic")), [x]


def pixel_shuffle(d):
    shuffle = d.one_of(nn.depth_to_space, nn.space_to_depth)
    return lambda x: shuffle(x, 2), [d.values([2, d.one_of(6, 10), d.one_of(4, 14), 4])]


def padding(d):
    widths = [[0, 0], *([d.one_of(0, 1, 3) for _ in "lr"] for _ in "hw"), [0, d.one_of(0, 1)]]
    mode = d.one_of("CONSTANT", "REFLECT", "SYMMETRIC")
    value = d.one_of(0, 2.5) if mode == "CONSTANT" else 0
    return lambda x: tf.pad(x, widths, mode, value), [maps(d)]


def slicing(d):
    s = np.s_
    first, second = (d.one_of(s[1:], s[:-2], s[1::2], s[-1:], s[2:4], s[::3], s[:]) for _ in "hw")
    index = d.one_of(
        s[:, first, second], s[..., first, second, :], s[:, None, first, ..., second, 0]
    )
    return d.one_of(lambda x: x[index], lambda x: tf.slice(x, [0, 1, 2, 0], [-1, -1, 2, 2])), [
        maps(d)
    ]


def rolling(d):
    axes = d.one_of([1], [2], [1, 2], [1, -3])
    shifts = [d.one_of(-1, 2, 5, 0, -17) for _ in axes]
    flipped = d.one_of([1], [2, 3], [1, 2])
    return d.one_of(lambda x: tf.roll(x, shifts, axes), lambda x: tf.reverse(x, flipped)), [maps(d)]


def joining(d):
    axis, x = d.one_of(1, 2), maps(d)
    lengths = [1, x.shape[axis] - 3, 2]

    def run(x):
        first, middle, last = tf.split(x, lengths, axis)
        return tf.concat([last, x, 2 * middle, first], axis)

    return run, [x]


def running_sums(d):
    options = d.one_of(1, 2), d.flag(), d.flag()
    return lambda x: tf.cumsum(x, *options) + tf.reduce_max(x, [1, 2], keepdims=True), [maps(d)]


def flattened(d):
    """As Keras's Dense is written."""

    def run(x, w):
        y = tf.tanh(tf.reshape(x, [-1, 2]) @ w)
        return tf.reshape(y - tf.reduce_mean(y, 0), [-1, *x.shape[1:3], 3])[:, 1:]

    return run, [maps(d), d.values([2, 3])]


def dropout(d):
    def run(x):
        mean, variance = nn.moments(x, axes, keepdims=True)
        noise = draw(tf.shape(x), [3, 4], alg="philox")
        return (x - mean) * tf.math.rsqrt(variance + 1) * noise

    axes, draw = (
        d.one_of([0, 1, 2], [1, 2]),
        d.one_of(tf.random.stateless_uniform, tf.random.stateless_normal),
    )
    return run, [maps(d, channels=4)]


def attention(d):
    def run(x):
        scores = tf.einsum("bthc,bshc->bhts", x, x)
        allowed = tf.linalg.band_part(tf.ones_like(scores), -1, 0)
        return tf.einsum("bhts,bshc->bthc", nn.softmax(scores + 9 * allowed), x)

    return run, [maps(d)]


def transform(d):
    def run(x):
        spectrum = tf.signal.rfft2d(tf.transpose(x, [0, 3, 1, 2]))
        return tf.transpose(tf.signal.irfft2d(spectrum * spectrum / 99), [0, 2, 3, 1])

    return run, [d.values([1, d.one_of(7, 8), d.one_of(8, 12), d.one_of(1, 5)])]


MAKERS = [
    *(convolution, dilated, volume, depthwise, transposed, pooling, patches, resizing),
    *(pixel_shuffle, padding, slicing, rolling, joining, running_sums, flattened, dropout),
    *(attention, transform),
]
