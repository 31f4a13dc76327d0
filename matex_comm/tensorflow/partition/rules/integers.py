"""Follows the arithmetic on shapes and axes. The ops stay in the graph; we only learn from them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.facts import MOST_VALUES, Broadcast, array, scalar
from matex_comm.tensorflow.partition.rules.base import Op, Unknown
from matex_comm.tensorflow.partition.rules.slices import subscripts

_FOLLOWED = (tf.int32, tf.int64, tf.bool)
_STATIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Add", "AddV2"], operator.add),
    "Sub": operator.sub,
    "Neg": operator.neg,
    "FloorMod": operator.mod,
    "FloorDiv": operator.floordiv,
    "Maximum": max,
    "Minimum": min,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessEqual": operator.le,
    "GreaterEqual": operator.ge,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
}


def fold(op: Op) -> list[Any] | None:
    """The values of the op's outputs, as far as they are known."""
    outputs = op.node.outputs
    if op.type == "Identity":
        return [op.facts[0].value]
    if op.type not in _FOLDS or not outputs or outputs[0].dtype not in _FOLLOWED:
        return None
    try:
        values = _FOLDS[op.type](op)
    except (Unknown, ArithmeticError, IndexError, TypeError, ValueError):
        return None  # if the op is at fault, it will say so when it runs
    values = values if isinstance(values, list) else [values]
    return [value if getattr(value, "size", 0) <= MOST_VALUES else None for value in values]


def _each(function: Callable[..., Any]) -> Callable[[Op], np.ndarray]:
    def over_elements(op: Op) -> np.ndarray:
        operands = np.broadcast_arrays(*map(op.array, range(len(op.facts))))
        results = [function(op, *items) for items in zip(*(each.flat for each in operands))]
        return array(results).reshape(operands[0].shape)

    return over_elements


def _arithmetic(op: Op, *items: Any) -> Any:
    if all(isinstance(item, int) for item in items):
        return int(_STATIC[op.type](*items))
    if None in items:
        return None
    if op.type == "FloorDiv" and isinstance(items[1], int):
        return dims.quotient(*items)
    if op.type in ("Add", "AddV2", "Sub") and items[1] == 0:
        return items[0]
    if op.type in ("Minimum", "Maximum") and items[0] == items[1]:
        return items[0]
    return 0 if op.type == "Sub" and items[0] == items[1] else None


def _constant(op: Op) -> np.ndarray:
    tensor = op.attr("value")
    if np.prod([dim.size for dim in tensor.tensor_shape.dim]) > MOST_VALUES:
        raise Unknown
    return tf.make_ndarray(tensor).astype(np.int64).astype(object)


def _cast(op: Op) -> np.ndarray:
    values = op.array(0)
    too_large = any(isinstance(n, int) and abs(n) >= 2**31 for n in values.flat)
    if op.node.outputs[0].dtype == tf.bool or too_large:
        raise Unknown
    return values


def _product(op: Op) -> np.ndarray:
    if op.rank(0) != 1 or op.axes(1, 1) != [0]:
        raise Unknown
    result = scalar(None if None in op.sizes(0) else dims.product(op.sizes(0)))
    return result.reshape([1] * op.attr("keep_dims"))


def _strided_slice(op: Op) -> np.ndarray:
    items = subscripts(op, op.rank(0), 1)
    if any(item is ... for item in items):
        raise Unknown
    return op.array(0)[(*items, ...)]


def _slice(op: Op) -> np.ndarray:
    ends = [None if size == -1 else begin + size for begin, size in zip(op.ints(1), op.ints(2))]
    return op.array(0)[tuple(map(slice, op.ints(1), ends))]


def _gather(op: Op) -> np.ndarray:
    if op.rank(0) != 1 or op.attr("batch_dims") or min(op.ints(1), default=0) < 0:
        raise Unknown
    return array(op.sizes(0)[index] for index in op.ints(1)).reshape(op.array(1).shape)


def _range(op: Op) -> np.ndarray:
    values = range(*(op.ints(index)[0] for index in range(3)))
    if len(values) > MOST_VALUES:
        raise Unknown
    return array(values)


def _fill(op: Op) -> np.ndarray:
    if (count := int(np.prod(op.ints(0)))) > MOST_VALUES:
        raise Unknown
    return array(op.sizes(1) * count).reshape(op.ints(0))


def _stitch(op: Op) -> np.ndarray:
    count, merged = op.attr("N"), dict[int, Any]()
    for part in range(count):
        merged.update(zip(op.ints(part), op.sizes(count + part), strict=True))
    return array(merged.get(index) for index in range(max(merged) + 1))


def _offsets(op: Op) -> list[np.ndarray]:
    shapes = [op.sizes(index) for index in range(1, len(op.facts))]
    at, found = op.axis(0, len(shapes[0])), []
    for place, shape in enumerate(shapes):
        before = [earlier[at] for earlier in shapes[:place]]
        offset = sum(before) if all(isinstance(size, int) for size in before) else None
        found.append(array(offset if axis == at else 0 for axis in range(len(shape))))
    return found


def _broadcast_axes(op: Op) -> list[Broadcast]:
    a, b = op.sizes(0), op.sizes(1)
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b

    def summed(own: list[Any], other: list[Any]) -> Broadcast:
        certain = {axis for axis, dim in enumerate(own) if dim == 1}
        possible = {
            axis
            for axis, (dim, theirs) in enumerate(zip(own, other))
            if not isinstance(dim, int) and theirs != 1
            if dim is None or theirs is None or not dims.assume_equal(dim, theirs)
        }
        return Broadcast(frozenset(certain), frozenset(possible))

    return [summed(a, b), summed(b, a)]


def _difference(op: Op) -> list[np.ndarray]:
    kept = [(place, n) for place, n in enumerate(op.ints(0)) if n not in op.ints(1)]
    return [array(n for _, n in kept), array(place for place, _ in kept)]


def _arrays(op: Op, count: int) -> list[np.ndarray]:
    return [op.array(index) for index in range(count)]


_FOLDS: dict[str, Callable[[Op], Any]] = {
    **dict.fromkeys(_STATIC, _each(_arithmetic)),
    "Mul": _each(lambda op, a, b: None if None in (a, b) else dims.product([a, b])),
    "SelectV2": _each(lambda op, test, a, b: (a if test else b) if isinstance(test, int) else None),
    "ZerosLike": _each(lambda op, _: 0),
    "OnesLike": _each(lambda op, _: 1),
    "Const": _constant,
    "Cast": _cast,
    "StopGradient": lambda op: op.array(0),
    "Shape": lambda op: array(op.shape(0)),
    "ShapeN": lambda op: [array(shape) for shape in op.shapes()],
    "Size": lambda op: scalar(dims.product(op.shape(0))),
    "Rank": lambda op: scalar(op.rank(0)),
    "Prod": _product,
    "Pack": lambda op: np.stack(_arrays(op, op.attr("N")), op.attr("axis")),
    "Unpack": lambda op: [
        op.array(0).take([index], op.attr("axis")).squeeze(op.attr("axis"))
        for index in range(op.attr("num"))
    ],
    "ConcatV2": lambda op: np.concatenate(_arrays(op, op.attr("N")), op.ints(-1)[0]),
    "Reshape": lambda op: op.array(0).reshape(op.ints(1)),
    "ExpandDims": lambda op: np.expand_dims(op.array(0), op.ints(1)[0]),
    "Squeeze": lambda op: op.array(0).squeeze(tuple(op.attr("squeeze_dims")) or None),
    "Transpose": lambda op: op.array(0).transpose(op.ints(1)),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "Range": _range,
    "Fill": _fill,
    "DynamicStitch": _stitch,
    "ConcatOffset": _offsets,
    "InvertPermutation": lambda op: array(np.argsort(op.ints(0)).tolist()),
    "ListDiff": _difference,
    "BroadcastGradientArgs": _broadcast_axes,
}
