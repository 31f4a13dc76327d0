"""Runs a pipeline's order on descriptions of its rows, for a feed to compute them.

source ─► draws ─► a ticket for each row ─► shuffle, repeat, batch and the like ─► feed
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow.inputs import chains, feeds, lineage, returning
from matex_comm.tensorflow.inputs.chains import Chain, Reader
from matex_comm.tensorflow.inputs.crews import Crew
from matex_comm.tensorflow.inputs.decoding import Rows
from matex_comm.tensorflow.inputs.definitions import Function, Graph, Node, producer
from matex_comm.tensorflow.inputs.feeds import Pull
from matex_comm.tensorflow.inputs.lineage import Stage, Variant
from matex_comm.tensorflow.inputs.splits import Part, Split

_ORDERS = (
    "shuffle",
    "repeat",
    "take",
    "skip",
    "shard",
    "options",
    "assert_cardinality",
    "prefetch",
)
_BATCHES = ("batch", "parallel_batch")
# These give the same bits for a row by itself as in a batch, if their other inputs are scalars.
_BY_ELEMENT = {"Identity", "Cast", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "Const"}
_TYPES = [tf.int64]
_LONGEST_STAY = 40  # in buffers. A row is still in a shuffle after that with a chance of 4e-18.


@dataclass
class _Desk:
    """Gives out the tickets, within a fetch."""

    entered: Rows = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def issue(self, *row: Any) -> np.int64:
        self.entered[ticket := next(self.numbers)] = row
        return np.int64(ticket)


def opener(dataset: Any) -> feeds.Opener | None:
    """If the dataset's batches can stay on the ranks."""
    variant = tf.data.experimental.to_variant(dataset)
    reader, options = Reader.of(variant, is_saved=False, stops_at_errors=True), dataset.options()
    orders: list[Stage] = []
    later: list[Stage] = []  # maps of whole batches that can be applied to each row instead
    while stage := lineage.stage_of(variant):
        is_batched = not any(order.kind in _BATCHES for order in orders)
        if stage.kind in _ORDERS or (is_batched and stage.kind in _BATCHES):
            orders.insert(0, stage)
        elif is_batched and stage.kind in chains.MAPS and _is_by_element(stage):
            later.insert(0, stage)
        else:
            break
        variant, reader = stage.source, reader.through(stage)
    if not stage or is_batched or not (chain := chains.ending_at(stage, reader)):
        return None
    chain = Chain.of(chain.maps + later, chain.split.has_head, len(later))
    split = chain.split
    if split.nodes(Part.TAIL) or not (crew := chain.crew(returns=False)):
        return None
    source = returning.divided(chain.source, chain.maps[0].input_types, reader, options)
    desk, function = chain.once("desk", lambda: _issuer(split))
    tickets = _in_order(lineage.make_map(source, function, _TYPES, [[]]), orders)
    if not all(seeds.can_be_set for seeds in repeated_seeds(tickets)):
        return None
    types = [dtype.as_numpy_dtype for dtype in split.graph.types(split.outputs)]
    return lambda: _Pass(desk, tickets, _prefetched(orders, options)).batches(crew, types)


def _is_by_element(stage: Stage) -> bool:
    split = Chain.of([stage], has_head=False).split
    nodes = split.graph.nodes
    constants = {node.name for node in split.nodes(Part.CONSTANT)}

    def is_fine(node: Node) -> bool:
        varying = [ref for ref in node.input if producer(ref) not in constants]
        fixed = (nodes[producer(ref)] for ref in node.input if ref not in varying)
        if any(each.op == "Const" and each.attr["value"].tensor.tensor_shape.dim for each in fixed):
            return False
        if node.op == "OneHot":
            return node.attr["axis"].i == -1 and varying == node.input[:1]
        return node.op in _BY_ELEMENT and len(varying) <= 1

    gives_rows = constants.isdisjoint(map(producer, split.outputs))
    return gives_rows and not split.captures and all(map(is_fine, nodes.values()))


def _issuer(split: Split) -> tuple[_Desk, Function]:
    graph, desk = Graph(), _Desk()
    row = [graph.argument(dtype) for dtype in split.graph.types(split.row)]
    sent = graph.call(split.head(split.sent), row)
    return desk, graph.function(row, graph.call_python("PyFunc", desk.issue, sent, _TYPES))


def _in_order(variant: Variant, orders: list[Stage]) -> Variant:
    shapes = [tf.TensorShape([])]
    # TensorFlow would fuse the map with a batch, into a stage that runs ahead of the fetches.
    variant = lineage.make("take_dataset", variant, _TYPES, shapes, count=2**62)
    for stage in orders:
        shapes = [tf.TensorShape([None])] if stage.kind in _BATCHES else shapes
        if stage.kind == "parallel_batch":  # nothing may run ahead of a fetch
            sizes = {name: stage.arguments[name] for name in ("batch_size", "drop_remainder")}
            variant = lineage.make("batch_dataset_v2", variant, _TYPES, shapes, **sizes)
        elif stage.kind != "prefetch":
            variant = stage.again([variant], output_types=_TYPES, output_shapes=shapes)
    return variant


def _prefetched(orders: list[Stage], options: Any) -> int:
    """How many batches the serial iterator reads ahead."""
    batches = itertools.takewhile(lambda stage: stage.kind not in _BATCHES, reversed(orders))
    sizes = [max(int(s.arguments["buffer_size"]), 1) for s in batches if s.kind == "prefetch"]
    return sum(sizes) or int(options.autotune.enabled is not False)


def repeated_seeds(variant: Variant) -> list[lineage.Seeds]:
    """Those of the shuffles, if an iterator may make several passes over them."""
    stages = [stage for stage in lineage.stages(variant) if stage]
    repeats = any(stage.kind == "repeat" for stage in stages)
    return [stage.seeds for stage in stages if stage.seeds and repeats]


class _Pass:
    """Under a `repeat`, looking ahead takes seeds from the shuffles that the serial iterator would
    leave for the next one. They are given back at the end."""

    def __init__(self, desk: _Desk, tickets: Variant, prefetched: int) -> None:
        self._desk, self._prefetched = desk, prefetched
        options = tf.data.Options()  # the rewrites that may bear on the order stay on
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        self._iterator = lineage.iterator(tickets, _TYPES, options)
        self._seeds = repeated_seeds(tickets)
        self._states = [(0, self._state())]  # each since so many pulls

    def _state(self) -> list[bytes]:
        return [seeds.get() for seeds in self._seeds]

    def batches(self, crew: Crew, types: list[Any]) -> Iterator[list[Any]]:
        given, feed = 0, feeds.Feed(crew, self._pulls(), types, stays=True)
        try:
            with contextlib.closing(feed.batches()) as batches:
                for given, batch in enumerate(batches, 1):  # noqa: B007
                    yield batch
        finally:
            if self._state() == self._states[-1][1]:  # or another iterator has used them since
                due = [state for pulls, state in self._states if pulls <= given + self._prefetched]
                for seeds, state in zip(self._seeds, due[-1]):
                    seeds.set(state)

    def _pulls(self) -> Iterator[Pull]:
        waiting, buffered = collections.OrderedDict[int, Any](), 0
        for count in itertools.count(1):
            tickets, error = [], None
            with self._desk.lock:
                entered = self._desk.entered = {}
                try:
                    tickets = [
                        t for each in next(self._iterator, ()) for t in each.numpy().tolist()
                    ]
                except tf.errors.OpError as caught:
                    error = caught
            if (state := self._state()) != self._states[-1][1]:
                self._states.append((count, state))
            waiting |= entered
            yield Pull(entered, {ticket: waiting.pop(ticket) for ticket in tickets}, error)
            if not tickets:
                return
            buffered = max(buffered, len(entered))
            while len(waiting) > _LONGEST_STAY * buffered:  # a stage such as `shard` drops rows
                waiting.popitem(last=False)
