"""MNIST and its look-alikes: four IDX files in a folder."""

import math
import os
import struct
from collections.abc import Iterator
from functools import partial

import numpy as np

from matex_comm.readers.files import content_size, is_gzip, open_content, read_exactly
from matex_comm.readers.source import Block, Request, Source, Split, spans
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

_DIGITS = 10


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    folder = request.folder("MNIST_data")
    train, test = _open_pair(folder, "train", team), _open_pair(folder, "t10k", team)
    train.valid_pct = 1 / 6  # the last 10,000 of 60,000
    return {"train": train, "test": test}


def _open_pair(folder: str, prefix: str, team: Team) -> Source:
    what = f"reading the {prefix} files in {folder}"
    image_path = team.keep(lambda: _find(folder, f"{prefix}-images", "idx3-ubyte"), what)
    label_path = team.keep(lambda: _find(folder, f"{prefix}-labels", "idx1-ubyte"), what)
    rows, height, width = team.once(lambda: _checked_shape(image_path, 3), what)
    shape = height, width, 1
    labels = team.once(lambda: _read_labels(label_path), what)
    if len(labels) != rows:
        raise MatexError(
            f"{image_path} holds {rows:,} images, but {label_path} holds {len(labels):,} labels. "
            "Use the files of one data set."
        )
    source = Source(image_path, rows, shape, partial(_blocks, image_path, shape, labels))
    source.found = dict.fromkeys(range(max(_DIGITS, int(labels.max()) + 1)), label_path)
    source.files = () if is_gzip(image_path) else (image_path,)
    return source


def _blocks(
    path: str, shape: tuple[int, ...], labels: np.ndarray, start: int, stop: int
) -> Iterator[Block]:
    size = math.prod(shape)
    with open_content(path) as file:
        file.seek(_header_bytes(3) + start * size)
        for span in spans(start, stop, size):
            raw = read_exactly(file, (span.stop - span.start) * size, path)
            yield np.frombuffer(raw, np.uint8).reshape(-1, *shape), labels[span]


def _find(folder: str, stem: str, kind: str) -> str:
    # Some unzippers and mirrors put a point before "idx".
    for name in (f"{stem}{joint}{kind}{end}" for end in ("", ".gz") for joint in "-."):
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise MatexError(
        f"{os.path.abspath(folder)} has no {stem}-{kind} or {stem}-{kind}.gz, and DataSet "
        "downloads nothing. Put the four IDX files there, or pass data_directory."
    )


def _header_bytes(dimensions: int) -> int:
    return 4 + 4 * dimensions


def _checked_shape(path: str, dimensions: int) -> tuple[int, ...]:
    with open_content(path) as file:
        header = file.read(_header_bytes(dimensions))
    magic = bytes([0, 0, 8, dimensions])
    if len(header) < _header_bytes(dimensions) or not header.startswith(magic):
        raise MatexError(
            f"{path} has no IDX header for a {dimensions}-dimensional array of bytes: it begins "
            f"with {header!r}. Copy or download it again."
        )
    shape = struct.unpack(f">{dimensions}I", header[4:])
    claimed, held = math.prod(shape), content_size(path) - len(header)
    if claimed != held or not held:
        raise MatexError(
            f"{path} is truncated or damaged: its header claims shape {shape}, {claimed:,} bytes, "
            f"and it holds {held:,}. Copy or download it again."
        )
    return shape


def _read_labels(path: str) -> np.ndarray:
    (rows,) = _checked_shape(path, 1)
    with open_content(path) as file:
        file.seek(_header_bytes(1))
        return np.frombuffer(read_exactly(file, rows, path), np.uint8)
