"""HDF5 files through h5py: one dataset for each class, or one of data and one of labels."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from matex_comm.readers import hdf5_names, hdf5_storage
from matex_comm.readers.files import refuse_gzip, require
from matex_comm.readers.labels import first_rows
from matex_comm.readers.source import Block, Request, Source, Split, spans
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

_EACH_FILE = "Where the splits use different names, each takes a dict: {'train': ..., 'test': ...}."


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    paths = request.paths()
    what = f"reading {', '.join(paths.values())}"
    if pairs := team.agree(lambda: _pairs(paths, request), what):
        return {split: _open_pair(path, pairs[split], team) for split, path in paths.items()}
    found = {s: team.agree(partial(_list_classes, path), what) for s, path in paths.items()}
    # A class keeps its number in a file that lacks some of the others.
    order = sorted({name for sizes, _ in found.values() for name in sizes}, key=_natural)
    listed = ", ".join(order if len(order) <= 6 else [*order[:4], "...", order[-1]])
    remark = "If two of them are data and labels, pass data_variable and label_variable."
    sources = {}
    for split, (sizes, shape) in found.items():
        classes = [(label, name, sizes[name]) for label, name in enumerate(order) if name in sizes]
        sources[split] = Source(
            paths[split],
            sum(sizes.values()),
            shape,
            partial(_class_blocks, paths[split], classes),
            dict.fromkeys(range(len(order)), paths[split]),
            label_origin=f"the names of the datasets ({listed})",
            remarks=[remark] if len(set(sizes.values())) < len(sizes) else [],
        )
    return sources


def _open(path: str) -> Any:
    h5py = require("h5py")
    refuse_gzip(path)
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise MatexError(
            f"{path} is truncated, damaged, being written or not HDF5 ({error}). Copy it again, "
            "or check data_name."
        ) from None


def _is_array(item: Any) -> bool:
    return bool(getattr(item, "shape", None)) and item.dtype.kind in "biuf"


def _listing(file: Any) -> str:
    items = (f"{name}{getattr(item, 'shape', '/')}" for name, item in file.items())
    return f"The top level holds: {', '.join(items) or 'nothing'}."


def _dataset(file: Any, path: str, name: str) -> Any:
    """The named array, unless it claims rows that the file does not store."""
    _check_link(file, path, name)
    item = file.get(name)
    if not _is_array(item):
        raise MatexError(
            f"{path} has no array of numbers called {name!r}. Pass data_variable and "
            f"label_variable with the names of two. {_EACH_FILE} {_listing(file)}"
        )
    hdf5_storage.check(item, path, name)
    return item


def _check_link(file: Any, path: str, name: str) -> None:
    if file.get(name) is None and (link := file.get(name, getlink=True)) is not None:
        raise MatexError(
            f"{path}: {name} is a link to {link.path} in {getattr(link, 'filename', path)}, "
            "which is missing. Restore it, or remove the link."
        )


def _spans(start: int, stop: int, item: Any) -> Iterator[slice]:
    row_bytes = math.prod(item.shape[1:]) * item.dtype.itemsize
    return spans(start, stop, row_bytes, item.chunks[0] if item.chunks else 1)


def _pairs(paths: dict[Split, str], request: Request) -> dict[Split, tuple[str, str]]:
    """The names of each split's data and labels. Empty for files with one dataset a class."""
    pairs: dict[Split, tuple[str, str]] = {}
    for split, path in paths.items():
        # A file that does not tell follows the first.
        pair = _pair(path, request, split) or next(iter(pairs.values()), None)
        if pair:
            pairs[split] = pair
        elif not (request.data_variables or request.label_variables):
            return {}
        else:
            raise MatexError(
                f"{path} does not tell which arrays are data and labels. Give data_variable and "
                f"label_variable an entry for {split!r}."
            )
    return pairs


def _pair(path: str, request: Request, split: Split) -> tuple[str, str] | None:
    data, labels = request.data_variables.get(split), request.label_variables.get(split)
    if data and labels:
        return data, labels
    with _open(path) as file:
        if data or labels:
            raise MatexError(
                f"{path}: only {data or labels!r} is named. Pass both data_variable and "
                f"label_variable. {_listing(file)}"
            )
        arrays = sorted(
            ((item.ndim, item.dtype.kind == "f"), str(name))
            for name, item in file.items()
            if _is_array(item)
        )
        if len(arrays) == 2:
            (label_form, labels), (data_form, data) = arrays
            if label_form[0] == 1 and label_form != data_form:  # so they cannot be two classes
                return data, labels
        named = hdf5_names.pairs([name for _, name in arrays], split)
        if len(named) > 1:
            raise MatexError(
                f"{path} has {len(named)} pairs of data and labels that could be the {split} "
                f"rows. Pass data_variable and label_variable. {_EACH_FILE} {_listing(file)}"
            )
    return named[0] if named else None


def _open_pair(path: str, names: tuple[str, str], team: Team) -> Source:
    def blocks(start: int, stop: int) -> Iterator[Block]:
        with _open(path) as file:
            data, labels = file[names[0]], file[names[1]]
            for span in _spans(start, stop, data):
                yield data[span], labels[span]

    def describe() -> Source:
        with _open(path) as file:
            data, labels = (_dataset(file, path, name) for name in names)
            if len(data) != len(labels):
                raise MatexError(
                    f"{path}: {names[0]} has {len(data):,} samples, but {names[1]} has "
                    f"{len(labels):,}. Samples must lie along the first dimension of both."
                )
            source = Source(path, len(data), data.shape[1:], blocks)
            source.label_origin = f"label_variable={names[1]!r}"
            if labels.ndim > 1 or labels.dtype.kind == "f":
                source.label_shape = labels.shape[1:]
                source.label_dtype = labels.dtype.newbyteorder("=")
                return source
            source.classes = {}
            mine = team.share(range(source.rows))
            for span in _spans(mine.start, mine.stop, labels):
                for label, row in first_rows(labels[span]).items():
                    source.classes.setdefault(label, f"{path}, row {span.start + row}")
            return source

    source = team.keep(describe, f"reading {path}")
    parts = team.gather(lambda: source.classes or {}, f"counting the classes of {path}")
    if source.classes is not None:
        source.classes = {label: at for part in reversed(parts) for label, at in part.items()}
    return source


def _natural(name: str) -> tuple[list[Any], str]:
    """Sorts class2 before class10."""
    return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", name))], name


def _list_classes(path: str) -> tuple[dict[str, int], tuple[int, ...]]:
    with _open(path) as file:
        for name in file:
            _check_link(file, path, name)
        items = {name: _dataset(file, path, name) for name in file if _is_array(file.get(name))}
        shapes = {item.shape[1:] for item in items.values()}
        if len(shapes) != 1:
            raise MatexError(
                f"{path} does not hold one dataset for each class, all with samples of one "
                f"shape. Pass data_variable and label_variable. {_EACH_FILE} {_listing(file)}"
            )
        return {name: len(item) for name, item in items.items()}, shapes.pop()


def _interleave(
    sizes: list[int], start: int, slots: np.ndarray, first: int = 0
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Deal positions `start, start + 1, ...`, one for each slot, to classes of these sizes.

    Classes alternate in proportion, so that every shard, batch and held-out part has the mix of
    the whole, and still is one run of rows in each class. Yields (class, first row, slots).
    """
    if not len(slots):
        return
    if len(sizes) == 1:
        yield first, start, slots
        return
    half = len(sizes) // 2
    left, total = sum(sizes[:half]), sum(sizes)
    before, carry = divmod(start * left, total)
    goes_left = np.diff((carry + np.arange(len(slots) + 1, dtype=np.int64) * left) // total) > 0
    yield from _interleave(sizes[:half], before, slots[goes_left], first)
    yield from _interleave(sizes[half:], start - before, slots[~goes_left], first + half)


def _class_blocks(
    path: str, classes: list[tuple[int, str, int]], start: int, stop: int
) -> Iterator[Block]:
    with _open(path) as file:
        items = [file[name] for _, name, _ in classes]
        sizes, shape = [size for _, _, size in classes], items[0].shape[1:]
        # About a chunk of every class at a time, or each block would inflate them all again.
        least = sum(item.chunks[0] if item.compression else 1 for item in items)
        for span in spans(start, stop, 4 * math.prod(shape), least):
            count = span.stop - span.start
            data, labels = np.empty((count, *shape), np.float32), np.empty(count, np.int64)
            for index, row, slots in _interleave(sizes, span.start, np.arange(count)):
                data[slots] = items[index][row : row + len(slots)]
                labels[slots] = classes[index][0]
            yield data, labels
