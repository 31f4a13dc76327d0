"""What a move sends, as far as one rank's boxes tell."""

import math
from collections.abc import Sequence


def exchanged(
    box: Sequence[int], shape: Sequence[int], adds: bool, halo: int | None = None
) -> tuple[int, int]:
    """How many elements a rank exchanges, and with how many others, whose boxes are like its own.

    `halo` is the axis along which it is one. What rank 0 wants from before the start of that, any
    other rank wants from a neighbour. What it wants beyond its box on other axes is padding.
    """
    parts, axes = box[0], len(shape)
    held_starts, wanted_starts, sizes = (box[3 + n * axes :][:axes] for n in range(3))
    sizes = [length if size < 0 else size for size, length in zip(sizes, shape)]
    held, wanted = list(zip(held_starts, shape)), list(zip(wanted_starts, sizes))
    if adds and held == wanted and halo is None:  # each rank sends all of it to each
        return math.prod(shape) * (parts - 1), parts - 1
    # A copy brings what the wanted box has beyond the held one. A sum takes the reverse away.
    large, tile = (held, wanted) if adds else (wanted, held)
    everything = own = tiles = 1
    for axis, ((start, size), (first, length)) in enumerate(zip(large, tile)):
        shared = max(min(start + size, first + length) - max(start, first), 0)
        is_cut = halo in (None, axis)
        everything, own = everything * (size if is_cut else shared), own * shared
        if is_cut and length and size:
            tiles = max(tiles, (start + size - 1 - first) // length - (start - first) // length + 1)
    return everything - own, max(min(tiles - bool(own), parts - 1), 1)
