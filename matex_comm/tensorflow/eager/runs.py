"""Divides an eager call in which only Keras's own code runs: one layer, or a model of them.

Whole tensors go in and come out. On the script's tape the call is one op, so all that is partial
stays on a tape of ours. Where more than a first derivative may be taken, the call runs whole.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import world
from matex_comm.tensorflow import consistency, context, ops, private, transport
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.eager import catalogue
from matex_comm.tensorflow.gradients import buckets
from matex_comm.tensorflow.timing import steps

Tensor = Any
Original = Callable[..., Any]
_matrices: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()


class Rows:
    """This rank's rows of a batch."""

    def __init__(self, total: int) -> None:
        rank, size = world.current().rank, world.current().size
        self.total, self.start, self.stop = total, total * rank // size, total * (rank + 1) // size
        self.count = self.stop - self.start
        self.span = tf.constant([self.start, self.stop, total, size], tf.int64)


def call_layer(
    keras: private.Keras, original: Original, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(layer, "built", False) or context.is_solo():
        return original(layer, *args, **kwargs)
    within, own = _matrix_sizes(layer)

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        if own:
            _count(own, next(iter(tf.nest.flatten(outputs)), None))
        return outputs

    if within and catalogue.is_listed(layer) and not catalogue.holds_a_mask(layer):
        return _divide(keras, layer, call, args, kwargs, catalogue.allows_call)
    return call(*args, **kwargs)


def call_model(
    keras: private.Keras, original: Original, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    call = functools.partial(original, model)
    if not (
        tf.executing_eagerly() and not world.current().local_batches and _matrix_sizes(model)[0]
    ):
        return call(*args, **kwargs)
    return _divide(keras, model, call, args, kwargs, catalogue.allows_model)


def _matrix_sizes(layer: Any) -> tuple[int, int]:
    """The weights in the kernels within a layer, and in those that it applies itself."""
    if layer in _matrices:
        return _matrices[layer]
    parts = private.layers_in(layer)
    size = sum(
        w.shape.num_elements()
        for w in map(private.backing_variable, layer.weights)
        if w is not None and (w.shape.rank or 0) > 1
    )
    sizes = size, size * (len(parts) == 1 and type(layer).__name__ != "Embedding")
    if size and all(part.built for part in parts):
        _matrices[layer] = sizes
    return sizes


def _count(weights: int, output: Any) -> None:
    """Each position of a layer's output takes about one multiply-add for each weight."""
    if isinstance(output, tf.Tensor) and output.shape.rank and not tf.is_symbolic_tensor(output):
        cost = weights * output.shape[:-1].num_elements()
        cost *= state.rows.total / state.rows.count if state.rows else 1
        _core.count_arithmetic(cost * bool(state.rows), cost)


def _divide(
    keras: private.Keras, layer: Any, call: Original, args: Any, kwargs: Any, allows: Any
) -> Any:
    if not context.can_divide() or keras.is_pretending():
        return call(*args, **kwargs)
    leaves = [transport.as_tensor(leaf) for leaf in tf.nest.flatten((args, kwargs))]
    tensors = _with_attached([leaf for leaf in leaves if not catalogue.is_setting(leaf)])
    if not (
        tensors
        and all(transport.is_dense(tensor) and tensor.shape.rank for tensor in tensors)
        and len({tensor.shape[0] for tensor in tensors}) == 1
        and tensors[0].shape[0] >= world.current().size
        and allows(keras, layer, *tf.nest.pack_sequence_as((args, kwargs), leaves))
    ):
        return call(*args, **kwargs)
    variables = private.access(consistency.variables_among(layer.variables))
    handles = [variable.handle for variable in variables]
    if private.allows_more_than_a_gradient(tensors + handles):
        return call(*args, **kwargs)

    name = f"{type(layer).__name__} '{layer.name}'"
    consistency.adopt(layer)
    agreed = ops.agree(tensors, f"the inputs of {name}")
    run = _Run(Rows(agreed[0].shape[0]), agreed, variables, name)
    with steps.within(name), run.tape:
        parts = _convert(leaves, tensors, [ops.scatter(x, run.rows.span) for x in agreed])
        args, kwargs = tf.nest.pack_sequence_as((args, kwargs), parts)
        with context.setting(rows=run.rows):
            outputs = call(*args, **kwargs)
        results = tf.nest.flatten(outputs)
        parts = _with_attached([result for result in results if result is not None])
        wholes = [ops.gather(part, run.rows.span, f"the call of {name}") for part in parts]
    return tf.nest.pack_sequence_as(outputs, _convert(results, parts, run.hand_over(wholes)))


def _with_attached(values: list[Any]) -> list[Any]:
    """The values, and then the masks and logits that Keras has hung on them; each once."""
    extras = [extra for value in values for extra in transport.attached(value).values()]
    return list({id(value): value for value in values + extras}.values())


def _convert(leaves: list[Any], old: list[Tensor], new: list[Tensor]) -> list[Any]:
    """The leaves, with each old tensor replaced by its new one, also where it hangs on another."""
    changes = {id(before): after for before, after in zip(old, new)}
    for before, after in zip(old, new):
        for name, extra in transport.attached(before).items():
            setattr(after, name, changes.get(id(extra)))
    return [changes.get(id(leaf), leaf) for leaf in leaves]


class _Run:
    """One call's derivative."""

    def __init__(self, rows: Rows, inputs: list[Tensor], variables: list[Any], name: str) -> None:
        is_watched = private.record.should_record_backprop
        self.rows, self._name = rows, name
        self._inputs = [x for x in inputs if x.dtype.is_floating and is_watched([x])]
        self._variables = [v for v in variables if v.dtype.is_floating and is_watched([v.handle])]
        self._cotangents: list[tuple[Tensor, Tensor]] = []
        self.tape = tf.GradientTape(watch_accessed_variables=False)
        with self.tape:
            self.tape.watch(self._inputs + self._variables)

    def hand_over(self, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs for the script. They hang on a token, so that the tape makes no zeros for
        those that a loss leaves out, whose weights must get None."""
        token, record = tf.constant(0.0), private.record.record_operation
        record("MatexRun", [token], self._inputs + [v.handle for v in self._variables], self._back)
        with private.record.stop_recording():
            copies = [tf.identity(output) for output in outputs]
        for output, copy in zip(outputs, copies):
            if copy.dtype.is_floating:
                record("MatexOutput", [copy], [token], functools.partial(self._arrive, output))
        return copies

    def _arrive(self, output: Tensor, cotangent: Any) -> list[Tensor]:
        self._cotangents.append((output, tf.convert_to_tensor(cotangent)))
        return [tf.zeros([])]

    def _back(self, _: Tensor) -> list[Any]:
        outputs, cotangents = map(list, zip(*self._cotangents))

        def compute() -> list[Any]:
            with context.setting(rows=self.rows):
                return self.tape.gradient(outputs, self._inputs + self._variables, cotangents)

        variables = dict(enumerate(self._variables, len(self._inputs)))
        is_seen = private.record.should_record_backprop(cotangents) or private.in_forward_mode(
            cotangents
        )
        if tf.executing_eagerly() and not is_seen:
            with steps.within(self._name):
                return buckets.summed(compute, variables, tf.constant(1.0, tf.float64))
        gradients = compute()  # as for a Jacobian: these ops are vectorized, or differentiated
        what = f"a gradient of {self._name}"
        return [
            buckets.summed_at_once(g, what) if i in variables else g
            for i, g in enumerate(gradients)
        ]
