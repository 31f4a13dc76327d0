"""Runs a file's cases in one process, alone or on every rank, since TensorFlow is slow to import.

A case returns what must be the same as in the serial run.
"""

import contextlib
import os
import pickle
import re
import sys
import time
import traceback
from unittest import mock

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.tensorflow import partition
from matex_comm.tensorflow.timing import steps

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

layers = keras.layers
KERAS_3 = hasattr(keras, "ops")
CASES = {}
_BESIDE = re.compile(
    "GPU|what it counts"
)  # notices about the machine, and about a case's own tally


def case(function=None, *, says=(), divided=0.9, rtol=2e-4, keras=None):
    """`says` has a phrase for each notice that is due, and `divided` is the least share of the
    arithmetic; with 0, none may be divided. `keras` is the generation that the case needs."""
    if function is None:
        options = {"says": says, "divided": divided, "rtol": rtol}
        return lambda function: case(function, keras=keras, **options)
    if keras in (None, 3 if KERAS_3 else 2):
        CASES[function.__name__] = function, {"says": says, "divided": divided, "rtol": rtol}
    return function


def data(*shape, classes=0):
    if classes:
        return np.random.randint(0, classes, shape).astype("int32")
    return np.random.normal(size=shape).astype("float32")


def fit(model, x, y=None, loss="mse", optimizer=None, options=(), **kwargs):
    model.compile(optimizer or keras.optimizers.SGD(0.05), loss, **dict(options))
    batch = {"batch_size": 11} if y is not None else {}
    history = model.fit(x, y, **{"epochs": 2, "verbose": 0, **batch, **kwargs}).history
    return history, model.get_weights()


def around(*middle, inputs=6, outputs=2):
    """These layers between two Dense ones."""
    first = [keras.Input((inputs,)), layers.Dense(6, "tanh")]
    return keras.Sequential([*first, *middle, layers.Dense(outputs)])


@contextlib.contextmanager
def plans():
    """Collects the divided graphs that are made meanwhile."""
    graphs, original = [], partition.partition

    def keep(*args):
        plan = original(*args)
        graphs.append(plan.graph)
        return plan

    with mock.patch.object(partition, "partition", keep):
        yield graphs


def plain(value):
    if isinstance(value, tf.IndexedSlices):
        value = tf.convert_to_tensor(value)
    return value if value is None or isinstance(value, str) else np.asarray(value)


def main():
    path, *chosen = sys.argv[1:]
    outcomes, ranks = {}, world.current()
    ranks.byte_seconds = 0  # or plans would follow the load on this machine
    steps.stop()  # whether a verdict comes depends on the machine's load
    for name in chosen or CASES:
        function, expected = CASES[name]
        keras.backend.clear_session()
        keras.mixed_precision.set_global_policy("float32")
        keras.utils.set_random_seed(7)
        notices, before, began = [], _core.statistics(), time.monotonic()
        log.notice = log.info = notices.append
        try:
            values, error = [plain(leaf) for leaf in tf.nest.flatten(function())], None
        except Exception:
            values, error = [], traceback.format_exc()
            print(name, error, file=sys.stderr)
        counts = {key: count - before[key] for key, count in _core.statistics().items()}
        bits = [v.tobytes() for v in values if isinstance(v, np.ndarray) and v.dtype != object]
        outcomes[name] = {
            "values": values,
            "error": error,
            "identical": all(
                theirs == bits for theirs in ranks.allgather(bits, f"the end of {name}")
            ),
            "notices": sorted({notice for notice in notices if not _BESIDE.search(notice)}),
            "seconds": time.monotonic() - began,
            **counts,
            **expected,
        }
    with open(path, "wb") as file:
        pickle.dump(outcomes, file)
