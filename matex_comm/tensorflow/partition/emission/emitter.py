"""Writes one graph's ops, each on the placements that its step asks for."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, rounding, updates
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import dims, sourcing, variables
from matex_comm.tensorflow.partition.dims import Scope, Symbol
from matex_comm.tensorflow.partition.emission import bodies, taps
from matex_comm.tensorflow.partition.emission.meetings import Lanes
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.emission.traffic import Job, Traffic
from matex_comm.tensorflow.partition.emission.waves import Waves
from matex_comm.tensorflow.partition.flow import LATER, MEASURES, flow_of
from matex_comm.tensorflow.partition.placements import WHOLE, Partial, Placement, Span, Split, Step
from matex_comm.tensorflow.partition.rules import HEAVY, Site


class _Rows(NamedTuple):
    share: Share
    lanes: Lanes
    what: str

    def scalar(self, name: str, builder: Builder) -> Value:
        return self.share.scalar(name, builder)

    def fraction(self, builder: Builder, dtype: tf.DType) -> Value:
        return self.share.fraction(builder, dtype)

    def gather(self, value: Value, builder: Builder) -> Value:
        return self.lanes.gather(self.share.one_each(), value, self.what)


def _in_float32(site: Site) -> Site:
    def wide(dtype: tf.DType) -> tf.DType:
        return tf.float32 if dtype == tf.float16 else dtype

    old = site.node
    node = Node(old.op, old.name, (), old.attrs, [wide(value.dtype) for value in old.outputs])
    node.device, half = old.device, tf.float16.as_datatype_enum
    node.set(**{name: tf.float32 for name, value in old.attrs.items() if value.type == half})
    return site._replace(node=node, inputs=[site.b.cast(x, wide(x.dtype)) for x in site.inputs])


class Emitter:
    def __init__(self, job: Job, source: Graph, outer: dict[Scope, "Emitter"]) -> None:
        self._job, self._source = job, source
        self._planner, self._analysis = job.planner, job.planner.analysis
        self._emitters = {**outer, self._analysis.scopes[source]: self}
        self._graph = Graph(template=source.template)
        self._b = Builder(self._graph)
        self._lanes = Lanes(self._b)
        self._made: dict[tuple[Value, Placement], Value] = {}
        self._ends: dict[Node, list[Node]] = {}  # what a control edge from each op now comes from
        self._shares: dict[tuple[Span, bool], Share] = {}
        self._lengths: dict[Symbol, Value] = {}
        self._local_shapes: dict[tuple[Value, Split], Value] = {}
        self._undealt: dict[Value, Value] = {}  # for each that has only its shape: our part
        self._readers = source.readers()
        self.splits: dict[int, tuple[int, Value]] = {}  # for LATER's inputs: the axis and the span

    def emit(self, outputs: list[Placement]) -> Graph:
        source, graph = self._source, self._graph
        traffic = Traffic(self._job, source, outputs, self._lanes, self._share)
        # A gradient's bucket should start during backprop, not where the script comes to use it.
        carriers = {node for node in source.nodes if self._planner.carried(node)}
        waves = Waves(source, traffic.needs, self._planner.opening(source) | carriers)
        for arg in source.args:
            value = arg.outputs[0]
            graph.args.append(bodies.argument(arg, self._planner.placements[value]))
            self._keep(arg, graph.args[-1].outputs, graph.args[-1:], traffic)
        while True:
            first = len(graph.nodes)
            for node in waves.wave():
                step, written = self._planner.steps.get(node), len(graph.nodes)
                self._keep(node, *self._write(node), traffic)
                origin = node, bool(step and step.span)
                self._job.origins.update(dict.fromkeys(graph.nodes[written:], origin))
            if not (wholes := traffic.meet(graph.nodes[first:])):
                break
            self._made.update({(value, WHOLE): whole for value, whole in wholes.items()})
            waves.happened(wholes)
        assert waves.finished, "some ops wait for each other"
        graph.outputs = [self._get(value, want) for value, want in zip(source.outputs, outputs)]
        self._count()
        graph.tidy()
        return graph

    def _keep(self, node: Node, outputs: list[Value], ends: list[Node], traffic: Traffic) -> None:
        self._ends[node] = ends
        for value, made in zip(node.outputs, outputs):
            self._made[value, self._planner.placements[value]] = made
            traffic.produced(value, made)

    def _get(self, value: Value, want: Placement | None) -> Value:
        want = want or self._planner.placements[value]
        if (value, want) not in self._made and isinstance(want, Split | Partial):
            share, whole = self._share(want.span), self._made[value, WHOLE]
            if isinstance(want, Partial):
                made = share.part(self._b, whole)
            elif value in self._undealt:
                made = self._deal(value, whole, share, want.axis)
            else:
                made = share.slice(self._b, whole, want.axis, self._analysis.shape(value))
            self._made[value, want] = made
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
        def cuts(reader: Node) -> bool:
            wants = (w for v, w in zip(reader.inputs, self._planner.wants(reader)) if v is value)
            return reader.op in MEASURES or all(isinstance(want, Split) for want in wants)

        readers = self._readers[value]
        return bool(self._analysis.shape(value)) and all(n and cuts(n) for n in readers)

    def _deal(self, value: Value, hollow: Value, share: Share, axis: int) -> Value:
        b, shape = self._b, self._analysis.shape(value)
        inputs = self._undealt[value], b("Shape", hollow), *share.window(b, hollow, axis, shape)
        [mine] = self._lanes.block(
            sourcing.DEAL, *inputs, number=len(shape), what="the data of a step"
        )
        sizes = list(value.traced_shape() or [None] * len(shape))
        is_fixed = share.is_static and isinstance(shape[axis], int)
        sizes[axis] = share.local_sizes([shape[axis]], 0)[0] if is_fixed else None
        return self._declared(mine, tuple(sizes))

    def _declared(self, value: Value, shape: ir.StaticShape) -> Value:
        """TensorFlow's optimizer knows nothing of the shapes that the core's ops give."""
        return (
            value if shape is None else self._b("EnsureShape", value, shape=tf.TensorShape(shape))
        )

    def _share(self, span: Span, opposite: bool = False) -> Share:
        home = self._emitters.get(span.home, self)
        if (span, opposite) not in home._shares:
            home._shares[span, opposite] = Share(
                span, home._b, self._length, self._job.rank, self._planner.size, opposite
            )
        return home._shares[span, opposite]

    def _length(self, symbol: Symbol) -> Value:
        """No symbol stands for an axis that is cut, so a part has the whole's length there."""
        home = self._emitters[symbol.scope]
        if symbol not in home._lengths:
            shape = home._b("Shape", home._get(symbol.value, None))
            home._lengths[symbol] = home._b.item(shape, symbol.axis)
        return home._lengths[symbol]

    def _write(self, node: Node) -> tuple[list[Value], list[Node]]:
        """The op's outputs as they lie, and the ops that end it."""
        step, rule = self._planner.steps.get(node), self._analysis.rules.get(node)
        inputs = [self._get(v, want) for v, want in zip(node.inputs, self._planner.wants(node))]
        if step and node.op in MEASURES and node.op != "Rank":
            outputs = [self._measure(node, *pair) for pair in zip(node.inputs, inputs)]
            return outputs, [value.node for value in outputs]
        if node.op == sourcing.SHARE:
            outputs, ends = self._receive(node, inputs[1:])
        elif sourcing.is_own(node) and self._job.rank:
            outputs = [sourcing.stand_in(self._b, value.dtype) for value in node.outputs]
            ends = [self._b.node("NoOp")]
        elif node in self._analysis.held:
            made = self._b.copy(node, inputs)
            outputs, ends = made.outputs, [made]
        elif step and flow_of(node):
            made = self._nested(node, step, inputs)
            outputs, ends = made.outputs, [made]
        elif step and node.inputs and node.inputs[0] in self._planner.shards:
            outputs, ends = self._access(node, inputs)
        elif step and node.op == updates.UPDATE:
            made = self._b.copy(node, inputs)
            made.set(flag=updates.ALL_ROWS if step.span else updates.SOME_ROWS)
            outputs, ends = made.outputs, [made]
        elif step and step.span and not rule:
            outputs = self._container(node, inputs)
            ends = [outputs[0].node]
        elif not step and rounding.is_a_sum(node):
            outputs = [rounding.in_one_order(self._b, node, inputs)]
            ends = [outputs[0].node]
        elif rule:
            rows = None
            if step and step.span:
                rows = _Rows(self._share(step.span), self._lanes, node.name)
                for place, axes in rule.sizes.items():
                    if step.label in axes:
                        cut = Split(list(axes).index(step.label), step.span)
                        inputs[place] = self._localize(
                            node.inputs[place], inputs[place], cut, len(axes)
                        )
            site = Site(self._b, node, inputs, rows, step and step.label)
            if step and isinstance(step.gives[0], Partial) and node.outputs[0].dtype == tf.float16:
                site = _in_float32(site)
            if convolution := self._as_taps(node, step):
                outputs = [taps.write(self._b, convolution, inputs)]
            else:
                outputs = rule.write(site) if rule.write else site.copy()
            ends = list({value.node: None for value in outputs})
        else:
            if not sourcing.is_own(node):
                rounding.keep_order_within(node)
            made = self._b.copy(node, inputs)
            outputs, ends = made.outputs, [made]
        if self._job.on_gpu and not step and node not in self._analysis.held:
            outputs = self._rank_0s(node, outputs)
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

    def _access(self, node: Node, inputs: list[Value]) -> tuple[list[Value], list[Node]]:
        """A shard is this rank's rows even while their span is off, and ops take the whole."""
        value = variables.value_of(node)
        inputs[0].node.set(**{ir.SHARD: value.dtype})
        off = self._share(self._planner.shards[node.inputs[0]].span, opposite=True)
        if node.op in variables.WRITES and not off.is_static:
            inputs[1] = off.slice(self._b, inputs[1], 0, self._analysis.shape(value))
        made = self._b.copy(node, inputs)
        self._job.sent.append(value)
        if node.op == variables.READ and not off.is_static:
            return [self._lanes.gather(off, made.outputs[0], node.name)], [made]
        return made.outputs, [made]

    def _as_taps(self, node: Node, step: Step | None) -> taps.Convolution | None:
        if not (step and step.span) or self._job.on_gpu:
            return None
        return taps.suiting(node, self._planner.costs.own_rows(step.span.total))

    def _rank_0s(self, node: Node, outputs: list[Value]) -> list[Value]:
        """A GPU's rounding of these follows its atomics, or the kernel that it has timed best."""
        if node.op not in HEAVY | rounding.UNSTEADY or not outputs[0].dtype.is_floating:
            return outputs
        everyone = self._share(Span(self._planner.size, Scope()))
        parts = [self._b("ZerosLike", value) if self._job.rank else value for value in outputs]
        self._job.sent += node.outputs
        return self._lanes.sum(everyone, parts, node.name)

    def _localize(self, source: Value, whole: Value, cut: Split, rank: int) -> Value:
        """An operand that holds the lengths of a whole tensor, for this rank's part of it."""
        share, known = self._share(cut.span), self._analysis.fact(source).value
        is_known = isinstance(known, np.ndarray) and all(isinstance(n, int) for n in known.flat)
        if share.is_static and is_known and known.ndim == 1:
            return self._b.constant(share.local_sizes(known.tolist(), cut.axis), whole.dtype)
        if (whole, cut) not in self._local_shapes:
            self._local_shapes[whole, cut] = share.local_shape(self._b, whole, cut.axis, rank)
        return self._local_shapes[whole, cut]

    def _measure(self, node: Node, source: Value, part: Value) -> Value:
        """The whole tensor's shape or size, so that arithmetic on them stays the serial run's."""
        b, dtype, cut = self._b, node.outputs[0].dtype, self._planner.placements[source]
        if not isinstance(cut, Split):
            return b("Size" if node.op == "Size" else "Shape", part, out_type=dtype)
        share, shape = self._share(cut.span), self._analysis.shape(source)
        if share.is_static and all(isinstance(dim, int) for dim in shape):
            whole = b.constant(list(shape), dtype)
        else:
            local = b("Shape", part, out_type=dtype)
            whole = share.whole_shape(b, local, cut.axis, len(shape))
            self._local_shapes[whole, cut] = local
        return b("Prod", whole, b.constant(0)) if node.op == "Size" else whole

    def _container(self, node: Node, inputs: list[Value]) -> list[Value]:
        opened = self._analysis.containers.opened_by(node)
        assert opened and opened[1].assumed and isinstance(opened[1].placement, Split)
        access, cut, rank = opened[0], opened[1].placement, len(opened[1].assumed.shape or ())
        if (place := access.sizes) is not None:
            inputs[place] = self._localize(node.inputs[place], inputs[place], cut, rank)
        made = self._b.copy(node, inputs)
        if node.op == "OptionalGetValue":
            bodies.loosen(made, [cut])
        if node.op == "TensorListElementShape":
            share = self._share(cut.span)
            return [share.whole_shape(self._b, made.outputs[0], cut.axis, rank, open=True)]
        return made.outputs

    def _nested(self, node: Node, step: Step, inputs: list[Value]) -> Node:
        emitters = [Emitter(self._job, body, self._emitters) for body in node.bodies]
        graphs = [each.emit(wanted) for each, wanted in zip(emitters, step.body_outputs)]
        for place, want in enumerate(step.wants if node.op == LATER else ()):
            if isinstance(want, Split):
                self.splits[place] = want.axis, self._share(want.span).description(self._b)
        made = bodies.rebuild(self._b, node, inputs, graphs, step.gives)
        made.control += [span.node for _, span in self.splits.values() if node.op == LATER]
        return made

    def _count(self) -> None:
        """Tell the core the multiply-adds of this run: those that were divided, and all."""
        terms: dict[tuple[Span | None, tuple[Symbol, ...]], int] = defaultdict(int)
        for node in self._source.nodes:
            rule, step = self._analysis.rules.get(node), self._planner.steps.get(node)
            if rule and rule.arithmetic and node not in self._analysis.held:
                shapes = [self._analysis.shape(value) for value in node.outputs]
                size = 0 if None in shapes else dims.resolve(rule.arithmetic(shapes))
                terms[step.span if step else None, dims.symbols_of(size)] += dims.factor_of(size)
        if not terms:
            return
        b = self._b
        divided, everything = [b.constant(0, tf.float64)], []
        for (span, symbols), factor in terms.items():
            lengths = (b.cast(self._length(symbol), tf.float64) for symbol in symbols)
            cost = functools.reduce(
                lambda x, y: b("Mul", x, y), lengths, b.constant(factor, tf.float64)
            )
            everything.append(cost)
            if span:
                divided.append(b("Mul", cost, self._share(span).scalar("on", b, tf.float64)))
        b.node(
            "MatexCount", self._lanes.token, b("Pack", [b("AddN", divided), b("AddN", everything)])
        )
