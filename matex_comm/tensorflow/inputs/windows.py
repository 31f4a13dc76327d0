"""Sends each rank only the rows of a batch that its graph reads.

Keras passes the graph tensors that have the batch's shapes, and values only on their owner. Where a
rank's graph reads a tensor through slices alone, the slices become arguments, and the owner sends
those windows. Any other tensor it sends whole.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import connection, world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow.calls import shards
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.inputs import exchange
from matex_comm.tensorflow.partition.agreement import AGREE
from matex_comm.tensorflow.partition.planner import MEASURES

Tensor = Any
_SLICE = "matex/Slice"  # the name of one that the partitioner has added


@dataclass
class _Batch:
    """The batch that is on its way from an iterator to a graph."""

    tensors: dict[int, Tensor] = field(default_factory=dict)  # by id, as are the arrays
    arrays: dict[int, np.ndarray] = field(default_factory=dict)
    owner: int | None = None  # None if every rank has the values


_batch = _Batch()


@contextlib.contextmanager
def step() -> Iterator[None]:
    global _batch
    try:
        yield
        if _batch.tensors:
            raise MatexError(
                "Keras did not pass a batch straight to its step, so the step may have read rows "
                "that this rank lacks. This is a bug of ours. Meanwhile, set MATEX_ENABLE=0."
            )
    finally:
        _batch = _Batch()


def expect(tensors: list[Tensor], deferred: tuple[int, list[Any]] | None) -> None:
    global _batch
    numeric = {id(t): t for t in tensors if t.dtype != tf.string and t.shape.rank}
    _batch = _Batch(numeric)
    if deferred:
        _batch.owner, _batch.arrays = deferred[0], dict(zip(map(id, tensors), deferred[1]))


def places_in(args: Sequence[Tensor]) -> tuple[int, ...]:
    """Where the batch is among the arguments of a call."""
    if not _batch.tensors:
        return ()
    return tuple(place for place, arg in enumerate(args) if id(arg) in _batch.tensors)


def completed(args: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    """The arguments, with all the rows of those at `places`."""
    args = list(args)
    for place in places:
        key = id(args[place])
        del _batch.tensors[key]
        if _batch.owner is not None:
            exchange.broadcast(_batch.arrays[key], _batch.owner)
            if _batch.owner != world.current().rank:
                args[place] = tf.convert_to_tensor(_batch.arrays[key])
    return args


class Function:
    """A rank's graph, which fetches what it reads of the batch at `places`."""

    def __init__(self, graph: Graph, places: tuple[int, ...]) -> None:
        values = {graph.args[place].outputs[0]: place for place in places}
        _trust(graph, values)
        slices = _slices(graph, values)
        bounds = _bounds(graph, slices)
        if not bounds or not set(bounds.args) <= {value.node for value in values}:
            slices = []
        self._sources = [values[node.inputs[0]] for node in slices]
        self._whole = [place for place in places if place not in self._sources]
        if bounds and slices:
            self._measured = [graph.args.index(arg) for arg in bounds.args]
            self._bounds = writing.Registered(bounds)
        for node in slices:
            whole = node.inputs[0]
            graph.args.append(ir.argument("matex_window", whole.dtype))
            if (shape := whole.traced_shape()) is not None:
                graph.args[-1].set(_output_shapes=[tf.TensorShape([None] * len(shape))])
            node.op, node.inputs = "Identity", [*graph.args[-1].outputs]
            node.attrs = {"T": node.attrs["T"]}
        graph.tidy()
        self._graph = shards.registered(graph)

    def __call__(self, args: list[Tensor]) -> list[Tensor]:
        args = completed(args, self._whole)
        if not self._sources:
            return self._graph(args)
        bounds = [t.numpy().tolist() for t in self._bounds([args[i] for i in self._measured])]
        mine = [
            tuple(slice(at, None if n < 0 else at + n) for at, n in zip(begin, size))
            for begin, size in zip(bounds[::2], bounds[1::2])
        ]
        wholes = [args[place] for place in self._sources]
        for tensor in wholes:
            _batch.tensors.pop(id(tensor), None)
        if _batch.owner is None:
            return self._graph(args + [whole[window] for whole, window in zip(wholes, mine)])
        parts = _scatter([_batch.arrays[id(tensor)] for tensor in wholes], mine, _batch.owner)
        return self._graph(args + [tf.convert_to_tensor(part) for part in parts])


def _trust(graph: Graph, values: dict[Value, int]) -> None:
    """What has one source needs no comparing."""
    b = Builder(graph)
    for node in [node for node in graph.nodes if node.op == AGREE]:
        pairs = zip(node.outputs, node.inputs[2:])
        graph.substitute({output: value for output, value in pairs if value in values})
        node.inputs = [b.constant(0, v.dtype) if v in values else v for v in node.inputs]
    graph.tidy()


def _slices(graph: Graph, values: dict[Value, int]) -> list[Node]:
    """The slices of those values whose elements nothing else reads."""
    readers, found = graph.readers(), []
    for value in values:
        reads = [node for node in readers[value] if not (node and node.op in MEASURES)]
        cuts = [node for node in reads if node and node.name == _SLICE and node.inputs[0] is value]
        found += cuts if len(cuts) == len(reads) else []
    return found


def _bounds(graph: Graph, slices: list[Node]) -> Graph | None:
    """The graph of where each slice begins and how large it is, if that can run on its own."""
    outputs = [value for node in slices for value in node.inputs[1:]]
    needed = ir.ancestors(value.node for value in outputs)
    args, nodes = ([node for node in some if node in needed] for some in (graph.args, graph.nodes))
    if any(node.stateful or node.bodies or node in slices for node in nodes):
        return None
    return Graph(args, nodes, outputs)


def _scatter(arrays: list[np.ndarray], mine: list[Any], owner: int) -> list[np.ndarray]:
    ranks, link = world.current(), _link()
    # Every rank is here once this returns, so the transfers cannot be left waiting.
    windows = ranks.allgather(mine, "the rows of a batch")
    parts = [array[window] for array, window in zip(arrays, mine)]
    if ranks.rank == owner:
        requests = [
            link.Isend(exchange.bytes_of(np.ascontiguousarray(array[window])), rank)
            for rank, theirs in enumerate(windows)
            for array, window in zip(arrays, theirs)
            if rank != owner
        ]
    else:
        parts = [exchange.empty(part.shape, part.dtype) for part in parts]
        requests = [link.Irecv(exchange.bytes_of(part), owner) for part in parts]
    connection.load_mpi().Request.Waitall(requests)
    return parts


@functools.cache
def _link() -> Any:
    world.current().numbers(0, "the rows of a batch")
    return connection.load_mpi().COMM_WORLD.Dup()
