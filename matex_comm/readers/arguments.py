"""Checks on the values that a script passes to `DataSet`."""

import os
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from matex_comm.readers.source import Split
from matex_comm.runtime.errors import MatexError


def choice(argument: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise MatexError(
            f"{argument}={value!r} is unknown. Use one of {', '.join(map(repr, allowed))}."
        )
    return value.lower()


def count(argument: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MatexError(f"{argument}={value!r} is not a number of rows. Pass an int >= {least}.")
    return int(value)


def fractions(valid_pct: Any, test_pct: Any) -> None:
    for argument, value in ("valid_pct", valid_pct), ("test_pct", test_pct):
        if not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise MatexError(
                f"{argument}={value!r} is not a fraction from 0 to below 1. For 20%, pass 0.2."
            )
    if valid_pct + test_pct >= 1:
        raise MatexError(
            f"valid_pct={valid_pct} and test_pct={test_pct} leave no rows to train on. "
            "Keep their sum below 1."
        )


def divisor(normalize: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        values = np.asarray(normalize, np.float32)
        fits = np.broadcast_shapes(values.shape, shape) == shape
    except (TypeError, ValueError):
        fits = False
    if not fits or not (np.isfinite(values).all() and values.all()):
        raise MatexError(
            f"normalize={normalize!r} cannot divide samples of shape {shape}. "
            "Pass a finite number other than 0, such as 255.0, or an array of them."
        )
    return values


def path(argument: str, value: Any) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise MatexError(f"{argument}={value!r} is not a path. Pass one string or Path.")
    return os.fsdecode(value)


def only_for(name: str, argument: str, value: object, format_name: str) -> None:
    if value is not None and name != format_name:
        raise MatexError(
            f"{argument}={value!r} applies to {format_name!r} files, not to {name!r}. Leave it out."
        )


def column(argument: str, value: object) -> int | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise MatexError(
            f"{argument}={value!r} is not a column. Pass its name, or its number from 0."
        )
    return int(value)


def columns(value: object) -> tuple[int | str, ...]:
    ordered = isinstance(value, Iterable) and not isinstance(value, (str, bytes, Set))
    if not ordered or not (items := list(cast(Iterable[object], value))):
        raise MatexError(
            f"data_columns={value!r} is not a list of columns. Pass their names, or their numbers "
            "from 0, such as ['age', 'height'] or range(1, 5)."
        )
    return tuple(column(f"data_columns[{i}]", item) for i, item in enumerate(items))


def fill(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise MatexError(f"fill_value={value!r} is not a number. Pass one, such as 0 or numpy.nan.")
    return float(value)


def variables(argument: str, value: object, splits: Iterable[Split]) -> dict[Split, str]:
    """The name for each split that has one."""
    files = list(splits)
    if isinstance(value, (str, bytes)):
        return dict.fromkeys(files, os.fsdecode(value)) if value else {}
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(
        split in files and isinstance(name, str) for split, name in value.items()
    ):
        raise MatexError(
            f"{argument}={value!r} does not name an array. Pass a string, or a dict of strings "
            f"whose keys are among the splits that have a file: {', '.join(map(repr, files))}."
        )
    return dict(value)


def delimiter(delim: object) -> str:
    if not isinstance(delim, str) or len(delim) != 1 or delim.isalnum() or delim in '\r\n".+-':
        raise MatexError(
            f"delim={delim!r} cannot separate numbers. Pass one character, such as ';', or "
            "leave it out to have it detected."
        )
    return delim
