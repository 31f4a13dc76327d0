"""Lines into a table of numbers: NumPy's parser where it serves, else field by field."""

import csv
import re
from dataclasses import dataclass, field

import numpy as np

from matex_comm.readers.csv import fields, label_column
from matex_comm.readers.csv.layout import Layout
from matex_comm.readers.labels import RULE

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
    values: np.ndarray  # float64; `parse` moves the label to column 0
    lines: list[int]  # the line of each row
    marks: Marks = field(default_factory=dict)


def parse(lines: list[str], layout: Layout) -> Table:
    rows = {i: row for i, line in enumerate(lines) if (row := fields.trim(line, layout.delim))}
    table = _parse_plain(rows, layout) or _parse_fields(rows, layout)
    column = layout.label.index
    if column:
        table.values[:, : column + 1] = np.roll(table.values[:, : column + 1], 1, axis=1)
    labels = table.values[:, 0]
    for bad in np.flatnonzero((labels != np.round(labels)) | (abs(labels) >= 2**31)):
        raise BadLine(
            table.lines[bad],
            f"the label, in column {column + 1}, is {labels[bad]:g}. {RULE} {label_column.REMEDY}",
        )
    return table


def _parse_plain(rows: dict[int, str], layout: Layout) -> Table | None:
    """None unless every row is regular. Whatever this accepts, `_parse_fields` reads alike."""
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


def _parse_fields(rows: dict[int, str], layout: Layout) -> Table:
    marks: Marks = {}
    values, lines = [], []
    for number, line in rows.items():
        try:
            row = fields.split(line, layout.delim)
        except csv.Error as error:
            raise BadLine(number, f"{error}. Complete the line or remove it.") from None
        if not row:
            continue
        if len(row) != layout.width:
            raise BadLine(
                number,
                f"{line[:40]!r} has {len(row)} column(s) where other rows have {layout.width}, so "
                "the file is ragged or truncated. Complete the line or remove it.",
            )
        values.append([_value(text, number, column, layout) for column, text in enumerate(row, 1)])
        lines.append(number)
        for text in row:
            if mark := fields.decimal_mark(text):
                marks.setdefault((mark, fields.is_doubtful(text)), (number, text))
    return Table(np.array(values, np.float64).reshape(-1, layout.width), lines, marks)


def _value(text: str, line: int, column: int, layout: Layout) -> float:
    value = fields.number(text, layout.decimal)
    if value is not None and abs(value) <= _LARGEST:
        return value
    if not text:
        cause = "is empty"
    elif value is not None:
        cause = f"is {text[:40]!r}, too large for float32"
    else:
        given = f" with decimal={layout.decimal!r}" if layout.decimal else ""
        cause = f"is {text[:40]!r}, which is not a finite number{given}"
    raise BadLine(line, f"column {column} {cause}. Put a number there or remove the line.")
