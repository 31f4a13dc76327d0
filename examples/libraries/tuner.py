"""KerasTuner searches for a convolutional net on scikit-learn's digits, and keeps ./search."""

import argparse

import keras
import keras_tuner
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=10)
args = parser.parse_args()

keras.utils.set_random_seed(0)
digits = load_digits()
images, labels = tf.image.resize(digits.images[..., None] / 16, [24, 24]).numpy(), digits.target


def build(choices):
    width = choices.Int("width", 32, 48, step=8)
    model = keras.Sequential(
        [
            keras.Input((24, 24, 1)),
            layers.Conv2D(width, 3, activation="elu"),
            layers.Conv2D(width, 3, activation="elu"),
            layers.AveragePooling2D(4),
            layers.Flatten(),
            layers.Dropout(choices.Float("dropout", 0, 0.4)),
            layers.Dense(10, "softmax"),
        ]
    )
    rate = choices.Float("rate", 0.003, 0.03, sampling="log")
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), "sparse_categorical_crossentropy")
    return model


class Search(keras_tuner.RandomSearch):
    def on_trial_end(self, trial):
        super().on_trial_end(trial)
        print(f"trial {trial.trial_id}: loss {trial.metrics.get_best_value('val_loss'):.6f}")


search = Search(build, "val_loss", args.trials, seed=1, project_name="search", overwrite=True)
search.search(images, labels, batch_size=128, epochs=2, validation_split=0.2, verbose=0)
[best] = search.get_best_models()
print(f"result: the best model has the loss {best.evaluate(images, labels, 128, verbose=0):.6f}")
