"""A serial `fit` of a small model on large JPEG files, run at the driver's command."""

import contextlib
import os
import socket
import struct
import time
from pathlib import Path

import tensorflow as tf
from harness import channel

keras = tf.keras

_SIDE = 32
_BATCH = 64
_CLASSES = 10
_BYTES_SENT = struct.Struct("120xQ")  # of Linux's tcp_info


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
        self._files = tf.data.Dataset.from_tensor_slices((paths, labels)).with_options(options)
        self._dataset = self._files.map(_load).shuffle(256, seed=0).batch(_BATCH).prefetch(2)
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

    def read(self, start: float, parts: int) -> channel.Message:
        """Time the decoding of this process's part of the files, with no model."""
        batches = self._files.shard(parts, channel.rank()).map(_load).batch(_BATCH)
        channel.sleep_until(start)
        cpu = time.process_time()
        for _ in batches:
            pass
        return {"seconds": time.monotonic() - start, "cpu": time.process_time() - cpu}

    def look(self, start: float) -> channel.Message:
        """Time `next(iter(dataset))` on a new dataset, and again. Each drops its iterator."""
        rows = self._files.shuffle(256, seed=0).map(_load, tf.data.AUTOTUNE)
        dataset, times = rows.batch(_BATCH).prefetch(2), {}
        channel.sleep_until(start)
        for name in ("first", "again"):
            begin = time.monotonic()
            next(iter(dataset))
            times[name] = time.monotonic() - begin
        return times

    def load(self) -> channel.Message:
        """Decode all the files, for epochs on the same batches in memory."""
        columns = tuple(tf.concat(column, 0) for column in zip(*self._dataset))
        self._in_memory = tf.data.Dataset.from_tensor_slices(columns).batch(_BATCH).cache()
        return {"whole_bytes": sum(column.numpy().nbytes for column in columns)}

    def traffic(self, source: str) -> channel.Message:
        """What this process sends in an epoch on the "files", or on the batches in "memory"."""
        dataset, before = self._dataset if source == "files" else self._in_memory, _bytes_sent()
        self._model.fit(dataset, shuffle=False, verbose=0)
        return {"sent": _bytes_sent() - before}


def _bytes_sent() -> int:
    """By the kernel's count, on all of this process's TCP connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, 1) as link:
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT.size)
            total += _BYTES_SENT.unpack(info)[0]
    return total


if __name__ == "__main__":
    fit = Fit()
    channel.serve(fit.build, fit.epoch, fit.read, fit.look, fit.load, fit.traffic)
