"""Seeded sequences of calls, eager writes, errors and frees.

`SEQUENCES=first:last` in the environment chooses other seeds, for a long run.
"""

import gc
import os
import threading

import numpy as np
import tensorflow as tf
from harness import case, main

WIDTHS = [(6, 5), (70, 67), (523, 530)]  # small, fused by the core, and in shards between hosts
MOVES_EACH = 45


class Net:
    def __init__(self, rng):
        self.rng, (self.inputs, hidden) = rng, WIDTHS[rng.integers(len(WIDTHS))]
        shapes = [(self.inputs, hidden), (hidden, 4)]
        self.weights = [tf.Variable(self.values(*shape) / shape[0] ** 0.5) for shape in shapes]
        self.state = [tf.Variable(tf.zeros(shape)) for shape in shapes]
        self.rate = tf.Variable(0.02)
        specs = [tf.TensorSpec([None, self.inputs]), tf.TensorSpec([None], tf.int32)]
        self.train = tf.function(self._train, input_signature=[*specs, tf.TensorSpec([], tf.bool)])
        self.loss = tf.function(self._loss, input_signature=specs)
        self.fetch = tf.function(lambda batches: self._train(*next(batches), True))
        self.shrink = tf.function(lambda: self.weights[0].assign(0.9 * self.weights[0]))

    def values(self, *shape):
        return self.rng.normal(size=shape).astype("float32")

    def batch(self, is_bad=False):
        rows = self.rng.choice([1, 2, 3, 7, 12])
        labels = self.rng.integers(4, size=rows, dtype="int32")
        labels[self.rng.integers(rows)] += 9 * is_bad
        return self.values(rows, self.inputs), labels

    def variable(self):
        return (self.weights + self.state)[self.rng.integers(4)]

    def _loss(self, x, labels):
        hidden = tf.tanh(x @ self.weights[0])
        logits = (hidden - 0.5 * tf.reduce_mean(hidden, 0)) @ self.weights[1]
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def _train(self, x, labels, is_fine):
        """A bad label comes before all its writes, and the assertion after them."""
        loss, writes = self._loss(x, labels), []
        for weight, state, gradient in zip(
            self.weights, self.state, tf.gradients(loss, self.weights)
        ):
            writes.append(weight.assign_sub(self.rate * state.assign(0.5 * state + gradient)))
        with tf.control_dependencies(writes):
            tf.debugging.Assert(is_fine, ["late"])
        return loss


def under_a_tape(net, is_bad=False):
    with tf.GradientTape() as tape:
        loss = net.loss(*net.batch(is_bad))
    net.loss(*net.batch())
    return [tf.norm(gradient) for gradient in tape.gradient(loss, net.weights)]


def from_an_iterator(net):
    batches = iter(tf.data.Dataset.from_tensors((net.values(7, net.inputs), [1] * 7)).repeat(2))
    net.fetch(batches), net.fetch(batches), net.fetch(batches)


def in_a_thread(net):
    results = []
    thread = threading.Thread(target=lambda: results.append(net.train(*net.batch(), True)))
    thread.start(), thread.join()
    return results


def nudge(net):
    variable = net.variable()
    variable.assign_add(net.values(*variable.shape) / 100)


def through_an_alias(net):
    variable = net.variable()
    tf.raw_ops.AssignVariableOp(resource=tf.identity(variable.handle), value=variable * 0.95)


def read_by_a_dataset(net):
    variable = net.variable()
    return next(iter(tf.data.Dataset.range(1).map(lambda i: tf.norm(variable[i]))))


MOVES = [
    *[lambda net: net.train(*net.batch(), True)] * 8,
    *[lambda net: net.train(*net.batch(is_bad=True), True)] * 3,
    *[lambda net: net.train(*net.batch(), False)] * 2,
    lambda net: net.loss(*net.batch()),
    lambda net: net.loss(*net.batch(is_bad=True)),
    lambda net: tf.norm(net.variable()),
    lambda net: tf.norm(net.shrink()),
    lambda net: net.rate.assign(net.rng.uniform(0.01, 0.03)) is None,
    lambda net: net.weights[0].scatter_mul(tf.IndexedSlices(0.5, [1, 5])) is None,
    lambda net: under_a_tape(net, is_bad=True),
    under_a_tape,
    from_an_iterator,
    in_a_thread,
    nudge,
    through_an_alias,
]


def sequence(seed):
    rng, results = np.random.default_rng(seed), []
    nets = [Net(rng), Net(rng)]
    for number in range(MOVES_EACH):
        place = rng.integers(2)
        if rng.random() < 0.04:
            results.append([tf.identity(each) for each in nets[place].weights])
            nets[place] = Net(rng)
            gc.collect()
        move = MOVES[rng.integers(len(MOVES))]
        move = read_by_a_dataset if number == MOVES_EACH - 10 else move
        try:
            results.append(move(nets[place]))
        except tf.errors.OpError as error:
            results.append(type(error).__name__)
    return results, [net.weights + net.state for net in nets]


for seed in range(*map(int, os.environ.get("SEQUENCES", "0:2").split(":"))):

    def named(seed=seed):
        return sequence(seed)

    named.__name__ = f"sequence_{seed}"
    globals()[named.__name__] = case(named, divided=0.3, rtol=1e-3)
    del named

if __name__ == "__main__":
    main()
