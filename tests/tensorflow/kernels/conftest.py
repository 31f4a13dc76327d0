"""Runs a function in the forms that a rank gives it, in this process and with no MPI."""

import numpy as np
import pytest
import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import reading, writing
from matex_comm.tensorflow.kernels import trials


@pytest.fixture(scope="session")
def rewritten():
    """Gives the results of the function after `rewrite` has changed its graph, and that graph's
    ops. The trace knows the inputs' ranks, but not their lengths."""
    _core.register_ops(private.FRAMEWORK_LIBRARY)
    trials._load_blas()

    def run(function, inputs, rewrite):
        inputs = list(map(tf.constant, inputs))
        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        graph = reading.read_function(private.atomic(concrete), reading.Library([]))
        rewrite(graph)
        graph.tidy()
        results = writing.Registered(graph)(inputs)
        return list(map(np.asarray, results)), [node.op for node in graph.nodes]

    return run
