"""Whether an HDF5 array is all there. The library reads what is not as zeros, without a word."""

import math
import os
from collections.abc import Iterator
from typing import Any

from matex_comm.readers.files import require
from matex_comm.runtime.errors import MatexError


def check(item: Any, path: str, name: str) -> None:
    if item.is_virtual:
        _check_sources(item, path, name, ())
        return
    if item.chunks:
        claimed = math.prod(-(-size // chunk) for size, chunk in zip(item.shape, item.chunks))
        held, unit = item.id.get_num_chunks(), "chunks"
    else:
        claimed = math.prod(item.shape) * item.id.get_type().get_size()
        held, unit = item.id.get_storage_size(), "bytes"
    if held < claimed:
        raise MatexError(
            f"{path}: {name} claims shape {item.shape}, {claimed:,} {unit}, and the file holds "
            f"{held:,} of them. Its writer did not finish; write it again."
        )


def lies_in(item: Any, file: Any) -> bool:
    """Whether all of the array is in this file, and none in others or in a writer's cache."""
    return item.file == file and file.mode == "r" and not item.is_virtual and not item.external


def _check_sources(item: Any, path: str, name: str, through: tuple[Any, ...]) -> None:
    """`through` holds the virtual datasets that led to this one."""
    h5py = require("h5py")
    runs = []
    for mapping in item.virtual_sources():
        if not (target := _bounds(mapping.vspace)):
            runs.append((0, len(item)))  # an unlimited mapping ends where its sources do
            if "%b" in mapping.file_name + mapping.dset_name:
                continue
        else:
            runs.append((target[0][0], target[1][0] + 1))
        file_name, source_name = (n.replace("%%", "%") for n in mapping[1:3])
        intro = f"{path}: {name} is a virtual dataset, and its source {source_name} in {file_name}"
        remedy = f"Restore the source, beside {item.file.filename}, or write {name} again."
        place = next(filter(os.path.isfile, _places(item.file.filename, file_name)), None)
        if place is None:
            raise MatexError(f"{intro} is missing: there is no such file. {remedy}")
        try:
            file = h5py.File(place, "r")
        except OSError as error:
            raise MatexError(f"{intro} cannot be read ({error}). {remedy}") from None
        with file:
            source = file.get(source_name)
            if not isinstance(source, h5py.Dataset):
                raise MatexError(f"{intro} is missing: the file has no such array. {remedy}")
            if target and not _covers(source, mapping):
                raise MatexError(f"{intro} has shape {source.shape}, which is too small. {remedy}")
            if source in (*through, item):
                raise MatexError(f"{intro} leads back to itself. {remedy}")
            if source.is_virtual:
                _check_sources(source, path, name, (*through, item))
            elif not source.id.get_storage_size() or _takes_all(source, mapping, target):
                check(source, place, source_name)
    covered = 0
    for start, stop in sorted(runs):
        covered = max(covered, stop) if start <= covered else covered
    if covered < len(item) and not through:
        raise MatexError(
            f"{path}: {name} is a virtual dataset, and row {covered:,} has no source. Write it "
            "again, with a source for every row."
        )


def _bounds(space: Any) -> Any:
    """The first and last corner of a selection. None if it is unlimited or empty."""
    h5s = require("h5py").h5s
    if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        _, _, count, block = space.get_regular_hyperslab()
        if h5s.UNLIMITED in (*count, *block):
            return None
    return space.get_select_bounds()


def _covers(source: Any, mapping: Any) -> bool:
    if mapping.src_space.get_select_type() == require("h5py").h5s.SEL_ALL:
        return source.size >= mapping.vspace.get_select_npoints()
    last = mapping.src_space.get_select_bounds()[1]
    return len(last) == source.ndim and all(i < size for i, size in zip(last, source.shape))


def _takes_all(source: Any, mapping: Any, target: Any) -> bool:
    """A source may lack chunks that no mapping asks for."""
    return not target or mapping.vspace.get_select_npoints() == source.size


def _places(virtual: str, name: str) -> Iterator[str]:
    """Where HDF5 looks for a source file, in its order."""
    if name == ".":
        yield virtual
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    folder = os.path.dirname(os.path.abspath(virtual))
    for prefix in filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)):
        yield os.path.join(prefix.replace("${ORIGIN}", folder + os.sep), name)
    yield os.path.join(folder, name)
    yield name
    yield os.path.join(os.path.dirname(os.path.realpath(virtual)), name)
