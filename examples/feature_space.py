"""A table of numbers and words, prepared by Keras's `FeatureSpace`: will a field's crop fail?"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

keras.utils.set_random_seed(0)
ROWS = 32768
table = {
    "rain": np.random.gamma(4, 150, ROWS).astype("float32"),
    "heat": np.random.normal(18, 5, ROWS).astype("float32"),
    "month": np.random.randint(1, 13, ROWS),
    "soil": np.random.choice(["clay", "loam", "peat", "sand", "silt"], ROWS),
    "farm": np.char.add("farm ", np.random.randint(500, size=ROWS).astype(str)),
}
dryness = table["heat"] * (1 + (table["soil"] == "sand")) / table["rain"]
fails = (dryness * np.random.lognormal(0, 0.2, ROWS) > 0.04).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((table, fails)).batch(1024)

space = FeatureSpace(
    {
        "rain": FeatureSpace.float_normalized(),
        "heat": FeatureSpace.float_discretized(num_bins=16),
        "month": FeatureSpace.integer_categorical(),
        "soil": FeatureSpace.string_categorical(),
        "farm": FeatureSpace.string_hashed(num_bins=128),
    },
    crosses=[("month", "soil"), ("heat", "soil")],
    crossing_dim=64,
)
space.adapt(rows.map(lambda features, _: features))

x = space.get_encoded_features()
for width in (512, 256):
    x = layers.Dropout(0.1)(layers.Dense(width, "relu")(x))
chance = layers.Dense(1, "sigmoid")(x)

# As is usual, tf.data prepares the rows for training, and the model that is kept takes raw ones.
model = keras.Model(space.get_encoded_features(), chance)
model.compile("adam", "binary_crossentropy", metrics=["auc"])
say = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: print(f"epoch {epoch}: loss {logs['loss']:.6f}")
)
prepared = rows.map(lambda features, label: (space(features), label)).prefetch(2)
model.fit(prepared, epochs=args.epochs, shuffle=False, verbose=0, callbacks=[say])

chances = keras.Model(space.get_inputs(), chance).predict(rows.take(2), verbose=0)
print(f"result: the mean chance is {chances.mean():.6f}, and the first {chances[0, 0]:.6f}")
