"""Which column holds the labels. Unless the script says, it is the first, if that is credible."""

import itertools
import re
from dataclasses import dataclass

from matex_comm.readers.csv.header import LABEL_NAMES, ROW_INDEX, Lines
from matex_comm.readers.source import Source
from matex_comm.runtime.errors import MatexError

_IDENTIFIER = re.compile(r"(.*[ _.])?(?i:id|idx|index|row|no\.?|nr\.?)|.*[a-z]I[dD]")
_FIRST_INPUT = re.compile(r"x_?[01]?")
# A shorter file may well hold one row of each class.
_ENOUGH_ROWS = 30
REMEDY = (
    "If the labels are in another column, pass label_column with its name, or "
    "its number from 0 (-1 is the last)."
)


@dataclass(frozen=True)
class LabelColumn:
    index: int
    names: tuple[str, ...]  # of all columns; empty without a header
    assumed: bool

    def __str__(self) -> str:
        name = f" ({self.names[self.index]!r})" if self.names else ""
        return f"label_column={self.index}{name}"

    @property
    def data_names(self) -> list[str]:
        return [name.casefold() for i, name in enumerate(self.names) if i != self.index]

    def remarks(self) -> list[str]:
        if self.index and self.names and _names_rows(self.names[0]):
            return [
                f"The first column, {self.names[0]!r}, seems to number the rows, and is part of "
                "the data. Save the file without it, unless the model is meant to see it."
            ]
        return []


def choose(
    path: str, headers: Lines, width: int, wanted: int | str | None, trusted: bool
) -> LabelColumn:
    """`headers` are the lines above the rows that are as wide as they are."""
    if isinstance(wanted, str):
        return _by_name(path, headers, wanted)
    if wanted is not None and not -width <= wanted < width:
        raise MatexError(
            f"{path} has {width} columns, so there is no label_column={wanted}. Pass a number "
            f"from 0 to {width - 1}, or -1 for the last."
        )
    if wanted is None and not trusted:
        for number, row in headers.items():
            _check_names(path, number, row, alone=len(headers) == 1)
    # Titles leave cells empty, and units come after the names.
    names = max(headers.values(), key=lambda row: sum(map(bool, row[1:])), default=[])
    return LabelColumn((wanted or 0) % width, tuple(names), wanted is None)


def check_values(sources: list[Source], column: LabelColumn, last: set[float]) -> None:
    """Refuse an assumed column that is plainly something else.

    `column` and `last`, the values of the last column, are of the first file. That is the one
    judged, as a test file may well hold one row of each class.
    """
    path, rows, labels = sources[0].name, sources[0].rows, set(sources[0].classes or ())
    name = column.names[0] if column.names else None
    if not column.assumed or (name or "").lower() in LABEL_NAMES | {"y"}:
        return
    constant = len({label for source in sources for label in source.classes or ()}) == 1
    if name is not None and _names_rows(name):
        identifiers = len(labels) == rows > 3 or 2 * len(labels) > rows >= _ENOUGH_ROWS
    else:
        identifiers = len(labels) == rows >= _ENOUGH_ROWS
    if identifiers:
        cause = f"has {len(labels):,} different values in {rows:,} rows, as identifiers do"
    elif constant and 2 <= len(last) <= rows / 4 and _are_classes(last):
        cause = f"is {min(labels)} in every row, while the last seems to hold {len(last)} classes"
    else:
        return
    raise MatexError(
        f"{path}: the first column{f', {name!r},' if name else ''} {cause}. {REMEDY} If the "
        "first does hold them, pass label_column=0."
    )


def check_order(columns: dict[str, LabelColumn]) -> None:
    """The data keeps each file's order, so files that name the same columns must agree on it."""
    for (path, column), (other_path, other) in itertools.combinations(columns.items(), 2):
        names = [sorted(map(str.casefold, each.names)) for each in (column, other)]
        if names[0] == names[1] and column.data_names != other.data_names:
            here, there = next(p for p in zip(other.data_names, column.data_names) if p[0] != p[1])
            raise MatexError(
                f"{other_path} has the column {here!r} where {path} has {there!r}. Write the "
                "files with their columns in the same order."
            )


def _are_classes(values: set[float]) -> bool:
    return values in ({-1, 1}, set(range(len(values))), set(range(1, len(values) + 1)))


def _names_rows(name: str) -> bool:
    return bool(ROW_INDEX.fullmatch(name) or _IDENTIFIER.fullmatch(name))


def _by_name(path: str, headers: Lines, name: str) -> LabelColumn:
    for number, row in headers.items():
        found = [i for i, field in enumerate(row) if field == name]
        found = found or [i for i, field in enumerate(row) if field.casefold() == name.casefold()]
        if len(found) > 1:
            raise MatexError(
                f"{path}, line {number}: {len(found)} columns are called {name!r}. Pass "
                "label_column as a number, from 0."
            )
        if found:
            return LabelColumn(found[0], tuple(row), False)
    listed = "; ".join(", ".join(map(repr, row)) for row in headers.values())
    if len(listed) > 300:
        listed = f"{listed[:150]} ... {listed[-150:]}"
    header = f"Its header has {listed}" if headers else "It has no header as wide as its rows"
    raise MatexError(
        f"{path} has no column called {name!r}. {header}. Pass label_column with a name from the "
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
        advice = f"Save the file without the index. {REMEDY}"
    else:
        return
    raise MatexError(
        f"{path}, line {number}: {cause}. {advice} If the first column does hold them, pass "
        "label_column=0."
    )
