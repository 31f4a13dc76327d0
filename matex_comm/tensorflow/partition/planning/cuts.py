"""The ways in which one op can be cut along a mesh axis, as its rule allows."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from matex_comm.tensorflow.graphs.ir import Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.dims import Dim, Scope
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    MeshAxis,
    Partial,
    Placement,
    Span,
    Split,
    Step,
    can_combine,
    wholes,
)
from matex_comm.tensorflow.partition.rules import Rule


def fits(split: Split, length: Dim | None) -> bool:
    rows = dims.product([split.outer, split.span.total])
    return length is not None and bool(dims.quotient(dims.resolve(length), rows))


def partial(span: Span, ranks: int) -> Partial:
    """Sums over spans that are on and off together can be added to each other."""
    is_full = isinstance(span.total, int) and span.total >= ranks
    return Partial(Span(ranks, span.home) if is_full else span)


def coincide(a: Placement | None, b: Placement | None, axis: MeshAxis) -> bool:
    """Whether two splits give each rank the same positions."""
    if not (isinstance(a, Split) and isinstance(b, Split)) or axis.cores:
        return False
    is_even = all(isinstance(s.span.total, int) and s.span.total % axis.size == 0 for s in (a, b))
    is_alike = is_even or a.span.total == b.span.total
    return is_alike and (a.axis, a.outer, a.span.home) == (b.axis, b.outer, b.span.home)


class Cuts:
    def __init__(self, analysis: Analysis, ranks: int, across: Mapping[Node, Step]) -> None:
        """`across` has the steps that the other mesh axis has chosen."""
        self._analysis, self._ranks, self._across = analysis, ranks, across

    def following(self, node: Node, place: int, split: Split) -> Step | None:
        """The step that takes this input as it is split, or else with its rows in larger groups."""
        step, rule, total = (
            self.through(node, place, split),
            self._analysis.rules[node],
            split.span.total,
        )
        if step or not (rule.regroups and isinstance(total, int)) or split.span.of_weights:
            return step
        fewer = {math.gcd(total, n) for n in rule.shapes[0] or () if isinstance(n, int)}
        spans = (
            split.span._replace(total=n) for n in sorted(fewer, reverse=True) if n >= self._ranks
        )
        steps = (self.through(node, place, replace(split, span=span)) for span in spans)
        return next(filter(None, steps), None)

    def through(self, node: Node, place: int, split: Split, is_output: bool = False) -> Step | None:
        """The step that takes this input, or gives this output, as it is split."""
        rule = self._analysis.rules[node]
        if rule.regroups:
            shape = rule.shapes[0] if is_output else self._analysis.shape(node.inputs[0])
            outside = [*(shape or [None])[: split.axis], split.outer]
            is_known = place == 0 and rule.inputs and None not in outside
            return self._regrouped(node, rule, outside, split.span) if is_known else None
        sides = rule.outputs if is_output else rule.inputs
        if place >= len(sides) or not (labels := sides[place]):
            return None
        label = labels[split.axis]
        outer = dims.quotient(split.outer, rule.blocks[is_output] if label == 0 else 1)
        return self.along(node, label, split.span, outer) if outer else None

    def along(self, node: Node, label: Hashable, span: Span, outer: Dim = 1) -> Step | None:
        rule = self._analysis.rules[node]
        if label not in rule.lengths or (outer != 1 and label in (*rule.windows, *rule.ordered)):
            return None
        if label in rule.windows:
            if not self._analysis.is_certain(node):
                return None
            span = Span(rule.windows[label].result, span.home)
        elif span.total == 1:
            return None

        def placed(value: Value, labels: Any, runs: int) -> Split | None:
            axis = list(labels).index(label)
            length = self._analysis.shape(value)[axis]
            if label in rule.windows:
                return Split(axis, Span(length, span.home))
            split = Split(axis, span, dims.product([outer, runs if label == 0 else 1]))
            return split if fits(split, length) else None

        wants, gives = list[Any](wholes(node.inputs)), list[Any](wholes(node.outputs))
        for place, labels in enumerate(rule.inputs):
            if label in labels:
                wants[place] = placed(node.inputs[place], labels, rule.blocks[0])
        for place, results in enumerate(rule.outputs):
            if results is not None and label in results:
                gives[place] = placed(node.outputs[place], results, rule.blocks[1])
            elif results is not None and label not in rule.combined:
                gives[place] = partial(span, self._ranks)
        if None in wants or None in gives:
            return None
        sized = {} if label in rule.windows else rule.sizes
        sizes = {place: list(axes).index(label) for place, axes in sized.items() if label in axes}
        return self._allowed(node, Step(wants, gives, span, label, sizes))

    def _regrouped(self, node: Node, rule: Rule, outside: list[Any], span: Span) -> Step | None:
        """Both sides have the same number of elements outside the rows."""
        shapes = self._analysis.shape(node.inputs[0]), rule.shapes[0] or ()
        source, result = (_find(shape, dims.product(outside), span) for shape in shapes)
        if not (source and result and node.inputs[0].is_plain) or span.total == 1:
            return None
        return self._allowed(node, Step([source, WHOLE], [result], span, sizes={1: result.axis}))

    def _allowed(self, node: Node, step: Step) -> Step | None:
        if not (other := self._across.get(node)):
            return step
        pairs = zip([*step.wants, *step.gives], [*other.wants, *other.gives])
        return step if all(can_combine(*pair) for pair in pairs) else None

    def beginnings(self, node: Node, scope: Scope) -> Iterator[Step]:
        """Along the axes of the data, outermost first. A sparse product may also sum them."""
        rule, facts = self._analysis.rules[node], self._analysis.facts
        data = {
            label: (value, axis)
            for value, labels in reversed(list(zip(node.inputs, rule.inputs)))
            for axis, label in enumerate(labels)
            if label in rule.lengths and not facts[value].weight
        }
        kept = [label for label in (rule.outputs or [()])[0] or () if label in data]
        for label in dict.fromkeys([*kept, *(data if node.op.startswith("Sparse") else ())]):
            value, axis = data[label]
            for outer, total in self._factors(value, axis):
                span = Span(total, scope.home(total))
                if rule.regroups:
                    step = self.through(node, 0, Split(axis, span, outer))
                else:
                    step = self.along(node, label, span, outer)
                if step and step.span and step.span.total != 1:
                    yield step

    def _factors(self, value: Value, axis: int) -> list[tuple[Dim, Dim]]:
        """An axis may be several, reshaped into one. For each: the runs of it, and its length."""
        found: list[tuple[Dim, Dim]] = [(1, self._analysis.shape(value)[axis])]
        while rule := self._analysis.rules.get(value.node):
            axes = rule.outputs[value.index] if value.index < len(rule.outputs) else None
            label = axes[axis] if axes else None
            sources = [(v, a) for v, a in zip(value.node.inputs, rule.inputs) if label in a]
            if label not in rule.lengths or label in rule.windows or not sources:
                break
            value, axis = sources[0][0], list(sources[0][1]).index(label)
            shape, whole = self._analysis.shape(value)[axis:], found[0][1]
            runs = rule.blocks[1] if label == 0 else 1
            pairs = [(dims.product([runs, *shape[:n]]), shape[n]) for n in range(len(shape))]
            pairs = pairs if rule.regroups else pairs[:1]
            found[:0] = [p for p in pairs if dims.quotient(whole, dims.product(p)) is not None]
            if runs != 1 or rule.blocks[0] != 1:
                break
        is_usable = (all(s.early for s in dims.symbols_of(outer)) for outer, _ in found)
        return list(dict.fromkeys(pair for pair, ok in zip(found, is_usable) if ok))


def _find(shape: Sequence[Any], outside: Dim, span: Span) -> Split | None:
    """The split of a tensor of this shape that has so many elements outside its rows."""
    for axis, length in enumerate(shape if 0 not in shape else ()):
        outer = dims.quotient(dims.resolve(outside), dims.resolve(dims.product(shape[:axis])))
        if outer is None or length is None:
            break
        is_early = all(symbol.early for symbol in dims.symbols_of(outer))
        if is_early and fits(split := Split(axis, span, outer), length):
            return split
    return None


def crosses(placement: Placement, scopes: list[Scope], shape: object = None) -> bool:
    """Whether the placement means the same in all these scopes, for a tensor of this shape."""
    if not isinstance(placement, Split | Partial):
        return False
    total, home, _ = placement.span
    if not all(scope.sees(total) and scope.home(total) is home for scope in scopes):
        return False
    if isinstance(placement, Partial):
        return True
    is_seen = all(scope.sees(placement.outer) for scope in scopes)
    return is_seen and isinstance(shape, tuple) and fits(placement, shape[placement.axis])
