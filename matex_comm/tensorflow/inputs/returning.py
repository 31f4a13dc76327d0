"""A copy of a dataset whose costly maps are computed by all ranks, and return to rank 0.

The map becomes a parallel one, which waits for each row's rank. All other stages stay as they are,
so errors cost the same rows. A row that fails elsewhere is computed again here, and raises its
error in its place.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import chains, definitions, lineage, programs, splits
from matex_comm.tensorflow.inputs.chains import Chain, Reader
from matex_comm.tensorflow.inputs.crews import Crew
from matex_comm.tensorflow.inputs.definitions import Function, Graph, Node, Ref
from matex_comm.tensorflow.inputs.lineage import Stage, Variant
from matex_comm.tensorflow.inputs.splits import Part, Split

_ROWS_A_THREAD, _MOST_ROWS = 4, 256  # under way at a time, each holding a thread of rank 0's
_MOST_RANKS_WITH_0 = 4  # beyond these, rank 0 has enough to do with dealing the rows
# These read their input's graph, or its elements out of order.
_OPAQUE = re.compile("snapshot|auto_shard|global_shuffle|index_flat_map|assert_(next|prev)")
_UNSAVABLE = re.compile(
    "ReadFile|(Eager)?PyFunc$|ReadVariableOp|TruncatedNormal|Random(Uniform|Standard|Gamma|Poisson)"
)


def can_be_saved(variant: Variant, options: Any) -> bool:
    """False where TensorFlow is sure to refuse a checkpoint of the serial iterator."""
    policy = options.experimental_external_state_policy
    nodes = (node for stage in lineage.stages(variant) if stage for node in stage.ops.values())
    ops = (node.op for node in nodes if definitions.is_stateful(node))
    is_strict = policy in (None, tf.data.experimental.ExternalStatePolicy.FAIL)
    return not (is_strict and any(map(_UNSAVABLE.match, ops)))


def divided(variant: Variant, types: Any, reader: Reader, options: Any) -> Variant:
    """The same variant, if nothing in it can be divided."""
    copy = _copy(variant, reader, options)
    if copy is variant:
        return variant
    count = sum(bool(stage and stage.is_divided) for stage in lineage.stages(copy))
    threads = tf.data.Options()
    threads.threading.private_threadpool_size = count * _rows_at_once() + world.current().threads
    return lineage.with_options(copy, types, None, threads)


def _rows_at_once() -> int:
    return min(_ROWS_A_THREAD * world.current().size * world.current().threads, _MOST_ROWS)


def _copy(variant: Variant, reader: Reader, options: Any) -> Variant:
    stage = lineage.stage_of(variant)
    if not stage or _OPAQUE.search(stage.kind):
        return variant
    chain = chains.ending_at(stage, reader)
    if chain and reader.is_saved and not _keeps_its_form(stage, chain.split, options):
        chain = programs.undivided("its iterator's checkpoint would differ from the serial one")
    if chain and (crew := chain.crew(returns=True)):
        return _dealt(_copy(chain.source, reader, options), chain, crew, reader.is_saved)
    inputs = [_copy(source, reader.through(stage), options) for source in stage.inputs]
    is_same = all(new is old for new, old in zip(inputs, stage.inputs))
    return variant if is_same else stage.again(inputs)


def _keeps_its_form(stage: Stage, split: Split, options: Any) -> bool:
    """Whether the serial run, too, has a parallel map here."""
    tail = definitions.nodes_within(split.nodes(Part.TAIL))
    if any(splits.has_state(n) and "LookupTableFind" not in n.op for n in tail):
        return False
    if options.experimental_optimization != tf.data.Options().experimental_optimization:
        return False
    is_tuned = options.autotune.enabled is not False
    is_free = not (stage.arguments.get("force_synchronous") or _is_ordered(stage))
    return stage.kind == "parallel_map" or (is_tuned and is_free)


def _is_ordered(stage: Stage) -> bool:
    """Whether TensorFlow counts a map as stateful, and so does not make it a parallel one."""

    def counts(node: Node) -> bool:
        if node.op in ("If", "While"):
            return any(has_any(callee.name) for callee in definitions.callees(node))
        return node.op != "Assert" and definitions.is_stateful(node)

    def has_any(name: Any) -> bool:
        definition = private.definition_named(name)
        return definition.signature.is_stateful and any(map(counts, definition.node_def))

    return has_any(stage.arguments["f"].name)


def _dealt(source: Variant, chain: Chain, crew: Crew, is_saved: bool) -> Variant:
    last, split = chain.maps[-1], chain.split
    head, deal, finish = chain.once(("stages", is_saved), lambda: _functions(split, crew, is_saved))
    captures = list(split.captures.values())
    if head:
        source = lineage.make_map(source, head, head.output_types)
    like = [last.arguments[name] for name in ("output_types", "output_shapes")]
    source = lineage.make(
        "parallel_map_dataset_v2",
        source,
        *([deal.output_types] if finish else like),
        f=deal,
        other_arguments=[] if finish else captures,
        num_parallel_calls=_rows_at_once(),
        deterministic="true",
        preserve_cardinality=last.arguments.get("preserve_cardinality", False),
        metadata=b"" if finish else last.arguments.get("metadata", b""),
    )
    lineage.known(source).is_divided = True
    return last.again([source], f=finish, other_arguments=captures) if finish else source


def _functions(split: Split, crew: Crew, is_one: bool) -> tuple[Any, ...]:
    """Those of the stages that draw, deal and finish. With `is_one`, the dealer finishes too."""
    known, types = [*split.row, *split.draws], split.graph.types
    graph = Graph()
    row = [graph.argument(dtype) for dtype in types(known)]
    dealer, sent = _Dealer(crew, types(split.made)), [row[known.index(ref)] for ref in split.sent]
    results = graph.call_python("PyFuncStateless", dealer, sent, [tf.bool, *types(split.made)])
    if is_one:
        return None, _finishing(split, graph, results, row), None
    deal, given = graph.function(row, [*results, *row]), graph.types(results)
    graph = Graph()
    results, row = ([graph.argument(dtype) for dtype in some] for some in (given, types(known)))
    return split.draws and split.head(known), deal, _finishing(split, graph, results, row)


def _finishing(split: Split, graph: Graph, results: list[Ref], row: list[Ref]) -> Function:
    """`results` has whether the row's rank succeeded, and then what it made."""
    captures = [graph.argument(tensor.dtype) for tensor in split.captures.values()]
    known = dict(zip([*split.row, *split.draws, *split.captures], [*row, *captures]))
    inputs = [*results[1:], *(known[ref] for ref in (*split.sent, *split.constants))]
    count, branch = len(split.made), Graph()
    arguments = [branch.argument(dtype) for dtype in graph.types(inputs)]
    taken = branch.function(arguments, arguments[:count])
    computed = branch.function(arguments, branch.call(split.body(split.made), arguments[count:]))
    types = {"Tcond": tf.bool, "Tin": graph.types(inputs), "Tout": graph.types(results[1:])}
    choice = graph.add(
        "StatelessIf", [results[0], *inputs], then_branch=taken, else_branch=computed, **types
    )
    made = [f"{choice.name}:output:{place}" for place in range(count)]
    outputs = graph.call(split.tail(), [*made, *row, *captures])
    return graph.function(list(graph.arguments), outputs)


class _Dealer:
    """Has the next rank in turn compute a row, and waits for it."""

    def __init__(self, crew: Crew, types: Sequence[tf.DType]) -> None:
        job, self._crew = world.current(), crew
        self._ranks = itertools.cycle(range(job.size > _MOST_RANKS_WITH_0, job.size))
        self._cores = threading.Semaphore(job.threads)
        self._blanks = [np.zeros(0, dtype.as_numpy_dtype) for dtype in types]

    def __call__(self, *row: Any) -> list[Any]:
        values = None
        if rank := next(self._ranks):
            values = self._crew.start(rank, {0: row}, None).result().get(0)
        else:
            with self._cores, contextlib.suppress(tf.errors.OpError):
                values = self._crew.work(row)
        return [values is not None, *(values or self._blanks)]
