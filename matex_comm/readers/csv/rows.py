"""Lines into a table of numbers: NumPy's parser where it serves, else field by field."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from matex_comm.readers.csv import fields
from matex_comm.readers.csv.layout import Layout, hidden_row
from matex_comm.readers.labels import word

_LARGEST = float(np.finfo(np.float32).max)
_WITH_MARK = {mark: re.compile(rf"\d*[{mark}][\deE]*") for mark in ".,"}

# For each decimal mark, and for whether the number could be read another way: where it first
# occurs, as (line, field).
Marks = dict[tuple[str, bool], tuple[int, str]]


class BadLine(Exception):
    """Lines count from the top of the piece: a rank does not know yet how many lie above it."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line, self.cause = line, cause


@dataclass
class Table:
    data: np.ndarray  # float64
    lines: list[int]  # the line of each row
    marks: Marks = field(default_factory=dict)
    # Floats, or objects if any is a word.
    labels: np.ndarray = field(default_factory=lambda: np.empty(0))
    unlabelled: list[int] = field(default_factory=list)  # the lines that are left out


def parse(lines: list[str], layout: Layout) -> Table:
    columns = layout.columns
    # Columns that are not read must have no say in the decimal mark.
    if not (layout.has_text or layout.label_kind == "names") and columns.takes_all:
        rows = {i: row for i, line in enumerate(lines) if (row := fields.trim(line, layout.delim))}
        if table := _parse_plain(rows, layout):
            table.labels = table.data[:, columns.label].copy()
            table.data = table.data.take(columns.data, axis=1)
            return table
    cells: dict[int, list[str]] = {}
    labels: list[str] = []
    unlabelled, fault = [], None
    try:
        for number, texts in _split(lines, layout):
            if (label := word(texts[columns.label], layout.label_kind)) is None:
                unlabelled.append(number)
            else:
                cells[number] = [texts[i] for i in columns.data]
                labels.append(label)
    except BadLine as bad:
        fault = bad  # a line above it may have a fault too
    table = _parse_cells(cells, layout)
    if fault:
        raise fault
    _add_labels(table, labels, layout)
    table.unlabelled = unlabelled
    return table


def _split(lines: list[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines):
        if not fields.trim(line, layout.delim):
            if cause := hidden_row(line, layout):
                raise BadLine(number, cause)
            continue
        try:
            row = fields.split(line.strip("\ufeff\x1a"), layout.delim, layout.width)
        except csv.Error as error:
            raise BadLine(number, f"{error}. Complete the line or remove it.") from None
        if not any(row):
            continue
        if len(row) != layout.width:
            raise BadLine(
                number,
                f"{line[:40]!r} has {len(row)} column(s) where other rows have {layout.width}, so "
                "the file is ragged or truncated. Complete the line or remove it.",
            )
        yield number, row


def _parse_plain(rows: dict[int, str], layout: Layout) -> Table | None:
    """None unless every row is regular. Whatever this accepts, `_value` reads alike."""
    text = list(rows.values())
    if not text or any(line.count('"') % 2 for line in text if '"' in line):
        return None
    comma = layout.delim != "," and any("," in line for line in text)
    mark = layout.decimal or ("," if comma else ".")
    if mark == ",":
        if layout.delim == "," or any("." in line for line in text):
            return None
        text = [line.replace(",", ".") for line in text]
    try:
        delimiter = None if layout.delim == " " else layout.delim
        values = np.loadtxt(text, delimiter=delimiter, quotechar='"', comments=None, ndmin=2)
    except ValueError:
        return None
    if values.shape != (len(rows), layout.width) or not (abs(values) <= _LARGEST).all():
        return None
    table = Table(values, list(rows))
    for number, line in rows.items():
        for token in _WITH_MARK[mark].findall(line) if mark in line else ():
            table.marks.setdefault((mark, fields.is_doubtful(token)), (number, token))
        if (mark, False) in table.marks:
            break
    return table


def _parse_cells(cells: dict[int, list[str]], layout: Layout) -> Table:
    columns = layout.columns.data
    joined = {number: "|".join(row) for number, row in cells.items()}
    if all(joined.values()) and (
        table := _parse_plain(joined, replace(layout, delim="|", width=len(columns)))
    ):
        return table
    marks: Marks = {}
    values = []
    for number, row in cells.items():
        values.append([_value(text, number, i + 1, layout) for i, text in zip(columns, row)])
        for text in row:
            if mark := fields.decimal_mark(text):
                marks.setdefault((mark, fields.is_doubtful(text)), (number, text))
    return Table(np.array(values, np.float64).reshape(-1, len(columns)), list(cells), marks)


def _add_labels(table: Table, texts: list[str], layout: Layout) -> None:
    meanings: dict[str, str | float] = {}
    for line, text in zip(table.lines, texts):
        if text in meanings:
            continue
        value = None if layout.label_kind == "names" else fields.number(text, layout.decimal)
        meanings[text] = text if value is None or abs(value) > _LARGEST else value
        if value is not None and (mark := fields.decimal_mark(text)):
            key = mark, fields.is_doubtful(text)
            table.marks[key] = min(table.marks.get(key, (line, text)), (line, text))
    has_words = any(isinstance(meaning, str) for meaning in meanings.values())
    table.labels = np.array([meanings[text] for text in texts], object if has_words else float)


def _value(text: str, line: int, column: int, layout: Layout) -> float:
    value = fields.number(text, layout.decimal)
    if value is not None and abs(value) <= _LARGEST:
        return value
    if not text:
        cause = "is empty"
    elif value is not None:
        cause = f"is {text[:40]!r}, too large for float32"
    else:
        given = f" with the decimal mark {layout.decimal!r}" if layout.decimal else ""
        cause = f"is {text[:40]!r}, which is not a finite number{given}"
    raise BadLine(line, f"column {column} {cause}. Put a number there or remove the line.")
