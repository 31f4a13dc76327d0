"""A denoising diffusion model learns scikit-learn's digits, and then draws some. Plain Keras 3."""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

keras.utils.set_random_seed(0)
SIZE, LEVELS = 16, 200
images = tf.image.resize(load_digits().images[:384, ..., None] / 8 - 1, [SIZE, SIZE]).numpy()
signal = np.cumprod(1 - np.linspace(1e-4, 0.05, LEVELS)).astype("float32")  # its share of variance


def block(x, time, width):
    h = layers.Conv2D(width, 3, padding="same")(x) + layers.Dense(width)(time)
    h = layers.Activation("swish")(layers.GroupNormalization(8)(h))
    return layers.Conv2D(width, 3, padding="same")(h) + layers.Conv2D(width, 1)(x)


def u_net():
    noisy, level = keras.Input((SIZE, SIZE, 1)), keras.Input((1,))
    angles = level * np.geomspace(1, 1 / LEVELS, 16, dtype="float32")
    time = layers.Dense(64, "swish")(ops.concatenate([ops.sin(angles), ops.cos(angles)], 1))
    time = layers.Reshape((1, 1, 64))(time)
    fine = block(noisy, time, 32)
    coarse = block(layers.AveragePooling2D(2)(fine), time, 64)
    places = layers.Reshape((-1, 64))(coarse)
    coarse += layers.Reshape(coarse.shape[1:])(layers.MultiHeadAttention(2, 32)(places, places))
    both = layers.Concatenate()([layers.UpSampling2D(2)(coarse), fine])
    return keras.Model([noisy, level], layers.Conv2D(1, 1)(block(both, time, 32)))


class Diffusion(keras.Model):
    """Adds noise of a random level to each image, and returns the error in the net's guess."""

    def __init__(self):
        super().__init__()
        self.net, self.seeds = u_net(), keras.random.SeedGenerator(1)

    def call(self, clean):
        level = keras.random.randint((ops.shape(clean)[0], 1), 0, LEVELS, seed=self.seeds)
        noise = keras.random.normal(ops.shape(clean), seed=self.seeds)
        kept = ops.take(signal, level)[..., None, None]
        noisy = ops.sqrt(kept) * clean + ops.sqrt(1 - kept) * noise
        return self.net([noisy, ops.cast(level, "float32")]) - noise


model = Diffusion()
model.compile(keras.optimizers.AdamW(1e-3, global_clipnorm=1.0, use_ema=True), "mse")
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
model.fit(images, 0 * images, batch_size=64, epochs=args.epochs, verbose=0, callbacks=[say])


@tf.function
def draw(x, stride=20):
    """From pure noise to images, without adding any on the way."""
    for level in tf.range(LEVELS - 1, 0, -stride):
        now, then = tf.gather(signal, level), tf.gather(signal, tf.maximum(level - stride, 0))
        noise = model.net([x, tf.fill([len(x), 1], tf.cast(level, tf.float32))])
        clean = tf.clip_by_value((x - tf.sqrt(1 - now) * noise) / tf.sqrt(now), -1, 1)
        x = tf.sqrt(then) * clean + tf.sqrt(1 - then) * noise
    return x


drawn = draw(tf.random.normal([16, SIZE, SIZE, 1])).numpy()
print(f"result: drawn pixels have the mean {drawn.mean():.6f} and the spread {drawn.std():.6f}")
