"""HDF5 files through h5py: one dataset for each class, or one of data and one of labels."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from matex_comm.readers import coordinates, hdf5_names, hdf5_storage
from matex_comm.readers.files import locate, refuse_gzip, require
from matex_comm.readers.labels import words
from matex_comm.readers.source import Block, Request, Source, Split, spans
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

_EACH_FILE = "Where the splits use different names, each takes a dict: {'train': ..., 'test': ...}."


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    paths = request.paths()
    what = f"reading {', '.join(paths.values())}"
    if pairs := team.agree(lambda: _pairs(paths, request), what):
        return {
            split: team.keep(partial(_open_pair, path, pairs[split], request.label_kind), what)
            for split, path in paths.items()
        }
    found = {s: team.agree(partial(_list_classes, path), what) for s, path in paths.items()}
    # A class keeps its number in a file that lacks some of the others.
    order = sorted({name for sizes, _ in found.values() for name in sizes}, key=_natural)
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
            class_names=[*order],
            label_origin="the names of the datasets",
            remarks=[remark] if len(set(sizes.values())) < len(sizes) else [],
        )
        team.keep(partial(_note_storage, sources[split], list(sizes)), what)
    return sources


def _note_storage(source: Source, names: list[str], labels: str | None = None) -> None:
    """`names` are the arrays that hold the data."""
    with _open(source.name) as file:
        items = [file[name] for name in names]
        source.chunk_rows = _chunk_rows(items)
        if all(hdf5_storage.lies_in(item, file) for item in [*items, file[labels or names[0]]]):
            source.files = (source.name,)


def _chunk_rows(items: list[Any]) -> int:
    """About a chunk of every array, or each block would inflate them all again."""
    return sum(item.chunks[0] if item.compression else 1 for item in items)


def _open(path: str) -> Any:
    h5py = require("h5py")
    refuse_gzip(path)
    try:
        return h5py.File(locate(path), "r")
    except OSError as error:
        raise MatexError(
            f"{path} is truncated, damaged, being written or not HDF5 ({error}). Copy it again, "
            "or check data_name."
        ) from None


def _is_array(item: Any) -> bool:
    return bool(getattr(item, "shape", None)) and item.dtype.kind in "biuf"


def _is_text(item: Any) -> bool:
    """Whether it holds one string for each sample."""
    shape = getattr(item, "shape", None)
    strings = shape and require("h5py").check_string_dtype(item.dtype)
    return bool(strings) and item.size == len(item)


def _listing(file: Any) -> str:
    items = (f"{name}{getattr(item, 'shape', '/')}" for name, item in file.items())
    return f"The top level holds: {', '.join(items) or 'nothing'}."


def _dataset(file: Any, path: str, name: str, or_text: bool = False) -> Any:
    """The named array, unless it claims rows that the file does not store."""
    _check_link(file, path, name)
    item = file.get(name)
    if not (_is_array(item) or (or_text and _is_text(item))):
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
        named = _candidates(file, split)
        if len(named) > 1:
            raise MatexError(
                f"{path} has {len(named)} pairs of data and labels that could be the {split} "
                f"rows. Pass data_variable and label_variable. {_EACH_FILE} {_listing(file)}"
            )
    return named[0] if named else None


def _candidates(file: Any, split: Split) -> list[tuple[str, str]]:
    items = {str(name): item for name, item in file.items() if _is_array(item) or _is_text(item)}
    scales = {name for name, item in items.items() if item.is_scale}
    others = coordinates.find({name: item.attrs for name, item in items.items()}, scales)
    names = [name for name, item in items.items() if _is_array(item) and name not in others]
    arrays = sorted(((items[name].ndim, items[name].dtype.kind == "f"), name) for name in names)
    if len(arrays) == 2:
        (label_form, labels), (data_form, data) = arrays
        if label_form[0] == 1 and label_form != data_form:  # so they cannot be two classes
            return [(data, labels)]
    # Beside arrays of numbers that make a pair, text is a name or an identifier.
    if named := hdf5_names.pairs(names, split):
        return named
    lengths = {len(items[name]) for name in names}
    texts = [name for name, item in items.items() if _is_text(item) and len(item) in lengths]
    texts = [name for name in texts if hdf5_names.names_labels(name)] or texts
    if len(names) == 1:
        return [(names[0], text) for text in texts]
    return [pair for pair in hdf5_names.pairs(names + texts, split) if pair[0] in names]


def _open_pair(path: str, names: tuple[str, str], kind: str | None) -> Source:
    with _open(path) as file:
        data, labels = _dataset(file, path, names[0]), _dataset(file, path, names[1], True)
        if len(data) != len(labels):
            raise MatexError(
                f"{path}: {names[0]} has {len(data):,} samples, but {names[1]} has "
                f"{len(labels):,}. Samples must lie along the first dimension of both."
            )
        source = Source(path, len(data), data.shape[1:], partial(_pair_blocks, path, names, kind))
        source.label_origin = f"label_variable={names[1]!r}"
        source.label_blocks = partial(_label_blocks, path, names[1], kind)
        if _is_text(labels):
            source.label_dtype = np.dtype(object)
        else:
            source.label_shape = labels.shape[1:]
            source.label_dtype = labels.dtype.newbyteorder("=")
            source.holds_values = labels.ndim > 1 or labels.dtype.kind == "f"
            if labels.ndim > 1 and labels.dtype.kind != "f" and kind in (None, "values"):
                source.label_blocks = None  # masks are large, and none can be missing
    _note_storage(source, [names[0]], names[1])
    return source


def _labels(stored: np.ndarray, kind: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and which records have none."""
    if stored.dtype.kind in "OS":
        return words(stored, kind)
    return stored, np.isnan(stored).reshape(len(stored), -1).all(axis=1)


def _label_blocks(
    path: str, name: str, kind: str | None, start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    with _open(path) as file:
        item = file[name]
        for span in _spans(start, stop, item):
            yield _labels(item[span], kind)


def _pair_blocks(
    path: str, names: tuple[str, str], kind: str | None, start: int, stop: int
) -> Iterator[Block]:
    with _open(path) as file:
        data, stored = file[names[0]], file[names[1]]
        for span in _spans(start, stop, data):
            labels, absent = _labels(stored[span], kind)
            kept = ~absent if absent.any() else slice(None)
            yield data[span][kept], labels[kept]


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
        for span in spans(start, stop, 4 * math.prod(shape), _chunk_rows(items)):
            count = span.stop - span.start
            data, labels = np.empty((count, *shape), np.float32), np.empty(count, np.int64)
            for index, row, slots in _interleave(sizes, span.start, np.arange(count)):
                data[slots] = items[index][row : row + len(slots)]
                labels[slots] = classes[index][0]
            yield data, labels
