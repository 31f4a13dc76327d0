"""Stored netCDF values into the numbers that they stand for, and the cells that hold none."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from matex_comm.readers.files import require
from matex_comm.readers.labels import words
from matex_comm.readers.source import Block, Missing
from matex_comm.runtime.errors import MatexError


@dataclass(frozen=True)
class Variable:
    """What is needed of a variable once its file is closed."""

    path: str
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of one sample
    attributes: dict[str, Any]
    default_fill: Any

    @classmethod
    def of(cls, variable: Any, path: str) -> "Variable":
        name = f"{variable.group().path}/{variable.name}".lstrip("/")
        dtype = np.dtype(object if variable.dtype is str else variable.dtype)
        fill = require("netCDF4").default_fillvals.get(dtype.str[1:])
        return cls(path, name, dtype, variable.shape[1:], variable.__dict__, fill)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OS"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        values = self.unsigned(stored)
        if {"scale_factor", "add_offset"} & self.attributes.keys():
            values = values.astype(np.float64) * self.attributes.get("scale_factor", 1)
            values += self.attributes.get("add_offset", 0)
        return values

    def declared_missing(self, stored: np.ndarray) -> np.ndarray:
        """The cells that the variable's attributes mark as missing."""
        missing = np.zeros(stored.shape, bool)
        for marker in (*self._declared("_FillValue"), *self._declared("missing_value")):
            missing |= _equal(stored, marker)
        # Limits of another type than the cells may be in unpacked units.
        limits = {k: v for k, v in self.attributes.items() if _is_like(v, self.dtype)}
        low, high = limits.get("valid_min"), limits.get("valid_max")
        if np.size(limits.get("valid_range", ())) == 2:
            low, high = limits["valid_range"]
        for limit, beyond in (low, np.less), (high, np.greater):
            if limit is not None:
                missing |= beyond(self.unsigned(stored), self.unsigned(np.asarray(limit)))
        return missing

    def filled(self, stored: np.ndarray) -> np.ndarray | None:
        """The cells that hold what netCDF puts where nothing is written, if that is telling."""
        if "_FillValue" in self.attributes:
            return _equal(stored, self.attributes["_FillValue"])
        # The default of a byte or an unsigned short is a likely real value.
        telling = self.dtype.itemsize >= 4 or self.dtype.str[1:] == "i2"
        return stored == self.default_fill if telling else None

    def absent(self, stored: np.ndarray) -> np.ndarray:
        """The records in which every cell is missing."""
        missing = self.declared_missing(stored) | np.isnan(stored)
        # Packers map the least value to a short's default.
        packed = self.dtype.itemsize < 4 and "scale_factor" in self.attributes
        if (filled := self.filled(stored)) is not None and not (packed and filled[0].size == 1):
            missing |= filled
        return np.asarray(_rows(missing).all(axis=1))

    def strings(self, stored: np.ndarray) -> np.ndarray:
        """One for each record, and empty where the variable's own fill value stands."""
        fill = self.attributes.get("_FillValue", "")
        if self.dtype.kind == "O":
            return np.where(stored == fill, "", stored)
        characters = _rows(np.where(stored == os.fsencode(fill), b"", stored))
        # A writer in C leaves whatever followed the end of the string.
        return np.array([row.tobytes().partition(b"\0")[0] for row in characters], object)

    def _declared(self, attribute: str) -> list[Any]:
        values = np.ravel(self.attributes.get(attribute, ()))
        if values.dtype.kind not in "iuf":
            return []
        return list(values.astype(self.dtype) if self.dtype.kind == "f" else values)

    def unsigned(self, stored: np.ndarray) -> np.ndarray:
        if str(self.attributes.get("_Unsigned")).lower() == "true":
            return stored.view(stored.dtype.str.replace("i", "u"))
        return stored


def _equal(stored: np.ndarray, marker: Any) -> np.ndarray:
    return np.isnan(stored) if marker != marker else stored == marker


def _is_like(value: Any, dtype: np.dtype) -> bool:
    return np.asarray(value).dtype.str[1:] == dtype.str[1:]


def _rows(cells: np.ndarray) -> np.ndarray:
    return cells.reshape(len(cells), math.prod(cells.shape[1:]))


class Decoder:
    """Unpacks the blocks of one file, and counts the missing cells in them."""

    def __init__(
        self, data: Variable, labels: Variable, fill_value: float | None, kind: str | None
    ) -> None:
        self.data, self.labels, self._fill_value, self._kind = data, labels, fill_value, kind
        kept = "They keep the stored marker, with no scale_factor or add_offset."
        outcome = f"{kept} Pass fill_value to replace them."
        if fill_value is not None:
            outcome = f"They are replaced by fill_value={fill_value:g}."
        self.missing = [
            Missing(f"{data.path}: {data.name}", outcome),
            Missing(f"{data.path}: {labels.name}", f"{kept} Leave those records out of the loss."),
        ]

    def decode_labels(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and which records have none."""
        if self.labels.is_text:
            return words(self.labels.strings(stored), self._kind)
        return self.labels.unpack(stored), self.labels.absent(stored)

    def decode(self, data: np.ndarray, stored: np.ndarray, first_record: int) -> Block:
        """The rows of those records that have a label."""
        labels, absent = self.decode_labels(stored)
        records = first_record + np.flatnonzero(~absent)
        if absent.any():
            data, stored, labels = data[~absent], stored[~absent], labels[~absent]
        self._check_written(data, records)
        data = self._unpack(self.data, data, records, self._fill_value, self.missing[0])
        if not self.labels.is_text:
            labels = self._unpack(self.labels, stored, records, None, self.missing[1])
        return data, labels

    def _check_written(self, data: np.ndarray, records: np.ndarray) -> None:
        # A sample of one cell is merely a missing cell.
        if self._fill_value is not None or math.prod(self.data.shape) == 1:
            return
        if (filled := self.data.filled(data)) is not None:
            for record in records[_rows(filled).all(axis=1)]:
                raise self._unwritten(self.data, record, " throughout")

    def _unpack(
        self,
        variable: Variable,
        stored: np.ndarray,
        records: np.ndarray,
        fill_value: float | None,
        tally: Missing,
    ) -> np.ndarray:
        values, missing = variable.unpack(stored), variable.declared_missing(stored)
        filled = None if "_FillValue" in variable.attributes else variable.filled(stored)
        if filled is not None and filled.any():
            if variable.dtype.itemsize < 4:  # packers map the least value to a short's default
                whole = _rows(filled).all(axis=1) & (math.prod(variable.shape) > 1)
                missing[whole] = True
            elif fill_value is None and (undeclared := _rows(filled & ~missing)).any():
                raise self._unwritten(variable, records[undeclared.any(axis=1)][0])
            else:
                missing |= filled
        if not missing.any():
            return values
        tally.add(int(records[_rows(missing).any(axis=1)][0]), int(missing.sum()))
        kept = variable.unsigned(stored) if fill_value is None else np.float64(fill_value)
        return np.where(missing, kept, values)

    def _unwritten(self, variable: Variable, record: int, extent: str = "") -> MatexError:
        other = ", or pass fill_value to replace its cells" if variable is self.data else ""
        return MatexError(
            f"{variable.path}, record {record}: {variable.name} holds netCDF's fill value"
            f"{extent}, so it was never written. Write the file again{other}."
        )
