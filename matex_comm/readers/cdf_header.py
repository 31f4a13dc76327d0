"""The header of a classic netCDF file (CDF-1, -2 or -5), checked against the file's size.

The netCDF library does not check: it reads the missing part of a truncated file as zeros.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from matex_comm.readers.files import open_stored, stored_size
from matex_comm.runtime.errors import MatexError

_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))
_LONGEST_NAME = 256


@dataclass(frozen=True)
class Records:
    """Where the records lie. Each holds one sample of every record variable."""

    start: int
    stride: int
    offsets: dict[str, int]  # of each variable within a record
    # Set where the header leaves the count open, as a writer that cannot seek does.
    open_count: bytes | None  # what a finished header would hold from byte 4 on


class _Header:
    def __init__(self, file: IO[bytes], path: str, version: int) -> None:
        self.file, self.path, self.size = file, path, stored_size(path)
        self.count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def fault(self, cause: str) -> MatexError:
        return MatexError(
            f"{self.path} is truncated or damaged: {cause}. Copy it again, or let its writer "
            "finish."
        )

    def need(self, count: int) -> int:
        if self.file.tell() + count > self.size:
            raise self.fault(f"its header claims more than the file's {self.size:,} bytes")
        return count

    def number(self, width: int = 0) -> int:
        return int.from_bytes(self.file.read(self.need(width or self.count_bytes)), "big")

    def item_bytes(self) -> int:
        if (code := self.number(4)) not in _TYPE_BYTES:
            raise self.fault(f"its header has the unknown type {code}")
        return _TYPE_BYTES[code]

    def skip(self, count: int) -> None:
        self.file.seek(self.need(_padded(count)), 1)

    def entries(self) -> Iterator[str]:
        """Walk a list of dimensions, attributes or variables, yielding each name."""
        self.number(4)
        for _ in range(self.need(self.number())):
            length = self.number()
            if not 0 < length <= _LONGEST_NAME:
                raise self.fault(f"its header has a name of {length:,} bytes")
            yield self.file.read(self.need(_padded(length)))[:length].decode(errors="replace")

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self.skip(self.item_bytes() * self.number())

    def variables(self, dimensions: list[int]) -> Iterator[tuple[str, bool, int, int]]:
        """Each one's name, whether it lies in the records, its offset and its bytes (a record)."""
        for name in self.entries():
            ids = [self.number() for _ in range(self.need(self.number()))]
            if any(i >= len(dimensions) for i in ids):
                raise self.fault("a variable has a dimension that the header lacks")
            self.skip_attributes()
            size = self.item_bytes() * math.prod(dimensions[i] or 1 for i in ids)
            self.number()  # the stored size, which overflows for large variables
            yield name, bool(ids) and dimensions[ids[0]] == 0, self.number(self.offset_bytes), size


def _padded(count: int) -> int:
    return -(-count // 4) * 4


def check(path: str) -> Records | None:
    """Refuse a classic file that is shorter than its header says. Other files give None."""
    with open_stored(path) as file:
        magic = file.read(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return None
        header = _Header(file, path, magic[3])
        records = header.number()
        dimensions = [header.number() for _ in header.entries()]
        header.skip_attributes()
        variables = list(header.variables(dimensions))
    sizes = [size for _, in_records, _, size in variables if in_records]
    stride = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
    begins = {name: begin for name, in_records, begin, _ in variables if in_records}
    start = min(begins.values(), default=0)
    open_count = None
    if records == 256**header.count_bytes - 1:
        # Rounded up, so that a part of a record is found to be truncated.
        records = max(0, -(-(header.size - start) // stride)) if stride else 0
        open_count = records.to_bytes(header.count_bytes, "big")
    ends = [
        begin + size + (stride * (records - 1) if in_records else 0)
        for _, in_records, begin, size in variables
        if records or not in_records
    ]
    if (end := max(ends, default=0)) > header.size:
        raise header.fault(
            f"its header claims {records:,} records and {end:,} bytes, and it holds {header.size:,}"
        )
    offsets = {name: begin - start for name, begin in begins.items()}
    return Records(start, stride, offsets, open_count)
