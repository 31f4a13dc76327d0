"""The lines above the rows: which of them names the columns, and whether one only seems a row."""

import re
from collections import Counter

import numpy as np

from matex_comm.readers.csv import fields
from matex_comm.readers.labels import word
from matex_comm.runtime.errors import MatexError

Lines = dict[int, list[str]]  # the fields of each line, by its number
Words = Counter[tuple[int, str]]  # how often each word stands in each column of text

LABEL_NAMES = {"label", "labels", "class", "target"}
ROW_INDEX = re.compile(r"|unnamed: 0(\.\d+)?", re.IGNORECASE)  # as pandas and R name it
# With fewer rows than this, an odd first one may be chance.
_ENOUGH_ROWS = 8
_ENOUGH_CELLS = 5000  # to tell the columns of numbers from those of text


def numeric_columns(rows: list[list[str]], width: int) -> list[int]:
    """Those in which at least half of the cells that are filled hold a number."""
    full = [row for row in rows if len(row) == width]
    columns = zip(*full[-max(_ENOUGH_ROWS, _ENOUGH_CELLS // max(1, width)) :])
    return [
        i
        for i, cells in enumerate(columns)
        if 0 < sum(map(bool, cells)) <= 2 * sum(map(fields.is_number, cells))
    ]


def first_row(
    path: str, table: Lines, width: int, numeric: list[int], label: int | str | None
) -> int:
    """The line of the first row. A row that is merely damaged must not pass for a header."""
    names = set(LABEL_NAMES)
    if isinstance(label, str) and not fields.is_number(label):
        names.add(label.lower())
    rows = [
        number
        for number, row in table.items()
        if len(row) > max(1, numeric[0]) and fields.is_number(row[numeric[0]])
    ]
    full = [number for number in rows if len(table[number]) == width]
    text = sorted(set(range(width)) - set(numeric))
    words = Counter(cell for number in full for cell in _words(table[number], text))

    def is_header(number: int) -> bool:
        row = table[number]
        if any(words[cell] > (number in full) for cell in _words(row, text)):
            return False  # a class may well be called "target"
        ends = row[0].lower(), row[-1].lower()
        return "y" in ends or any(field.lower() in names for field in row)

    # Above a full line of names, a line of another width is a title, whatever numbers it holds.
    top = max(
        (n for n, row in table.items() if n < min(full, default=0) and _only_names(row, width)),
        default=0,
    )
    first = next((number for number in rows if number > top and not is_header(number)), rows[0])
    above = [number for number in table if number < first]
    while above and not is_header(above[-1]):
        row = table[above[-1]]
        if not (any(map(words.get, _words(row, text))) or _is_damaged_row(row, width, numeric)):
            break
        first = above.pop()
    headed = [number for number in above if len(table[number]) == width]
    # Below the names, a line of units leaves out the columns that have none.
    if above and not (headed and not fields.may_be_row(table[above[-1]])):
        _check_width(path, above[-1], table[above[-1]], width)
    others = [table[number] for number in full if number > first]
    row = table[first]
    if headed:
        # Over words, "y" with numbers beside it may be the one row of that class.
        first, row = headed[-1], table[headed[-1]]
        doubt = len(headed) == 1 and first in full and bool(text) and not _is_named(row, names)
    else:
        doubt = _counts(row, others) or _stands_apart(row, others, label, numeric)
        doubt = doubt or (first in full and _has_odd_word(row, text, words))
    if doubt:
        raise MatexError(
            f"{path}, line {first}: {', '.join(row[:3])}, ... is ambiguous: it may name the "
            f"columns or be a row. Pass skip_rows={first} for a header, or "
            f"skip_rows={first - 1} for a row."
        )
    return min(number for number in table if number not in above)


def _words(row: list[str], text: list[int]) -> list[tuple[int, str]]:
    return [(i, cell) for i in text if i < len(row) and (cell := word(row[i], "names"))]


def _is_named(row: list[str], names: set[str]) -> bool:
    return any(field.lower() in names - {"target"} for field in row)


def _only_names(row: list[str], width: int) -> bool:
    return len(row) == width and all(row) and not any(map(fields.is_number, row))


def _has_odd_word(row: list[str], text: list[int], words: Words) -> bool:
    """Whether it alone has a word of its own, in a column where all other words recur."""
    for column, own in _words(row, text):
        counts = {cell: count for (i, cell), count in words.items() if i == column}
        single = [cell for cell, count in counts.items() if count == 1]
        if single == [own] and sum(counts.values()) > _ENOUGH_ROWS:
            return True
    return False


def _is_damaged_row(row: list[str], width: int, numeric: list[int]) -> bool:
    if not any(word(cell, None) for cell in row):
        return True
    if len(row) == 1:
        return fields.is_number(row[0])
    if ROW_INDEX.fullmatch(row[0]) and row[1:] == _numbers(0, len(row) - 1):
        return False  # the header of a row index and numbered columns
    if len(row) != width:
        return False
    return 2 * sum(fields.is_number(row[i]) for i in numeric[1:]) >= len(numeric)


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


def _stands_apart(
    row: list[str], others: list[list[str]], label: int | str | None, numeric: list[int]
) -> bool:
    """Whether the line runs in order, as wavelengths or years do, and is unlike the rows."""
    if len(others) < 2 or len(row) != len(others[0]) or len(set(row)) < max(3, len(row)):
        return False
    skipped = label % len(row) if isinstance(label, int) else 0
    columns = [i for i in numeric if i != skipped]
    if len(columns) < 2:
        return False
    top, *rest = ([line[i] for i in columns] for line in (row, *others))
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
