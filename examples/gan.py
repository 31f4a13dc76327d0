"""A Wasserstein GAN with a gradient penalty on scikit-learn's digits, in a hand-written loop."""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

keras.utils.set_random_seed(0)
LATENT, BATCH, CRITIC_STEPS = 32, 128, 3
images = tf.image.resize(load_digits().images[:768, ..., None] / 8 - 1, [32, 32])
batches = tf.data.Dataset.from_tensor_slices(images).shuffle(len(images)).batch(BATCH)

generator = keras.Sequential(
    [
        keras.Input((LATENT,)),
        layers.Dense(4 * 4 * 64, "relu"),
        layers.Reshape((4, 4, 64)),
        layers.Conv2DTranspose(64, 4, 2, "same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2DTranspose(32, 4, 2, "same", activation="relu"),
        layers.Conv2DTranspose(1, 4, 2, "same", activation="tanh"),
    ]
)
critic = keras.Sequential(
    [
        keras.Input((32, 32, 1)),
        layers.Conv2D(32, 4, 2, "same", activation="leaky_relu"),
        layers.Conv2D(64, 4, 2, "same"),
        layers.LayerNormalization(),
        layers.LeakyReLU(),
        layers.Conv2D(64, 4, 2, "same", activation="leaky_relu"),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(1),
    ]
)
for_generator, for_critic = (keras.optimizers.Adam(2e-4, 0.5, 0.9) for _ in range(2))


@tf.function
def train_critic(real):
    fake = generator(tf.random.normal([len(real), LATENT]), training=True)
    between = real + tf.random.uniform([len(real), 1, 1, 1]) * (fake - real)
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(between)
            scores = critic(between, training=True)
        slopes = tf.norm(tf.reshape(inner.gradient(scores, between), [len(real), -1]), axis=1)
        gap = critic(fake, training=True) - critic(real, training=True)
        loss = tf.reduce_mean(gap) + 10 * tf.reduce_mean(tf.square(slopes - 1))
    weights = critic.trainable_variables
    for_critic.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


@tf.function
def train_generator():
    with tf.GradientTape() as tape:
        fake = generator(tf.random.normal([BATCH, LATENT]), training=True)
        loss = -tf.reduce_mean(critic(fake, training=True))
    weights = generator.trainable_variables
    for_generator.apply_gradients(zip(tape.gradient(loss, weights), weights))


for epoch in range(args.epochs):
    losses = []
    for step, real in enumerate(batches, 1):
        losses.append(train_critic(real))
        if step % CRITIC_STEPS == 0:
            train_generator()
    print(f"epoch {epoch}: the critic's loss {np.mean(losses):.6f}")

drawn = generator(tf.random.normal([16, LATENT])).numpy()
print(f"result: drawn pixels have the spread {drawn.std():.6f}")
