"""The benchmark's networks and their synthetic batches, for Keras 2 and 3. All return logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers

Symbol = Any  # Keras 2 and 3 share no class of symbolic tensor.

CLASSES = 1000
VOCABULARY = 16_000


def _conv(x: Symbol, filters: int, kernel: int, stride: int = 1, padding: str = "same") -> Symbol:
    return layers.Conv2D(filters, kernel, stride, padding, activation="relu")(x)


def alexnet(size: int) -> keras.Model:
    """The two towers of the original, without local response normalization.

    The first dense layer shrinks with the image: 61M parameters at 227 pixels, 24M at 67.
    """
    images = keras.Input((size, size, 3))

    def lower_tower() -> Symbol:
        x = layers.MaxPooling2D(3, 2)(_conv(images, 48, 11, 4, "valid"))
        return layers.MaxPooling2D(3, 2)(_conv(x, 128, 5))

    def upper_tower(x: Symbol) -> Symbol:
        return layers.MaxPooling2D(3, 2)(_conv(_conv(_conv(x, 192, 3), 192, 3), 128, 3))

    x = layers.Concatenate()([lower_tower(), lower_tower()])
    x = layers.Flatten()(layers.Concatenate()([upper_tower(x), upper_tower(x)]))
    for _ in range(2):
        x = layers.Dropout(0.5)(layers.Dense(4096, activation="relu")(x))
    return keras.Model(images, layers.Dense(CLASSES)(x))


# For each module, the filters of: 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5, pool projection.
_GOOGLENET_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def googlenet(size: int) -> keras.Model:
    """All nine modules, without local response normalization or the auxiliary classifiers."""
    images = keras.Input((size, size, 3))
    x = layers.MaxPooling2D(3, 2, "same")(_conv(images, 64, 7, 2))
    x = _conv(_conv(x, 64, 1), 192, 3)
    for stage in _GOOGLENET_STAGES:
        x = layers.MaxPooling2D(3, 2, "same")(x)
        for one, reduce_three, three, reduce_five, five, projection in stage:
            branches = [
                _conv(x, one, 1),
                _conv(_conv(x, reduce_three, 1), three, 3),
                _conv(_conv(x, reduce_five, 1), five, 5),
                _conv(layers.MaxPooling2D(3, 1, "same")(x), projection, 1),
            ]
            x = layers.Concatenate()(branches)
    x = layers.Dropout(0.4)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(CLASSES)(x))


def inception_v3(size: int) -> keras.Model:
    return keras.applications.InceptionV3(
        weights=None, input_shape=(size, size, 3), classifier_activation=None
    )


def resnet50(size: int) -> keras.Model:
    return keras.applications.ResNet50(
        weights=None, input_shape=(size, size, 3), classifier_activation=None
    )


def transformer(size: int) -> keras.Model:
    """A four-block encoder that classifies a sequence. Its embeddings have sparse gradients."""
    width, heads = 256, 4
    tokens = keras.Input((size,), dtype="int32")
    positions = keras.Input((size,), dtype="int32")
    x = layers.Add()(
        [layers.Embedding(VOCABULARY, width)(tokens), layers.Embedding(size, width)(positions)]
    )
    for _ in range(4):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        mixed = layers.Dense(width)(layers.Dense(4 * width, activation="relu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, mixed]))
    return keras.Model([tokens, positions], layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def _dense_stack(width: int, depth: int) -> keras.Model:
    x = features = keras.Input((width,))
    for _ in range(depth):
        x = layers.Dense(width, activation="relu")(x)
    return keras.Model(features, layers.Dense(10)(x))


def mlp(size: int) -> keras.Model:
    """25M parameters and little arithmetic: communication dominates."""
    return _dense_stack(size, depth=6)


def balanced(size: int) -> keras.Model:
    """Even layers whose gradients take about as long at 1 Gbit/s as their backprop does."""
    return _dense_stack(size, depth=24)


def segmentation(size: int) -> keras.Model:
    """A U-Net with 21 classes a pixel: a batch's outputs are many times its gradients."""
    x = images = keras.Input((size, size, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(_conv(_conv(x, filters, 3), filters, 3))
        x = layers.MaxPooling2D()(skips[-1])
    x = _conv(_conv(x, 128, 3), 128, 3)
    for skip in reversed(skips):
        filters = skip.shape[-1]
        x = layers.Concatenate()([layers.Conv2DTranspose(filters, 2, 2)(x), skip])
        x = _conv(_conv(x, filters, 3), filters, 3)
    return keras.Model(images, layers.Conv2D(21, 1)(x))


def volume(size: int) -> keras.Model:
    """A 3-D U-Net on a scan of `size` slices, half as high and wide, with 3 classes a voxel."""

    def block(x: Symbol, filters: int) -> Symbol:
        for _ in range(2):
            x = layers.Conv3D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = scans = keras.Input((size, size // 2, size // 2, 1))
    skips = []
    for filters in (16, 32):
        skips.append(block(x, filters))
        x = layers.MaxPooling3D()(skips[-1])
    x = block(x, 64)
    for skip in reversed(skips):
        filters = skip.shape[-1]
        x = block(layers.Concatenate()([layers.Conv3DTranspose(filters, 2, 2)(x), skip]), filters)
    return keras.Model(scans, layers.Conv3D(3, 1)(x))


def field(size: int) -> keras.Model:
    """Dilated convolutions on `size` latitudes, and on twice as many longitudes that wrap around.
    It gives each cell one of 8 classes of rainfall."""

    def convolved(x: Symbol, rate: int) -> Symbol:
        x = layers.Concatenate(2)([x[:, :, -rate:], x, x[:, :, :rate]])
        x = layers.ZeroPadding2D((rate, 0))(x)
        return layers.Conv2D(48, 3, dilation_rate=rate, activation="relu")(x)

    fields = keras.Input((size, 2 * size, 6))
    x = convolved(fields, 1)
    for rate in (1, 2, 1):
        x = layers.Add()([x, convolved(x, rate)])
    return keras.Model(fields, layers.Conv2D(8, 1)(x))


def _causal_blocks(x: Symbol, count: int, heads: int) -> Symbol:
    width = x.shape[-1]
    for _ in range(count):
        h = layers.LayerNormalization()(x)
        h = layers.MultiHeadAttention(heads, width // heads)(h, h, use_causal_mask=True)
        x = layers.Add()([x, h])
        h = layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dropout(0.1)(layers.Dense(width)(h))])
    return layers.LayerNormalization()(x)


def sequence(size: int) -> keras.Model:
    """A causal convolution and two blocks of causal attention, with 16 classes a position."""
    signals = keras.Input((size, 8))
    x = _causal_blocks(layers.Conv1D(128, 7, padding="causal")(signals), count=2, heads=4)
    return keras.Model(signals, layers.Dense(16)(x))


def _language_model(size: int, width: int, blocks: int) -> keras.Model:
    tokens = keras.Input((size,), dtype="int32")
    x = _causal_blocks(layers.Embedding(VOCABULARY, width)(tokens), blocks, heads=width // 64)
    return keras.Model(tokens, layers.Dense(VOCABULARY)(x))


def language(size: int) -> keras.Model:
    """19M parameters, most of them for the vocabulary. They outweigh a short batch by far."""
    return _language_model(size, width=384, blocks=4)


def language_50m(size: int) -> keras.Model:
    return _language_model(size, width=512, blocks=11)


class _Spectral(layers.Layer):
    """Mixes the channels in each of the lowest frequencies, and drops the others."""

    MODES = 12

    def build(self, shape: Any) -> None:
        size = (2, shape[-1], shape[-1], 2 * self.MODES, self.MODES)
        self.kernel = self.add_weight(name="kernel", shape=size, initializer="random_normal")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        side, modes = x.shape[1], self.MODES
        waves = tf.signal.rfft2d(tf.transpose(x, [0, 3, 1, 2]))[..., :modes]
        low = tf.concat([waves[:, :, :modes], waves[:, :, -modes:]], 2)
        low = tf.einsum("bixy,ioxy->boxy", low, tf.complex(self.kernel[0], self.kernel[1]))
        gap = tf.zeros([tf.shape(x)[0], x.shape[-1], side - 2 * modes, modes], low.dtype)
        waves = tf.concat([low[:, :, :modes], gap, low[:, :, modes:]], 2)
        waves = tf.pad(waves, [[0, 0], [0, 0], [0, 0], [0, side // 2 + 1 - modes]])
        return tf.transpose(tf.signal.irfft2d(waves, [side, side]), [0, 2, 3, 1])


def operator(size: int) -> keras.Model:
    """A Fourier neural operator on a square grid, with 8 classes a cell."""
    grids = keras.Input((size, size, 3))
    x = layers.Dense(32)(grids)
    for _ in range(4):
        x = layers.Activation("gelu")(layers.Add()([_Spectral()(x), layers.Dense(32)(x)]))
    return keras.Model(grids, layers.Dense(8)(layers.Dense(128, activation="gelu")(x)))


class _Messages(layers.Layer):
    """Each node takes the mean of a message from each of its neighbours."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray) -> None:
        super().__init__()
        self.sources, self.targets = tf.constant(sources), tf.constant(targets)
        self.hidden, self.message = layers.Dense(128, activation="relu"), layers.Dense(64)

    def call(self, nodes: tf.Tensor) -> tf.Tensor:
        ends = tf.concat([tf.gather(nodes, self.sources), tf.gather(nodes, self.targets)], 1)
        messages = self.message(self.hidden(ends))
        return tf.math.unsorted_segment_mean(messages, self.targets, tf.shape(nodes)[0])


def graph(size: int) -> keras.Model:
    """Classifies the `size` nodes of one random graph, with 8 edges a node. They are its batch."""
    edges = np.random.default_rng(0).integers(size, size=(2, 8 * size), dtype=np.int32)
    features = keras.Input((32,), batch_size=size)
    x = layers.Dense(64)(features)
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, _Messages(*edges)(x)]))
    return keras.Model(features, layers.Dense(10)(x))


def deep(size: int) -> keras.Model:
    """`size` narrow layers, to show how the time to the first step grows."""
    return _dense_stack(32, depth=size)


def tiny(size: int) -> keras.Model:
    """Every kind of collective in a step of a millisecond, for long runs."""
    features = keras.Input((size,))
    x = layers.BatchNormalization()(layers.Dense(size, activation="relu")(features))
    return keras.Model(features, layers.Dense(10)(layers.Dropout(0.1)(x)))


BUILDERS: dict[str, Callable[[int], keras.Model]] = {
    builder.__name__: builder
    for builder in (
        alexnet,
        googlenet,
        inception_v3,
        resnet50,
        transformer,
        mlp,
        segmentation,
        volume,
        field,
        sequence,
        operator,
        graph,
        language,
        language_50m,
        balanced,
        deep,
        tiny,
    )
}
BUILDERS |= {name + end: build for name, build in BUILDERS.items() for end in ("_adam", "_full")}


def optimizer(adam: bool = False, decay: float = 0) -> keras.optimizers.Optimizer:
    if adam and decay:
        return keras.optimizers.AdamW(1e-5, decay)
    return keras.optimizers.Adam(1e-5) if adam else keras.optimizers.SGD(1e-4, momentum=0.9)


def synthetic_batch(model: keras.Model, rows: int) -> tuple[Any, np.ndarray]:
    """Inputs and labels for `model`, the same in every process."""
    random = np.random.default_rng(0)
    *positions, classes = model.output_shape[1:]
    labels = random.integers(classes, size=(rows, *positions), dtype=np.int32)
    shape = (rows, *model.inputs[0].shape[1:])
    if tf.as_dtype(model.inputs[0].dtype).is_floating:
        return random.standard_normal(shape, dtype=np.float32), labels
    tokens = random.integers(VOCABULARY, size=shape, dtype=np.int32)
    if len(model.inputs) == 1:
        return tokens, labels
    return [tokens, np.tile(np.arange(shape[1], dtype=np.int32), (rows, 1))], labels
