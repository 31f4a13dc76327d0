"""What a format's reader is given, and what it gives back."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from matex_comm.readers.memory import Room
from matex_comm.runtime.errors import MatexError

Split = Literal["train", "validation", "test"]
Block = tuple[np.ndarray, np.ndarray]  # data and labels of consecutive rows
Label = int | float | str  # a whole number is an int, however it is stored
# Yields the labels of the stored records `start:stop`, and for each whether it has none.
LabelBlocks = Callable[[int, int], Iterator[tuple[np.ndarray, np.ndarray]]]

BLOCK_BYTES = 2 << 20


@dataclass(frozen=True)
class Request:
    """The arguments of `DataSet` that say where the rows are and how they are written."""

    name: str
    files: dict[Split, str]
    directory: str | None
    stream: bool
    delim: str | None
    decimal: str | None
    skip_rows: int | None
    data_variables: dict[Split, str]
    label_variables: dict[Split, str]
    label_column: int | str | None
    label_kind: str | None
    data_columns: tuple[int | str, ...] | None
    fill_value: float | None
    room: Room

    def paths(self) -> dict[Split, str]:
        if not self.files:
            raise MatexError(
                f"DataSet({self.name!r}) has no file to read. "
                "Pass train_file, validation_file or test_file."
            )
        return {
            split: os.path.join(self.directory or "", os.path.expanduser(path))
            for split, path in self.files.items()
        }

    def folder(self, default: str) -> str:
        if self.files:
            raise MatexError(
                f"DataSet({self.name!r}) reads a folder, so it cannot use the file "
                f"{next(iter(self.files.values()))!r}. Pass data_directory instead."
            )
        return default if self.directory is None else self.directory


@dataclass
class Missing:
    """The missing cells of one variable, in the blocks that this rank has read."""

    name: str
    outcome: str  # what becomes of them
    blocks: dict[int, int] = field(default_factory=dict)  # their number, by their first row
    on_first: Callable[[int, int], None] | None = None

    def add(self, row: int, cells: int) -> None:
        if self.on_first and not self.blocks:
            self.on_first(row, cells)
        self.blocks[row] = cells

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker's copy starts empty and says nothing."""
        return Missing, (self.name, self.outcome)


@dataclass
class Source:
    """Numbered rows, which every rank describes alike and can read without the others."""

    name: str
    rows: int  # that have a label
    shape: tuple[int, ...]
    # Yields those of the stored records `start:stop` that have a label, in order, a few megabytes
    # at a time.
    blocks: Callable[[int, int], Iterator[Block]]
    # The labels, each with the first place where it occurs, as `labels.first_rows` gives them.
    found: dict[Label, str] = field(default_factory=dict)
    # Set where `found`, `skipped` and `unlabelled` are left for `labels.survey` to fill in.
    label_blocks: LabelBlocks | None = None
    skipped: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # stored records
    unlabelled: tuple[int, str] | None = None  # the number of rows left out, and the first
    holds_values: bool = False  # whole numbers are no classes, unless the script says so
    class_names: list[Label] | None = None  # where the labels are indices into these
    # All that `blocks` and `label_blocks` open, if both can be pickled and begin at any record
    # at little cost. Only then may a worker run them.
    files: tuple[str, ...] = ()
    chunk_rows: int = 1  # that are stored together
    label_shape: tuple[int, ...] = ()
    label_dtype: np.dtype = field(default_factory=lambda: np.dtype(np.int64))
    # The share that the format itself sets aside for validation.
    valid_pct: float = 0.0
    # Where the labels were found and how to name others, in a format that leaves a choice.
    label_origin: str = ""
    label_remedy: str = ""
    remarks: list[str] = field(default_factory=list)
    missing: list[Missing] = field(default_factory=list)

    def records(self, rows: range) -> range:
        """The stored records among which these rows lie."""
        rows_before = self.skipped - np.arange(len(self.skipped))
        first, last = np.searchsorted(rows_before, [rows[0], rows[-1]], "right").tolist()
        return range(rows[0] + first, rows[-1] + last + 1)


def spans(
    start: int, stop: int, row_bytes: int, chunk_rows: int = 1, size: int = 0
) -> Iterator[slice]:
    """Cut `start:stop` into blocks that end where the file's chunks do, so none is read twice."""
    step = max(1, (size or BLOCK_BYTES) // max(1, row_bytes * chunk_rows)) * chunk_rows
    while start < stop:
        end = min(stop, (start // step + 1) * step)
        yield slice(start, end)
        start = end
