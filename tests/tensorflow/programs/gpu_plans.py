"""Describes the plan that a rank with a GPU makes for the first training step of a script.

The partitioner is a pure function, so this needs neither a GPU nor MPI.

Usage: gpu_plans.py OUTPUT NAME...
"""

import collections
import contextlib
import gzip
import json
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import tensorflow as tf
from harness import data, keras, layers

from matex_comm.tensorflow import ops, partition, private, xla
from matex_comm.tensorflow.calls import functions
from matex_comm.tensorflow.graphs import claims, reading, streams
from matex_comm.tensorflow.partition import agreement, rules, sourcing
from matex_comm.tensorflow.partition.accelerators import batches
from matex_comm.tensorflow.partition.flow import MEASURES

ROOT = Path(__file__).parents[3]
SIZE = 4
_A_GPU = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]


class Planned(BaseException):
    """Ends the script, with the plan."""


def plan_of(function, args):
    """Rank 0's, with the values that its collectives carry."""
    library = reading.Library([function])
    library.program = library.compiled_around(rules.HEAVY)
    graph = reading.read_function(function, library)
    claims.doubt(graph)
    graph = reading.calling(graph) if library.program is function else graph
    streams.share(graph, "test")
    trace = private.trace_of(function)
    captured = range(len(args) - len(trace.internal_captures), len(args))
    sources = sourcing.Sources({place for place in captured if args[place].dtype != tf.string})
    rows = functions._open_rows(trace, args) or None
    ranks = partition.Ranks(0, SIZE, on_gpu=True, has_gpu_op=True, rows=rows, sources=sources)
    with mock.patch.object(agreement, "signature", wraps=agreement.signature) as signature:
        plan = partition.partition(graph, ranks)
    return plan.graph, [value for call in signature.call_args_list for value in call.args[2]]


@contextlib.contextmanager
def planning():
    """Keras sees a GPU, and the first function that trains is planned in place of its run."""
    call, compile = private.AtomicFunction.call_flat, keras.Model.compile

    def call_or_plan(function, *args):
        found = reading.Library([function]).ops() if tf.executing_eagerly() else set()
        if found & rules.HEAVY and any(op.startswith("Assign") for op in found):
            raise Planned(*plan_of(function, args))
        return call(function, *args)

    def compile_for_a_gpu(*args, **kwargs):
        with mock.patch.object(tf.config, "list_physical_devices", lambda *kind: _A_GPU):
            return compile(*args, **kwargs)

    with (
        mock.patch.object(private.AtomicFunction, "call_flat", call_or_plan),
        mock.patch.object(keras.Model, "compile", compile_for_a_gpu),
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True),
    ):
        yield


def wholes_on_the_gpu(graph):
    """The data that all ranks get whole, and the ops on the GPU that read a whole batch."""
    found, readers = [], graph.readers()

    def follow(value):
        for node in filter(None, readers[value]):
            if node.device == batches.HOST:
                follow(node.outputs[0])
            elif node.op not in (
                *MEASURES,
                sourcing.SHARE,
                sourcing.DEAL,
                "StatefulPartitionedCall",
            ):
                found.append(f"{node} reads {value}")

    for node in (node for node in graph.nodes if node.op == sourcing.SHARE):
        count = node.attr("number")
        found += [f"{value}, {value.dtype.name}" for value in node.inputs[1 + count :]]
        for value in node.outputs[:count] + node.inputs[1 : 1 + count]:
            follow(value)
    return found


def describe(graph, sent):
    programs = [body for body in graph.graphs() if body.compiled and len(body.nodes) > 1]
    outside = set(graph.walk()).difference(*(body.walk() for body in programs))
    backprops = [node for node in graph.walk() if node.op == "CudnnRNNBackpropV3"]
    return {
        "programs": len(programs),
        "compiled apart": sum(reading.COMPILE in node.attrs for node in outside),
        "outside": collections.Counter(node.op for node in outside),
        "held back": sum(node.op == "XlaOptimizationBarrier" for node in graph.walk()),
        "wholes": wholes_on_the_gpu(graph),
        "sent": [value.traced_shape() for value in sent],
        "reserves fit": [node.inputs[:5] == node.inputs[11].node.inputs for node in backprops],
    }


def train(stack, x, optimizer="adam"):
    """The last batch is short, so the batch size is unknown."""
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *stack, layers.Dense(4)])
    model.compile(optimizer, "mse")
    model.fit(x, data(len(x), 4), batch_size=len(x) - 1, verbose=0)


def plain_convolutions():
    blocks = [
        (layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D())
        for _ in range(2)
    ]
    train([*sum(blocks, ()), layers.Flatten(), layers.Dropout(0.2)], data(17, 16, 16, 3))


def rotations():
    stack = [layers.RandomRotation(0.1), layers.Conv2D(8, 3), layers.BatchNormalization()]
    train([*stack, layers.Flatten()], data(17, 16, 16, 3))


def recurrent(policy):
    keras.mixed_precision.set_global_policy(policy)
    both_ways = layers.Bidirectional(layers.LSTM(16, return_sequences=True))
    train([both_ways, layers.GRU(8)], data(33, 20, 8))


def embedding():
    stack = [layers.Embedding(30000, 64), layers.Conv1D(8, 3), layers.GlobalAveragePooling1D()]
    train(stack, data(33, 20, classes=30000))


def benchmark(name):
    models = runpy.run_path(str(ROOT / "perf/workers/models.py"))
    workload = runpy.run_path(str(ROOT / "perf/harness/workloads.py"))["WORKLOADS"][name]
    model = models["BUILDERS"][name](workload.size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(models["optimizer"](workload.adam), loss)
    batch = models["synthetic_batch"](model, workload.batch + 1)
    model.fit(*batch, batch_size=workload.batch, verbose=0)


def example(name):
    argv = [name]
    if name == "alexnet":
        for kind, header, size in (("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)):
            Path(f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(bytes(header + 65 * size)))
        argv += ["--data", "."]
    with mock.patch.object(sys, "argv", argv):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def main(path, *names):
    ops.register()
    xla._register_gpu_op()
    outcomes = {}
    for name in names:
        keras.backend.clear_session()
        keras.mixed_precision.set_global_policy("float32")
        function, *args = name.split(" ")
        try:
            with planning():
                globals()[function](*args)
            outcomes[name] = {"error": "it never trained"}
        except Planned as planned:
            outcomes[name] = describe(*planned.args)
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
