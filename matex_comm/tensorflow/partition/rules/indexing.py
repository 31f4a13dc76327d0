"""Ops that pick elements out by position."""

from typing import Any

from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Unknown, every, normal, rule


@rule("Slice")
def _slice(op: Op) -> Rule:
    shape, begin, sizes = op.shape(0), op.sizes(1), op.sizes(2)
    if not len(shape) == len(begin) == len(sizes):
        raise Unknown
    axes = [
        axis if first == 0 and size in (-1, dim) else None
        for axis, (dim, first, size) in enumerate(zip(shape, begin, sizes))
    ]
    for axis, (dim, first) in enumerate(zip(shape, begin)):
        if sizes[axis] == -1:
            sizes[axis] = dim - first if isinstance(dim, int) and isinstance(first, int) else None
    return Rule([axes], [axes], [sizes], {2: axes})


def subscripts(op: Op, rank: int, first: int) -> list[Any]:
    """A strided slice as Python writes it: None, an index, or a slice. `...` stands for unknown."""
    masks = [
        op.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    ]
    found: list[Any] = []
    dots = None
    for place, triple in enumerate(zip(*(op.sizes(first + k) for k in range(3)))):
        begin, end, stride = (n if isinstance(n, int) else ... for n in triple)
        from_start, to_end, ellipsis, new, shrink = (mask >> place & 1 for mask in masks)
        if ellipsis:
            dots = len(found)
        elif new or shrink:
            found.append(None if new else begin)
        else:
            found.append(slice(None if from_start else begin, None if to_end else end, stride))
    missing = rank - sum(item is not None for item in found)
    if missing < 0:
        raise Unknown
    dots = len(found) if dots is None else dots
    return [*found[:dots], *[slice(None, None, 1)] * missing, *found[dots:]]


def _strided(op: Op, shape: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The labels of the source and of the slice, and the sizes of the slice."""
    source: list[Any] = []
    result: list[tuple[Any, Any]] = []
    for item in subscripts(op, len(shape), 1):
        if item is None:
            result.append((None, 1))
            continue
        axis, dim = len(source), shape[len(source)]
        is_slice = isinstance(item, slice)
        all_of_it = is_slice and item.start in (None, 0) and (item.stop, item.step) == (None, 1)
        source.append(axis if all_of_it else None)
        if all_of_it or (is_slice and item == slice(None, None, -1)):
            result.append((source[-1], dim))
        elif is_slice:
            known = isinstance(dim, int) and ... not in (item.start, item.stop, item.step)
            result.append((None, len(range(dim)[item]) if known and item.step else None))
    return source, [label for label, _ in result], [size for _, size in result]


@rule("StridedSlice")
def _strided_slice(op: Op) -> Rule:
    source, labels, sizes = _strided(op, op.shape(0))
    ends = [(s.start or 0, s.stop) for s in subscripts(op, op.rank(0), 1) if isinstance(s, slice)]
    takes_one = any(isinstance(start, int) and stop == (start + 1 or None) for start, stop in ends)
    return Rule([source], [labels], [sizes], may_broadcast=takes_one)


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op) -> Rule:
    shape = op.sizes(0)
    source, labels, _ = _strided(op, shape)
    return Rule([[], [], [], [], labels], [source], [shape], {0: source})


@rule("GatherV2")
def _gather(op: Op) -> Rule:
    (source, indices), at = op.shapes(2), op.axis(2, op.rank(0))
    shared = op.attr("batch_dims", 0)
    shared += len(indices) * (shared < 0)
    if not 0 <= shared <= min(at, len(indices)):
        raise Unknown
    picks = [*range(shared), *(("index", axis) for axis in range(shared, len(indices)))]
    output = [*range(at), *picks[shared:], *range(at + 1, len(source))]
    return Rule([every(len(source), [at]), picks], [output])


@rule("ResourceGather")
def _gather_from_variable(op: Op) -> Rule:
    traced = op.node.outputs[0].traced_shape()
    if op.attr("batch_dims") or traced is None or len(traced) < op.rank(1):
        raise Unknown
    picks = every(op.rank(1))
    return Rule([[], picks], [[*picks, *[None] * (len(traced) - len(picks))]])


@rule("GatherNd")
def _gather_nd(op: Op) -> Rule:
    source, indices = op.shapes()
    if not indices or not isinstance(depth := indices[-1], int):
        raise Unknown
    picks = every(len(indices) - 1)
    rest = source[depth:]
    return Rule([[], [*picks, None]], [[*picks, *[None] * len(rest)]], [[*indices[:-1], *rest]])


@rule("OneHot")
def _one_hot(op: Op) -> Rule:
    axes, shape = every(op.rank(0)), op.shape(0)
    at = normal(op.attr("axis"), len(axes) + 1)
    return Rule(
        [axes], [[*axes[:at], None, *axes[at:]]], [[*shape[:at], *op.sizes(1), *shape[at:]]]
    )


@rule("Range")
def _range(op: Op) -> Rule:
    start, limit, step = (op.sizes(index) for index in range(3))
    if (start, step) != ([0], [1]) or limit[0] is None or dims.factor_of(limit[0]) < 0:
        raise Unknown
    return Rule(shapes=[limit])


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks(op: Op) -> Rule:
    """The blocks lie outside the rows, so no cut carries over; but the rows stay known."""
    shape, blocks = op.shape(0), dims.product(op.ints(1))
    to_batch = op.type == "SpaceToBatchND"
    rows = dims.product([shape[0], blocks]) if to_batch else dims.quotient(shape[0], blocks)
    return Rule(shapes=[[rows, *[None] * (len(shape) - 1)]])
