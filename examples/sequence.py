"""A causal transformer predicts the next base of a genome with repeats. A batch is one sequence."""

import argparse

import keras
import numpy as np
from keras import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--length", type=int, default=2048, help="of a sequence")
args = parser.parse_args()

keras.utils.set_random_seed(0)
BASES, WIDTH, HEADS = 4, 128, 4
motifs = np.random.randint(BASES, size=(12, 16))
picks = np.random.randint(len(motifs), size=(9, args.length // 16 + 1))
genomes = motifs[picks].reshape(len(picks), -1)[:, : args.length + 1]
before, after = genomes[:, :-1], genomes[:, 1:]

bases = keras.Input((args.length,), dtype="int32")
x = layers.Conv1D(WIDTH, 7, padding="causal")(layers.Embedding(BASES, 32)(bases))
for _ in range(2):
    h = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(h, h, use_causal_mask=True)
    h = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x))
    x += layers.Dropout(0.1)(layers.Dense(WIDTH)(h))
model = keras.Model(bases, layers.Dense(BASES)(layers.LayerNormalization()(x)))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.AdamW(2e-3, epsilon=1e-5, global_clipnorm=1.0), loss)
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
model.fit(before[1:], after[1:], batch_size=1, epochs=args.epochs, verbose=0, callbacks=[say])

bits = model.evaluate(before[:1], after[:1], verbose=0) / np.log(2)
print(f"result: another genome takes {bits:.6f} bits a base")
