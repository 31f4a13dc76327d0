"""Writes one graph's ops, each on the layouts that its steps ask for."""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, numbers, rounding, updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import dims, sourcing
from matex_comm.tensorflow.partition.dims import Scope, Symbol
from matex_comm.tensorflow.partition.emission import bodies
from matex_comm.tensorflow.partition.emission.collectives import Lanes
from matex_comm.tensorflow.partition.emission.redistribution import Redistributor
from matex_comm.tensorflow.partition.emission.rows import Rows
from matex_comm.tensorflow.partition.emission.spans import Spans
from matex_comm.tensorflow.partition.emission.traffic import Job, Traffic
from matex_comm.tensorflow.partition.emission.waves import Waves
from matex_comm.tensorflow.partition.flow import LATER, MEASURES, flow_of
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Layout,
    Partial,
    Span,
    Split,
    splits_of,
)
from matex_comm.tensorflow.partition.planning import variables
from matex_comm.tensorflow.partition.rules import HEAVY, Rule, Site


def _in_float32(site: Site) -> Site:
    def wide(dtype: tf.DType) -> tf.DType:
        return tf.float32 if dtype == tf.float16 else dtype

    old = site.node
    node = Node(old.op, old.name, (), old.attrs, [wide(value.dtype) for value in old.outputs])
    node.device, half = old.device, tf.float16.as_datatype_enum
    node.set(**{name: tf.float32 for name, value in old.attrs.items() if value.type == half})
    return site._replace(node=node, inputs=[site.b.cast(x, wide(x.dtype)) for x in site.inputs])


def _key(whole: Value, layout: Layout) -> tuple[Any, ...]:
    """For the lengths of a rank's part."""
    return whole, *((k, split.axis, split.span) for k, split in splits_of(layout))


class Emitter:
    def __init__(self, job: Job, source: Graph, outer: Spans | None = None) -> None:
        self._job, self._source, self._division = job, source, job.division
        self._analysis, self._whole = job.division.analysis, job.division.whole
        self._graph = Graph(template=source.template)
        self._b = Builder(self._graph)
        self._lanes = Lanes(self._b)
        scope, mesh = self._analysis.scopes[source], job.division.mesh
        self._spans = Spans(scope, self._b, mesh, lambda value: self._get(value, None), outer)
        self._mover = Redistributor(self._lanes, mesh, self._spans.share, self._spans.measure)
        self._made: dict[tuple[Value, Layout], Value] = {}
        self._arrived: dict[Value, Layout] = {}
        self._ends: dict[Node, list[Node]] = {}  # what a control edge from each op now comes from
        self._memo: dict[Any, Value] = {}
        self._undealt: dict[Value, Value] = {}  # for each that has only its shape: our part

    def emit(self, outputs: list[Layout]) -> Graph:
        source, graph, division = self._source, self._graph, self._division
        traffic = Traffic(self._job, source, outputs, self._mover)
        # A gradient's bucket should start during backprop, not where the script comes to use it.
        carriers = {node for node in source.nodes if division.carried(node)}
        waves = Waves(source, traffic.needs, division.opening(source) | carriers)
        for arg in source.args:
            graph.args.append(bodies.argument(arg, division.layout(arg.outputs[0])))
            self._keep(arg, graph.args[-1].outputs, graph.args[-1:], traffic)
        while True:
            first = len(graph.nodes)
            for node in waves.wave():
                written = len(graph.nodes)
                self._keep(node, *self._write(node), traffic)
                origin = node, bool(division.cuts(node))
                self._job.origins.update(dict.fromkeys(graph.nodes[written:], origin))
            if not (arrived := traffic.meet(graph.nodes[first:])):
                break
            for value, made in arrived.items():
                self._arrived[value] = traffic.arrivals[value]
                self._made[value, traffic.arrivals[value]] = made
            waves.happened(arrived)
        assert waves.finished, "some ops wait for each other"
        graph.outputs = [self._get(value, want) for value, want in zip(source.outputs, outputs)]
        self._count()
        graph.tidy()
        return graph

    def _keep(self, node: Node, outputs: list[Value], ends: list[Node], traffic: Traffic) -> None:
        self._ends[node] = ends
        for value, made in zip(node.outputs, outputs):
            self._made[value, self._division.layout(value)] = made
            traffic.produced(value, made)

    def _get(self, value: Value, want: Layout | None) -> Value:
        have = self._division.layout(value)
        want, have = want or have, self._arrived.get(value, have)
        if (value, want) not in self._made:
            part, shape = self._made[value, have], self._analysis.shape(value)
            if value in self._undealt:
                made = self._deal(value, part, want)
            else:
                made = self._mover.change(part, shape, have, want, str(value))
                self._job.sent += [value] * (have != self._whole)
            self._made[value, want] = self._b.cast(made, value.dtype.base_dtype)
        return self._made[value, want]

    def _receive(self, node: Node, parts: list[Value]) -> tuple[list[Value], list[Node]]:
        """Of a tensor that the ranks only measure and cut, none is sent more than its rows."""
        given = dict(zip(node.outputs, parts))
        cut = {value: part for value, part in given.items() if self._is_only_cut(value)}
        self._undealt |= cut
        given, attrs = cut | given, {"number": len(cut), "what": node.attr("what")}
        made = self._b.node(node.op, self._lanes.token, list(given.values()), **attrs)
        wholes = dict(zip(given, made.outputs))
        return [self._declared(wholes[v], v.traced_shape()) for v in node.outputs], [made]

    def _is_only_cut(self, value: Value) -> bool:
        def is_box(layout: Layout | None) -> bool:
            cut = [each for each in layout or () if each is not WHOLE]
            return bool(cut) and all(isinstance(each, Split) and each.outer == 1 for each in cut)

        def cuts(reader: Node) -> bool:
            wants = (w for v, w in zip(reader.inputs, self._division.wants(reader)) if v is value)
            return reader.op in MEASURES or all(map(is_box, wants))

        readers = self._analysis.readers[self._source][value]
        return bool(self._analysis.shape(value)) and all(n and cuts(n) for n in readers)

    def _deal(self, value: Value, hollow: Value, want: Layout) -> Value:
        shape, whole = self._analysis.shape(value), self._b("Shape", hollow)
        inputs = self._undealt[value], whole, *self._mover.window(whole, len(shape), want)
        [mine] = self._lanes.block(
            sourcing.DEAL, *inputs, number=len(shape), what="the data of a step"
        )
        sizes = list(value.traced_shape() or [None] * len(shape))
        for k, split in splits_of(want):
            sizes[split.axis] = self._spans.share(k, split.span).local_length(shape[split.axis])
        return self._declared(mine, tuple(sizes))

    def _declared(self, value: Value, shape: ir.StaticShape) -> Value:
        """TensorFlow's optimizer knows nothing of the shapes that the core's ops give."""
        return (
            value if shape is None else self._b("EnsureShape", value, shape=tf.TensorShape(shape))
        )

    def _write(self, node: Node) -> tuple[list[Value], list[Node]]:
        """The op's outputs as they lie, and the ops that end it."""
        steps, rule = self._division.steps.get(node), self._analysis.rules.get(node)
        inputs = [self._get(v, want) for v, want in zip(node.inputs, self._division.wants(node))]
        if steps and node.op in MEASURES and node.op != "Rank":
            outputs = [self._measure(node, *pair) for pair in zip(node.inputs, inputs)]
            return outputs, [value.node for value in outputs]
        is_unsteady = self._job.on_gpu and not steps and node not in self._analysis.held
        if is_unsteady and self._fills_a_table(node):
            terms = rounding.at_first_mentions(self._b, *inputs)
            [inputs[0]], is_unsteady = self._rank_0s(node, [terms], node.inputs[:1]), False
        if node.op == sourcing.SHARE:
            outputs, ends = self._receive(node, inputs[1:])
        elif sourcing.is_own(node) and self._job.rank:
            outputs = [sourcing.stand_in(self._b, value.dtype) for value in node.outputs]
            ends = [self._b.node("NoOp")]
        elif node in self._analysis.held:
            made = self._b.copy(node, inputs)
            outputs, ends = made.outputs, [made]
        elif steps and flow_of(node):
            made = self._nested(node, inputs)
            outputs, ends = made.outputs, [made]
        elif steps and node.inputs and node.inputs[0] in self._division.weights.shards:
            outputs, ends = self._access(node, inputs)
        elif steps and node.op == updates.UPDATE:
            made = self._b.copy(node, inputs)
            made.set(flag=updates.ALL_ROWS if self._division.cuts(node) else updates.SOME_ROWS)
            outputs, ends = made.outputs, [made]
        elif self._division.cuts(node) and not rule:
            outputs = self._container(node, inputs)
            ends = [outputs[0].node]
        elif not (steps and all(steps)) and rounding.is_a_sum(node):
            outputs = [rounding.in_one_order(self._b, node, inputs)]
            ends = [outputs[0].node]
        elif rule:
            outputs = self._by_rule(node, rule, inputs)
            ends = list({value.node: None for value in outputs})
        else:
            if not sourcing.is_own(node):
                rounding.keep_order_within(node)
            made = self._b.copy(node, inputs)
            outputs, ends = made.outputs, [made]
        if is_unsteady:
            outputs = self._rank_0s(node, outputs, node.outputs)
        control = [end for source in node.control for end in self._ends[source]]
        if node.op in HEAVY and node not in self._analysis.held:
            control += self._lanes.starts  # or TensorFlow may leave every start till the end
        for end in ends:
            end.control += control
        if (
            node.op != LATER
            and bodies.communicates(ends[0])
            and not (rule or sourcing.is_own(node))
        ):
            self._lanes.join(ends[0])
        return outputs, ends

    def _by_rule(self, node: Node, rule: Rule, inputs: list[Value]) -> list[Value]:
        cuts, rows = self._division.cuts(node), []
        for place in {place for _, step in cuts for place in step.sizes}:
            layout = [*self._whole]
            for k, step in cuts:
                if step.span and place in step.sizes:
                    layout[k] = Split(step.sizes[place], step.span)
            rank = len(rule.sizes[place])
            inputs[place] = self._localize(node.inputs[place], inputs[place], tuple(layout), rank)
        for k, step in cuts:
            assert step.span
            rows.append(Rows(step.label, k, step.span, self._mover, node.name))
        site = Site(self._b, node, inputs, list(rows), self._memo)
        is_partial = any(isinstance(step.gives[0], Partial) for _, step in cuts)
        if is_partial and node.outputs[0].dtype == tf.float16:
            site = _in_float32(site)
        blocking = self._lanes.blocking
        outputs = rule.write(site) if rule.write else site.copy()
        self._job.sent += node.outputs[:1] * (self._lanes.blocking is not blocking)
        return outputs

    def _access(self, node: Node, inputs: list[Value]) -> tuple[list[Value], list[Node]]:
        """A shard is this rank's rows even while their span is off, and ops take the whole."""
        value, cut = variables.value_of(node), self._division.weights.shards[node.inputs[0]]
        inputs[0].node.set(**{ir.SHARD: value.dtype, ir.SHARD_AXIS: cut.axis})
        inverted = functools.partial(self._spans.share, inverted=True)
        off = Redistributor(self._lanes, self._division.mesh, inverted, self._spans.measure)
        shape, may_be_off = self._analysis.shape(value), not inverted(0, cut.span).is_static
        if node.op in variables.WRITES and may_be_off:
            inputs[1] = off.change(inputs[1], shape, self._whole, (cut,), node.name)
        made = self._b.copy(node, inputs)
        self._job.sent.append(value)
        if node.op == variables.READ and may_be_off:
            return [off.change(made.outputs[0], shape, (cut,), self._whole, node.name)], [made]
        return made.outputs, [made]

    def _fills_a_table(self, node: Node) -> bool:
        """As for an embedding's gradient, whose terms are far less to send than their sums."""
        is_a_sum = node.op == "UnsortedSegmentSum" and node.outputs[0].dtype.is_floating
        size = self._division.sizes.of
        return is_a_sum and size(node.outputs[0]) > size(node.inputs[0])

    def _rank_0s(self, node: Node, outputs: list[Value], like: list[Value]) -> list[Value]:
        """A GPU's rounding of these follows its atomics, or the kernel that it has timed best."""
        if node.op not in HEAVY | rounding.UNSTEADY or not outputs[0].dtype.is_floating:
            return outputs
        everyone = tuple(Partial(Span(axis.size, Scope())) for axis in self._division.mesh)
        parts = [self._b("ZerosLike", value) if self._job.rank else value for value in outputs]
        self._job.sent += like
        return self._lanes.sum(self._mover.summation(everyone), parts, node.name)

    def _localize(self, source: Value, whole: Value, layout: Layout, rank: int) -> Value:
        """An operand that holds the lengths of a whole tensor, for this rank's part of it."""
        known = self._analysis.fact(source).value
        is_vector = isinstance(known, np.ndarray) and known.ndim == 1
        if is_vector and (sizes := self._mover.local_sizes(tuple(known), layout)):
            return self._b.constant(list(sizes), whole.dtype)
        key = _key(whole, layout)
        if key not in self._memo:
            for k, split in splits_of(layout):
                whole = self._spans.share(k, split.span).local_shape(
                    self._b, whole, split.axis, rank
                )
            self._memo[key] = whole
        return self._memo[key]

    def _whole_shape(self, local: Value, layout: Layout, rank: int, open: bool = False) -> Value:
        for k, split in splits_of(layout):
            share = self._spans.share(k, split.span)
            local = share.whole_shape(self._b, local, split.axis, rank, open)
        return local

    def _measure(self, node: Node, source: Value, part: Value) -> Value:
        """The whole tensor's shape or size, so that arithmetic on them stays the serial run's."""
        b, dtype, layout = self._b, node.outputs[0].dtype, self._division.layout(source)
        if not splits_of(layout):
            return b("Size" if node.op == "Size" else "Shape", part, out_type=dtype)
        shape = self._analysis.shape(source)
        if self._mover.local_sizes(shape, layout) is not None:
            whole = b.constant(list(shape), dtype)
        else:
            local = b("Shape", part, out_type=dtype)
            whole = self._whole_shape(local, layout, len(shape))
            self._memo[_key(whole, layout)] = local
        return b("Prod", whole, b.constant(0)) if node.op == "Size" else whole

    def _container(self, node: Node, inputs: list[Value]) -> list[Value]:
        opened = self._analysis.containers.opened_by(node)
        assert opened and opened[1].assumed
        (access, contents), rank = opened, len(opened[1].assumed.shape or ())
        layout = tuple(each.nesting.items.get(contents, WHOLE) for each in self._division.planners)
        if (place := access.sizes) is not None:
            inputs[place] = self._localize(node.inputs[place], inputs[place], layout, rank)
        made = self._b.copy(node, inputs)
        if node.op == "OptionalGetValue":
            bodies.loosen(made, [layout])
        if node.op == "TensorListElementShape":
            return [self._whole_shape(made.outputs[0], layout, rank, open=True)]
        return made.outputs

    def _nested(self, node: Node, inputs: list[Value]) -> Node:
        wanted = zip(node.bodies, self._division.body_outputs(node))
        graphs = [Emitter(self._job, body, self._spans).emit(each) for body, each in wanted]
        if node.op == LATER:
            graphs.append(self._gatherer(node, inputs))
        gives = list(map(self._division.layout, node.outputs))
        return bodies.rebuild(self._b, node, inputs, graphs, gives)

    def _gatherer(self, node: Node, inputs: list[Value]) -> Graph:
        """From what a pair keeps for its backward function to the same, whole."""
        graph = Graph([ir.argument(f"kept_{i}", value.dtype) for i, value in enumerate(inputs)])
        spans = self._spans
        mover = Redistributor(
            Lanes(Builder(graph)), self._division.mesh, spans.share, spans.measure
        )
        for arg, value, have in zip(graph.args, node.inputs, self._division.wants(node)):
            given = arg.outputs[0], self._analysis.shape(value), have or self._whole
            graph.outputs.append(mover.change(*given, self._whole, "an activation"))
        return graph

    def _count(self) -> None:
        """Tell the core the multiply-adds of this run: those that were divided, and all. Work that
        only some of the ranks divide counts in part."""
        terms: dict[tuple[tuple[Any, ...], tuple[Symbol, ...]], int] = defaultdict(int)
        for node in self._source.nodes:
            rule = self._analysis.rules.get(node)
            if rule and rule.arithmetic and node not in self._analysis.held:
                shapes = [self._analysis.shape(value) for value in node.outputs]
                size = 0 if None in shapes else dims.resolve(rule.arithmetic(shapes))
                spans: Any = tuple((k, step.span) for k, step in self._division.cuts(node))
                terms[spans, dims.symbols_of(size)] += dims.factor_of(size)
        if not terms:
            return
        b, ranks = self._b, math.prod(axis.size for axis in self._division.mesh)
        divided, everything = [b.constant(0, tf.float64)], []
        for (spans, symbols), factor in terms.items():
            cost = b.constant(factor, tf.float64)
            parts: numbers.Number = 1
            for symbol in symbols:
                cost = b("Mul", cost, b.cast(self._spans.length(symbol), tf.float64))
            for each in spans:
                parts = numbers.compute(b, "Mul", parts, self._spans.share(*each).numbers["parts"])
            others = numbers.tensor(b, numbers.compute(b, "Sub", parts, 1), tf.float64)
            everything.append(cost)
            divided.append(b("DivNoNan", b("Mul", cost, others), b.constant(ranks - 1, tf.float64)))
        b.node(
            "MatexCount", self._lanes.token, b("Pack", [b("AddN", divided), b("AddN", everything)])
        )
