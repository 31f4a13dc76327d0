"""Moves and replicas as a program or a GPU runs them, against the core's own ops."""

import numpy as np
import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import xla
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.partition.accelerators import programs


def _moves(rank, size, length):
    """For each: the box, the shape of x, the type and the flag."""
    first, rows = 2 * rank + bool(rank), 2 + (not rank)
    halo = [size, 0, 1, 0, first, 0, 0, first - 1, 0, -1, rows + 2, -1]
    return {
        "a halo": (halo, (2, rows, length), "float32", 0),
        "a halo of bools": (halo, (2, rows, 3), "bool", 0),
        "an all-to-all": (
            [size, 0, 1, 0, first, 0, 0, 0, 0, rank, 0, -1, 2 * size + 1, 1, -1],
            (2, rows, size, 2),
            "float64",
            0,
        ),
        "a halo's gradient": (
            [size, 0, 1, 0, 4 * rank - 1, 0, 4 * rank, -1, 4],
            (2, 6),
            "float32",
            1,
        ),
        "a sum that leaves a replica out": ([size, 0, int(rank > 0), 0, 0, -1], (3,), "float32", 1),
        "a reduce-scatter": ([size, 0, 1, 0, 0, 0, rank, -1, 1], (3, size), "float16", 1),
        "a scalar's sum in a group": ([size, rank // 2, 1], (), "float32", 1),
        "a replica": ([size, 0, int(rank < 1), 0, 1, 4], (3,), "float32", 0),
        "an empty box": ([size, 0, 1, 2 * rank, 0, 3 * rank], (2,), "float32", 0),
        "a move of one part": ([1, 0, 0, 0, 2, -1, 3, 3, 4], (3, 3), "float32", 1),
    }


def _graph(values, length):
    rank, size = world.current().rank, world.current().size
    graph, names = ir.Graph(), []
    b, random = ir.Builder(graph), np.random.default_rng(rank)
    token = b.order_token()

    def given(array):
        values.append(tf.constant(array))
        graph.args.append(ir.argument(f"x{len(values)}", values[-1].dtype))
        return graph.args[-1].outputs[0]

    def add(name, op, *inputs, **attrs):
        earlier = [node for node in graph.nodes if node.op.startswith("Matex")]
        node = b.node(op, token, *inputs, what=name, **attrs)
        node.control += earlier[-1:]
        graph.outputs += node.outputs
        names.extend([name] * len(node.outputs))

    for name, (box, shape, dtype, flag) in _moves(rank, size, length).items():
        x = given(random.integers(0, 9, shape).astype(dtype))
        add(name, "MatexMove", b.constant(box, tf.int64), x, flag=flag)
    counts = rank < size - 1
    span = b.constant([rank, rank + counts, size - 1, size], tf.int64)
    x = given(np.full((2, 3), rank + 1 if counts else np.nan, "float32"))
    add("a bucket with a replica", "MatexStart", b.constant(int(counts), tf.float64), [x])
    add("a sum with a replica", "MatexSum", span, [x])
    add("a gather with a replica", "MatexGather", span, x)
    add("a bucket with a replica", "MatexWait", token, [x])
    return graph, names


def failures(rewrite, length=3):
    """The names of the collectives that `rewrite` changes on any rank."""
    outcomes = []
    for change in (id, rewrite):
        graph, names = _graph(values := [], length)
        change(graph)
        outcomes.append(writing.Registered(graph)(values))
    wrong = [name for name, *pair in zip(names, *outcomes) if not np.array_equal(*pair)]
    return sorted(set().union(*world.current().allgather(wrong, "the test")))


def in_a_program():
    assert xla.transport()
    return failures(programs.compile_whole)
