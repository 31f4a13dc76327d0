"""Restates a few ops in terms that can be divided. Each rewrite keeps the graph's meaning."""

from collections import defaultdict
from collections.abc import Callable

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value

# (x, axes) -> the mean and the mean square, in float64, with the reduced axes kept. With
# `corrects`, the mean's rounding is measured and taken out.
MOMENTS = "_Moments"
Readers = dict[Value, list[Node | None]]
Rewrite = Callable[[Builder, Node, Readers], dict[Value, Value]]


def lower(graph: Graph) -> None:
    for each in graph.graphs():
        apply(each, lambda node: _as_a_loop if node.op == "ReduceDataset" and node.bodies else None)
    for each in graph.graphs():
        apply(each, _choose)
        apply(each, lambda node: _join_moments if node.op == "Mean" else None)
        apply(each, lambda node: _sum_and_divide if node.op == "Mean" else None)


def apply(graph: Graph, choose: Callable[[Node], Rewrite | None]) -> None:
    """A rewrite adds nodes, and returns the values that take the place of others."""
    rewrites = {node: rewrite for node in graph.nodes if (rewrite := choose(node))}
    if not rewrites:
        return
    readers, nodes, changes = graph.readers(), graph.nodes, {}
    graph.nodes = []
    builder = Builder(graph)
    for node in nodes:
        first = len(graph.nodes)
        if node in rewrites and (changed := rewrites[node](builder, node, readers)):
            changes.update(changed)
            for old, new in changed.items():
                if old.index == new.index == 0 and not new.node.traced:
                    new.node.traced = defaultdict(type(None), {0: old.traced_shape()}).__getitem__
            node.stateful = False
            for added in graph.nodes[first:]:
                if added.op != "Const":
                    added.control += node.control
        graph.nodes.append(node)
    graph.substitute(changes)
    moved = {old.node: new.node for old, new in changes.items() if old.index == 0}
    for node in graph.nodes:
        node.control = [moved.get(source, source) for source in node.control]
    graph.tidy()


def _choose(node: Node) -> Rewrite | None:
    if node.op.startswith("FusedBatchNorm") and node.attr("is_training"):
        return _batch_norm_gradient if "Grad" in node.op else _batch_norm
    if node.op == "Sum" and node.inputs[1].node.op == "BroadcastGradientArgs":
        return _keep_axes
    if node.op == "RealDiv":
        return _divide_first
    if node.op == "Assert" and reading.COMPILE in node.attrs:
        return _drop
    is_draw = node.op.startswith("Stateless") or "Random" in node.op or "Normal" in node.op
    return _draw_as_xla_does if reading.COMPILE in node.attrs and is_draw else None


def _as_a_loop(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """A dataset's `reduce` would run its function inside tf.data, where the workers have none."""
    [body], (dataset, *given), count = node.bodies, node.inputs, len(node.outputs)
    element = body.args[count : count + len(body.args) - len(given)]
    kinds = {
        "output_types": [arg.outputs[0].dtype for arg in element],
        "output_shapes": [tf.TensorShape(arg.outputs[0].traced_shape()) for arg in element],
    }

    def fetch(b: Builder, iterator: Value, after: list[Node]) -> Value:
        optional = b("IteratorGetNextAsOptional", iterator, **kinds)
        optional.node.control += after
        return optional

    iterator = b("AnonymousIteratorV3", **kinds)
    inputs = [*given, iterator, fetch(b, iterator, [b.node("MakeIterator", dataset, iterator)])]
    condition = Graph([ir.argument(f"input_{i}", value.dtype) for i, value in enumerate(inputs)])
    condition.outputs = [Builder(condition)("OptionalHasValue", condition.args[-1].outputs[0])]
    added = [ir.argument(f"matex_{dtype.name}", dtype) for dtype in (tf.resource, tf.variant)]
    body.args, body.template = [arg for arg in body.args if arg not in element] + added, None
    inner, effects = Builder(body), [each for each in body.nodes if each.stateful]
    values = inner.node("OptionalGetValue", added[1].outputs[0], **kinds)
    values.traced = [arg.outputs[0].traced_shape() for arg in element].__getitem__
    body.substitute({arg.outputs[0]: value for arg, value in zip(element, values.outputs)})
    body.outputs += [arg.outputs[0] for arg in body.args[count:-1]]
    body.outputs.append(fetch(inner, added[0].outputs[0], effects))
    body.tidy()
    loop = b.node("While", inputs, parallel_iterations=1)
    loop.bodies = [condition, body]
    loop.traced = [arg.outputs[0].traced_shape() for arg in body.args].__getitem__
    return dict(zip(node.outputs, loop.outputs))


def _keep_axes(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """The rank of the sum then does not depend on sizes."""
    if all(reader and reader.op == "Reshape" for reader in readers[node.outputs[0]]):
        node.set(keep_dims=True)
    return {}


def _drop(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """As XLA does."""
    node.do_nothing()
    return {}


def _draw_as_xla_does(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """XLA has its own numbers, so a stateless draw is always compiled. Its seed for a stateful
    one would differ between ranks, so that is never compiled."""
    node.leave_xla()
    if node.stateful:
        return {}
    body = Graph([ir.argument(f"input_{i}", value.dtype) for i, value in enumerate(node.inputs)])
    body.outputs = Builder(body).copy(node, [arg.outputs[0] for arg in body.args]).outputs
    types, body.compiled = [value.dtype for value in node.outputs], True
    call = b.node("PartitionedCall", node.inputs, Tout=types, **{reading.MUST_COMPILE: True})
    call.bodies, call.traced = [body], node.traced
    return dict(zip(node.outputs, call.outputs))


def _join_moments(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """A mean over rows, and the means of the deviations from it and of their squares. As one op,
    the ranks meet once for all."""
    x, axes = node.inputs[0], _constant(node.inputs[1])
    if not (x.dtype == tf.float32 and node.attr("keep_dims") and axes and 0 in axes):
        return {}

    def users(values: list[Value], op: str) -> list[Node]:
        found = {r: None for v in values for r in readers[v] if r and r.op == op}
        return [reader for reader in found if {*reader.control} <= {*node.control}]

    def made(nodes: list[Node]) -> list[Value]:
        return [each.outputs[0] for each in nodes]

    def about_the_mean(op: str) -> list[Value]:
        return made([n for n in users(centres, op) if n.inputs[0] is x])

    def means(values: list[Value]) -> list[Value]:
        alike = (n for n in users(values, "Mean") if _constant(n.inputs[1]) == axes)
        return made([each for each in alike if each.attr("keep_dims")])

    centres = node.outputs + made(users(node.outputs, "StopGradient"))
    deviations = about_the_mean("Sub")
    squares = about_the_mean("SquaredDifference") + made(users(deviations, "Square"))
    residues, variances = means(deviations), means(squares)
    if not variances:
        return {}
    moments = b.add(Node(MOMENTS, node.name, node.inputs, dtypes=[tf.float64, tf.float64]))
    moments.set(corrects=bool(residues))
    first, second = moments.outputs
    mean = b.cast(first, tf.float32)
    variance, noise = b("Sub", second, b("Square", first)), b.constant(2.0**-50, tf.float64)
    is_none = b("Less", variance, b("Mul", second, noise))
    variance = b("SelectV2", is_none, b.constant(0, tf.float64), variance)
    residue = b("Sub", first, b.cast(mean, tf.float64))
    about = b("AddV2", variance, b("Square", residue)) if residues else variance
    for measure in (r for value in squares for r in readers[value] if r and r.op == "Shape"):
        measure.inputs = [x]
    return {
        node.outputs[0]: mean,
        **dict.fromkeys(residues, b.cast(residue, tf.float32)),
        **dict.fromkeys(variances, b.cast(about, tf.float32)),
    }


def _sum_and_divide(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """The ranks add up their sums, and divide once: the mean of equal numbers is that number."""
    (x, axes), dtype = node.inputs, node.outputs[0].dtype
    if not dtype.is_floating:
        return {}
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    total = b.copy(node, [b.cast(x, wide), axes])
    total.op, total.outputs[0].dtype, total.traced = "Sum", wide, node.traced
    total.set(T=wide)
    terms, sums = (b("Size", value, out_type=tf.int64) for value in (x, total.outputs[0]))
    count = b.cast(b("FloorDiv", terms, b("Maximum", sums, b.constant(1, tf.int64))), wide)
    # Grappler would turn a plain division into a product. The mean of nothing is 0 / 0.
    mean = b("Mul", b("DivNoNan", total.outputs[0], count), b("RealDiv", count, count))
    return {node.outputs[0]: b.cast(mean, dtype)}


def _divide_first(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    """A mean's gradient is spread and then divided. The other way round saves a pass."""
    spread, divisor = node.inputs[0].node, node.inputs[1]
    if spread.op not in ("Tile", "BroadcastTo") or divisor.traced_shape() != () or spread.control:
        return {}
    moved = b.copy(spread, [b.copy(node, [spread.inputs[0], divisor]).outputs[0], spread.inputs[1]])
    moved.traced = spread.traced
    return {node.outputs[0]: moved.outputs[0]}


def _constant(value: Value) -> list[int] | None:
    if value.node.op != "Const":
        return None
    return tf.make_ndarray(value.node.attr("value")).ravel().tolist()


class _Channels:
    """Arithmetic for a fused BatchNormalization, whose one op cannot pause for the other ranks."""

    def __init__(self, b: Builder, node: Node, x: Value, scale: Value) -> None:
        layout = node.attr("data_format")
        self.b, self.x = b, b.cast(x, scale.dtype)
        self.axes = b.constant([axis for axis, name in enumerate(layout) if name != "C"])
        self._shape = b.constant([-1 if name == "C" else 1 for name in layout])
        self.epsilon = b.constant(node.attr("epsilon"), scale.dtype)
        sizes = [b("Size", value, out_type=tf.int64) for value in (x, scale)]
        self.count = b.cast(b("FloorDiv", *sizes), scale.dtype)

    def spread(self, vector: Value) -> Value:
        return self.b("Reshape", vector, self._shape)

    def flat(self, value: Value) -> Value:
        return self.b("Reshape", value, self.b.constant([-1]))


def _batch_norm(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    x, scale, offset, old_mean, old_variance = node.inputs
    c, dtype = _Channels(b, node, x, scale), scale.dtype
    mean = b("Mean", c.x, c.axes, keep_dims=True)
    variance = b("Mean", b("SquaredDifference", c.x, mean), c.axes, keep_dims=True)
    mean, variance = c.flat(mean), c.flat(variance)
    if node.attr("data_format").endswith("C"):
        layout = {"epsilon": node.attr("epsilon"), "data_format": node.attr("data_format")}
        y = b("FusedBatchNormV3", x, scale, offset, mean, variance, is_training=False, **layout)
    else:  # as in Keras 2's LayerNormalization, whose channels are the rows that we cut
        gain = c.spread(b("Mul", scale, b("Rsqrt", b("AddV2", variance, c.epsilon))))
        scaled = b("Mul", b("Sub", c.x, c.spread(mean)), gain)
        y = b.cast(b("AddV2", scaled, c.spread(offset)), x.dtype)
    one = b.constant(1, dtype)
    correction = b("RealDiv", c.count, b("Maximum", b("Sub", c.count, one), one))
    running = [mean, b("Mul", variance, correction)]
    if (factor := node.attr("exponential_avg_factor", 1)) != 1:
        running = [
            b("AddV2", b("Mul", old, b.constant(1 - factor, dtype)), b("Mul", new, share))
            for old, new in zip((old_mean, old_variance), running)
            for share in [b.constant(factor, dtype)]
        ]
    # Only the gradient reads the last three, and it is restated too.
    return dict(zip(node.outputs, [y, *running, mean, variance, b.constant(0, dtype)]))


def _batch_norm_gradient(b: Builder, node: Node, readers: Readers) -> dict[Value, Value]:
    dy, x, scale, mean, variance = node.inputs[:5]
    c = _Channels(b, node, x, scale)
    dy = b.cast(dy, scale.dtype)
    inverse = b("Rsqrt", b("AddV2", variance, c.epsilon))
    centred = b("Sub", c.x, c.spread(mean))
    d_offset = b("Sum", dy, c.axes)
    d_scale = b("Mul", b("Sum", b("Mul", dy, centred), c.axes), inverse)
    slope = c.spread(b("RealDiv", b("Mul", d_scale, inverse), c.count))
    rest = b(
        "Sub", b("Sub", dy, c.spread(b("RealDiv", d_offset, c.count))), b("Mul", centred, slope)
    )
    dx = b.cast(b("Mul", rest, c.spread(b("Mul", scale, inverse))), x.dtype)
    empty = b.constant([], scale.dtype)
    return dict(zip(node.outputs, [dx, d_scale, d_offset, empty, empty]))
