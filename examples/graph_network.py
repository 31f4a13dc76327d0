"""A graph network learns the energy of clusters of particles. Each batch has another size."""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

keras.utils.set_random_seed(0)
WIDTH, CLUSTERS, REACH = 128, 32, 0.6


def new_batch():
    """Clusters side by side in one graph, whose edges join particles that are near each other."""
    cluster = np.repeat(np.arange(CLUSTERS), np.random.randint(12, 28, CLUSTERS))
    places, kinds = np.random.random((len(cluster), 3)), np.random.randint(4, size=len(cluster))
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    targets, sources = np.nonzero((cluster[:, None] == cluster) & (distances < REACH))
    lengths = distances[targets, sources]
    bonds = (1 + kinds[targets]) * (1 + kinds[sources]) * (REACH - lengths)
    energies = np.bincount(cluster[targets], bonds) / np.bincount(cluster) / 10
    indices = [tf.constant(each, tf.int32) for each in (kinds, cluster, sources, targets)]
    return *indices, tf.constant(lengths, tf.float32), tf.constant(energies, tf.float32)


class Attend(layers.Layer):
    """Each particle weighs the messages that reach it by a softmax over its edges."""

    def __init__(self):
        super().__init__()
        self.message = keras.Sequential([layers.Dense(WIDTH, "swish"), layers.Dense(WIDTH)])
        self.score, self.update = layers.Dense(1, use_bias=False), layers.Dense(WIDTH, "swish")
        self.normalize = layers.LayerNormalization()

    def call(self, nodes, edges, sources, targets):
        count, ends = tf.shape(nodes)[0], [tf.gather(nodes, end) for end in (sources, targets)]
        messages = self.message(tf.concat([*ends, edges], 1))
        scores = self.score(messages)
        weights = tf.exp(scores - tf.gather(tf.math.segment_max(scores, targets), targets))
        weights /= tf.gather(tf.math.segment_sum(weights, targets), targets)
        heard = tf.math.unsorted_segment_sum(weights * messages, targets, count)
        return self.normalize(nodes + self.update(tf.concat([nodes, heard], 1)))


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.rounds = layers.Embedding(4, WIDTH), [Attend(), Attend()]
        self.convolve, self.read = layers.Dense(WIDTH, "swish"), layers.Dense(1)

    def call(self, kinds, cluster, sources, targets, lengths):
        nodes = self.embed(kinds)
        edges = tf.exp(-100 * tf.square(lengths[:, None] - tf.linspace(0.0, REACH, 16)))
        for attend in self.rounds:
            nodes = attend(nodes, edges, sources, targets)
        pairs, count = tf.stack([targets, sources], 1), tf.shape(nodes, tf.int64)[0]
        nearness = tf.SparseTensor(tf.cast(pairs, tf.int64), REACH - lengths, [count, count])
        nodes = self.convolve(tf.sparse.sparse_dense_matmul(nearness, nodes))
        return self.read(tf.math.segment_mean(nodes, cluster))[:, 0]


batches, model, optimizer = [new_batch() for _ in range(9)], Network(), keras.optimizers.Adam(1e-4)
*held_out, truth = batches.pop()


@tf.function(input_signature=[tf.TensorSpec([None], part.dtype) for part in batches[0]])
def train(kinds, cluster, sources, targets, lengths, energies):
    with tf.GradientTape() as tape:
        guesses = model(kinds, cluster, sources, targets, lengths)
        loss = tf.reduce_mean(tf.square(guesses - energies))
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


for epoch in range(args.epochs):
    print(f"epoch {epoch}: loss {np.mean([train(*batch) for batch in batches]):.6f}")
print(f"result: the error on other clusters is {np.abs(model(*held_out) - truth).mean():.6f}")
