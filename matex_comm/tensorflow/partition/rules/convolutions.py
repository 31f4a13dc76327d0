"""Convolutions, pooling and their gradients: by the batch, or along space with a halo."""

from typing import Any

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules import windows
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, rule
from matex_comm.tensorflow.partition.rules.windows import Halos, Pooled, Sliding, Taps


class _Geometry:
    """The spatial axes of one op. Where each position reads only itself there is no window."""

    def __init__(self, op: Op, source: Any, extents: Any, result: Any = None) -> None:
        """`extents` has one for each spatial axis, dilation aside."""
        rank = 5 if "3D" in op.type else 4
        if any(len(shape) != rank for shape in (source, result or source)):
            raise Unknown
        self.channel = 1 if op.attr("data_format", "").startswith("NC") else rank - 1
        self.axes: list[Any] = [0, *[None] * (rank - 1)]
        self.windows: dict[int, Taps] = {}
        self.sizes: list[Any] = [None] * rank  # the result's
        spatial = [axis for axis in range(1, rank) if axis != self.channel]
        strides, rates = op.attr("strides"), op.attr("dilations") or op.attr("rates") or [1] * rank
        if not (
            len(strides) == len(rates) == rank and windows.is_fixed(*strides, *rates, *extents)
        ):
            return
        if "Depthwise" in op.type and max(rates) > 1:  # its kernels differ on what that means
            return
        found, explicit = {}, op.attr("explicit_paddings")
        for axis, extent in zip(spatial, extents):
            padding = explicit[2 * axis : 2 * axis + 2] if explicit else op.attr("padding")
            if (strides[axis], extent) == (1, 1) and isinstance(padding, str):
                self.axes[axis] = axis
                continue
            if not windows.is_fixed(source[axis]):
                return
            extent = (extent - 1) * rates[axis] + 1
            found[axis] = taps = windows.taps(source[axis], strides[axis], extent, padding)
            unread = source[axis] - taps.reach(0, taps.result).count
            if padding == "SAME" and unread > 1:  # some kernels then begin past the edge
                return
            if taps.result < 1 or (result and result[axis] != taps.result):
                return
        self.windows = found
        for axis, taps in found.items():
            self.axes[axis], self.sizes[axis] = axis, taps.result

    def arithmetic(self, result: Any, kernel: Any) -> dims.Dim:
        """Each position of the forward result meets each of the kernel's values once."""
        return dims.product(
            [*(d for axis, d in enumerate(result) if axis != self.channel), *kernel]
        )

    def halos(self, site: Site) -> Halos:
        return Halos(site, self.windows, len(self.axes), pads_all=True)


def _unpadded(site: Site, inputs: list[Value]) -> Value:
    explicit: dict[str, Any] = (
        {"explicit_paddings": []} if site.node.attr("explicit_paddings") else {}
    )
    return site.copy(inputs, padding="VALID", **explicit)[0]


@rule("Conv2D Conv3D DepthwiseConv2dNative", heavy=True)
def _forward(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, w), halos = site.inputs, g.halos(site)
        return [_unpadded(site, [halos.fetch(x), w])] if halos else site.copy()

    source, kernel = op.shapes()
    if len(kernel) != len(source):
        raise Unknown
    g = _Geometry(op, source, kernel[:-2])
    return Rule(
        [g.axes],
        [g.axes],
        [g.sizes],
        windows=g.windows,
        arithmetic=lambda shapes: g.arithmetic(shapes[0], kernel),
        write=write,
    )


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", heavy=True)
def _input_gradient(op: Op) -> Rule:
    """It is also a transposed convolution."""

    def write(site: Site) -> list[Value]:
        (shape, w, dy), halos = site.inputs, g.halos(site)
        if not halos:
            return site.copy()
        return [halos.spread(_unpadded(site, [halos.source_sizes(shape), w, dy]))]

    sizes, kernel, result = op.sizes(0), op.shape(1), op.shape(2)
    if len(kernel) != len(result):
        raise Unknown
    g = _Geometry(op, sizes, kernel[:-2], result)
    return Rule(
        [[], [], g.axes],
        [g.axes],
        [sizes],
        {0: g.axes},
        windows=g.windows,
        arithmetic=lambda _: g.arithmetic(result, kernel),
        write=write,
    )


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", heavy=True)
def _kernel_gradient(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, shape, dy), halos = site.inputs, g.halos(site)
        return [_unpadded(site, [halos.fetch(x), shape, dy])] if halos else site.copy()

    kernel, result = op.sizes(1), op.shape(2)
    if len(kernel) != len(result):
        raise Unknown
    g = _Geometry(op, op.shape(0), kernel[:-2], result)
    return Rule(
        [g.axes, [], g.axes],
        [[None] * len(kernel)],
        [kernel],
        windows=g.windows,
        arithmetic=lambda shapes: g.arithmetic(result, shapes[0]),
        write=write,
    )


@rule("ExtractImagePatches")
def _patches(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        halos = g.halos(site)
        return [_unpadded(site, [halos.fetch(site.inputs[0])])] if halos else site.copy()

    g = _Geometry(op, op.shape(0), _extents(op, "ksizes"))
    return Rule([g.axes], [g.axes], [g.sizes], windows=g.windows, write=write)


def _extents(op: Op, name: str) -> list[int]:
    extents, strides = op.attr(name), op.attr("strides")
    if extents[:1] != [1] or strides[:1] != [1]:  # it pools across images
        raise Unknown
    channel = 1 if op.attr("data_format", "").startswith("NC") else len(extents) - 1
    spatial = [extent for axis, extent in enumerate(extents) if axis not in (0, channel)]
    is_plain = extents[channel] == 1 and not op.attr("explicit_paddings")
    return spatial if is_plain else [0] * len(spatial)


def _pooling(op: Op, source: Any, result: Any = None) -> tuple[_Geometry, dict[int, Sliding]]:
    g = _Geometry(op, source, _extents(op, "ksize"), result)
    is_padded = op.attr("padding") == "SAME"
    return g, {axis: Pooled(taps) if is_padded else taps for axis, taps in g.windows.items()}


@rule("AvgPool AvgPool3D MaxPool MaxPool3D")
def _pool(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        halos = Halos(site, found, len(g.axes))
        return [halos.crop(site.copy([halos.fetch(site.inputs[0])])[0])]

    g, found = _pooling(op, op.shape(0))
    return Rule([g.axes], [g.axes], [g.sizes], windows=found, write=write)


@rule("MaxPoolGrad MaxPool3DGrad")
def _maximum_gradient(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, y, dy), halos = site.inputs, Halos(site, found, len(g.axes))
        return [halos.spread(site.copy([halos.fetch(x), halos.uncrop(y), halos.uncrop(dy)])[0])]

    source, result, gradient = op.shapes()
    g, found = _pooling(op, source, result)
    if any(gradient[axis : axis + 1] != (window.result,) for axis, window in found.items()):
        g, found = _Geometry(op, source, [0] * (len(source) - 2)), {}
    return Rule([g.axes] * 3, [g.axes], [source], windows=found, write=write)


@rule("AvgPoolGrad AvgPool3DGrad")
def _average_gradient(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (shape, dy), halos = site.inputs, Halos(site, found, len(g.axes))
        if not halos:
            return site.copy()
        return [halos.spread(site.copy([halos.source_sizes(shape), halos.uncrop(dy)])[0])]

    g, found = _pooling(op, op.sizes(0), op.shape(1))
    return Rule([[], g.axes], [g.axes], [op.sizes(0)], {0: g.axes}, windows=found, write=write)
