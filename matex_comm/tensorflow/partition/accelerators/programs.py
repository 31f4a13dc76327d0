"""Makes a divided graph fit to be one XLA program, with the core's ops as custom calls in it.

XLA drops control edges, so one value runs through all the calls, and through the loops and
branches that hold any. That same value adds up the multiply-adds, for the core to count after.
"""

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.accelerators import in_place, preludes
from matex_comm.tensorflow.partition.accelerators.in_place import has_ours, is_ours
from matex_comm.tensorflow.partition.planning.meshes import Division
from matex_comm.tensorflow.partition.rules import HEAVY

TARGET = "matex_collective"
_COUNT = "MatexCount"
_TALLY = "tensor<2xf64>"
_MODULE_VERSION = 9  # of XlaCallModule: the first in which a module takes no token of XLA's own
_PREFIXES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "ui"}
_TYPES = {
    **{f"{name}{n}": f"{short}{n}" for name, short in _PREFIXES.items() for n in (8, 16, 32, 64)},
    **{"bool": "i1", "complex64": "complex<f32>", "complex128": "complex<f64>"},
}


def has_fixed_sizes(source: Graph, division: Division) -> bool:
    """Whether XLA is sure to know the sizes of all divided work as it compiles."""

    def is_fixed(node: Node) -> bool:
        shapes = (division.analysis.facts[value].shape for value in node.outputs if value.is_plain)
        new = {s for shape in shapes for dim in shape or () for s in dims.symbols_of(dim or 0)}
        if node.op in preludes.ARRIVALS or all(symbol.value.node is not node for symbol in new):
            return True
        lengths = [division.analysis.fact(v).value for v in node.inputs if v.dtype.is_integer]
        known = all(each is not None and None not in getattr(each, "flat", ()) for each in lengths)
        return known and (node in division.analysis.rules or len(lengths) == len(node.inputs))

    return all(map(is_fixed, ir.ancestors(division.steps).difference(source.args)))


def can_compile(source: Graph, graph: Graph) -> bool:
    """Not with a stateful draw or other data of rank 0's, nor with a sum in a loop's condition."""
    ours = {node.op for node in graph.walk() if is_ours(node)}
    conditions = [node.bodies[0] for node in graph.walk() if node.op.endswith("While")]
    draws = any("seed2" in node.attrs for node in source.walk())
    fits = ours <= {*_core.COMPILED_OPS, *preludes.ARRIVALS} and preludes.can_lift(source)
    return fits and not draws and not any(map(has_ours, conditions))


def compile_whole(graph: Graph, on_gpu: bool = False) -> None:
    """The graph gains a last output, for MatexCount. On a GPU, XLA may not put a bucket's start
    off until backprop has ended."""
    communicates = any(is_ours(node) and node.op != _COUNT for node in graph.walk())
    tally = _thread(graph, Builder(graph).constant([0, 0], tf.float64), on_gpu)
    if communicates:
        [tally] = _custom_call(Builder(graph), tally, in_place.end(Builder(graph)))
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


def _thread(graph: Graph, tally: Value, on_gpu: bool) -> Value:
    read = {value.node for node in graph.nodes if not is_ours(node) for value in node.inputs}
    tokens = set(filter(ir.is_order_token, graph.nodes)) - read
    nodes, graph.nodes = graph.nodes, []
    b, changes = Builder(graph), dict[Value, Value]()
    collectives = in_place.Collectives(b, on_gpu)
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        node.control = [
            source for source in node.control if not (is_ours(source) or source in tokens)
        ]
        if node.op == _COUNT:
            tally = b("AddV2", tally, node.inputs[1])
        elif is_ours(node):
            tally, *written = _custom_call(b, tally, collectives.task(node))
            changes.update(collectives.results(node, written))
        elif node not in tokens:
            if on_gpu and collectives.started and node.op in HEAVY:
                tally = _hold_back(b, node, tally)
            b.add(node)
            if any(map(has_ours, node.bodies)):
                tally = _pass_through(node, tally, on_gpu)
    graph.substitute(changes)
    return tally


def _hold_back(b: Builder, node: Node, tally: Value) -> Value:
    """Have an op wait for the calls so far. Its integer inputs may have to be constants."""
    for place, value in reversed(list(enumerate(node.inputs))):
        if value.dtype.is_floating:
            tally, node.inputs[place] = b.node("XlaOptimizationBarrier", [tally, value]).outputs
            break
    return tally


def _pass_through(node: Node, tally: Value, on_gpu: bool) -> Value:
    """Give a loop or a branch one more input and output."""
    loops = node.op.endswith("While")
    for body in node.bodies:
        body.args.append(ir.argument("matex_tally", tf.float64))
        if not (loops and body is node.bodies[0]):
            last = _thread(body, body.args[-1].outputs[0], on_gpu)
            body.outputs.append(last)
    node.inputs.append(tally)
    node.outputs.append(Value(node, len(node.outputs), tf.float64))
    for key in ("T",) if loops else ("Tin", "Tout"):
        node.set(**{key: [*map(tf.as_dtype, node.attr(key)), tf.float64]})
    if shapes := node.attr("output_shapes"):
        node.set(output_shapes=[*map(tf.TensorShape, shapes), tf.TensorShape([2])])
    return node.outputs[-1]


def _custom_call(b: Builder, tally: Value, task: in_place.Task) -> list[Value]:
    """The tally, and the pieces that are written. The operands are described in core/xla.pxi."""
    written = [piece.dtype for piece in task.pieces[: task.written]]
    return b.node(
        "XlaCallModule",
        [tally, task.numbers, *task.pieces],
        version=_MODULE_VERSION,
        module=_module(task),
        Tout=[tf.float64, *written],
        Sout=[tf.TensorShape([2]), *[tf.TensorShape([None])] * len(written)],
        platforms=["CPU"],
        disabled_checks=["platform"],
    ).outputs


def _module(task: in_place.Task) -> str:
    """StableHLO for one call on vectors of any lengths, which XLA fills in as it compiles."""
    count = task.written
    pieces = [(f"%x{i}", f"tensor<?x{_TYPES[x.dtype.name]}>") for i, x in enumerate(task.pieces)]
    taken = [("%tally", _TALLY), ("%numbers", f"tensor<0x{'?x' * task.length}0xf32>"), *pieces]
    given = [taken[0], *pieces[:count]]
    operands = taken + [(f"%shape{i}", "tensor<1xi32>") for i in range(count + 1)]
    results = ", ".join(kind for _, kind in given)
    measures = "\n".join(
        f"%n{i} = stablehlo.get_dimension_size {name}, dim = 0 : ({kind}) -> tensor<i32>\n"
        f"%shape{i} = stablehlo.reshape %n{i} : (tensor<i32>) -> tensor<1xi32>"
        for i, (name, kind) in enumerate(given)
    )
    aliases = ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{result if count else ''}], "
        f"operand_index = {result + bool(result)}, operand_tuple_indices = []>"
        for result in range(count + 1)
    )
    escaped = "".join(f"\\{byte:02X}" for byte in task.call)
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
