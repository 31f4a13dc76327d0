"""The forms in which a heavy op can be written: TensorFlow's own, oneDNN's, or the core's."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.kernels import products
from matex_comm.tensorflow.partition.dims import Guess

STOCK, ONEDNN, CORE = "stock", "oneDNN", "core"
Sizes = tuple[int, ...]

_PRODUCTS = {
    **{"MatMul": "_MklMatMul", "BatchMatMulV2": "_MklBatchMatMulV2", "Einsum": "_MklEinsum"},
    **dict.fromkeys(["BatchMatMul", "BatchMatMulV3"], ""),
}
# For each, the place of the input that holds the lengths of its result. That is also its role.
_CONVOLUTIONS = {
    **{"Conv2D": 0, "Conv2DBackpropInput": 1, "Conv2DBackpropFilter": 2},
    **{"Conv3D": 0, "Conv3DBackpropInputV2": 1, "Conv3DBackpropFilterV2": 2},
}
_DEPTHWISE = {
    "DepthwiseConv2dNative" + end: role
    for role, end in enumerate(["", "BackpropInput", "BackpropFilter"])
}
_POOLINGS = ("MaxPoolGrad", "MaxPool3DGrad")
_SOFTMAXES = ("Softmax", "SparseSoftmaxCrossEntropyWithLogits")
CORE_OPS = {
    **dict.fromkeys(_PRODUCTS, "CoreProduct"),
    **dict.fromkeys(_CONVOLUTIONS, "CoreConvolution"),
    **dict.fromkeys(_POOLINGS, "CoreMaxPoolGrad"),
    **dict.fromkeys(_SOFTMAXES, "CoreSoftmax"),
}
TIMED = {*CORE_OPS, *_DEPTHWISE}
_FEWEST, _MOST = 1 << 20, 1 << 26  # multiply-adds: that are worth a trial, and that one needs
_POOLING_COST, _EXPONENTIAL_COST = 16, 64  # multiply-adds in the time of a comparison, of an exp
_LEAST_LENGTH, _FEWEST_POSITIONS = 256, 1024  # below which a trial would say little


class Problem(NamedTuple):
    """An op on tensors of its likely shapes, or on smaller ones that behave like them."""

    op: str
    attrs: tuple[tuple[str, bytes], ...]
    shapes: tuple[Sizes, ...]  # of its inputs
    integers: tuple[int, tf.DType] | None  # the input whose entry in `shapes` is its values
    program: Sizes  # for the core's op; empty if that cannot serve
    onednn: str  # the name of oneDNN's op; empty if that cannot serve
    dtype: tf.DType = tf.float32

    def forms(self) -> list[str]:
        return [CORE] * bool(self.program) + [ONEDNN] * bool(self.onednn) + [STOCK]

    def node(self, inputs: Sequence[Value]) -> Node:
        attrs = {name: ir.AttrValue.FromString(value) for name, value in self.attrs}
        return Node(self.op, "trial", inputs, attrs)


def problem(node: Node, shapes: Sequence[Sizes]) -> Problem | None:
    """None if the op has one form, or is small. `shapes` has those of its inputs and its result."""
    types = [value.dtype for value in node.inputs + node.outputs]
    if not all(map(all, shapes)):
        return None
    if node.op in _PRODUCTS and types in ([tf.float32] * 3, [tf.float64] * 3):
        return _product(node, *shapes[:2])
    if types[-1] != tf.float32:
        return None
    if node.op in _SOFTMAXES:
        return _softmax(node, shapes[0])
    if not node.attr("data_format", "").endswith("C"):
        return None
    if node.op in _POOLINGS:
        return _pooling(node, shapes[0])
    role = (_CONVOLUTIONS | _DEPTHWISE).get(node.op)
    if role is None:
        return None
    x, kernel = (shapes[-1 if place + 1 == role else place] for place in range(2))
    if any(isinstance(length, Guess) for length in (x[-1], *kernel)):  # it may prove to be grouped
        return None
    return _convolution(node, role, x, kernel)


def restate(graph: Graph, choices: Mapping[Node, tuple[Problem, str]]) -> None:
    nodes, graph.nodes = graph.nodes, []
    b, changes = Builder(graph), dict[Value, Value]()
    for node in nodes:
        node.inputs = [changes.get(value, value) for value in node.inputs]
        if node in choices:
            changes[node.outputs[0]] = write(b, node, *choices[node])
        else:
            b.add(node)
    graph.outputs = [changes.get(value, value) for value in graph.outputs]


def write(b: Builder, node: Node, problem: Problem, form: str) -> Value:
    """Change the node to this form and add it. Returns what stands for its result."""
    if form == ONEDNN:
        known = {attr.name for attr in private.op_definition(problem.onednn).attr}
        node.op = problem.onednn
        node.attrs = {name: value for name, value in node.attrs.items() if name in known}
        node.set(_kernel=private.ONEDNN_LABEL)
        if problem.op not in _PRODUCTS and not problem.integers:
            return _on_enough_rows(b, node, 1 + (problem.op == "Conv2D"), len(problem.shapes[0]))
    elif form == CORE:
        node.op = CORE_OPS[node.op]
        node.attrs = {"Tin": ir.types_of(node.inputs), "Tout": ir.types_of(node.outputs)}
        node.inputs = [b.constant(problem.program, tf.int64), *node.inputs]
    return b.add(node).outputs[0]


def _on_enough_rows(b: Builder, node: Node, fewest: int, rank: int) -> Value:
    """oneDNN gives the convolution of no rows a wrong shape, and may take 700 times as long for one
    image, which a last batch can leave a rank. With enough rows, nothing here copies."""
    rows = b.item(b("Shape", node.inputs[0]), 0)
    added = b("Maximum", b("Sub", b.constant(fewest), rows), b.constant(0))
    margins = b("Mul", added, b.constant([[0, 1], *[[0, 0]] * (rank - 1)]))
    node.inputs[0] = b("Pad", node.inputs[0], margins)
    sizes = b("Pack", [rows, *[b.constant(-1)] * (rank - 1)])
    return b("Slice", b.add(node).outputs[0], b.constant([0] * rank), sizes)


def _attrs(node: Node) -> tuple[tuple[str, bytes], ...]:
    public = (name for name in sorted(node.attrs) if not name.startswith("_"))
    return tuple((name, node.attrs[name].SerializeToString()) for name in public)


def _onednn(op: str) -> str:
    """Where oneDNN is on, TensorFlow's own form is oneDNN's. Where the user has turned it off, it
    stays off."""
    is_open = not (private.uses_onednn() or "TF_ENABLE_ONEDNN_OPTS" in os.environ)
    return op if op and is_open and _is_built(op) else ""


@functools.cache
def _is_built(op: str) -> bool:
    return private.op_definition(op) is not None


def _product(node: Node, left: Sizes, right: Sizes) -> Problem | None:
    if not (equation := products.equation(node, len(left), len(right))):
        return None
    a, b, _ = equation.terms
    lengths = dict(sorted(zip(a + b, left + right), key=lambda pair: pair[1]))
    program = products.program(equation, lengths) or ()
    if math.prod(lengths.values()) < _FEWEST:
        return None
    while math.prod(lengths.values()) > _MOST:
        batch = [k for k in lengths if lengths[k] > 1 and (a + b + equation.terms[2]).count(k) == 3]
        longest = max(batch or lengths, key=lengths.__getitem__)
        is_short = not batch and lengths[longest] < 2 * _LEAST_LENGTH
        if is_short and math.prod(lengths.values()) < 4 * _MOST:
            break
        lengths[longest] //= 2
    shapes = tuple(tuple(map(lengths.__getitem__, term)) for term in (a, b))
    dtype = node.outputs[0].dtype
    onednn = _onednn(_PRODUCTS[node.op]) if dtype == tf.float32 else ""
    return Problem(node.op, _attrs(node), shapes, None, tuple(program), onednn, dtype)


def _softmax(node: Node, x: Sizes) -> Problem | None:
    if math.prod(x) * _EXPONENTIAL_COST < _FEWEST or not x:
        return None
    rows = min(math.prod(x[:-1]), _MOST // _EXPONENTIAL_COST // x[-1] + 1, 4 * _FEWEST_POSITIONS)
    labels = (1, node.inputs[1].dtype) if node.inputs[1:] else None
    shapes = ((rows, x[-1]), (0,) * rows)[: len(node.inputs)]
    return Problem(node.op, _attrs(node), shapes, labels, (0,), "")


class _Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    extents: Sizes
    strides: Sizes
    rates: Sizes
    before: Sizes  # the padding; -1 for SAME
    after: Sizes

    @classmethod
    def of(cls, node: Node, extents: Sizes) -> "_Window | None":
        strides, count = node.attr("strides"), len(extents)
        rates = node.attr("dilations") or [1] * len(strides)
        pad = -1 if node.attr("padding") == "SAME" else 0
        pads = node.attr("explicit_paddings") or [pad] * 2 * len(strides)
        is_plain = len(strides) == len(rates) == count + 2 and min(strides + rates) > 0
        if not is_plain or {strides[0], strides[-1], rates[0], rates[-1]} != {1}:
            return None
        fields: Any = (extents, strides[1:-1], rates[1:-1], pads[2:-2:2], pads[3:-2:2])
        return cls(*map(tuple, fields))

    def result(self, source: Sizes) -> Sizes:
        return tuple(
            -(-length // stride) if before < 0 else (length + before + after - reach) // stride + 1
            for length, reach, stride, _, before, after in zip(source, self.reaches(), *self[1:])
        )

    def reaches(self) -> Sizes:
        return tuple((extent - 1) * rate + 1 for extent, rate in zip(self.extents, self.rates))

    def program(self, role: int) -> Sizes:
        """As the core's `Window`."""
        lacking = 3 - len(self.extents)
        fields = ((fill,) * lacking + field for field, fill in zip(self, (1, 1, 1, 0, 0)))
        return role, len(self.extents) + 2, *(n for field in fields for n in field)

    def trial(self, x: Sizes, cost: int) -> Sizes | None:
        """The source for a trial, where each position of the result has this cost."""

        def positions() -> int:
            return sizes[0] * math.prod(self.result(tuple(sizes[1:])))

        is_padded = [before < 0 for before in self.before]
        least = [1, *(1 if padded else n for padded, n in zip(is_padded, self.reaches()))]
        sizes = list(map(max, x[:-1], least))
        if positions() * cost < _FEWEST:
            return None
        for axis, floor in enumerate([2, *(4 * reach for reach in self.reaches())]):
            while positions() > max(2 * _FEWEST_POSITIONS, _MOST // cost) and sizes[axis] > floor:
                sizes[axis] = (sizes[axis] + 1) // 2
        return *sizes, x[-1]


def _convolution(node: Node, role: int, x: Sizes, kernel: Sizes) -> Problem | None:
    window = _Window.of(node, kernel[:-2])
    if not (window and x[-1] == kernel[-2] and (trial := window.trial(x, math.prod(kernel)))):
        return None
    is_depthwise, reaches = node.op in _DEPTHWISE, window.reaches()
    if max(window.rates) > 1 and (is_depthwise or role):  # TensorFlow's kernels differ on those
        return None
    y = trial[0], *window.result(trial[1:-1]), math.prod(kernel[-1 - is_depthwise :])
    # For a map smaller than the kernel, oneDNN falls back on code that is 100 times slower.
    suits = all(length >= reach for length, reach in zip(trial[1:], reaches))
    suits &= (trial[0] > 1 or node.op != "Conv2D") and not node.attr("explicit_paddings")
    return Problem(
        node.op,
        _attrs(node),
        (trial, kernel, y)[: 2 + bool(role)],
        (role - 1, node.inputs[role - 1].dtype) if role else None,
        () if is_depthwise else window.program(role),
        _onednn("_MklNative" + node.op) if suits else "",
    )


def _pooling(node: Node, x: Sizes) -> Problem | None:
    first, *extents, last = node.attr("ksize")
    window = _Window.of(node, tuple(extents))
    if not (window and first == last == 1) or node.attr("explicit_paddings"):
        return None
    if len(x) == 5 and private.uses_onednn():  # it shares a volume's ties out otherwise
        return None
    if not (trial := window.trial(x, _POOLING_COST * x[-1] * math.prod(extents))):
        return None
    y = trial[0], *window.result(trial[1:-1]), x[-1]
    return Problem(node.op, _attrs(node), (trial, y, y), None, window.program(0), "")
