"""One line into fields, and one field into a number."""

import csv
import re
import unicodedata
from collections.abc import Iterable

_PLAIN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\1\d{3})*", re.ASCII)
# Either one and a bit, or over a thousand.
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
# A spreadsheet's errors also begin with "#", and are not to be dropped as comments.
_COMMENT = re.compile(r"\s*(?:```|#(?!N/A|[A-Z/0]+[!?]|#+(?:[,;\t]|$)))")

OTHER_MARK = {".": ",", ",": "."}


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def trim(line: str, delim: str) -> str:
    """The line without its empty columns at the end. It is empty if it holds no row."""
    return "" if is_comment(line) else line.rstrip(delim + " \t\xa0\x1a").lstrip("\ufeff")


def split(line: str, delim: str, least: int = 0) -> list[str]:
    """The fields, without the empty ones that follow the first `least`.

    Raises `csv.Error` for a quote that is not closed.
    """
    if '"' in line:
        if line.count('"') % 2:
            raise csv.Error("a quote is not closed, and a cell cannot hold a line break")
        line = line.strip().replace("\t", " ") if delim == " " else line
        fields = next(csv.reader([line], delimiter=delim, skipinitialspace=True))
    else:
        fields = line.split(None if delim == " " else delim)
    fields = list(map(str.strip, fields))
    while len(fields) > least and not fields[-1]:
        fields.pop()
    return fields


def is_doubtful(field: str) -> bool:
    return bool(_DOUBTFUL.fullmatch(field))


def decimal_mark(field: str) -> str | None:
    """The decimal mark that the field suggests by itself."""
    point, comma = field.rfind("."), field.rfind(",")
    if point == comma:
        return None
    last = "." if point > comma else ","
    return OTHER_MARK[last] if field.count(last) > 1 else last


def proven_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if numbers such as 1,234.5 show what a lone 1,234 must mean."""
    both = (cell for cell in cells if "." in cell and "," in cell and is_number(cell))
    marks = set(map(decimal_mark, both))
    return marks.pop() if len(marks) == 1 else None


def number(field: str, decimal: str | None = None) -> float | None:
    decimal = decimal or decimal_mark(field) or "."
    if not field.isascii():  # typographic minus, no-break spaces, full-width digits
        field = "".join(map(_ascii, field))
    whole, mark, fraction = field.partition(decimal)
    if grouped := _GROUPED.fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    if "." in whole:
        return None
    field = whole + ("." if mark else "") + fraction
    return float(field) if _PLAIN.fullmatch(field) else None


def is_number(field: str) -> bool:
    return number(field) is not None


def may_be_row(row: list[str]) -> bool:
    return len(row) > 1 and any(map(is_number, row))


def _ascii(character: str) -> str:
    if character.isspace():
        return " "
    if "\uff01" <= character <= "\uff5e":  # not all of NFKC, which would read 10² as 102
        return unicodedata.normalize("NFKC", character)
    return "-" if character == "\u2212" else character
