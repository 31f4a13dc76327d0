"""Runs an eager call of Keras's own code as a traced function, which is then divided like any.

Where more than a first derivative may be taken, the call runs as it is.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow import consistency, context, private
from matex_comm.tensorflow.eager import catalogue
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.private import Tensor

Original = Callable[..., Any]
_MOST_TRACES = 12  # of a layer whose settings keep changing, after which it runs as it is
_SCALARS = {bool, int, float, str, type(None)}


class _Form(NamedTuple):
    """Where tensors lie in a structure, and which of them hang on which, as masks and logits do."""

    structure: Any
    leaves: list[int | tuple[Any]]  # a place among the tensors, or a setting
    attached: list[dict[str, int]]

    def unpack(self, tensors: list[Tensor]) -> Any:
        for tensor, hung in zip(tensors, self.attached):
            for name, place in hung.items():
                setattr(tensor, name, tensors[place])
        leaves = [tensors[leaf] if isinstance(leaf, int) else leaf[0] for leaf in self.leaves]
        return tf.nest.pack_sequence_as(self.structure, leaves)


class _Packed:
    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self.tensors = _with_attached([leaf for leaf in leaves if type(leaf) not in _SCALARS])
        places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        self.form = _Form(
            tf.nest.map_structure(lambda _: None, structure),
            [places.get(id(leaf), (leaf,)) for leaf in leaves],
            [{n: places[id(x)] for n, x in _attached(t).items()} for t in self.tensors],
        )


@dataclass
class _Trace:
    specs: list[tf.TensorSpec]
    function: Any = None  # None if the call cannot be traced
    outputs: Any = None  # their `_Form`
    surroundings: dict[str, Any] = field(default_factory=dict)  # as the call leaves them


@dataclass
class _Record:
    weights: int  # in the kernels within the layer
    own_weights: int  # in those that it applies itself
    traces: dict[Hashable, _Trace] = field(default_factory=dict)
    count: int = 0


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()


def call_layer(
    keras: private.Keras, original: Original, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(layer, "built", False) or isinstance(layer, keras.Model):
        return original(layer, *args, **kwargs)
    return _call(keras, layer, functools.partial(original, layer), False, args, kwargs)


def call_model(
    keras: private.Keras, original: Original, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not tf.executing_eagerly():
        return original(model, *args, **kwargs)
    return _call(keras, model, functools.partial(original, model), True, args, kwargs)


def _call(
    keras: private.Keras, layer: Any, call: Original, is_model: bool, args: Any, kwargs: Any
) -> Any:
    if not context.can_divide() or keras.is_pretending():
        return call(*args, **kwargs)
    record = _record_of(layer)
    if record.weights and record.count <= _MOST_TRACES:
        given = _Packed((args, kwargs), [_as_tensor(x) for x in tf.nest.flatten((args, kwargs))])
        variables = private.access(consistency.variables_among(layer.variables))
        if _may_trace(given.tensors, variables) and catalogue.allows(keras, layer, is_model):
            key = repr((given.form, keras.surroundings())), _state(layer, variables)
            trace = _trace_for(record, key, given, call, keras, type(layer).__name__)
            if trace.function:
                keras.leave_behind(trace.surroundings)
                return trace.outputs.unpack(trace.function(*given.tensors))
    outputs = call(*args, **kwargs)
    _count(record.own_weights, next(iter(tf.nest.flatten(outputs)), None))
    return outputs


def _may_trace(tensors: list[Any], variables: list[Any]) -> bool:
    is_eager = all(type(t) is private.EagerTensor and t.dtype not in ir.OPAQUE for t in tensors)
    handles = [variable.handle for variable in variables]
    return bool(tensors) and is_eager and not private.allows_more_than_a_gradient(tensors + handles)


def _trace_for(
    record: _Record, key: Hashable, given: _Packed, call: Original, keras: private.Keras, name: str
) -> _Trace:
    """Lengths that have been seen to change are left open."""
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in given.tensors]
    key = key, tuple((spec.dtype, spec.shape.rank) for spec in specs)
    if known := record.traces.get(key):
        if all(new.is_subtype_of(old) for new, old in zip(specs, known.specs)):
            return known
        specs = [old.most_specific_common_supertype([new]) for new, old in zip(specs, known.specs)]
    trace = record.traces[key] = _Trace(specs)
    record.count += 1
    borrowed: list[Any] = [call, given.form]  # emptied below, or the function would keep the layer

    def traced(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = borrowed[1].unpack(list(tensors))
        outputs = borrowed[0](*args, **kwargs)
        packed = _Packed(outputs, tf.nest.flatten(outputs))
        if _go_together([leaf for leaf in tf.nest.flatten(outputs) if leaf is not None]):
            trace.outputs = packed.form
        return packed.tensors

    traced.__name__ = name
    with contextlib.suppress(Exception):  # the call itself will say what is wrong, if anything is
        function = tf.function(traced, autograph=False).get_concrete_function(*specs)
        trace.function, trace.surroundings = trace.outputs and function, keras.surroundings()
    borrowed.clear()
    return trace


def _go_together(outputs: list[Tensor]) -> bool:
    """Whether a tape may take these for the results of one op. It then finds a gradient, and never
    None, for all that any of them depends on, and none of one output with respect to another."""
    reals = {each.op for each in outputs if each.dtype.is_floating}
    if len(reals) <= 1:
        return True
    sources = [private.ancestors([op]) - {op} for op in reals]
    leaves = [{op for op in ops if op.type == "Placeholder"} for ops in sources]
    return all(map(reals.isdisjoint, sources)) and all(each == leaves[0] for each in leaves)


def _state(layer: Any, variables: list[Any]) -> Hashable:
    """All that a trace may have taken from the layer's attributes."""
    values = (value for part in private.layers_in(layer) for value in private.settings_of(part))
    handles = ((private.serial_number(v.handle), v.trainable) for v in variables)
    return *(value if type(value) in _SCALARS else _summary(value) for value in values), *handles


def _summary(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, list | tuple) and all(type(each) in _SCALARS for each in value):
        return tuple(value)
    return private.serial_number(value) if type(value) is private.EagerTensor else id(value)


def _record_of(layer: Any) -> _Record:
    if layer in _records:
        return _records[layer]
    parts = private.layers_in(layer)
    size = sum(
        w.shape.num_elements()
        for w in map(private.backing_variable, layer.weights)
        if w is not None and (w.shape.rank or 0) > 1
    )
    is_lookup = type(layer).__name__ == "Embedding"
    record = _Record(size * (not is_lookup), size * (len(parts) == 1 and not is_lookup))
    if size and all(part.built for part in parts):
        _records[layer] = record
    return record


def _count(weights: int, output: Any) -> None:
    """Each position of a layer's output takes about one multiply-add for each weight."""
    if weights and type(output) is private.EagerTensor and output.shape.rank:
        _core.count_arithmetic(0, weights * output.shape[:-1].num_elements())


def _as_tensor(value: Any) -> Any:
    """An array as a tensor, as Keras would convert it; anything else as it is."""
    is_array = isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc"
    return tf.convert_to_tensor(value) if is_array else value


def _attached(tensor: Any) -> dict[str, Any]:
    """The mask and the logits that Keras has hung on a tensor."""
    found = {name: getattr(tensor, name, None) for name in (private.MASK, private.LOGITS)}
    return {name: value for name, value in found.items() if value is not None}


def _with_attached(values: list[Any]) -> list[Any]:
    found = {id(value): value for value in values}
    extras = [x for value in values for x in _attached(value).values() if id(x) not in found]
    return _with_attached(values + extras) if extras else list(found.values())
