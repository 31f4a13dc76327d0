"""Runs a file's cases in one process, alone or as a job, since TensorFlow is slow to import.

A case returns what must be the same as in the serial run.
"""

import contextlib
import dataclasses
import os
import pickle
import re
import sys
import time
import traceback
from unittest import mock

import numpy as np
import on_workers
import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.serving import orders
from matex_comm.tensorflow import partition, private
from matex_comm.tensorflow.served import caller, mirrors
from matex_comm.tensorflow.timing import steps

if os.environ.get("TF_USE_LEGACY_KERAS"):
    import tf_keras as keras
else:
    import keras

layers = keras.layers
KERAS_3 = hasattr(keras, "ops")
CASES = {}
# Notices about the machine and TensorFlow.
_BESIDE = re.compile("GPU|library has no function|interface for custom calls|is quicker")


def case(function=None, *, says=(), divided=0.9, rtol=2e-4, keras=None, same_bits=True):
    """`says` has a phrase for each notice that is due, and `divided` is the least share of the
    arithmetic; with 0, none may be divided. `keras` is the generation that the case needs.
    `same_bits` is off where TensorFlow's constant folding regroups one rank's products."""
    expected = {
        "says": says,
        "divided": divided,
        "rtol": rtol,
        "keras": keras,
        "same_bits": same_bits,
    }
    if function is None:
        return lambda function: case(function, **expected)
    function.expected = expected
    CASES[function.__name__] = function
    return function


def everywhere(function, *args):
    """Run a function of a module that the workers can import on every rank."""
    return orders.everyone(function, *args) if world.current().served else function(*args)


@contextlib.contextmanager
def link(byte_seconds):
    """Plans that are made meanwhile take a byte between hosts to need this long."""
    everywhere(on_workers.set_link, byte_seconds)
    caller.forget_plans()
    try:
        yield
    finally:
        everywhere(on_workers.set_link, 0)
        caller.forget_plans()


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
    caller.forget_plans()

    def keep(*args):
        plan = original(*args)
        graphs.append(dataclasses.replace(plan.graph, nodes=list(plan.graph.nodes)))
        return plan

    with mock.patch.object(partition, "partition", keep):
        yield graphs


def plain(value):
    if isinstance(value, tf.IndexedSlices):
        value = tf.convert_to_tensor(value)
    return value if value is None or isinstance(value, str) else np.asarray(value)


def compare_copies(differences):
    """After each served call, note the variables of which a worker's copy is not rank 0's."""
    original = caller.Function.__call__

    def call(function, turn, args):
        results = original(function, turn, args)
        handles = {mirrors.of_handle(arg): arg for arg in args if arg.dtype == tf.resource}
        mine = {
            mirror.number: on_workers.digest(private.read_variable(handle, mirror.kind.dtype))
            for mirror, handle in handles.items()
            if mirror.is_current
        }
        found = turn.everyone(on_workers.differing, mine)
        # A thread may have written one since.
        wrong = (handle for m, handle in handles.items() if m.is_current and m.number in found)
        differences.extend(private.describe_resource(handle)[0] for handle in wrong)
        return results

    caller.Function.__call__ = call


def main():
    path, *chosen = sys.argv[1:]
    outcomes, ranks, differences = {}, world.current(), []
    everywhere(on_workers.set_link, 0)  # or plans would follow the load on this machine
    steps.stop()  # whether a verdict comes depends on the machine's load
    compare_copies(differences)
    for name in chosen or CASES:
        function = CASES[name]
        if function.expected["keras"] not in (None, 3 if KERAS_3 else 2):
            continue
        keras.backend.clear_session()
        keras.mixed_precision.set_global_policy("float32")
        keras.utils.set_random_seed(7)
        notices, before, began = [], _core.statistics(), time.monotonic()
        log.notice = log.info = notices.append
        differences.clear()
        try:
            values, error = [plain(leaf) for leaf in tf.nest.flatten(function())], None
        except Exception:
            values, error = [], traceback.format_exc()
            print(name, error, file=sys.stderr)
        counts = {key: count - before[key] for key, count in _core.statistics().items()}
        bits = [v.tobytes() for v in values if isinstance(v, np.ndarray) and v.dtype != object]
        everyones = [] if ranks.served else ranks.allgather(bits, f"the end of {name}")
        outcomes[name] = {
            "values": values,
            "error": error,
            "unlike": differences[:5] + [r for r, theirs in enumerate(everyones) if theirs != bits],
            "notices": sorted({notice for notice in notices if not _BESIDE.search(notice)}),
            "seconds": time.monotonic() - began,
            **counts,
            **function.expected,
        }
    if ranks.rank == 0:
        with open(path, "wb") as file:
            pickle.dump(outcomes, file)
