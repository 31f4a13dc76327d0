"""TF 1's `Session.run`: what a run needs is divided, and added to the graph beside the original.

The session's variables stay on rank 0, which sends the workers what they read at each run.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import log, world
from matex_comm.runtime.errors import MatexError
from matex_comm.serving import orders
from matex_comm.tensorflow import context
from matex_comm.tensorflow.graphs import writing
from matex_comm.tensorflow.served import caller, worker
from matex_comm.tensorflow.sessions import tf1, unseen


@dataclass(eq=False)
class _Divided:
    fetches: list[Any]
    targets: list[Any]
    draws: set[str]  # the random ops whose streams its copies have taken over
    number: int
    calls_back: bool


_NAME = "A Session.run"
_divided: "weakref.WeakKeyDictionary[Any, dict[Any, _Divided | None]]" = weakref.WeakKeyDictionary()


def do_run(
    original: Any, session: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
) -> Any:
    # In per-rank mode a session may be for work of that rank's own.
    if handle is not None or context.is_solo() or not world.current().served:
        return original(session, handle, targets, fetches, feeds, *rest)
    fed = {key.deref().name: np.ndim(value) for key, value in feeds.items()}
    key = tuple(each.name for each in (*targets, *fetches)), frozenset(fed.items())
    known = _divided.setdefault(session.graph, {})
    run = None if key in known else tf1.Run(session.graph, targets, fetches, fed)
    if run and not run.is_heavy:
        known[key] = _left_whole(session.graph, run)
    if known.get(key, True):
        with orders.turn() as turn, context.setting(solo=True):
            if turn and run and key not in known:
                known[key] = _divide(turn, session.graph, run)
            if turn and (divided := known[key]):
                turn.calls_back = divided.calls_back
                order = worker.forward, (worker.Call(divided.number),)
                given = session, handle, divided.targets, divided.fetches, feeds, *rest
                return turn.beside(order, lambda: original(*given))
    return original(session, handle, targets, fetches, feeds, *rest)


def forget_plans() -> None:
    _divided.clear()


def _divide(turn: orders.Turn, graph: Any, run: tf1.Run) -> _Divided | None:
    obstacle = run.obstacle()
    if not obstacle and run.draws(copied=True):  # all runs that need these must use our copies
        obstacle = tf1.Run(graph, graph.get_operations(), [], {}).obstacle()
    if obstacle:
        log.notice(f"A Session.run runs whole, as its graph has {obstacle}.")
    elif (frozen := caller.freeze(run.read, _NAME)) and (
        shipped := caller.ship(turn, frozen, _NAME)
    ):
        number, plan = shipped
        calls_back = caller.calls_back(plan.graph) or run.may_wait()
        divided = _Divided(*run.add(plan.graph), run.draws(copied=True), number, calls_back)
        caller.keep_installed(number, divided)
        return divided
    return _left_whole(graph, run)


def _left_whole(graph: Any, run: tf1.Run) -> Any:
    taken = {name for other in filter(None, _divided[graph].values()) for name in other.draws}
    for name in taken and taken & run.draws(copied=False):
        raise MatexError(
            f"'{name}' would repeat its random numbers, as an earlier run that needs it was "
            "divided and this one cannot be. Use a stateless op for it, or make the earlier run "
            "inside `with matex_comm.alone():`."
        )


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
