"""What the traced functions of a dataset's stages do: costly work, draws, or keeping a state."""

import re
from collections.abc import Iterator
from typing import Any

from matex_comm.replicas import files
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import purity

Dataset = Any
_COSTLY = re.compile(
    "Decode|Parse|ReadFile|PyFunc|Resize|ScaleAndTranslate|ImageProjective|Adjust|FFT|Conv|"
    "Spectrogram|Mfcc|StringSplit"
)
_DRAWS = re.compile(
    "^(Random(?!Dataset)|TruncatedNormal|Multinomial|ParameterizedTruncated|SampleDistorted)"
)
_READS = re.compile("^(ReadVariableOp|ResourceGather|LookupTable(Find|Size)V2|Assert|ReadFile)$")


def is_costly(stage: Dataset) -> bool:
    return any(_COSTLY.search(op.type) for op in _ops_of(stage))


def is_generator(stage: Dataset) -> bool:
    return any(op.type == "GeneratorDataset" for op in _ops_of(stage))


def draws(stage: Dataset) -> bool:
    return any(_DRAWS.search(op.type) for op in _ops_of(stage))


def state_of(stage: Dataset) -> str | None:
    """How the stage makes one element's result depend on the others."""
    return next(filter(None, map(_state_in, _ops_of(stage))), None)


def counts(stage: Dataset) -> bool:
    return any(map(_is_counter, _ops_of(stage)))


def is_parallel(stage: Dataset) -> bool:
    """Whether this is a map that TensorFlow runs on several rows at once, asked to or not. It
    fuses such a map with a `batch` that follows, and an error then costs exactly one batch."""
    kind = private.kind_of(stage)
    stateful = (private.is_stateful(op) and op.type != "Assert" for op in _ops_of(stage))
    return kind == "ParallelMap" or (kind == "Map" and not any(stateful))


def is_batched(dataset: Dataset) -> bool:
    """A guess at whether the elements are batches. It bears on speed alone."""
    for kind in map(private.kind_of, _stages(dataset)):
        if "batch" in kind.lower():
            return kind != "Unbatch"
    return False


def unsteadiness(dataset: Dataset) -> str | None:
    """Why a rank's pass over a dataset may not give the serial run's elements."""
    for stage in _stages(dataset):
        for op in _ops_of(stage):
            if _DRAWS.search(op.type) or ("PyFunc" in op.type and _state_in(op)):
                return "a generator or a random stage precedes the costly map"
        # Which rows it drops depends on a fusion that a shared pipeline does without.
        if private.kind_of(stage) == "IgnoreErrors" and is_batched(stage):
            return "`ignore_errors` follows a batch"
    return None


def _stages(dataset: Dataset) -> Iterator[Dataset]:
    yield dataset
    for source in private.inputs_of(dataset):
        yield from _stages(source)


def _ops_of(stage: Dataset) -> Iterator[Any]:
    graphs = [function.graph for function in private.functions_of(stage)]
    while graphs:
        graph = graphs.pop()
        # Only some ranks' graphs look paths up in their overlay, and all must make one plan.
        yield from (op for op in graph.get_operations() if files.PATH_OP not in op.name)
        graphs += private.inner_graphs(graph)


def _is_counter(op: Any) -> bool:
    """A call of Python that sees no row and returns nothing, and so cannot change an element."""
    scalars = all(t.dtype.is_integer and t.shape.rank == 0 for t in op.inputs)
    return "PyFunc" in op.type and scalars and not op.outputs


def _state_in(op: Any) -> str | None:
    if "PyFunc" in op.type:
        judge = purity.side_effect if _is_counter(op) else purity.impurity
        reason = judge(private.python_function_of(op))
        return reason and f"calls a Python function that {reason}"
    calls = any(value.HasField("func") for value in op.node_def.attr.values())
    if private.is_stateful(op) and not (calls or _DRAWS.search(op.type) or _READS.match(op.type)):
        return f"keeps a state between rows ({op.type})"
    return None
