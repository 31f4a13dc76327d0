"""Finds, from the top of a file, its separator, its width and the line where rows begin."""

import contextlib
import csv
import re
from collections import Counter
from dataclasses import dataclass

from matex_comm.readers.csv import fields, lines
from matex_comm.readers.files import content_size, open_content
from matex_comm.readers.source import Request
from matex_comm.runtime.errors import MatexError

# Commas and spaces come last, as they also occur inside numbers.
_DELIMITERS = ";\t|, "
_LABEL_NAMES = {"label", "labels", "class", "target"}
_SAMPLE_LINES = 200
_SAMPLE_BYTES = 4 << 20


@dataclass(frozen=True)
class Layout:
    size: int  # of the content, in bytes
    encoding: str
    delim: str
    decimal: str | None
    width: int
    start: int  # the offset of the first row
    first_line: int  # its line number, from 1


def detect(path: str, request: Request) -> Layout:
    size = content_size(path)
    skip = request.skip_rows or 0
    encoding, head, offsets = _read_head(path, size, skip)
    delim = request.delim or max(_DELIMITERS, key=lambda d: _votes(head[skip:], d))
    table = {
        number: row
        for number, line in enumerate(head[skip:], skip + 1)
        if (row := _fields(line, delim))
    }
    rows = {number: row for number, row in table.items() if _is_row(row)}
    if not rows:
        raise _no_rows(path, head, skip, request.delim)
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    first = min(table) if request.skip_rows is not None else _first_row(path, table, width)
    return Layout(size, encoding, delim, request.decimal, width, offsets[first - 1], first)


def _read_head(path: str, size: int, skip: int) -> tuple[str, list[str], list[int]]:
    """The encoding, the first lines, and the offset of each."""
    with open_content(path) as file:
        start = file.read(512)
        if not start:
            return "utf-8", [], []
        top = lines.decode(start)
        encoding, bom = top.detector.sniffed_encoding or "utf-8", len(start) - len(top.markup)
        if encoding == "utf-8" and b"\0" in start:
            raise MatexError(
                f"{path} is not text: it begins with {start[:8]!r}. Save it as CSV, plain or "
                "gzipped, or check data_name."
            )
        head: list[str] = []
        offsets = []
        # Each cut is put where the last piece ended, which makes every piece one line.
        at = bom
        reader = lines.pieces(file, bom, iter(lambda: at, None), encoding)
        while at < size and len(head) < skip + _SAMPLE_LINES:
            offset, raw = next(reader)
            head.append("".join(lines.split(raw, encoding)))
            offsets.append(offset)
            at = offset + len(raw)
            if not raw or (len(head) > skip + 8 and at - offsets[skip] > _SAMPLE_BYTES):
                break
    return encoding, head, offsets


def _fields(line: str, delim: str) -> list[str]:
    line = fields.trim(line, delim)
    with contextlib.suppress(csv.Error):
        return fields.split(line, delim)
    return fields.split(line.replace('"', ""), delim)


def _is_number(field: str) -> bool:
    return fields.number(field) is not None


def _is_row(row: list[str]) -> bool:
    return len(row) > 1 and _is_number(row[0])


def _votes(head: list[str], delim: str) -> float:
    # Splitting at any blank also splits at tabs, but would swallow their empty cells.
    return sum(_is_row(_fields(line, delim)) for line in head) * (0.5 if delim == " " else 1)


def _no_rows(path: str, head: list[str], skip: int, delim: str | None) -> MatexError:
    for number, line in reversed(list(enumerate(head[skip:], skip + 1))):
        if re.search(r"\w", line):
            return MatexError(
                f"{path}, line {number}: {line[:60]!r} is not a numeric label followed by "
                f"numbers{f' separated by {delim!r}' if delim else ''}, nor is any line above. "
                "Put class numbers in the first column, or pass the right delim or skip_rows."
            )
    return MatexError(
        f"{path} holds no rows in lines {skip + 1} to {skip + _SAMPLE_LINES}. Check the step that "
        "wrote it, and skip_rows."
    )


def _first_row(path: str, table: dict[int, list[str]], width: int) -> int:
    """The line of the first row. A row that is merely damaged must not pass for a header."""
    first = next(number for number, row in table.items() if _is_row(row))
    above = [number for number in table if number < first]
    while above and _is_damaged_row(table[above[-1]], width):
        first = above.pop()
    if above:
        for number in above:
            _check_header(path, number, table[number], width, last=number == above[-1])
    elif _may_be_column_numbers(table[first], table):
        raise MatexError(
            f"{path}, line {first}: 0, 1, 2, ... is ambiguous: it may number the columns or be "
            f"a row. Pass skip_rows={first} for a header, or skip_rows={first - 1} for a row."
        )
    return first


def _is_damaged_row(row: list[str], width: int) -> bool:
    if row[0].lower() in _LABEL_NAMES | {"y"}:
        return False
    if len(row) == 1:
        return _is_number(row[0])
    if row[:2] == ["", "0"] and row[1:] == [str(i) for i in range(width - 1)]:
        return False  # the header of an index and numbered columns, which is refused later
    return len(row) == width and 2 * sum(map(_is_number, row[1:])) >= width


def _may_be_column_numbers(row: list[str], table: dict[int, list[str]]) -> bool:
    if len(row) < 3 or row != [str(i) for i in range(len(row))]:
        return False
    return len(row) >= 8 or any(fields.decimal_mark(f) for other in table.values() for f in other)


def _check_header(path: str, number: int, row: list[str], width: int, last: bool) -> None:
    names = [field.lower() for field in row]
    named = [i for i, name in enumerate(names) if name in _LABEL_NAMES]
    if len(row) == width and named and named[0] > 0 and names[0] != "y":
        cause = f"the header has {row[named[0]]!r} in column {named[0] + 1}"
        remedy = "Move the label to the first column"
    elif len(row) == width and not row[0] and all(row[1:]) and number == 1 and last:
        cause = "the first column has no name, as when pandas or R writes a row index"
        remedy = "Save the file without the index"
    elif last and len(row) != width and len(row) > 1 and (named or (len(row) > 2 and all(row))):
        cause = f"the header has {len(row)} columns, but the rows have {width}"
        remedy = "Look for an empty column, a row index or unquoted decimal commas"
    else:
        return
    raise MatexError(
        f"{path}, line {number}: {cause}. {remedy}. If the rows are right, with the label first, "
        f"pass skip_rows={number}."
    )
