"""The lines above the rows: which of them names the columns, and whether one only seems a row."""

import re

import numpy as np

from matex_comm.readers.csv import fields
from matex_comm.runtime.errors import MatexError

Lines = dict[int, list[str]]  # the fields of each line, by its number

LABEL_NAMES = {"label", "labels", "class", "target"}
ROW_INDEX = re.compile(r"|unnamed: 0(\.\d+)?", re.IGNORECASE)  # as pandas and R name it
# With fewer rows than this, an odd first one may be chance.
_ENOUGH_ROWS = 8


def first_row(path: str, table: Lines, width: int, label: int | str | None) -> int:
    """The line of the first row. A row that is merely damaged must not pass for a header."""
    names = set(LABEL_NAMES)
    if isinstance(label, str) and not fields.is_number(label):
        names.add(label.lower())
    rows = [number for number, row in table.items() if fields.is_row(row)]
    first = next((number for number in rows if not _has_name(table[number], names)), rows[0])
    above = [number for number in table if number < first]
    while above and _is_damaged_row(table[above[-1]], width, names):
        first = above.pop()
    if above:
        _check_width(path, above[-1], table[above[-1]], width)
    headed = any(len(table[number]) == width for number in above)
    others = [table[number] for number in rows if number > first and len(table[number]) == width]
    row = table[first]
    if not headed and (_counts(row, others) or _stands_apart(row, others, label)):
        raise MatexError(
            f"{path}, line {first}: {', '.join(row[:3])}, ... is ambiguous: it may name the "
            f"columns or be a row. Pass skip_rows={first} for a header, or "
            f"skip_rows={first - 1} for a row."
        )
    return first


def _has_name(row: list[str], names: set[str]) -> bool:
    return any(field.lower() in names for field in row) or "y" in (row[0].lower(), row[-1].lower())


def _is_damaged_row(row: list[str], width: int, names: set[str]) -> bool:
    if _has_name(row, names):
        return False
    if len(row) == 1:
        return fields.is_number(row[0])
    if ROW_INDEX.fullmatch(row[0]) and row[1:] == _numbers(0, width - 1):
        return False  # the header of a row index and numbered columns
    return len(row) == width and 2 * sum(map(fields.is_number, row[1:])) >= width


def _check_width(path: str, number: int, row: list[str], width: int) -> None:
    named = any(field.lower() in LABEL_NAMES for field in row)
    if len(row) != width and len(row) > 1 and (named or (len(row) > 2 and all(row))):
        raise MatexError(
            f"{path}, line {number}: the header has {len(row)} columns, but the rows have "
            f"{width}. Look for an empty column, a row index or unquoted decimal commas. If the "
            f"rows are right, pass skip_rows={number}."
        )


def _numbers(start: int, count: int) -> list[str]:
    return [str(start + i) for i in range(count)]


def _counts(row: list[str], others: list[list[str]]) -> bool:
    """Whether the line counts the columns from 0 or 1, and is unlikely to do so by chance."""
    unique = len(others) >= _ENOUGH_ROWS and row not in others
    decimals = [any(map(fields.decimal_mark, other)) for other in others]
    if row not in (_numbers(0, len(row)), _numbers(1, len(row))):
        return False
    if len(row) < 3:
        return row[0] == "0" and unique and all(decimals)
    return unique or (row[0] == "0" and (len(row) > 3 or any(decimals)))


def _stands_apart(row: list[str], others: list[list[str]], label: int | str | None) -> bool:
    """Whether the line runs in order, as wavelengths or years do, and is unlike the rows."""
    if len(others) < 2 or len(row) != len(others[0]) or len(set(row)) < max(3, len(row)):
        return False
    skipped = label % len(row) if isinstance(label, int) else 0
    top, *rest = ([*line[:skipped], *line[skipped + 1 :]] for line in (row, *others))
    heads = np.array([fields.number(field) for field in top], float)
    if not ((np.diff(heads) > 0).all() or (np.diff(heads) < 0).all()):
        return False
    values = np.array([[fields.number(field) for field in line] for line in rest], float)
    marked = np.array([[bool(fields.decimal_mark(field)) for field in line] for line in rest])
    low, high = values.min(axis=0), values.max(axis=0)
    far = np.maximum(low - heads, heads - high) > 10 * (high - low)
    enough = len(rest) >= _ENOUGH_ROWS
    if marked.any() and not any(map(fields.decimal_mark, top)):
        return bool((far & marked.any(axis=0)).any() or (enough and marked.all()))
    return enough and bool(far.all())
