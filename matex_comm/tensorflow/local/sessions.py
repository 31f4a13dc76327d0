"""TF 1 graphs on local batches: rank 0's variables go to all ranks before the first step."""

import weakref
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.tensorflow import context, private

# For each session that has not trained yet: the fetches that are known not to train.
_waiting: "weakref.WeakKeyDictionary[Any, set[str] | None]" = weakref.WeakKeyDictionary()


def run(original: Any, session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
    harmless = _waiting.setdefault(session, set())
    if harmless is not None and world.current().local_batches and not context.is_solo():
        fetched = [_op(session.graph, fetch) for fetch in tf.nest.flatten(fetches, True)]
        fresh = [op for op in fetched if op is not None and op.name not in harmless]
        if any(op.type == "MatexSum" for op in private.ancestors(fresh)):
            _waiting[session] = None
            _share_variables(session)
        harmless.update(op.name for op in fresh)
    return original(session, fetches, *args, **kwargs)


def _op(graph: Any, fetch: Any) -> Any:
    try:
        element = graph.as_graph_element(fetch)
    except (TypeError, ValueError, KeyError):
        return None  # the session will say what is wrong with it
    return element if isinstance(element, tf.Operation) else element.op


def _share_variables(session: Any) -> None:
    variables = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    ranks, what = world.current(), "the first training step"
    shapes = {f"variable {place}": str(v.shape) for place, v in enumerate(variables)}
    ranks.require_same(shapes, what, "Every rank must build the same graph.")
    for variable in variables:
        value = ranks.broadcast(None if ranks.rank else session.run(variable), what)
        if ranks.rank:
            session.run(variable.initializer, {variable.initializer.inputs[1]: value})
