"""Products of matrices, and batches of factorizations and transforms."""

from collections.abc import Hashable
from typing import Any

from matex_comm.tensorflow.graphs.ir import Node
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import (
    Op,
    Rule,
    Unknown,
    broadcast,
    every,
    rule,
)


def matrix_axes(node: Node) -> list[str]:
    """The last two of each operand, where the result's are "mn"."""
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    return [axes[::-1] if node.attr(flag) else axes for axes, flag in zip(("mk", "kn"), flags)]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", heavy=True)
def _matmul(op: Op) -> Rule:
    a, b = op.shapes()
    if min(len(a), len(b)) < 2:
        raise Unknown
    left, right = matrix_axes(op.node)
    operands, labels, sizes = broadcast([a[:-2], b[:-2]])
    inner = a[left.index("k") - 2]
    return Rule(
        [[*operands[0], *left], [*operands[1], *right]],
        [[*labels, "m", "n"]],
        [[*sizes, None, None]],
        arithmetic=lambda shapes: dims.product([*shapes[0], inner]),
    )


@rule("Einsum", heavy=True)
def _einsum(op: Op) -> Rule:
    terms, _, result = op.attr("equation").partition("->")
    shapes, parts = op.shapes(), [term.partition("...") for term in terms.split(",")]
    middles = [s[len(head) : len(s) - len(tail)] for s, (head, _, tail) in zip(shapes, parts)]
    operands, labels, sizes = broadcast(middles)
    inputs: list[list[Any]] = [[*h, *mid, *t] for (h, _, t), mid in zip(parts, operands)]
    head, dots, tail = result.partition("...")
    output: list[Hashable] = [*head, *(labels if dots else ()), *tail]
    length = {k: d for axes, shape in zip(inputs, shapes) for k, d in zip(axes, shape)}
    shape = [*map(length.get, head), *(sizes if dots else ()), *map(length.get, tail)]
    repeated = {k for axes in (*inputs, output) for k in axes if axes.count(k) > 1}
    summed = [d for k, d in length.items() if k is not None and k not in output]
    return Rule(
        [[None if k in repeated else k for k in axes] for axes in inputs],
        [[None if k in repeated else k for k in output]],
        [shape],
        arithmetic=lambda shapes: dims.product([*shapes[0], *summed]),
    )


@rule("Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve", heavy=True)
def _factorization(op: Op) -> Rule:
    shapes = op.shapes()
    if min(map(len, shapes)) < 2:
        raise Unknown
    operands, labels, sizes = broadcast([shape[:-2] for shape in shapes])
    return Rule(
        [[*axes, None, None] for axes in operands],
        [[*labels, None, None]],
        [[*sizes, *shapes[-1][-2:]]],
        arithmetic=lambda outputs: dims.product([*outputs[0], shapes[0][-1]]),
    )


_TRANSFORMS = " ".join(
    i + r + "FFT" + d for i in ("", "I") for r in ("", "R") for d in ("", "2D", "3D")
)


@rule(_TRANSFORMS, heavy=True)
def _transform(op: Op) -> Rule:
    count, rank = int(op.type[-2]) if op.type.endswith("D") else 1, op.rank(0)
    axes = every(rank, range(rank - count, rank))
    depth = dims.estimate(op.shape(0)[-count:]).bit_length()
    return Rule(
        [axes],
        [axes],
        [None if "R" in op.type else op.shape(0)],
        arithmetic=lambda shapes: dims.product([*shapes[0], depth]),
    )


@rule("SparseTensorDenseMatMul", heavy=True)
def _sparse_matmul(op: Op) -> Rule:
    """By the dense columns, or by its entries, which are a graph's edges."""
    entries, dense, sizes = op.shape(1), op.shape(3), op.sizes(2)
    if (len(entries), len(dense), len(sizes)) != (1, 2, 2):
        raise Unknown
    columns = dense[0 if op.attr("adjoint_b") else 1]
    return Rule(
        [["entry", None], ["entry"], [], [None, "column"][:: -1 if op.attr("adjoint_b") else 1]],
        [[None, "column"]],
        [[sizes[1 if op.attr("adjoint_a") else 0], columns]],
        arithmetic=lambda _: dims.product([*entries, columns]),
    )
