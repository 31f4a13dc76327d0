"""A serial `fit` of a small model on large JPEG files, run at the driver's command."""

import time
from pathlib import Path

import tensorflow as tf
from harness import channel

keras = tf.keras

_SIDE = 32
_BATCH = 64
_CLASSES = 10


def _load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    return tf.image.resize(image, (_SIDE, _SIDE)) / 255, label


class Fit:
    def build(self, directory: str) -> channel.Message:
        paths = sorted(str(path) for path in Path(directory).glob("*.jpg"))
        labels = [index % _CLASSES for index in range(len(paths))]
        # An iterator ends only when its tuning thread wakes, which makes epochs 2.56 or 5.12 s.
        options = tf.data.Options()
        options.autotune.enabled = False
        files = tf.data.Dataset.from_tensor_slices((paths, labels))
        self._images = files.map(_load).with_options(options)
        self._dataset = self._images.shuffle(256, seed=0).batch(_BATCH).prefetch(2)
        keras.utils.set_random_seed(0)
        self._model = keras.Sequential(
            [
                keras.Input((_SIDE, _SIDE, 3)),
                keras.layers.Conv2D(16, 3, 2, activation="relu"),
                keras.layers.Conv2D(32, 3, 2, activation="relu"),
                keras.layers.Flatten(),
                keras.layers.Dense(_CLASSES, activation="softmax"),
            ]
        )
        self._model.compile(keras.optimizers.SGD(momentum=0.9), "sparse_categorical_crossentropy")
        return {"matex": channel.matex_engaged()}

    def epoch(self, start: float) -> channel.Message:
        """Time the whole call, with whatever it costs to set the pipeline going."""
        channel.sleep_until(start)
        history = self._model.fit(self._dataset, shuffle=False, verbose=0).history
        return {"seconds": time.monotonic() - start, "loss": history["loss"][-1]}

    def read(self, start: float) -> channel.Message:
        """Time one pass over the pipeline with no model, and no shuffle whose seed would move."""
        channel.sleep_until(start)
        for _ in self._images.batch(_BATCH):
            pass
        return {"seconds": time.monotonic() - start}


if __name__ == "__main__":
    fit = Fit()
    channel.serve(fit.build, fit.epoch, fit.read)
