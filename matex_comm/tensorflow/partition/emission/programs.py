"""Makes a divided graph fit to be one XLA program, with the core's ops as custom calls in it.

XLA drops control edges, so one value runs through all the calls, and through the loops and
branches that hold any. That same value adds up the multiply-adds, for the core to count after.
"""

import struct

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.emission import preludes
from matex_comm.tensorflow.partition.planner import Planner

TARGET = "matex_collective"
_COUNT = "MatexCount"
_TALLY = "tensor<2xf64>"
_MODULE_VERSION = 9  # of XlaCallModule: the first in which a module takes no token of XLA's own
_PREFIXES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "ui"}
_TYPES = {
    **{f"{name}{n}": f"{short}{n}" for name, short in _PREFIXES.items() for n in (8, 16, 32, 64)},
    **{"bool": "i1", "complex64": "complex<f32>", "complex128": "complex<f64>"},
}


def has_fixed_sizes(source: Graph, planner: Planner) -> bool:
    """Whether XLA is sure to know the sizes of all divided work as it compiles."""

    def is_fixed(node: Node) -> bool:
        shapes = (planner.analysis.facts[value].shape for value in node.outputs if value.is_plain)
        new = {s for shape in shapes for dim in shape or () for s in dims.symbols_of(dim or 0)}
        if node.op in preludes.ARRIVALS or all(symbol.value.node is not node for symbol in new):
            return True
        lengths = [planner.analysis.fact(v).value for v in node.inputs if v.dtype.is_integer]
        known = all(each is not None and None not in getattr(each, "flat", ()) for each in lengths)
        return known and (node in planner.analysis.rules or len(lengths) == len(node.inputs))

    return all(map(is_fixed, ir.ancestors(planner.steps).difference(source.args)))


def can_compile(source: Graph, graph: Graph) -> bool:
    """Not with a stateful draw or other data of rank 0's, nor with a sum in a loop's condition."""
    ours = {node.op for node in graph.walk() if _is_ours(node)}
    conditions = [node.bodies[0] for node in graph.walk() if node.op.endswith("While")]
    draws = any("seed2" in node.attrs for node in source.walk())
    fits = ours <= {_COUNT, *_core.COMPILED_OPS, *preludes.ARRIVALS} and preludes.can_lift(source)
    return fits and not draws and not any(map(_has_ours, conditions))


def compile_whole(graph: Graph) -> None:
    """The graph gains a last output, for MatexCount."""
    tally = _thread(graph, Builder(graph).constant([0, 0], tf.float64))
    graph.outputs.append(tally)
    graph.compiled = True
    graph.tidy()


def call(caller: Graph, node: Node, program: Graph) -> None:
    """Turn a `reading.PROGRAM` into a call of its divided graph."""
    assert node.op == reading.PROGRAM
    node.op, node.bodies = "StatefulPartitionedCall", [program]
    node.attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
    if program.compiled:
        node.outputs.append(Value(node, len(node.outputs), tf.float64))
        node.set(Tout=[value.dtype for value in node.outputs], **{reading.MUST_COMPILE: True})
        b = Builder(caller)
        b.node(_COUNT, b.order_token(), node.outputs[-1])


def _is_ours(node: Node) -> bool:
    return node.op.startswith("Matex")


def _has_ours(graph: Graph) -> bool:
    return any(map(_is_ours, graph.walk()))


def _thread(graph: Graph, tally: Value) -> Value:
    read = {value.node for node in graph.nodes if not _is_ours(node) for value in node.inputs}
    tokens = set(filter(ir.is_order_token, graph.nodes)) - read
    nodes, graph.nodes = graph.nodes, []
    b, changes = Builder(graph), dict[Value, Value]()
    started: dict[int, tuple[Value, list[Value]]] = {}
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        node.control = [
            source for source in node.control if not (_is_ours(source) or source in tokens)
        ]
        if node.op == _COUNT:
            tally = b("AddV2", tally, node.inputs[1])
        elif _is_ours(node):
            tally, results = _collective(b, node, tally, started)
            changes.update(zip(node.outputs, results))
        elif node not in tokens:
            b.add(node)
            if any(map(_has_ours, node.bodies)):
                tally = _pass_through(node, tally)
    graph.substitute(changes)
    return tally


def _pass_through(node: Node, tally: Value) -> Value:
    """Give a loop or a branch one more input and output."""
    loops = node.op.endswith("While")
    for body in node.bodies:
        body.args.append(ir.argument("matex_tally", tf.float64))
        if not (loops and body is node.bodies[0]):
            last = _thread(body, body.args[-1].outputs[0])
            body.outputs.append(last)
    node.inputs.append(tally)
    node.outputs.append(Value(node, len(node.outputs), tf.float64))
    for key in ("T",) if loops else ("Tin", "Tout"):
        node.set(**{key: [*map(tf.as_dtype, node.attr(key)), tf.float64]})
    if shapes := node.attr("output_shapes"):
        node.set(output_shapes=[*map(tf.TensorShape, shapes), tf.TensorShape([2])])
    return node.outputs[-1]


def _collective(
    b: Builder, node: Node, tally: Value, started: dict[int, tuple[Value, list[Value]]]
) -> tuple[Value, list[Value]]:
    _, given, *xs = node.inputs
    zero = b.constant(0, tf.int64)

    def parameters(parts: Value, offset: Value = zero, count: Value = zero) -> Value:
        return b("Fill", b("Pack", [parts, offset, count, zero]), b.constant(0, tf.float32))

    flat = [b("Reshape", x, b.constant([-1])) for x in xs]
    shapes = [b("Shape", x, out_type=tf.int64) for x in xs]
    if node.op == "MatexWait":
        tally, *flat = _custom_call(b, node, tally, *started.pop(node.attr("number")))
    elif node.op == "MatexStart":  # its scale is 1, or -1 to pass the bucket through
        how = parameters(b("AddV2", b.cast(given, tf.int64), b.constant(1, tf.int64)))
        tally, *flat = _custom_call(b, node, tally, how, flat)
        started[node.attr("number")] = how, flat
    elif node.op == "MatexSum":
        tally, *flat = _custom_call(b, node, tally, parameters(b.item(given, 3)), flat)
    else:
        start, stop, total, parts = (b.item(given, place) for place in range(4))
        mine, count = b("Sub", stop, start), b("Size", xs[0], out_type=tf.int64)
        before, after = (b("Mul", b("Div", count, mine), n) for n in (start, b("Sub", total, stop)))
        padded = b("Pad", flat[0], b("Pack", [b("Pack", [before, after])]))
        tally, *flat = _custom_call(b, node, tally, parameters(parts, before, count), [padded])
        rows = b("Pack", [b("Mul", b("Div", b.item(shapes[0], 0), mine), total)])
        rest = b("Slice", shapes[0], b.constant([1]), b.constant([-1]))
        shapes = [b("ConcatV2", [rows, rest], b.constant(0))]
    return tally, [b("Reshape", y, shape) for y, shape, _ in zip(flat, shapes, node.outputs)]


def _custom_call(b: Builder, node: Node, tally: Value, how: Value, xs: list[Value]) -> list[Value]:
    """The core's `Call`, and its operands, are described in core/in_place.pxi and core/xla.pxi."""
    dtype, action = xs[0].dtype, _core.COMPILED_OPS.index(node.op)
    numbers = action, dtype.as_datatype_enum, dtype.size, node.attr("number"), node.attr("flag")
    described = struct.pack("5i", *numbers) + node.attr("what").encode()
    return b.node(
        "XlaCallModule",
        [tally, how, *xs],
        version=_MODULE_VERSION,
        module=_module(described, f"tensor<?x{_TYPES[dtype.name]}>", len(xs)),
        Tout=[tf.float64, *[dtype] * len(xs)],
        Sout=[tf.TensorShape([2]), *[tf.TensorShape([None])] * len(xs)],
        platforms=["CPU"],
        disabled_checks=["platform"],
    ).outputs


def _module(described: bytes, vector: str, count: int) -> str:
    """StableHLO for one call on vectors of any lengths, which XLA fills in as it compiles."""
    places = range(count)
    taken = [("%tally", _TALLY), ("%how", "tensor<?x?x?x0xf32>")]
    taken += [(f"%x{i}", vector) for i in places]
    operands = taken + [(f"%shape{i}", "tensor<1xi32>") for i in range(count + 1)]
    results = ", ".join([_TALLY, *[vector] * count])
    measures = "\n".join(
        f"%n{i} = stablehlo.get_dimension_size {name}, dim = 0 : ({kind}) -> tensor<i32>\n"
        f"%shape{i} = stablehlo.reshape %n{i} : (tensor<i32>) -> tensor<1xi32>"
        for i, (name, kind) in enumerate([taken[0], *taken[2:]])
    )
    aliases = ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{result}], "
        f"operand_index = {result + bool(result)}, operand_tuple_indices = []>"
        for result in range(count + 1)
    )
    escaped = "".join(f"\\{byte:02X}" for byte in described)
    return f"""module @matex attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func public @main({", ".join(map(": ".join, taken))}) -> ({results}) {{
        {measures}
        %y:{count + 1} = stablehlo.custom_call @{TARGET}({", ".join(n for n, _ in operands)}) {{
          api_version = 4 : i32, backend_config = {{call = "{escaped}"}}, has_side_effect = true,
          output_operand_aliases = [{aliases}],
          indices_of_shape_operands = dense<{list(range(len(taken), len(operands)))}>
            : tensor<{count + 1}xi64>
        }} : ({", ".join(kind for _, kind in operands)}) -> ({results})
        return {", ".join(f"%y#{i}" for i in range(count + 1))} : {results}
      }}
    }}"""
