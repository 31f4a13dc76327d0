"""Which columns hold the labels and the data."""

import itertools
import re
from dataclasses import dataclass

from matex_comm.readers.csv import fields
from matex_comm.readers.csv.header import LABEL_NAMES, ROW_INDEX, Lines
from matex_comm.readers.source import Request
from matex_comm.runtime.errors import MatexError

_IDENTIFIER = re.compile(r"(.*[ _.])?(?i:id|idx|index|row|no\.?|nr\.?)|.*[a-z]I[dD]")
_FIRST_INPUT = re.compile(r"x_?[01]?")
REMEDY = (
    "If the labels are in another column, pass label_column with its name, or "
    "its number from 0 (-1 is the last)."
)


@dataclass(frozen=True)
class Columns:
    label: int
    data: tuple[int, ...]
    width: int
    names: tuple[str, ...]  # of all columns; empty without a header
    assumed: bool  # nothing says that the labels are in the first column

    def __str__(self) -> str:
        return f"label_column={self.called(self.label)}"

    def called(self, index: int) -> str:
        return f"{index} ({self.names[index]!r})" if self.names else str(index)

    @property
    def takes_all(self) -> bool:
        return len({self.label, *self.data}) == self.width

    @property
    def data_names(self) -> list[str]:
        return [self.names[i].casefold() for i in self.data if self.names]

    @property
    def has_row_names(self) -> bool:
        """Whether the header calls the first column an index or an identifier."""
        name = self.names[0] if self.names else "-"
        return bool(ROW_INDEX.fullmatch(name) or _IDENTIFIER.fullmatch(name))

    def remarks(self) -> list[str]:
        if 0 in self.data and self.has_row_names:
            return [
                f"The first column, {self.names[0]!r}, seems to number the rows, and is part of "
                "the data. Leave it out with data_columns, unless the model is meant to see it."
            ]
        return []


def choose(path: str, headers: Lines, width: int, request: Request) -> Columns:
    """`headers` are the lines above the rows that are as wide as they are."""
    wanted, listed = request.label_column, request.data_columns
    data = [_find(path, headers, width, "data_columns", column) for column in listed or ()]
    label = 0 if wanted is None else _find(path, headers, width, "label_column", wanted)
    if wanted is None and request.skip_rows is None:
        for number, row in headers.items():
            _check_names(path, number, row, alone=len(headers) == 1)
    # Titles leave cells empty, and units come after the names.
    asked = [row for row in headers.values() if str(wanted).casefold() in map(str.casefold, row)]
    rows = asked if isinstance(wanted, str) else list(headers.values())
    names = tuple(max(rows, key=lambda row: sum(map(bool, row[1:])), default=[]))
    lower = [name.lower() for name in names]
    assumed = wanted is None and not (lower and lower[0] in (LABEL_NAMES & {*lower} or {"y"}))
    if listed and (label in data or (assumed and len(set(data)) < width - 1)):
        cause = "includes" if label in data else "leaves out other columns than"
        raise MatexError(
            f"{path}: data_columns {cause} column {label}, which is taken for the labels. Pass "
            "label_column, and list only the other columns that the model is to see."
        )
    data = data or [i for i in range(width) if i != label]
    return Columns(label, tuple(data), width, names, assumed and not listed)


def refuse_text(path: str, columns: Columns, rows: list[list[str]]) -> None:
    """A column of the data in which no row has a number is no slip in one line."""
    cells = {i: [row[i] for row in rows if row[i]] for i in columns.data}
    text = [i for i in columns.data if cells[i] and not any(map(fields.is_number, cells[i]))]
    if text and len(rows) > 1:
        rest = [columns.names[i] if columns.names else i for i in columns.data if i not in text]
        example = f", such as data_columns={rest}" if 0 < len(rest) <= 12 else ""
        raise MatexError(
            f"{path}: column {columns.called(text[0])}, counted from 0, holds text such as "
            f"{cells[text[0]][0][:40]!r}, and data must be numbers. If it holds the labels, pass "
            f"label_column={text[0]}. To leave it out, pass data_columns with the names or "
            f"numbers of the data's columns{example}."
        )


def check_order(columns: dict[str, Columns]) -> None:
    """The data keeps each file's order, so files that name the same columns must agree on it."""
    for (path, column), (other_path, other) in itertools.combinations(columns.items(), 2):
        names = [sorted(map(str.casefold, each.names)) for each in (column, other)]
        alike = names[0] == names[1] and len(column.data) == len(other.data)
        if alike and column.data_names != other.data_names:
            here, there = next(p for p in zip(other.data_names, column.data_names) if p[0] != p[1])
            raise MatexError(
                f"{other_path} has the column {here!r} where {path} has {there!r}. Write the "
                "files with their columns in the same order."
            )


def _find(path: str, headers: Lines, width: int, argument: str, wanted: int | str) -> int:
    if isinstance(wanted, str):
        return _by_name(path, headers, argument, wanted)
    if not -width <= wanted < width:
        what = (
            f"label_column={wanted}" if argument == "label_column" else f"{wanted} for {argument}"
        )
        raise MatexError(
            f"{path} has {width} columns, so there is no {what}. Pass a number from 0 to "
            f"{width - 1}, or -1 for the last."
        )
    return wanted % width


def _by_name(path: str, headers: Lines, argument: str, name: str) -> int:
    for number, row in headers.items():
        found = [i for i, field in enumerate(row) if field == name]
        found = found or [i for i, field in enumerate(row) if field.casefold() == name.casefold()]
        if len(found) > 1:
            raise MatexError(
                f"{path}, line {number}: {len(found)} columns are called {name!r}. Pass "
                f"{argument} as a number, from 0."
            )
        if found:
            return found[0]
    listed = "; ".join(", ".join(map(repr, row)) for row in headers.values())
    if len(listed) > 300:
        listed = f"{listed[:150]} ... {listed[-150:]}"
    header = f"Its header has {listed}" if headers else "It has no header as wide as its rows"
    raise MatexError(
        f"{path} has no column called {name!r}. {header}. Pass {argument} with a name from the "
        "header, or as an int, from 0."
    )


def _check_names(path: str, number: int, row: list[str], alone: bool) -> None:
    names = [field.lower() for field in row]
    if names[0] in LABEL_NAMES | {"y"}:
        return
    named = [i for i, name in enumerate(names) if name in LABEL_NAMES]
    # After a column of classes, x and y are coordinates.
    if names[-1] == "y" and (_FIRST_INPUT.fullmatch(names[0]) or "x" not in names):
        named.append(len(row) - 1)
    if named:
        cause = f"the header has {row[named[0]]!r} in column {named[0] + 1}"
        advice = f"Pass label_column={row[named[0]]!r} if that holds the labels."
    elif ROW_INDEX.fullmatch(row[0]) and (row[0] or (all(row[1:]) and alone and number == 1)):
        called = f"is called {row[0]!r}" if row[0] else "has no name"
        cause = f"the first column {called}, as when pandas or R writes a row index"
        advice = f"Leave it out with data_columns. {REMEDY}"
    else:
        return
    raise MatexError(
        f"{path}, line {number}: {cause}. {advice} If the first column does hold them, pass "
        "label_column=0."
    )
