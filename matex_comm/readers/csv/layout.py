"""Finds, from the top of a file, its separator, its width and the line where rows begin."""

import contextlib
import csv
import re
from collections import Counter
from dataclasses import dataclass

from matex_comm.readers.csv import columns, fields, header, lines
from matex_comm.readers.files import content_size, open_content
from matex_comm.readers.source import Request
from matex_comm.runtime.errors import MatexError

# Commas and spaces come last, as they also occur inside numbers.
_DELIMITERS = ";\t|, "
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
    columns: columns.Columns
    label_kind: str | None
    has_text: bool  # in any column
    starts_with_text: bool


def detect(path: str, request: Request) -> Layout:
    size = content_size(path)
    skip = request.skip_rows or 0
    encoding, head, offsets = _read_head(path, size, skip)
    delim = request.delim or _separator(head[skip:])
    table = {
        number: row
        for number, line in enumerate(head[skip:], skip + 1)
        if (row := _fields(line, delim))
    }
    rows = {number: row for number, row in table.items() if fields.may_be_row(row)}
    width = Counter(map(len, rows.values())).most_common(1)[0][0] if rows else 0
    if request.data_columns:
        width = _restore_sparse_columns(rows, head, width, delim)
    if not (numeric := header.numeric_columns(list(rows.values()), width)):
        raise _no_rows(path, head, skip, request.delim)
    wanted, trusted = request.label_column, request.skip_rows is not None
    first = min(table) if trusted else header.first_row(path, table, width, numeric, wanted)
    named = any(isinstance(column, str) for column in (wanted, *(request.data_columns or ())))
    headers = _headers(head[: first - 1], delim, width, named)
    chosen = columns.choose(path, headers, width, request)
    body = [row for number, row in rows.items() if number >= first and len(row) == width]
    columns.refuse_text(path, chosen, body)
    layout = Layout(
        size=size,
        encoding=encoding,
        delim=delim,
        decimal=request.decimal or fields.proven_mark(row[i] for row in body for i in chosen.data),
        width=width,
        start=offsets[first - 1],
        first_line=first,
        columns=chosen,
        label_kind=request.label_kind,
        has_text=len(numeric) < width,
        starts_with_text=numeric[0] > 0,
    )
    for number, line in enumerate(head[skip : first - 1], skip + 1):
        if cause := hidden_row(line, layout):
            raise MatexError(f"{path}, line {number}: {cause}")
    return layout


def hidden_row(line: str, layout: Layout) -> str | None:
    """Where rows begin with a word, one that begins with "#" must not vanish as a comment."""
    if not (layout.starts_with_text and re.match(r"#\S", line) and fields.is_comment(line)):
        return None
    row = _fields(f"_{line}", layout.delim)
    if len(row) != layout.width or not all(fields.is_number(row[i]) for i in layout.columns.data):
        return None
    return (
        f"{line[:40]!r} may be a comment or a row. Put quotes around the first field of a row, "
        "or a space after the # of a comment."
    )


def _restore_sparse_columns(rows: header.Lines, head: list[str], width: int, delim: str) -> int:
    """Pads the rows to last columns that few of them fill, such as remarks. Returns the width."""
    cells = {n: len(_cells(head[n - 1], delim, len(head[n - 1]) + 1)) for n in rows}
    usual = {cells[number] for number, row in rows.items() if len(row) == width}
    width = max((len(row) for number, row in rows.items() if cells[number] in usual), default=0)
    for number, row in rows.items():
        row += [""] * (min(width, cells[number]) - len(row))
    return width


def _headers(above: list[str], delim: str, width: int, named: bool) -> header.Lines:
    """The lines that are as wide as the rows. A comment serves too, as NumPy writes one."""
    found = {n: row for n, line in enumerate(above, 1) if len(row := _fields(line, delim)) == width}
    # Between blanks, any sentence might pass for a header.
    if found or (delim == " " and not named):
        return found
    comments = (_fields(line.lstrip("# "), delim) for line in above)
    return {n: row for n, row in enumerate(comments, 1) if len(row) == width}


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
                f"{path} is not text: it begins with {start[:8]!r}, and byte {start.index(0)} is "
                "NUL. Save it as CSV, plain or gzipped, or check data_name."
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
    return _cells(fields.trim(line, delim), delim, 0)


def _cells(line: str, delim: str, least: int) -> list[str]:
    with contextlib.suppress(csv.Error):
        return fields.split(line, delim, least)
    return fields.split(line.replace('"', ""), delim, least)


def _separator(head: list[str]) -> str:
    """The one that gives rows of numbers, or else the first that gives rows with some."""
    pure, mixed = {}, {}
    for delim in _DELIMITERS:
        rows = [row for line in head if fields.may_be_row(row := _fields(line, delim))]
        # Splitting at any blank also splits at tabs, but would swallow their empty cells.
        weight = 0.5 if delim == " " else 1
        pure[delim] = weight * sum(all(map(fields.is_number, row[:20])) for row in rows)
        mixed[delim] = len(rows)
    most = max(mixed.values())
    if 4 * max(pure.values()) > most:
        return max(pure, key=pure.__getitem__)
    return next((delim for delim in _DELIMITERS if 2 * mixed[delim] > most), ",")


def _no_rows(path: str, head: list[str], skip: int, delim: str | None) -> MatexError:
    for number, line in reversed(list(enumerate(head[skip:], skip + 1))):
        if re.search(r"\w", line):
            return MatexError(
                f"{path}, line {number}: {line[:60]!r} is not a label and numbers"
                f"{f' separated by {delim!r}' if delim else ''}, nor is any line above. "
                "Put numbers in the data's columns, or pass the right delim or skip_rows."
            )
    return MatexError(
        f"{path} holds no rows in lines {skip + 1} to {skip + _SAMPLE_LINES}. Check the step that "
        "wrote it, and skip_rows."
    )
