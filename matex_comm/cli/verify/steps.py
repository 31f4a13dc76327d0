"""Finds a script's steps: the outermost calls that the ranks may divide.

They are calls of a `tf.function`, of `Session.run` and of a Keras layer, and a tape's gradients.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.cli.verify import measures, results
from matex_comm.cli.verify.follower import Reading
from matex_comm.cli.verify.recorder import Call, Recorder
from matex_comm.runtime import patching
from matex_comm.tensorflow import arithmetic, consistency, private
from matex_comm.tensorflow.graphs import reading
from matex_comm.tensorflow.partition import rules
from matex_comm.tensorflow.sessions import tf1

Tensor = Any
_GRAPH_VARIABLES = (tf.compat.v1.GraphKeys.GLOBAL_VARIABLES, tf.compat.v1.GraphKeys.LOCAL_VARIABLES)


class Steps:
    """Its patches go on after the product's, so that they see what the script sees."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._variables: Any = weakref.WeakValueDictionary()  # by the id of their handle
        self._is_heavy: Any = weakref.WeakKeyDictionary()  # by function
        self._runs: Any = weakref.WeakKeyDictionary()  # by TF 1 graph, and then by what is asked
        self._losses: Any = weakref.WeakKeyDictionary()  # by TF 1 graph: gradient's name to loss's
        self._loss: Any = None  # a variable, in which a traced step leaves its loss
        self._within: list[tuple[str, Any]] = []  # Keras's methods under way, with their models
        recorder.share = arithmetic.share
        tf.random.set_seed(0)
        patching.wrap(private.BaseVariable, "__init__", self._on_variable)
        patching.wrap(private.ConcreteFunction, "_call_flat", self._on_function)
        patching.wrap(private.Session, "_do_run", self._on_session)
        patching.wrap(tf.GradientTape, "gradient", self._on_gradient)
        patching.wrap(tf.GradientTape, "jacobian", self._on_jacobian)
        patching.wrap(tf.GradientTape, "batch_jacobian", self._on_jacobian)
        for function in (private.graph_gradients.gradients, private.graph_gradients.gradients_v2):
            patching.wrap_everywhere(function, self._on_graph_gradient, ("tensorflow",))

    def install_keras(self, module: Any) -> None:
        if module.backend.backend() != "tensorflow":
            return
        keras = private.Keras(module)
        for owner, name in (
            (keras.Layer, "__call__"),
            (keras.Functional, "call"),
            (keras.Sequential, "call"),
        ):
            patching.wrap(owner, name, functools.partial(self._on_layer, keras))
        for name in ("fit", "evaluate", "predict"):
            patching.wrap(keras.Model, name, functools.partial(self._on_method, name))

    def _take(self, call: Call) -> Any:
        if not self._within:
            return self._recorder.take(call)
        method, model = self._within[-1]
        action = method if call.trains else f"a batch of {method}"
        returned = self._recorder.take(call._replace(action=action))
        if method == "fit" and call.trains and self._recorder.place_is_done:
            model.stop_training = True  # the script goes on, to what it does with the model
        return returned

    def _on_method(self, name: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._recorder.is_listening():
            return original(model, *args, **kwargs)
        self._within.append((name, model))
        try:
            returned = original(model, *args, **kwargs)
        finally:
            self._within.pop()
        if name == "fit":
            return returned
        whole = Call(name, lambda: returned, list, results.arrays, results.replaced, drifts=False)
        return self._recorder.take(whole)

    def _on_layer(self, keras: Any, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, layer, *args, **kwargs)
        if not (tf.executing_eagerly() and self._recorder.is_listening()):
            return run()
        inputs = tf.nest.flatten([args, kwargs])
        has_weights = layer.built and layer.weights
        if not (has_weights or isinstance(layer, keras.Model)) or keras.is_pretending():
            return run()
        if any(isinstance(each, keras.KerasTensor) for each in inputs):
            return run()

        def read() -> list[Reading]:
            return _read(consistency.variables_among(layer.variables if layer.built else ()))

        return self._take(Call("a call of a model", run, read, results.arrays, drifts=False))

    def _on_variable(self, original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        if not tf.is_symbolic_tensor(handle := variable.handle):
            self._variables.setdefault(id(handle), variable)

    def _on_function(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, function, *args, **kwargs)
        if not (tf.executing_eagerly() and self._recorder.is_listening()):
            return run()
        if function not in self._is_heavy:
            ops = reading.Library([private.atomic(function)]).ops()
            self._is_heavy[function] = not ops.isdisjoint(rules.HEAVY)
        given = (id(tensor) for tensors in (*args, *kwargs.values()) for tensor in tensors)
        variables = {key: v for key in given if (v := self._variables.get(key)) is not None}
        trains = self._loss is not None and variables.pop(id(self._loss.handle), None) is not None
        if not (trains or self._is_heavy[function]):
            return run()
        call = Call(
            f"the function '{private.trace_of(function).name}'",
            run,
            lambda: _read(variables.values()),
            results.arrays,
            results.replaced,
        )
        return self._take(call._replace(loss=self._loss.numpy) if trains else call)

    def _on_jacobian(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, *args, **kwargs)
        if not (tf.executing_eagerly() and self._recorder.is_listening()):
            return run()
        return self._take(Call("a tape's Jacobian", run, list, results.arrays, results.replaced))

    def _on_gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(original, tape, target, sources, *args, **kwargs)
        if not self._recorder.is_listening():
            return run()
        if not tf.executing_eagerly():
            return self._traced(run(), target, sources)
        flat = tf.nest.flatten(sources)
        variables = consistency.variables_among(flat)
        names = [_name(v) if (v := consistency.variable_of(s)) is not None else "" for s in flat]
        names = [f"the gradient for {name or 'a tensor'}" for name in names]
        call = Call(
            "a tape's gradient",
            lambda: self._offset(run()) if variables else run(),
            lambda: _read(variables),
            lambda gradients: results.arrays(gradients, names),
            results.replaced,
        )
        return self._take(call._replace(loss=lambda: _total(target).numpy()) if variables else call)

    def _on_graph_gradient(self, original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(ys, xs, *args, **kwargs)
        return self._traced(gradients, ys, xs) if self._recorder.is_listening() else gradients

    def _traced(self, gradients: Any, target: Any, sources: Any) -> Any:
        """Mark the graph as one that trains, if these are gradients for variables."""
        found = [g for g in tf.nest.flatten(gradients, expand_composites=True) if g is not None]
        if not (found and any(map(_is_variable, tf.nest.flatten(sources)))):
            return gradients
        if tf.compat.v1.executing_eagerly_outside_functions():
            if self._loss is None:
                with tf.init_scope():
                    self._loss = private.ResourceVariable(0.0, False, dtype=tf.float64)
            self._loss.assign(_total(target))
        else:  # one more op here would change the seeds of those that follow
            loss = tf.nest.flatten(target)[0].name
            self._losses.setdefault(found[0].graph, {})[found[0].op.name] = loss
        return self._offset(gradients)

    def _offset(self, gradients: Any) -> Any:
        """In a control run. A gradient whose terms cancel may be rounding that no weight moves."""
        flat = tf.nest.flatten(gradients)
        dense = [
            g for g in flat if isinstance(g, tf.Tensor) and g.dtype in (tf.float32, tf.float64)
        ]
        if not (self._recorder.sign and dense):
            return gradients
        largest = tf.reduce_max([tf.cast(tf.reduce_max(tf.abs(g)), tf.float64) for g in dense])

        def moved(gradient: Tensor) -> Tensor:
            size = self._recorder.sign * measures.nudge_of(gradient.dtype.as_numpy_dtype) / 4
            # Zeros come of dead units and masks, not of rounding, unless they fill the tensor.
            is_zero = tf.equal(gradient, 0)
            stays = is_zero & ~tf.reduce_all(is_zero)
            return tf.where(stays, gradient, gradient + tf.cast(size * largest, gradient.dtype))

        flat = [moved(g) if any(g is each for each in dense) else g for g in flat]
        return tf.nest.pack_sequence_as(gradients, flat)

    def _on_session(
        self, original: Any, session: Any, handle: Any, targets: Any, fetches: Any, *rest: Any
    ) -> Any:
        graph = session.graph
        if handle is not None or not self._recorder.is_listening():
            return original(session, handle, targets, fetches, *rest)
        fed = {key.deref().name: np.ndim(value) for key, value in rest[0].items()}
        key = tuple(each.name for each in (*targets, *fetches)), frozenset(fed)
        if key not in (known := self._runs.setdefault(graph, {})):
            known[key] = self._survey(graph, targets, fetches, fed)
        if known[key] is None:
            return original(session, handle, targets, fetches, *rest)
        needed, losses = known[key]
        extra = [graph.get_tensor_by_name(name) for name in losses if name not in fed]
        fetched: list[Any] = []

        def run() -> list[Any]:
            fetched.extend(original(session, handle, targets, [*fetches, *extra], *rest))
            return fetched[: len(fetches)]

        names = [f"'{tensor.name}'" for tensor in fetches]
        call = Call(
            "Session.run",
            run,
            lambda: _read_session(session, needed),
            lambda values: results.arrays(values, names),
            results.replaced,
        )
        return self._take(call._replace(loss=lambda: np.sum(fetched[-1])) if extra else call)

    def _survey(
        self, graph: Any, targets: Any, fetches: Any, fed: dict[str, int]
    ) -> tuple[set[str], list[str]] | None:
        """The names of the ops that a step needs, and of its loss if it has one."""
        run = tf1.Run(graph, targets, fetches, fed)
        needed = run.needs()

        def comes_free(loss: Tensor) -> bool:
            """Fetching it as well takes no further feed, and changes no state."""
            more = map(
                graph.get_operation_by_name, tf1.Run(graph, [], [loss], fed).needs() - needed
            )
            asks = any(op.type == "Placeholder" or _has_effect(op) for op in more)
            return graph.is_fetchable(loss) and not asks

        losses = [loss for op, loss in self._losses.get(graph, {}).items() if op in needed]
        losses = [name for name in losses[-1:] if comes_free(graph.get_tensor_by_name(name))]
        return (needed, losses) if run.is_heavy or losses else None


def _has_effect(op: Any) -> bool:
    return private.is_stateful(op) and op.type != "ReadVariableOp"


def _is_variable(source: Any) -> bool:
    if tf.is_symbolic_tensor(source):
        return source.op.type in ("VariableV2", "VarHandleOp")
    return consistency.variable_of(source) is not None


def _total(target: Any) -> Tensor:
    with private.record.stop_recording():
        return sum(tf.cast(tf.reduce_sum(t), tf.float64) for t in tf.nest.flatten(target))


def _name(variable: Any) -> str:
    return variable.name.removesuffix(":0")


def _read(variables: Iterable[Any]) -> list[Reading]:
    """In the order of their making, which all runs share. No tape hears of it."""

    def assigner(variable: Any) -> Callable[[Any], object]:
        return lambda value: tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    readings = []
    with private.record.stop_recording():
        for v in sorted({id(v): v for v in variables}.values(), key=private.age):
            if v.dtype not in (tf.variant, tf.resource) and v.is_initialized():
                value = np.array(tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype))
                readings.append(Reading(v, _name(v), value, v.trainable, assigner(v)))
    return readings


def _read_session(session: Any, needed: set[str]) -> list[Reading]:
    def assigner(variable: Any) -> Callable[[Any], object]:
        start = variable.initializer
        return lambda value: session.run(start, {start.inputs[1]: value})

    declared = (v for key in _GRAPH_VARIABLES for v in session.graph.get_collection(key))
    variables = list({v.op.name: v for v in declared if v.op.name in needed}.values())
    try:
        values = session.run(variables)
    except tf.errors.FailedPreconditionError:
        return []  # this run is to initialize some
    pairs = zip(variables, values)
    return [Reading(v, _name(v), np.array(x), v.trainable, assigner(v)) for v, x in pairs]
