"""Whether what would become the labels is plainly something else."""

import re

from matex_comm.readers.csv.columns import REMEDY, Columns
from matex_comm.readers.labels import ENOUGH_ROWS
from matex_comm.readers.source import Label, Source
from matex_comm.runtime.errors import MatexError

# A first column of class numbers up to this one is believed, whatever the last holds.
_FEW_CLASSES = 10
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def check_values(sources: list[Source], columns: Columns, last: set[float]) -> None:
    """Refuse a first column that is only assumed to hold the labels, and may well not.

    `columns` and `last`, the values of the last column, are of the first file. That is the one
    judged, as a test file may well hold one row of each class.
    """
    path, rows, found = sources[0].name, sources[0].rows, sources[0].found
    if not columns.assumed or not found:
        return
    words = any(isinstance(label, str) for label in found)
    numbers = [label for label in found if not isinstance(label, str)]
    fraction = next((label for label in numbers if isinstance(label, float)), None)
    constant = len({label for source in sources for label in source.found}) == 1
    identifiers = len(found) == rows >= ENOUGH_ROWS
    if columns.has_row_names or words:
        identifiers = len(found) == rows > 3 or 2 * len(found) > rows >= ENOUGH_ROWS
    classes = len(last) > 1 and _count_classes(last)
    # Whole numbers that recur: classes with codes of their own, or a count to be predicted.
    codes = 1 < len(last) <= rows / 4 and all(value.is_integer() for value in last)
    rival = f"while the last, label_column={columns.called(columns.width - 1)}, "
    if classes or codes:
        rival += f"seems to hold {len(last)} classes"
    else:
        rival += "may as well hold the labels"

    if fraction is not None:
        if _stands_apart(columns.names):
            return
        cause = f"holds real values as data does ({fraction} at {found[fraction]}), {rival}"
    elif identifiers:
        cause = f"has {len(found):,} different values in {rows:,} rows, as identifiers do, {rival}"
    elif constant and classes and codes:
        cause = f"is {next(iter(found))} in every row, {rival}"
    elif words and codes:
        cause = f"holds {len(found):,} different words, {rival}"
    elif numbers and max(numbers) > _FEW_CLASSES and (classes or codes) and len(last) < len(found):
        cause = f"has {len(found):,} values from {min(numbers)} to {max(numbers)}, {rival}"
    else:
        return
    name = f", {columns.names[0]!r}," if columns.names else ""
    raise MatexError(
        f"{path}: the first column{name} {cause}. {REMEDY} If the first does hold them, pass "
        "label_column=0."
    )


def check_total(found: dict[Label, str], last_row: str) -> None:
    """A spreadsheet's row of sums must not become a class."""
    for label, place in found.items():
        if place == last_row and isinstance(label, str) and _TOTAL.fullmatch(label):
            raise MatexError(
                f"{place}: the last row is the only one called {label!r}, so it seems to sum up "
                "the others. Remove it, or pass label_kind='names' if that is a class."
            )


def _count_classes(values: set[float]) -> bool:
    return values in ({-1, 1}, set(range(len(values))), set(range(1, len(values) + 1)))


def _stands_apart(names: tuple[str, ...]) -> bool:
    """Whether the header numbers all columns but the first, as in `energy,x1,x2`."""
    stems = [name.rstrip("0123456789") for name in names]
    return len(names) > 2 and len(set(stems[1:])) == 1 and stems[0] != stems[1]
