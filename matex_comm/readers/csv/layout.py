"""Finds, from the top of a file, its separator, its width and the line where rows begin."""

import contextlib
import csv
import re
from collections import Counter
from dataclasses import dataclass

from matex_comm.readers.csv import fields, header, label_column, lines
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
    label: label_column.LabelColumn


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
    rows = {number: row for number, row in table.items() if fields.is_row(row)}
    if not rows:
        raise _no_rows(path, head, skip, request.delim)
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    wanted, trusted = request.label_column, request.skip_rows is not None
    first = min(table) if trusted else header.first_row(path, table, width, wanted)
    headers = _headers(head[: first - 1], delim, width, named=isinstance(wanted, str))
    label = label_column.choose(path, headers, width, wanted, trusted)
    return Layout(size, encoding, delim, request.decimal, width, offsets[first - 1], first, label)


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


def _votes(head: list[str], delim: str) -> float:
    # Splitting at any blank also splits at tabs, but would swallow their empty cells.
    weight = 0.5 if delim == " " else 1
    return weight * sum(fields.is_row(_fields(line, delim)) for line in head)


def _no_rows(path: str, head: list[str], skip: int, delim: str | None) -> MatexError:
    for number, line in reversed(list(enumerate(head[skip:], skip + 1))):
        if re.search(r"\w", line):
            return MatexError(
                f"{path}, line {number}: {line[:60]!r} is not a numeric label followed by "
                f"numbers{f' separated by {delim!r}' if delim else ''}, nor is any line above. "
                "Put numbers in every column, or pass the right delim or skip_rows."
            )
    return MatexError(
        f"{path} holds no rows in lines {skip + 1} to {skip + _SAMPLE_LINES}. Check the step that "
        "wrote it, and skip_rows."
    )
