"""Random ops keep their place in a stream in their kernels, which a copy of the graph would lack.

So each copy draws through a state of ours, and one function has one stream, however it is run.
"""

import hashlib
import secrets
import weakref
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, lowering, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value

# These become stateless, and so can be divided. Rank 0 keeps their counters in a table.
STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
}
_SEEDED, _UNSEEDED = "matex_seeded_streams", "matex_unseeded_streams"  # the tables
_STREAM = "_stream"  # on any other seeded draw: the name of its stream
_TYPES = {"key_dtype": tf.int64, "value_dtype": tf.int64}


def advance(b: Builder, counter: Value, steps: Value) -> Value:
    """Philox's 128-bit counter, some int64 `steps` later."""
    low, high = b.node("Unpack", b("Bitcast", counter, type=tf.int64), num=2).outputs
    later = b("AddV2", low, steps)
    zero = b.constant(0, tf.int64)
    wraps = b("LogicalAnd", b("Less", low, zero), b("GreaterEqual", later, zero))
    return b(
        "Bitcast", b("Pack", [later, b("AddV2", high, b.cast(wraps, tf.int64))]), type=tf.uint64
    )


def share(graph: Graph, owner: str) -> None:
    """All graphs of one `owner` then go on from where the last has stopped."""

    def rewrite(b: Builder, node: Node, _: object) -> dict[Value, Value]:
        if reading.COMPILE in node.attrs:  # XLA ignores the seeds, and has new ones in each run
            node.leave_xla()
            node.set(seed=0, seed2=0)
        if node.op in STATELESS:
            return _from_table(b, node, f"{owner}/{node.name}")
        if is_seeded(node):
            node.set(**{_STREAM: f"{owner}/{node.name}"})
        return {}

    for node in graph.nodes:
        if node.op.endswith("While") and any(map(is_draw, Graph(nodes=[node]).walk())):
            node.set(parallel_iterations=1)
        for place, body in enumerate(node.bodies):
            share(body, f"{owner}/{node.name}/{place}")
    lowering.apply(graph, lambda node: rewrite if is_draw(node) else None)


def is_draw(node: Node) -> bool:
    return "seed2" in node.attrs and node.stateful and all(v.is_plain for v in node.outputs)


def is_seeded(node: Node) -> bool:
    return is_draw(node) and bool(node.attr("seed") or node.attr("seed2"))


def _from_table(b: Builder, node: Node, name: str) -> dict[Value, Value]:
    """Draw what the op's kernel would.

    Its Philox generator has the two seeds as its key and as the top of its counter, and moves on
    by 256 for each number drawn.
    """
    shape, *bounds = node.inputs
    seed, seed2, table = node.attr("seed"), node.attr("seed2"), _SEEDED
    if not is_seeded(node):
        seed, seed2, table = secrets.randbits(63), secrets.randbits(63), _UNSEEDED
    digest = hashlib.blake2b(name.encode(), digest_size=7).hexdigest()
    places = b("MutableHashTableV2", shared_name=table, **_TYPES)
    count = b("Prod", b.cast(shape, tf.int64), b.constant(0))
    row, zero = b.constant(int(digest, 16), tf.int64), b("ZerosLike", count)
    place = b("LookupTableFindV2", places, row, zero)
    place.node.traced = [()].__getitem__
    later = b("AddV2", place, b("Mul", count, b.constant(256, tf.int64)))
    moved = b.node("LookupTableInsertV2", places, row, later)
    key, first = (
        b("Bitcast", b.constant(words, tf.int64), type=tf.uint64) for words in ([seed], [0, seed2])
    )
    counter = b("EnsureShape", advance(b, first, place), shape=tf.TensorShape([2]))
    counter.node.traced = [(2,)].__getitem__
    dtype = node.outputs[0].dtype
    drawn = b(STATELESS[node.op], shape, key, counter, b.constant(1), *bounds, dtype=dtype)
    drawn.node.traced, drawn.node.control = node.traced, [moved]
    return {node.outputs[0]: drawn}


class _Kernel:
    """One draw in a session of its own, which runs it on the caller's thread."""

    def __init__(self, node: Node) -> None:
        self._graph = tf.Graph()
        self._session: Any = None
        attrs = {name: value for name, value in node.attrs.items() if not name.startswith("_")}
        with self._graph.as_default():
            inputs = [tf.compat.v1.placeholder(value.dtype) for value in node.inputs]
            self._op = self._graph.create_op(node.op, inputs, attrs=attrs)

    def __call__(self, *arrays: Any) -> list[Any]:
        if self._session is None:
            options = {"inter_op_parallelism_threads": -1, "device_count": {"GPU": 0}}
            self._session = tf.compat.v1.Session(
                "", self._graph, tf.compat.v1.ConfigProto(**options)
            )
        return self._session.run(self._op.outputs, dict(zip(self._op.inputs, arrays)))

    def start_over(self) -> None:
        self._session = None


_kernels: "weakref.WeakValueDictionary[str, _Kernel]" = weakref.WeakValueDictionary()  # by stream


def keep_kernels(top: Graph) -> list[object]:
    """On rank 0: have each other seeded draw call the one kernel that all copies share. The caller
    must hold the result for as long as the graph may run."""
    kernels: list[object] = []
    for node in [node for node in top.walk() if _STREAM in node.attrs]:
        name = node.attr(_STREAM)
        kernels.append(_kernels.get(name) or _kernels.setdefault(name, _Kernel(node)))
        node.op, node.attrs = "PyFunc", {}
        token = private.register_callback(kernels[-1])
        node.set(token=token, Tin=ir.types_of(node.inputs), Tout=ir.types_of(node.outputs))
    return kernels


def start_over(original: Any, *args: Any) -> None:
    """TensorFlow drops its kernels, as when the script sets a seed."""
    original(*args)
    for kernel in list(_kernels.values()):
        kernel.start_over()
    with tf.init_scope(), tf.device("CPU:0"):
        if tf.executing_eagerly():
            table = tf.raw_ops.MutableHashTableV2(shared_name=_SEEDED, **_TYPES)
            nothing = tf.zeros([0], tf.int64)
            tf.raw_ops.LookupTableImportV2(table_handle=table, keys=nothing, values=nothing)
