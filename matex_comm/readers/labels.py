"""Class numbers into one-hot rows."""

from collections.abc import Iterable

import numpy as np

from matex_comm.readers.source import Source
from matex_comm.runtime.errors import MatexError

# Up to this many classes, gaps in the numbering are believed. Beyond it they mark a column of
# identifiers or measurements, whose one-hot form could fill the memory.
_FEW_CLASSES = 1000
RULE = "Labels must be the whole numbers 0..K-1, or -1 and 1."


def first_rows(labels: np.ndarray) -> dict[int, int]:
    """Each distinct label, with the index of its first row."""
    values, rows = np.unique(labels, return_index=True)
    return {int(value): int(row) for value, row in zip(values, rows)}


def count_classes(sources: Iterable[Source]) -> int | None:
    """The width of one-hot labels over all files, or None where labels stay as stored."""
    seen: dict[int, str] = {}
    rows, rule = 0, RULE
    for source in sources:
        if source.classes is None:
            return None
        seen = source.classes | seen
        rows += source.rows
        rule = f"{RULE} {source.label_remedy}".strip()
    low, high = min(seen), max(seen)
    if low < -1:
        raise MatexError(f"{seen[low]}: the label is {low}. {rule}")
    if low == -1:
        if others := seen.keys() - {-1, 1}:
            other = min(others)
            raise MatexError(
                f"{seen[-1]}: the label is -1, but at {seen[other]} it is {other}. {rule}"
            )
        return 2
    if high >= _FEW_CLASSES and (high >= 2 * len(seen) or len(seen) == rows):
        raise MatexError(
            f"{seen[high]}: the label is {high}, and {rows:,} rows hold {len(seen):,} different "
            f"labels, so these do not look like class numbers. {rule}"
        )
    return high + 1


def one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    rows = np.zeros((len(labels), classes), np.float32)
    rows[np.arange(len(labels)), np.maximum(labels, 0)] = 1  # -1 is class 0
    return rows
