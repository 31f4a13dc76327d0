"""A made-up recurrent layer in the place of cuDNN's, which has no kernel for the CPU."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
from harness import data, keras, layers

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import cudnn, ir

rows_seen = []


def forward(x, h, c, weights, lengths):
    rows_seen.append(len(x))
    y = np.cumsum(x * weights, 1) * (np.arange(x.shape[1])[:, None] < lengths[:, None, None]) + h
    return [y, y[:, -1:], 2 * c, x.ravel(), np.int8([len(x)])]


def backward(x, h, c, weights, lengths, y, last_h, last_c, dy, dh, dc, reserve, on_host):
    assert np.array_equal(reserve, x.ravel()) and on_host == len(x) == len(y) == len(dy)
    return [dy * weights, dh, dc, (dy * reserve.reshape(x.shape)).sum((0, 1))]


_KERNELS = {"CudnnRNNV3": forward, "CudnnRNNBackpropV3": backward}


@contextlib.contextmanager
def kernels():
    def restore(graph, original=cudnn.restore_reserves):
        original(graph)
        for node in (node for node in graph.walk() if node.op in _KERNELS):
            token, node.op, node.attrs = private.register_callback(_KERNELS[node.op]), "PyFunc", {}
            node.set(token=token, Tin=ir.types_of(node.inputs), Tout=ir.types_of(node.outputs))

    with mock.patch.object(cudnn, "restore_reserves", restore):
        yield


def error_and_rows():
    """Of a step on seven sequences, against the same arithmetic on all of them."""
    keras.utils.set_random_seed(2)
    x, h, lengths, layer = data(7, 5, 3), data(7, 1, 3), 1 + data(7, classes=5), layers.Dense(3)
    weights, mixed = tf.Variable(data(3)), layer(x).numpy()

    @tf.function
    def step(x, h, lengths):
        with tf.GradientTape() as tape:
            mixed = layer(x)
            given = {"input_h": h, "input_c": h, "sequence_lengths": lengths, "time_major": False}
            y = tf.raw_ops.CudnnRNNV3(input=mixed, params=weights, **given)[0]
            loss = tf.reduce_sum(y**2) / 2
        return y, *tape.gradient(loss, [mixed, weights])

    with kernels():
        results = step(*map(tf.constant, (x, h, lengths)))
    rows = list(rows_seen)
    y = forward(mixed, h, h, weights.numpy(), lengths)[0]
    wanted = y, y * weights.numpy(), (y * mixed).sum((0, 1))
    return max(float(np.abs(got - want).max()) for got, want in zip(results, wanted)), rows
