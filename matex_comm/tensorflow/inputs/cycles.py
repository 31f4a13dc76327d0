"""`interleave` and `flat_map`: the serial order, and the maps that end their functions."""

import inspect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import definitions, lineage, splits
from matex_comm.tensorflow.inputs.definitions import Graph, Node, Ref
from matex_comm.tensorflow.inputs.lineage import Stage

_THREADS_AN_INPUT = 3  # of a tuned interleave: the input's own, and two that open later ones
_MAPS = ("MapDataset", "ParallelMapDatasetV2")
_AttrValue = tf.compat.v1.AttrValue


def interleave(original: Any, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow takes the default `cycle_length`, and so the order of the elements, from the cores
    that the thread may use. A rank has only its share of those."""
    try:
        call = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        return original(*args, **kwargs)
    arguments, cores = call.arguments, world.current().serial_cores
    cycle, calls = arguments.get("cycle_length"), arguments.get("num_parallel_calls")
    if cores and (cycle is None or tf.get_static_value(cycle) == tf.data.AUTOTUNE):
        arguments["cycle_length"] = cores
        if calls is not None:
            calls = arguments["num_parallel_calls"] = tf.minimum(tf.cast(calls, tf.int64), cores)
            arguments["cycle_length"] = tf.where(calls > 0, calls, -(-cores // _THREADS_AN_INPUT))
    return original(*call.args, **call.kwargs)


def hoisted(stage: Stage) -> Stage | None:
    """The maps that end the stage's function, as one map after the rest of the stage. After an
    error the two may go on in different orders."""
    if "hoisted" not in stage.kept:
        stage.kept["hoisted"] = _hoist(stage)
    return stage.kept["hoisted"]


def _hoist(stage: Stage) -> Stage | None:
    graph, maps = Graph(), list[Node]()
    inputs = [graph.argument(arg.type) for arg in stage.definition.signature.input_arg]
    [rows] = graph.inline(stage.definition, inputs)
    graph.keeps.append(stage.arguments["f"])
    while (node := graph.nodes.get(definitions.producer(rows))) and (
        node.op in (*_MAPS, "Identity", "PrefetchDataset")
    ):
        maps[:0] = [node] if node.op in _MAPS else []
        graph.effects.discard(node.name)
        rows = node.input[0]
    if not maps or any(map(splits.has_state, _within(maps))):
        return None
    # Each row goes with what the maps take from the function around them, such as a file's label.
    captured = [ref for node in maps for ref in _captures(node)]
    args = private.definition_named(maps[0].attr["f"].func.name).signature.input_arg
    types = [tf.as_dtype(arg.type) for arg in args[: len(args) - len(_captures(maps[0]))]]
    if captured:
        rows = _beside(graph, rows, types, captured)
    after = Graph()
    values = [after.argument(dtype) for dtype in types]
    extras = iter([after.argument(dtype) for dtype in graph.types(captured)])
    after.keeps.append(stage.arguments["f"])
    for node in maps:
        definition = private.definition_named(node.attr["f"].func.name)
        values = list(map(after.fence, values, definitions.input_shapes(definition)))
        values = after.inline(definition, [*values, *(next(extras) for _ in _captures(node))])
    types = list(after.arguments.values())
    loose = {"output_types": types, "output_shapes": [tf.TensorShape(None)] * len(types)}
    source = stage.again(stage.inputs, f=graph.function(inputs, [rows]), **loose)
    like = [stage.arguments[key] for key in loose]
    function = after.function(list(after.arguments), values)
    return lineage.stage_of(lineage.make_map(source, function, *like))


def _within(maps: list[Node]) -> list[Node]:
    return [node for node in definitions.nodes_within(maps) if node.op not in _MAPS]


def _captures(node: Node) -> Sequence[Ref]:
    return node.input[1 : 1 + len(node.attr["Targuments"].list.type)]


def _beside(graph: Graph, rows: Ref, types: list[tf.DType], captured: list[Ref]) -> Ref:
    def dataset(op: str, inputs: list[Ref], types: list[tf.DType], **attributes: Any) -> Ref:
        shapes = _AttrValue(list={"shape": [{"unknown_rank": True}] * len(types)})
        attributes["Toutput_types" if op == "TensorDataset" else "output_types"] = types
        return graph.add(op, inputs, output_shapes=shapes, **attributes).name + ":handle:0"

    extra, forever = graph.types(captured), _AttrValue(tensor=tf.make_tensor_proto(-1, tf.int64))
    count = graph.add("Const", [], dtype=tf.int64, value=forever).name + ":output:0"
    same = dataset("RepeatDataset", [dataset("TensorDataset", captured, extra), count], extra)
    return dataset("ZipDataset", [rows, same], types + extra, N=_AttrValue(i=2))
