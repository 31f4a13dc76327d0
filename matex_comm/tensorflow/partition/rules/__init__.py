"""The ops that we can divide, by family. An op without a rule runs on whole tensors."""

from collections.abc import Hashable

import numpy as np

from matex_comm.tensorflow.graphs.ir import Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim
from matex_comm.tensorflow.partition.facts import Fact
from matex_comm.tensorflow.partition.rules import (
    contractions,
    convolutions,
    diagonals,
    draws,
    elementwise,
    images,
    indexing,
    integers,
    layout,
    recurrent,
    reductions,
    segments,
    slices,
)
from matex_comm.tensorflow.partition.rules.base import HEAVY, RULES, Op, Rule, Site, Unknown

__all__ = ["HEAVY", "RULES", "Rule", "Site", "apply"]
# Importing a family registers its rules.
__all__ += ["contractions", "convolutions", "diagonals", "draws", "elementwise", "images"]
__all__ += ["indexing", "layout", "recurrent", "reductions", "segments", "slices"]


def apply(node: Node, facts: list[Fact]) -> tuple[list[Fact], Rule | None]:
    """The facts of the op's outputs, and its rule for these inputs."""
    op = Op(node, facts)
    weight = node.op == "ReadVariableOp" or any(map(_is_reference, node.inputs))
    weight = weight or (any(fact.weight for fact in facts) and not any(map(_is_data, facts)))
    try:
        rule = RULES[node.op](op) if node.op in RULES else None
    except Unknown:
        rule = None
    shapes = _settle(rule, op) if rule else [None] * len(node.outputs)
    values = integers.fold(op) or [None] * len(node.outputs)
    return [
        Fact(value.shape if shape is None and _is_array(value, out) else shape, value, weight)
        for shape, value, out in zip(shapes, values, node.outputs)
    ], rule


def _is_reference(value: Value) -> bool:
    """A TF 1 variable."""
    return not value.is_plain and value.dtype.base_dtype != value.dtype


def _is_data(fact: Fact) -> bool:
    return not (fact.weight or fact.value is not None or fact.shape == ())


def _is_array(value: object, output: Value) -> bool:
    return isinstance(value, np.ndarray) and output.is_plain


def _settle(rule: Rule, op: Op) -> list[tuple[Dim | None, ...] | None]:
    """Find which labels can be used, and the shapes of the outputs."""
    lengths: dict[Hashable, list[Dim]] = {}
    barred: set[Hashable] = set()
    for axes, fact, value in zip(rule.inputs, op.facts, op.node.inputs):
        if axes and len(axes) != len(fact.shape or ()):
            barred.update(label for labels in rule.inputs for label in labels)
        for label, dim in zip(axes, fact.shape or ()):
            if label is not None and dim is not None:
                lengths.setdefault(label, []).append(dim)
                barred.update(() if value.is_plain else [label])
    shapes: list[tuple[Dim | None, ...] | None] = []
    for place, value in enumerate(op.node.outputs):
        labels = rule.outputs[place] if place < len(rule.outputs) else None
        given = rule.shapes[place] if place < len(rule.shapes) else None
        if labels is None:
            shapes.append(None if given is None else tuple(given))
            continue
        shape = list([None] * len(labels) if given is None else given)
        for axis, label in enumerate(labels):
            if label is None:
                continue
            if (size := shape[axis]) is not None:
                lengths.setdefault(label, []).append(size)
            elif label in lengths and not _differ(rule, label):
                shape[axis] = lengths[label][0]
            else:
                barred.add(label)
            barred.update(() if value.is_plain else [label])
        shapes.append(tuple(shape))
    for label, sizes in lengths.items():
        equal = _differ(rule, label) or all(dims.assume_equal(sizes[0], n) for n in sizes[1:])
        if equal and label not in barred:
            rule.lengths[label] = sizes
    return shapes


def _differ(rule: Rule, label: Hashable) -> bool:
    """Whether axes with this label may differ in length."""
    return rule.regroups or label in rule.windows or (label == 0 and rule.blocks != (1, 1))
