"""The part of a TF 1 graph that one `Session.run` needs, as a graph of ours and back.

Variables, feeds and all that keeps a state ahead of the heavy work stay the script's own ops, and
become our graph's arguments. The rest is copied.
"""

import itertools
import re
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, reading, streams, writing
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import rules
from matex_comm.tensorflow.sessions import unseen

_SOURCES = re.compile("Placeholder.*|Variable(V2)?|VarHandleOp")
_READS = ("ReadVariableOp", "ResourceGather")
_LARGE_BYTES = 1 << 16  # a constant beyond this is not worth a copy
_numbers = itertools.count()


class Run:
    def __init__(
        self, graph: Any, targets: list[Any], fetches: list[Any], fed: dict[str, int]
    ) -> None:
        """`fed` has the rank of each tensor that is fed, by name."""
        self._graph, self._targets, self._fetches, self._fed = graph, targets, fetches, fed
        self._roots = [*targets, *(tensor.op for tensor in fetches)]
        self._library = reading.Library(private.functions_in(graph))
        self._needed = self._ancestors(self._roots, set())
        self._leaves: dict[Node, Any] = {}  # an argument's tensor, or the op that it comes after
        self.is_heavy = any(not rules.HEAVY.isdisjoint(self._kinds(op)) for op in self._needed)

    def _sources(self, op: Any) -> list[Any]:
        return [*(t.op for t in op.inputs if t.name not in self._fed), *op.control_inputs]

    def _ancestors(self, roots: list[Any], ends: set[Any]) -> list[Any]:
        seen, waiting = set(roots), list(roots)
        while waiting:
            op = waiting.pop()
            fresh = set() if op in ends else set(self._sources(op)) - seen
            seen |= fresh
            waiting += fresh
        return sorted(seen, key=private.op_number)

    def _kinds(self, op: Any) -> set[str]:
        """The op's type, and those in the functions that it calls."""
        if op.type not in ir.BODIES and "PartitionedCall" not in op.type:
            return {op.type}
        named = (f for v in op.node_def.attr.values() for f in (v.func, *v.list.func))
        functions = filter(None, (self._library.get(function.name) for function in named))
        return reading.Library(functions).ops()

    def obstacle(self) -> str | None:
        """Why the run must stay as it is. Otherwise this chooses the ops to copy."""
        if any(op.type in ("Enter", "RefEnter") for op in self._needed):
            return (
                "a TF 1 loop; tf.compat.v1.enable_control_flow_v2() makes loops that we can divide"
            )
        nodes = {op: Node(op.type, op.name, dtypes=[]) for op in self._needed}
        for op, node in nodes.items():
            node.control = [nodes[source] for source in self._sources(op)]
        ordered = ir.in_order(list(nodes.values()))
        late = ir.conditional(ordered)
        heavy = {nodes[op] for op in self._needed if not rules.HEAVY.isdisjoint(self._kinds(op))}
        for node in ordered:
            if not heavy.isdisjoint([node, *node.control]):
                heavy.add(node)
        self._kept = {
            op for op, n in nodes.items() if n not in late and n not in heavy and _stays(op)
        }
        self._copied = [
            op for op in self._ancestors(self._roots, self._kept) if op not in self._kept
        ]
        twice = set(self._ancestors(list(self._kept), set()))
        for op in self._copied:
            draws = [kind for kind in self._kinds(op) if _draws(kind)]
            if (draws and op.type not in streams.STATELESS) or (op in twice and _changes_state(op)):
                return f"'{op.name}', whose state a copy could not share"
        return None

    def draws(self, copied: bool) -> set[str]:
        """The names of the random ops that the run needs, or of those of which we make copies."""
        return {op.name for op in (self._copied if copied else self._needed) if _draws(op.type)}

    def needs(self) -> set[str]:
        """The names of the ops that it runs."""
        return {op.name for op in self._needed}

    def may_wait(self) -> bool:
        """Whether an op that stays the script's own may wait for its Python."""
        stays = self._ancestors(list(self._kept), set())
        return any(private.is_stateful(op) and not _SOURCES.fullmatch(op.type) for op in stays)

    def read(self) -> Graph:
        graph, nodes, values = Graph(), {}, {}
        for op in self._copied:
            node = nodes[op] = Node(
                op.type, op.name, (), op.node_def.attr, [t.dtype for t in op.outputs]
            )
            node.device = op.device
            node.traced = [ir.static_shape(tensor.shape) for tensor in op.outputs].__getitem__
            values.update(
                {t.name: v for t, v in zip(op.outputs, node.outputs) if t.name not in self._fed}
            )

        def leaf(source: Any, dtype: tf.DType, shape: ir.StaticShape = None) -> Node:
            graph.args.append(ir.argument(f"input_{len(graph.args)}", dtype, shape))
            self._leaves[graph.args[-1]] = source
            return graph.args[-1]

        def value(tensor: Any) -> Value:
            if tensor.name not in values:
                shape = ir.static_shape(tensor.shape)
                if shape is None and tensor.name in self._fed:
                    shape = (None,) * self._fed[tensor.name]
                values[tensor.name] = leaf(tensor, tensor.dtype, shape).outputs[0]
            return values[tensor.name]

        def earlier(op: Any) -> Node:
            return nodes[op] if op in nodes else leaf(op, tf.resource)

        for op in self._copied:
            nodes[op].inputs = list(map(value, op.inputs))
            nodes[op].control = list(map(earlier, op.control_inputs))
        end = Node("NoOp", "end")
        end.control, end.stateful = list(map(earlier, self._targets)), True
        ordered = ir.in_order([*nodes.values(), end])
        graph.outputs = reading.append(
            graph, ordered, list(map(value, self._fetches)), self._library
        )
        streams.share(graph, "session")
        graph.tidy()
        return graph

    def add(self, divided: Graph) -> tuple[list[Any], list[Any]]:
        """Put the divided graph beside the script's. Returns its fetches and its targets."""
        leaves, prefix = list(self._leaves.values()), f"{unseen.PREFIX}{next(_numbers)}/"
        names = writing.unique_names(divided.args + divided.nodes, prefix)
        proto, functions = (
            tf.compat.v1.GraphDef(versions=self._graph.graph_def_versions),
            list[Any](),
        )

        def reference(value: Value) -> str:
            return f"{names[value.node]}:{value.index}"

        for node in divided.nodes:
            writing.write_node(proto.node.add(), node, names, reference, functions)
        proto.library.function.extend(functions)
        inputs = {names[arg]: source for arg, source in zip(divided.args, leaves)}
        sure = set(divided.nodes) - ir.conditional(divided.nodes)
        ends = [names[n] for n in divided.nodes if n.stateful and (n in sure or n.op == "NoOp")]
        fetched = [(names[value.node], value.index) for value in divided.outputs]
        wanted = [name for name, _ in fetched if name not in inputs] + ends
        unseen.note(self._graph, leaves)
        added = private.import_unseen(self._graph, proto, inputs, wanted)
        fetches = [inputs[n] if n in inputs else added[n].output(index) for n, index in fetched]
        return fetches, [added[name] for name in ends]


def _stays(op: Any) -> bool:
    if op.type == "Const":
        return (op.outputs[0].shape.num_elements() or 0) * op.outputs[0].dtype.size > _LARGE_BYTES
    return bool(_SOURCES.fullmatch(op.type)) or (private.is_stateful(op) and op.type not in _READS)


def _changes_state(op: Any) -> bool:
    writes = any(arg.is_ref for arg in op.op_def.input_arg) and not op.type.startswith("Ref")
    return writes or (private.is_stateful(op) and op.type not in _READS)


def _draws(kind: str) -> bool:
    """Such an op keeps its place in a stream of numbers in its kernel, which a copy would lack."""
    definition = private.op_definition(kind)
    return bool(definition) and any(attr.name == "seed2" for attr in definition.attr)
