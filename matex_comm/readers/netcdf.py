"""netCDF files of every version. netCDF4 opens them and finds the variables."""

import math
import mmap
import os
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from matex_comm.readers import cdf_header, coordinates
from matex_comm.readers.files import (
    locate,
    open_stored,
    read_exactly,
    refuse_gzip,
    require,
    stored_size,
)
from matex_comm.readers.netcdf_values import Decoder, Variable
from matex_comm.readers.source import Block, Request, Source, Split, spans
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

# The library is not thread-safe, and tf.data reads each stream on a thread of its own.
_LIBRARY = threading.RLock()
# The most that each filter can shrink data, rounded up.
_BEST_RATIO = {"zlib": 1100, "szip": 10**4, "zstd": 10**5, "blosc": 10**5, "bzip2": 10**8}
# Labels that lie at least this far apart are read one by one, and not with the data between them.
_FAR_BYTES = 4096


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    return {
        split: team.keep(partial(_describe, path, request, split), f"reading {path}")
        for split, path in request.paths().items()
    }


def _open(path: str, records: cdf_header.Records | None) -> Any:
    memory = None
    if records and records.open_count:
        # The library takes the mark for a count. Show it the true one, in a private page.
        with open_stored(path) as stored:
            memory = mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_COPY)
        memory[4 : 4 + len(records.open_count)] = records.open_count
    try:
        file = require("netCDF4").Dataset(locate(path), memory=memory)
    except OSError as error:
        raise MatexError(
            f"{path} is truncated, damaged or not netCDF ({error.strerror}). Copy it again, or "
            "check data_name."
        ) from None
    # Masking would hide every pixel that happens to equal the default fill value of a byte.
    file.set_auto_maskandscale(False)
    file.set_auto_chartostring(False)
    return file


def _describe(path: str, request: Request, split: Split) -> Source:
    require("netCDF4")
    refuse_gzip(path)  # this also makes sure of a local file: the library would follow a URL
    records = cdf_header.check(path)
    data_name, label_name = request.data_variables.get(split), request.label_variables.get(split)
    with _LIBRARY, _open(path, records) as file:
        data = _choose(file, path, "data", data_name, label_name)
        labels = _choose(file, path, "label", label_name, data.name)
        if data.shape[0] != labels.shape[0]:
            raise MatexError(
                f"{path}: {data.name} has {data.shape[0]:,} samples, but {labels.name} has "
                f"{labels.shape[0]:,}. Samples must lie along the first dimension of both."
            )
        for variable in data, labels:
            _check_claim(variable, path)
        chunks = data.chunking()
        rows, data, labels = len(data), Variable.of(data, path), Variable.of(labels, path)
    decoder = Decoder(data, labels, request.fill_value, request.label_kind)
    blocks = partial(_library_blocks, records, decoder)
    if (
        records
        and {data.name, labels.name} <= records.offsets.keys()
        and 2 * (data.row_bytes + labels.row_bytes) >= records.stride  # little else to skip
    ):
        blocks = partial(_record_blocks, records, decoder)
    source = Source(path, rows, data.shape, blocks, files=(path,), missing=decoder.missing)
    source.label_origin = f"label_variable={labels.name!r}"
    source.label_blocks = partial(_label_blocks, records, decoder)
    source.chunk_rows = chunks[0] if isinstance(chunks, list) else 1
    source.label_dtype = np.dtype(object)
    if not labels.is_text:
        source.label_dtype = labels.unpack(np.empty(0, labels.dtype)).dtype.newbyteorder("=")
        source.label_shape, source.holds_values = labels.shape, True
    return source


def _numeric(variable: Any) -> bool:
    dtype = getattr(variable, "datatype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf" and variable.ndim > 0


def _text(variable: Any) -> bool:
    """Whether it holds one string for each sample: as a string, or as a row of characters."""
    dtype = getattr(variable, "dtype", None)
    return (dtype is str and variable.ndim == 1) or (dtype == "S1" and variable.ndim in (1, 2))


def _choose(file: Any, path: str, role: str, name: str | None, taken: str | None) -> Any:
    listing = ", ".join(f"{v.dtype} {v.name}{v.shape}" for v in file.variables.values()) or "none"
    remedy = f"Pass {role}_variable with the name of one. The variables are: {listing}."
    if name is not None:
        try:
            variable = file[name]
        except (IndexError, KeyError):
            variable = None
        if not (_numeric(variable) or (role == "label" and _text(variable))):
            raise MatexError(f"{path} has no array of numbers called {name!r}. {remedy}")
        return variable

    others = coordinates.find(
        {v.name: v.__dict__ for v in file.variables.values()}, set(file.dimensions)
    )
    fields = [
        v for v in file.variables.values() if v.name not in {*others, *file.dimensions, taken}
    ]
    arrays = [v for v in fields if _numeric(v)]
    arrays = [v for v in arrays if v.get_dims()[0].isunlimited()] or arrays
    integers = [v for v in arrays if v.dtype.kind in "iu" and "scale_factor" not in v.ncattrs()]
    wide = [v for v in integers if v.dtype.itemsize > 1]
    if role == "data":
        found = [v for v in arrays if v not in wide]
        found = [v for v in found if v.ndim > 1] or found
    else:
        columns = [v for v in fields if _text(v) or (_numeric(v) and v.ndim == 1)]
        data = file.variables.get(taken)
        columns = [v for v in columns if data is None or v.dimensions[0] == data.dimensions[0]]
        found = wide or integers or columns
    if len(found) != 1:
        beside = f", beside the data {taken!r}" if role == "label" else ""
        raise MatexError(
            f"{path} has {len(found)} variables that could be the {role}{beside}. {remedy}"
        )
    return found[0]


def _check_claim(variable: Any, path: str) -> None:
    """netCDF-4 stores only the chunks that were written, so a tiny file can claim any shape."""
    filters = variable.filters() or {}
    ratio = math.prod(best for name, best in _BEST_RATIO.items() if filters.get(name))
    claimed = math.prod(variable.shape) * max(1, np.dtype(variable.dtype).itemsize)
    held = stored_size(path)
    if claimed > held * ratio:
        raise MatexError(
            f"{path}: {variable.name} claims shape {variable.shape}, {claimed:,} bytes, and the "
            f"file holds {held:,}. Its writer did not finish; write it again."
        )


def _label_blocks(
    records: cdf_header.Records | None, decoder: Decoder, start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    labels = decoder.labels
    for span in spans(start, stop, max(8, labels.row_bytes)):
        if records and labels.name in records.offsets and records.stride >= _FAR_BYTES:
            first = records.start + records.offsets[labels.name]
            places = (first + row * records.stride for row in range(span.start, span.stop))
            with open_stored(labels.path) as file:
                raw = b"".join(os.pread(file.fileno(), labels.row_bytes, at) for at in places)
            stored = np.frombuffer(raw, labels.dtype.newbyteorder(">"))
            stored = stored.reshape(span.stop - span.start, *labels.shape)
        else:
            with _LIBRARY, _open(labels.path, records) as file:
                stored = file[labels.name][span]
        yield decoder.decode_labels(stored)


def _library_blocks(
    records: cdf_header.Records | None, decoder: Decoder, start: int, stop: int
) -> Iterator[Block]:
    data, labels = decoder.data, decoder.labels
    with _LIBRARY:
        file = _open(data.path, records)
        stored_data, stored_labels = file[data.name], file[labels.name]
        chunks = stored_data.chunking()
        if chunked := isinstance(chunks, list):
            stored_data.set_var_chunk_cache(size=0)  # each chunk is read once
    try:
        for span in spans(start, stop, data.row_bytes, chunks[0] if chunked else 1):
            with _LIBRARY:
                block = stored_data[span], stored_labels[span]
            yield decoder.decode(*block, span.start)
    finally:
        with _LIBRARY:
            file.close()


def _record_blocks(
    records: cdf_header.Records, decoder: Decoder, start: int, stop: int
) -> Iterator[Block]:
    """Whole records in one pass. The library would read them once for each variable."""
    data, labels = decoder.data, decoder.labels

    def column(variable: Variable, raw: bytes, span: slice) -> np.ndarray:
        dtype, offset = variable.dtype.newbyteorder(">"), records.offsets[variable.name]
        shape = span.stop - span.start, math.prod(variable.shape)
        values = np.ndarray(shape, dtype, raw, offset, (records.stride, dtype.itemsize))
        return values.reshape(-1, *variable.shape)

    # The last record may lack its padding.
    used = max(records.offsets[v.name] + v.row_bytes for v in (data, labels))
    with open_stored(data.path) as file:
        for span in spans(start, stop, records.stride):
            file.seek(records.start + span.start * records.stride)
            size = (span.stop - span.start - 1) * records.stride + used
            raw = read_exactly(file, size, data.path)
            yield decoder.decode(column(data, raw, span), column(labels, raw, span), span.start)
