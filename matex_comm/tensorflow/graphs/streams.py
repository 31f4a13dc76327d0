"""Draws from a stream that lives in a kernel, restated so that copies of the op share the stream."""

import secrets

import tensorflow as tf

from matex_comm.tensorflow.graphs import lowering, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value

STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
}


def advance(b: Builder, counter: Value, steps: Value) -> Value:
    """Philox's 128-bit counter, some int64 `steps` later."""
    low, high = b.node("Unpack", b("Bitcast", counter, type=tf.int64), num=2).outputs
    later = b("AddV2", low, steps)
    zero = b.constant(0, tf.int64)
    wraps = b("LogicalAnd", b("Less", low, zero), b("GreaterEqual", later, zero))
    return b(
        "Bitcast", b("Pack", [later, b("AddV2", high, b.cast(wraps, tf.int64))]), type=tf.uint64
    )


def share(top: Graph, owner: str) -> None:
    """All graphs of one `owner` then go on from where the last has stopped."""

    def rewrite(b: Builder, node: Node, _: object) -> dict[Value, Value]:
        return _from_table(b, node, f"matex_stream_{owner}/{node.name}")

    lowering.apply(top, lambda node: rewrite if _can_share(node) else None)
    for node in top.nodes:
        for place, body in enumerate(node.bodies):
            share(body, f"{owner}/{node.name}/{place}")


def _can_share(node: Node) -> bool:
    return node.op in STATELESS and reading.COMPILE not in node.attrs


def _from_table(b: Builder, node: Node, name: str) -> dict[Value, Value]:
    """Draw what the op's kernel would, from a place in its stream that a table keeps.

    The kernel's Philox generator has the two seeds as its key and as the top of its counter, and
    moves on by 256 for each number drawn.
    """
    (shape, *bounds), zero = node.inputs, b.constant(0, tf.int64)
    seeds = node.attr("seed"), node.attr("seed2")
    seed, seed2 = seeds if any(seeds) else (secrets.randbits(63), secrets.randbits(63))
    places = b("MutableHashTableV2", shared_name=name, key_dtype=tf.int64, value_dtype=tf.int64)
    count = b("Prod", b.cast(shape, tf.int64), b.constant(0))
    place = b("LookupTableFindV2", places, b("ZerosLike", count), zero)
    place.node.traced = [()].__getitem__
    later = b("AddV2", place, b("Mul", count, b.constant(256, tf.int64)))
    moved = b.node("LookupTableInsertV2", places, zero, later)
    key, first = (
        b("Bitcast", b.constant(words, tf.int64), type=tf.uint64) for words in ([seed], [0, seed2])
    )
    counter = b("EnsureShape", advance(b, first, place), shape=tf.TensorShape([2]))
    counter.node.traced = [(2,)].__getitem__
    dtype = node.outputs[0].dtype
    drawn = b(STATELESS[node.op], shape, key, counter, b.constant(1), *bounds, dtype=dtype)
    drawn.node.traced, drawn.node.control = node.traced, [moved]
    return {node.outputs[0]: drawn}
