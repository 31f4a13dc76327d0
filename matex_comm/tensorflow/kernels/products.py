"""Describes a product of two tensors to the core, which hands its matrices to BLAS as they lie."""

import itertools
import string
from collections.abc import Sequence
from typing import NamedTuple

from matex_comm.tensorflow.graphs.ir import Node
from matex_comm.tensorflow.partition.rules.contractions import matrix_axes

_CAPITALS = string.ascii_uppercase
_ROWS, _COLUMNS, _TERMS = (0, 2), (1, 2), (0, 1)  # the tensors that have such an axis


class Equation(NamedTuple):
    """A letter for each axis of both operands and of the result."""

    terms: tuple[str, str, str]
    broadcast: str  # the letters for which a length of 1 meets any other


def equation(node: Node, left: int, right: int) -> Equation | None:
    """For operands of these ranks. None if the op also takes a diagonal, or sums one operand."""
    if node.op == "Einsum":
        text = node.attr("equation")
    else:
        a, b = matrix_axes(node)
        text = f"...{a},...{b}->...mn"
    a, b, y = text.replace("->", ",").split(",")
    spare = "".join(letter for letter in _CAPITALS if letter not in text)
    counts = [
        rank - len(term) + 3 if "..." in term else 0 for term, rank in ((a, left), (b, right))
    ]
    a, b, y = terms = [
        term.replace("...", spare[:count][::-1])
        for term, count in zip((a, b, y), (*counts, max(counts)))
    ]
    is_plain = (len(a), len(b)) == (left, right) and all(
        len({*each}) == len(each) for each in terms
    )
    if not is_plain or any((a + b + y).count(letter) < 2 for letter in a + b + y):
        return None
    return Equation((a, b, y), spare[: min(counts)])


def program(equation: Equation, lengths: dict[str, int]) -> list[int] | None:
    """As `compute_product` takes it. None if no matrix lies along some tensor's last axis."""
    terms = equation.terms
    runs = _runs(equation)
    matrix = []
    for kind in (_ROWS, _COLUMNS, _TERMS):
        alike = [run for run in runs if _holders(terms, run[0]) == kind]
        last = [run for run in alike if any(term.endswith(run) for term in terms)]
        matrix.append(max(last or alike, key=lambda run: _size(run, lengths), default=""))
    if not all(not term or term[-1] in "".join(matrix) for term in terms):
        return None
    groups = matrix + [run for run in reversed(runs) if run not in matrix]
    group_of = {letter: place for place, run in enumerate(groups) for letter in run}
    labels = list(group_of)
    axes = ((labels.index(k), group_of[k], k in equation.broadcast) for k in "".join(terms))
    return [len(groups), *map(len, terms), *map(int, itertools.chain(*axes))]


def _holders(terms: Sequence[str], letter: str) -> tuple[int, ...]:
    return tuple(place for place, term in enumerate(terms) if letter in term)


def _size(run: str, lengths: dict[str, int]) -> int:
    return sum(lengths[letter].bit_length() - 1 for letter in run)


def _runs(equation: Equation) -> list[str]:
    """Letters that follow each other in every tensor that has one of them, and so act as one."""
    terms, runs = equation.terms, list[str]()
    for letter in dict.fromkeys("".join(terms)):
        holders, before = _holders(terms, letter), runs[-1][-1] if runs else ""
        follows = len(holders) < 3 and before and _holders(terms, before) == holders
        if follows and all(before + letter in terms[place] for place in holders):
            runs[-1] += letter
        else:
            runs.append(letter)
    return runs
