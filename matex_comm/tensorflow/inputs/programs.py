"""The body of a split map, as work that any rank can do."""

import contextlib
import itertools
import pickle
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import crews, decoding, definitions, lineage, user_python
from matex_comm.tensorflow.inputs.decoding import Rows
from matex_comm.tensorflow.inputs.definitions import Definition, Function, Graph, Ref
from matex_comm.tensorflow.inputs.lineage import Variant
from matex_comm.tensorflow.inputs.splits import Split

ROW_SECONDS = 3e-4  # what it costs to have a row computed elsewhere, apart from its bytes
BYTE_SECONDS = 1e-9
_RETURNING = 3  # times as much, as each row then travels by itself
_SAMPLES = 5
_READER = "matex_read"


class Program(decoding.Work):
    """The first of the functions, with these constants as its last inputs."""

    def __init__(self, functions: list[Function], constants: list[Any], keeps: Any = None) -> None:
        self.functions, self._constants, self._keeps = functions, constants, keeps
        self._idle: list[_Runner] = []

    def __call__(self, row: Sequence[Any]) -> list[Any]:
        with self._runner() as runner:
            runner.waiting.append((0, row))
            runner.run()
            return runner.values[0]

    def attempt(self, rows: Rows) -> Rows:
        with self._runner() as runner:
            runner.waiting += rows.items()
            for _ in rows:  # each run takes a row at least, unless the function cannot be made
                if runner.waiting:
                    with contextlib.suppress(tf.errors.OpError):
                        runner.run()
            return dict(runner.values)

    @contextlib.contextmanager
    def _runner(self) -> Iterator["_Runner"]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _Runner(self.functions[0], self._constants)
        try:
            yield runner
        finally:
            runner.waiting.clear()
            runner.values.clear()
            self._idle.append(runner)

    def __reduce__(self) -> tuple[Any, ...]:
        """On a worker, functions have other names, and Python reads the files."""
        shipped: dict[str, Definition] = {}
        python: dict[str, Any] = {}
        prefix = self.functions[0].name + "_"

        def ship(name: str) -> str:
            if name not in shipped:
                definition = shipped[name] = private.FunctionDef()
                definition.CopyFrom(private.definition_named(name))
                definition.signature.name = prefix + name
                for node in definition.node_def:
                    for callee in definitions.callees(node):
                        callee.name = ship(callee.name)
                    if node.op == "PyFuncStateless":
                        token = node.attr["token"].s.decode()
                        python[prefix + token] = private.python_by_token[token]
                        node.attr["token"].s = (prefix + token).encode()
                _read_in_python(definition)
            return prefix + name

        ship(self.functions[0].name)
        serialized = [definition.SerializeToString() for definition in shipped.values()]
        constants = [(tensor.numpy(), tensor.dtype) for tensor in self._constants]
        return _loaded, (serialized, constants, python and user_python.ByValue(python))


class _Runner:
    """Calls a function through tf.data, which optimizes it as it does alone. It has a thread of
    its own, as a step may hold TensorFlow's while it waits for these very rows."""

    def __init__(self, function: Function, constants: list[Any]) -> None:
        waiting, values, taken = list[tuple[int, Any]](), Rows(), [0]
        self.waiting, self.values = waiting, values

        def take(_: int) -> list[Any]:
            taken[0], row = waiting.pop()
            return [np.array(each, object) if isinstance(each, bytes) else each for each in row]

        def give(*row: Any) -> bool:
            values[taken[0]] = list(row)
            return not waiting

        types = function.input_types[: len(function.input_types) - len(constants)]
        rows = tf.raw_ops.RangeDataset(
            start=0, stop=2**62, step=1, output_types=[tf.int64], output_shapes=[[]]
        )
        rows = lineage.make_map(rows, _calling(take, [tf.int64], types), types)
        settings = {"f": function, "other_arguments": constants, "preserve_cardinality": True}
        rows = lineage.make("map_dataset", rows, function.output_types, **settings)
        ends = lineage.make_map(rows, _calling(give, function.output_types, [tf.bool]), [tf.bool])
        graph = Graph()
        itself = graph.function([is_last := graph.argument(tf.bool)], [is_last])
        ends = lineage.make("filter_dataset", ends, [tf.bool], predicate=itself, other_arguments=[])
        options = lineage.as_written()
        options.threading.private_threadpool_size = 1
        # A fetch costs more than a small row, so one runs all that wait, or up to an error.
        self.run = lineage.iterator(ends, [tf.bool], options).get_next


def _calling(python: Any, inputs: list[tf.DType], outputs: list[tf.DType]) -> Function:
    graph = Graph()
    arguments = [graph.argument(dtype) for dtype in inputs]
    return graph.function(arguments, graph.call_python("PyFunc", python, arguments, outputs))


def _read_in_python(definition: Definition) -> None:
    renamed = {}
    for node in definition.node_def:
        if node.op == "ReadFile":
            node.op, node.attr["token"].s = "PyFuncStateless", _READER.encode()
            for key in ("Tin", "Tout"):
                node.attr[key].list.type.append(tf.string.as_datatype_enum)
            renamed[f"{node.name}:contents:0"] = f"{node.name}:output:0"
    for node in definition.node_def:
        node.input[:] = [renamed.get(ref, ref) for ref in node.input]
    definition.ret.update({key: renamed.get(ref, ref) for key, ref in definition.ret.items()})


def _loaded(serialized: list[bytes], constants: list[Any], python: dict[str, Any]) -> Program:
    private.python_by_token.update({**python, _READER: decoding.read})
    functions = [Function(private.FunctionDef.FromString(each)) for each in serialized]
    return Program(functions, list(itertools.starmap(private.adopt_array, constants)), python)


def crew_for(split: Split, outputs: list[Ref], source: Variant, returns: bool) -> crews.Crew | None:
    """If the work is worth dividing. `returns` says whether the results travel too."""
    constants = [split.captures[ref] for ref in split.constants]
    program = Program([split.body(outputs)], constants)
    try:
        pickled = pickle.dumps(program)
    except Exception as error:
        return undivided(f"a map's Python cannot be sent: {error}")
    if len(pickled) > user_python.MOST_BYTES:
        return undivided(f"a map holds more than {user_python.MOST_BYTES >> 20} MiB")
    if _gain(program, split, source, returns) < 0:
        return undivided("a map takes less time than its rows would take to send")
    return crews.Crew(program, pickled)


def undivided(reason: str) -> Any:
    log.info(f"Part of an input pipeline runs on rank 0 alone, as {reason}.")


def _gain(program: Program, split: Split, source: Variant, returns: bool) -> float:
    """In seconds a row, from a few rows. It is 0 if they cannot be had without a trace."""
    nodes = definitions.nodes_within(program.functions[0].definition.node_def)
    if any(node.op == "PyFuncStateless" for node in nodes) or not (look := _for_a_look(source)):
        return 0
    types = split.graph.types(split.sent)
    sample = lineage.iterator(lineage.make_map(look[0], split.head(split.sent), types), types)
    try:
        rows = [[*map(private.view_of, row)] for row in itertools.islice(sample, _SAMPLES)]
    except tf.errors.OpError:
        return 0
    program.attempt(dict(enumerate(rows[:1])))  # which also makes the function
    begin = time.perf_counter()
    values = program.attempt(dict(enumerate(rows)))
    seconds, size = time.perf_counter() - begin, len(pickle.dumps((rows, returns and values)))
    cost = len(rows) * ROW_SECONDS * (_RETURNING if returns else 1) + size * BYTE_SECONDS
    return (seconds - cost) / len(rows) if rows and len(values) == len(rows) else 0


def _for_a_look(variant: Variant) -> list[Variant]:
    """The dataset without the stages on which a look would leave a trace, if there is one."""
    stage = lineage.known(variant)
    if stage.kind in ("shuffle", "shuffle_and_repeat", "cache", "prefetch"):
        return _for_a_look(stage.source)
    if not stage.inputs:
        return [variant] if stage.kind in ("range", "tensor", "tensor_slice") else []
    inputs = [each for source in stage.inputs for each in _for_a_look(source)]
    is_plain = len(inputs) == len(stage.inputs) and "snapshot" not in stage.kind
    return [stage.again(inputs)] if is_plain else []
