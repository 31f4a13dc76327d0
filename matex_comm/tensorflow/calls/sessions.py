"""TF 1's `Session.run`: what a run needs is divided, and added to the graph beside the original."""

import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log, world
from matex_comm.tensorflow import consistency, context
from matex_comm.tensorflow.calls import plans, tf1, unseen
from matex_comm.tensorflow.graphs import writing
from matex_comm.tensorflow.timing import waits


@dataclass
class _Divided:
    fetches: list[Any]
    targets: list[Any]
    variables: list[str]  # by the names of their ops
    draws: set[str]  # the random ops whose streams its copies have taken over
    runs: int = 0


_divided: "weakref.WeakKeyDictionary[Any, dict[Any, _Divided | None]]" = weakref.WeakKeyDictionary()


def do_run(
    original: Any, session: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
) -> Any:
    ranks = world.current()
    # A script that knows its rank may run a session for work of that rank's own.
    if handle is not None or context.is_solo() or ranks.local_batches or ranks.script_knows_rank:
        return original(session, handle, targets, fetches, feeds, *rest)
    fed = {key.deref().name: np.ndim(value) for key, value in feeds.items()}
    key = tuple(each.name for each in (*targets, *fetches)), frozenset(fed.items())
    known = _divided.setdefault(session.graph, {})
    if key not in known:
        known[key] = _divide(session.graph, tf1.Run(session.graph, targets, fetches, fed))
    with context.setting(solo=True):
        if divided := known[key]:
            _check_if_due(session, divided)
            targets, fetches = divided.targets, divided.fetches
        return original(session, handle, targets, fetches, feeds, *rest)


def forget_plans() -> None:
    _divided.clear()


def _divide(graph: Any, run: tf1.Run) -> _Divided | None:
    if not run.is_heavy:
        return None
    obstacle = run.obstacle()
    if not obstacle and run.draws(copied=True):  # all runs that need these must use our copies
        obstacle = tf1.Run(graph, graph.get_operations(), [], {}).obstacle()
    if obstacle:
        log.notice(f"A Session.run runs replicated, as its graph has {obstacle}.")
    elif plan := plans.agreed(run.read, "A Session.run"):
        return _Divided(*run.add(plan.graph), run.variables(), run.draws(copied=True))
    for other in filter(None, _divided[graph].values()):
        for name in other.draws & run.draws(copied=False):
            log.notice(
                f"'{name}' draws other numbers than alone, as only some of its runs are divided."
            )
    return None


def _check_if_due(session: Any, divided: _Divided) -> None:
    """Before the first step, and then ever more seldom: all ranks must hold the same weights."""
    runs, divided.runs = divided.runs, divided.runs + 1
    if runs & (runs - 1) and runs % consistency.LONGEST_INTERVAL:
        return
    ranks, what = world.current(), "a check of the weights"
    waits.compare(what)
    declared = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    variables = [v for v in declared if v.op.name in divided.variables and v.dtype != tf.string]
    try:
        values = session.run(variables)
    except tf.errors.FailedPreconditionError:
        return  # this run is to initialize some, or will say that it lacks them
    digests = [zlib.crc32(np.ascontiguousarray(value).tobytes()) for value in values]
    for variable, value, each in zip(variables, values, zip(*ranks.allgather(digests, what))):
        if len(set(each)) > 1:
            session.run(
                variable.initializer, {variable.initializer.inputs[1]: ranks.broadcast(value, what)}
            )
            if runs:
                consistency.report_drift(variable.name)


def as_graph_def(
    original: Any, graph: Any, from_version: Any = None, add_shapes: bool = False, **kwargs: Any
) -> Any:
    """What the script saves or exports has none of our ops."""
    if not any(_divided.get(graph, {}).values()):
        return original(graph, from_version, add_shapes, **kwargs)
    everything, version = original(graph, from_version, False, **kwargs)
    kept = tf.compat.v1.GraphDef(versions=everything.versions)
    kept.node.extend(node for node in everything.node if not node.name.startswith(unseen.PREFIX))
    for function in everything.library.function:
        if not function.signature.name.startswith(writing.PREFIX):
            kept.library.function.append(function)
    for gradient in everything.library.gradient:
        kept.library.gradient.append(gradient)
    for node in kept.node if add_shapes else ():
        for output in graph.get_operation_by_name(node.name).outputs:
            node.attr["_output_shapes"].list.shape.append(output.shape.as_proto())
    return kept, version
