"""Ops that treat each image of a batch apart."""

from matex_comm.tensorflow.partition.rules.base import Op, Rule, Unknown, every, leading, rule

# For each op: how many of its first inputs are batches, and the one whose shape the result has.
_BATCHES: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"], (1, None)),
    **dict.fromkeys(["MaxPoolGrad", "MaxPool3DGrad"], (3, 0)),
    "MaxPoolGradGrad": (3, 1),
    **dict.fromkeys(["ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"], (1, None)),
    **dict.fromkeys(["ResizeBicubicGrad", "ResizeBilinearGrad"], (2, 1)),
    "ResizeNearestNeighborGrad": (1, None),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth", "ExtractImagePatches"], (1, None)),
    "LRN": (1, 0),
    "LRNGrad": (3, 1),
    "ScaleAndTranslate": (1, None),
    "ScaleAndTranslateGrad": (2, 1),
}


def _pools_within_images(op: Op) -> None:
    if any(op.attr(name, [1])[0] != 1 for name in ("ksize", "ksizes", "strides")):
        raise Unknown


@rule(" ".join(_BATCHES))
def _per_image(op: Op) -> Rule:
    _pools_within_images(op)
    (count, like), axes = _BATCHES[op.type], leading(op.rank(0))
    return Rule([axes] * len(op.shapes(count)), [axes], [None if like is None else op.shape(like)])


@rule("AvgPoolGrad AvgPool3DGrad")
def _average_gradient(op: Op) -> Rule:
    _pools_within_images(op)
    axes = leading(op.rank(1))
    return Rule([[], axes], [axes], [op.sizes(0)], {0: axes})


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


@rule("FusedBatchNormV3")
def _normalize(op: Op) -> Rule:
    """With given moments. In training it has been restated as plain arithmetic."""
    if op.attr("is_training"):
        raise Unknown
    channels = op.shape(1)
    axes = leading(op.rank(0))
    return Rule([axes], [axes], [op.shape(0), channels, channels])


@rule("FusedBatchNormGradV3")
def _normalize_gradient(op: Op) -> Rule:
    if op.attr("is_training"):
        raise Unknown
    axes, channels = leading(op.rank(1)), op.shape(2)
    return Rule(
        [leading(op.rank(0)), axes], [axes, [None], [None]], [op.shape(1), channels, channels]
    )
