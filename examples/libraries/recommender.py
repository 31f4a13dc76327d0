"""TensorFlow Recommenders learns which papers a reader opens, and how the reader rates them."""

import argparse
import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # it needs Keras 2

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

keras, layers = tf.keras, tf.keras.layers
keras.utils.set_random_seed(0)
READERS, PAPERS, FIELDS, VISITS = 2000, 3000, 20, 16384
readers = np.random.randint(READERS, size=VISITS)
papers = readers % FIELDS + FIELDS * np.random.randint(PAPERS // FIELDS, size=VISITS)
titles = np.char.add("paper ", np.arange(PAPERS).astype(str))
visits = {"reader": readers, "paper": titles[papers], "stars": np.float32(1 + papers % 5)}
visits = tf.data.Dataset.from_tensor_slices(visits)
catalogue = tf.data.Dataset.from_tensor_slices(titles).batch(1000)


def tower(*first):
    return keras.Sequential([*first, layers.Dense(256, "relu"), layers.Dense(64)])


class Recommender(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.reader = tower(layers.Embedding(READERS, 64))
        self.paper = tower(layers.StringLookup(vocabulary=titles), layers.Embedding(PAPERS + 1, 64))
        self.rate = keras.Sequential([tfrs.layers.dcn.Cross(), layers.Dense(1)])
        top = tfrs.metrics.FactorizedTopK(catalogue.map(self.paper), ks=[100])
        self.retrieval = tfrs.tasks.Retrieval(metrics=top)
        self.ranking = tfrs.tasks.Ranking(keras.losses.MeanSquaredError())

    def compute_loss(self, visit, training=False):
        reader, paper = self.reader(visit["reader"]), self.paper(visit["paper"])
        found = self.retrieval(reader, paper, compute_metrics=not training)
        stars = self.rate(tf.concat([reader, paper], 1))
        return found / tf.cast(tf.shape(reader)[0], tf.float32) + self.ranking(
            visit["stars"], stars
        )


model = Recommender()
model.compile(keras.optimizers.Adagrad(0.1))
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
model.fit(visits.shuffle(VISITS).batch(2048), epochs=args.epochs, verbose=0, callbacks=[say])
recall, loss, *_ = model.evaluate(visits.batch(2048).take(1), verbose=0)

index = tfrs.layers.factorized_top_k.BruteForce(model.reader)
index.index_from_dataset(catalogue.map(lambda title: (title, model.paper(title))))
scores, _ = index(tf.range(8, dtype=tf.int64))
print(f"result: loss {loss:.6f}, recall at 100 {recall:.6f}, top score {np.max(scores):.6f}")
