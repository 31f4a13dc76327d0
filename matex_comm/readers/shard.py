"""Which rows of which file a rank gets for training, validation and testing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from matex_comm.readers import workers
from matex_comm.readers.labels import one_hot
from matex_comm.readers.source import Block, Label, Source, Split
from matex_comm.runtime.errors import MatexError


def hold_out(
    sources: dict[Split, Source], valid_pct: float, test_pct: float
) -> dict[Split, tuple[Source, range]]:
    """The rows of each split. They do not depend on the number of ranks."""
    splits = {split: (source, range(source.rows)) for split, source in sources.items()}
    if "train" in sources:
        valid_pct = valid_pct or sources["train"].valid_pct
    wanted: list[tuple[Split, str, float]] = [
        ("validation", "valid_pct", valid_pct),
        ("test", "test_pct", test_pct),
    ]
    for split, argument, fraction in wanted:
        if not fraction:
            continue
        if split in sources:
            raise MatexError(
                f"{argument}={fraction} asks for {split} rows, but {sources[split].name} "
                f"already supplies them. Leave {argument} out."
            )
        if "train" not in sources:
            raise MatexError(f"{argument}={fraction} has no rows to take. Pass train_file.")
        source, rows = splits["train"]
        # The small term keeps 0.29 of 100 rows at 29.
        cut = max(0, len(rows) - int(source.rows * fraction + 1e-6))
        splits["train"], splits[split] = (source, rows[:cut]), (source, rows[cut:])
    return splits


@dataclass(frozen=True)
class Shard:
    """One rank's rows of one split, in the form that the script sees."""

    source: Source
    rows: range
    normalize: np.ndarray
    classes: list[Label] | None

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(array.shape[1:]) * array.itemsize for array in self.allocate(0))

    def blocks(self) -> Iterator[Block]:
        source = self.source
        reader = partial(_narrow, source.blocks)
        row_bytes = 4 * math.prod(source.shape) + 8 * math.prod(source.label_shape)
        records = source.records(self.rows)
        for raw, labels in workers.read(source, reader, records, row_bytes, source.chunk_rows):
            data = np.divide(raw, self.normalize, dtype=np.float32)
            if self.classes is None:
                yield data, labels.astype(source.label_dtype)
            else:
                yield data, one_hot(labels, self.classes, source.name)

    def allocate(self, rows: int) -> Block:
        source = self.source
        data = np.empty((rows, *source.shape), np.float32)
        if self.classes is None:
            return data, np.empty((rows, *source.label_shape), source.label_dtype)
        return data, np.empty((rows, len(self.classes)), np.float32)

    def load(self) -> Block:
        data, labels = self.allocate(len(self.rows))
        start = 0
        for block in self.blocks():
            stop = start + len(block[0])
            data[start:stop], labels[start:stop] = block
            start = stop
        assert start == len(data), f"{self.source.name} gave {start} of {len(data)} rows"
        return data, labels


def _narrow(blocks: workers.Reader[Block], start: int, stop: int) -> Iterator[Block]:
    """Rows travel as they are stored, or as float32 if that is smaller."""
    for data, labels in blocks(start, stop):
        yield data.astype(np.float32) if data.itemsize > 4 else data, labels
