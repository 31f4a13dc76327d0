"""Ops that resize or transform the images of a batch."""

import math
from typing import Any

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.rules.base import Op, Rule, Site, Unknown, every, leading, rule
from matex_comm.tensorflow.partition.rules.windows import (
    Halos,
    Interleaved,
    Scaled,
    Taps,
    are_counts,
    is_fixed,
    taps,
)

# For each op: how many of its first inputs are batches, and the one whose shape the result has.
_BATCHES: dict[str, tuple[int, int | None]] = {
    "MaxPoolGradGrad": (3, 1),
    "ScaleAndTranslate": (1, None),
    "ScaleAndTranslateGrad": (2, 1),
}
_MARGINS = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}
_FEWEST_PERIODS = 4
_SPACE = range(1, 3)


@rule(" ".join(_BATCHES))
def _per_image(op: Op) -> Rule:
    if any(op.attr(name, [1])[0] != 1 for name in ("ksize", "strides")):
        raise Unknown
    (count, like), axes = _BATCHES[op.type], leading(op.rank(0))
    return Rule([axes] * len(op.shapes(count)), [axes], [None if like is None else op.shape(like)])


@rule("LRN LRNGrad")
def _across_channels(op: Op) -> Rule:
    axes = every(op.rank(0), [op.rank(0) - 1])
    return Rule([axes] * len(op.shapes()), [axes], [op.shape(0)])


def _scales(op: Op, source: Any, result: Any) -> tuple[list[Any], dict[int, Scaled]]:
    """The labels and the windows. A part finds its samples where the whole does, unless a rounded
    scale could tip one over to the next pixel."""
    if (len(source), len(result)) != (2, 2):
        raise Unknown
    kind, found = op.type.removesuffix("Grad"), {}
    for axis, old, new in zip(_SPACE, source, result):
        if not is_fixed(old, new) or op.attr("align_corners") or max(old, new) > 1 << 16:
            continue
        periods = math.gcd(old, new)
        is_exact = (new // periods).bit_count() == 1
        if kind == "ResizeNearestNeighbor":
            is_exact |= old == periods and op.attr("half_pixel_centers")
        if periods >= _FEWEST_PERIODS and (is_exact or kind == "ResizeBilinear"):
            found[axis] = Scaled(old, new, _MARGINS[kind])
    return [0, *(axis if axis in found else None for axis in _SPACE), None], found


def _images(op: Op, index: int) -> Any:
    if op.rank(index) != 4:
        raise Unknown
    return op.shape(index)


@rule(" ".join(_MARGINS))
def _resize(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (x, size), halos = site.inputs, Halos(site, found, 4)
        if not halos:
            return site.copy()
        return [halos.crop(site.copy([halos.fetch(x), halos.result_sizes(size, _SPACE)])[0])]

    source = _images(op, 0)
    axes, found = _scales(op, source[1:3], op.sizes(1))
    return Rule([axes], [axes], [[None, *op.sizes(1), source[3]]], windows=found, write=write)


@rule(" ".join(name + "Grad" for name in _MARGINS))
def _resize_gradient(op: Op) -> Rule:
    def write(site: Site) -> list[Value]:
        (dy, like), halos = site.inputs, Halos(site, found, 4)
        if not halos:
            return site.copy()
        like = halos.fetch(like) if takes_images else halos.source_sizes(like, _SPACE)
        return [halos.spread(site.copy([halos.uncrop(dy), like])[0])]

    result, takes_images = _images(op, 0), "Nearest" not in op.type
    source = _images(op, 1) if takes_images else [result[0], *op.sizes(1), result[3]]
    axes, found = _scales(op, source[1:-1], result[1:3])
    return Rule([axes] * (1 + takes_images), [axes], [source], windows=found, write=write)


@rule("DepthToSpace SpaceToDepth")
def _shuffle_pixels(op: Op) -> Rule:
    """A row of the coarser side is a block of the finer one's."""

    def write(site: Site) -> list[Value]:
        halos = Halos(site, found, len(shape))
        return [halos.crop(site.copy([halos.fetch(site.inputs[0])])[0])]

    shape, block, found = op.shape(0), op.attr("block_size"), dict[int, Any]()
    for axis in _SPACE if op.attr("data_format") == "NHWC" and len(shape) == 4 else ():
        if is_fixed(length := shape[axis]) and op.type == "DepthToSpace":
            found[axis] = Scaled(length, length * block)
        elif is_fixed(length) and length % block == 0:
            found[axis] = taps(length, block, block, "VALID")
    axes = [axis if axis in (0, *found) else None for axis in range(len(shape))]
    sizes = [found[axis].result if axis in found else None for axis in range(len(shape))]
    return Rule([axes], [axes], [sizes], windows=found, write=write)


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks(op: Op) -> Rule:
    """As around a dilated convolution. The batch then holds the rows once for each block."""

    def write(site: Site) -> list[Value]:
        (x, given, widths), halos = site.inputs, Halos(site, found, len(shape))
        if not halos:
            return site.copy()
        return site.copy([halos.fetch(x), given, halos.widths(widths, spatial)])

    shape, blocks, pairs = op.shape(0), op.ints(1), op.array(2)
    spatial, to_batch = range(1, len(blocks) + 1), op.type == "SpaceToBatchND"
    if len(shape) <= len(blocks) or not is_fixed(*blocks) or pairs.shape != (len(blocks), 2):
        raise Unknown
    count, found = math.prod(blocks), dict[int, Taps | Interleaved]()
    for axis, block, (before, after) in zip(spatial, blocks, pairs):
        if not is_fixed(length := shape[axis]) or not are_counts(before, after):
            continue
        if not to_batch and length * block > before + after:
            found[axis] = Interleaved(length, length * block - before - after, block, before)
        elif to_batch and (length + before + after) % block == 0:
            found[axis] = taps(length, block, block, (before, after))
    axes = every(len(shape), [axis for axis in spatial if axis not in found])
    sizes: list[Any] = [found[a].result if a in found else None for a in range(len(shape))]
    sizes[0] = dims.product([shape[0], count]) if to_batch else dims.quotient(shape[0], count)
    runs = (1, count) if to_batch else (count, 1)
    return Rule([axes], [axes], [sizes], blocks=runs, windows=found, write=write)


@rule("AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV")
def _colours(op: Op) -> Rule:
    rank = op.rank(0)
    axes = every(rank, range(rank - (3 if op.type == "AdjustContrastv2" else 1), rank))
    return Rule([axes], [axes], [op.shape(0)])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _transform(op: Op) -> Rule:
    images, transforms = op.shapes(2)
    if (len(images), len(transforms)) != (4, 2):
        raise Unknown
    shape = [images[0], *op.sizes(2), images[3]]
    return Rule([leading(4), [] if transforms[0] == 1 else leading(2)], [leading(4)], [shape])


def _but_channels(op: Op, index: int) -> list[Any]:
    return every(op.rank(index), [op.attr("data_format").index("C")])


@rule("FusedBatchNormV3")
def _normalize(op: Op) -> Rule:
    """With given moments. In training it has been restated as plain arithmetic."""
    if op.attr("is_training"):
        raise Unknown
    channels = op.shape(1)
    axes = _but_channels(op, 0)
    return Rule([axes], [axes], [op.shape(0), channels, channels])


@rule("FusedBatchNormGradV3")
def _normalize_gradient(op: Op) -> Rule:
    if op.attr("is_training"):
        raise Unknown
    axes, channels = _but_channels(op, 1), op.shape(2)
    return Rule(
        [_but_channels(op, 0), axes], [axes, [None], [None]], [op.shape(1), channels, channels]
    )
