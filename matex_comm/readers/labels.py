"""Whether labels are classes or values, and classes into one-hot rows."""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from matex_comm.readers import workers
from matex_comm.readers.files import changed
from matex_comm.readers.source import Label, LabelBlocks, Source
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

KINDS = ("classes", "values", "names")
# What R, pandas, spreadsheets and databases write for no value.
_NO_LABEL = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"}
# Below this number, gaps between class numbers are believed. Beyond it they mark measurements.
_FEW_CLASSES = 20
# Beyond this number, a class for each row marks identifiers, whose one-hot form fills the memory.
_MANY_CLASSES = 1000
# A shorter file may well hold one row of each class.
ENOUGH_ROWS = 30


def word(text: str | bytes, kind: str | None) -> str | None:
    """A label as it is written, or None if it says that there is none."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))
    return text if text and (kind == "names" or text not in _NO_LABEL) else None


def words(stored: np.ndarray, kind: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A column of stored text as strings, and which of its rows have no label."""
    texts = stored.ravel().tolist()
    meanings = {text: word(text, kind) for text in set(texts)}
    found = np.array([meanings[text] for text in texts], object)
    return found, ~found.astype(bool)


def first_rows(labels: np.ndarray, every: bool = True) -> dict[Label, int]:
    """Each distinct label, with the index of its first row, in the order of the rows.

    Numbers that cannot be classes, or are not wanted as `every` class, are cut down to the first
    and the first fraction. That is enough to tell what the column holds.
    """
    found: dict[Label, int] = {}
    rows = np.arange(len(labels))
    if labels.dtype == object:
        is_word = np.array([isinstance(label, str) for label in labels], bool)
        for row in rows[is_word].tolist():
            found.setdefault(labels[row], row)
        labels, rows = labels[~is_word].astype(float), rows[~is_word]
    whole = np.ones(len(labels), bool)
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.round(labels))
    firsts = [0, int(whole.argmin())] if len(labels) else []
    if every and whole.all():
        firsts = np.unique(labels, return_index=True)[1].tolist()
    found |= {(int if whole[i] else float)(labels[i]): int(rows[i]) for i in firsts}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def survey(source: Source, kind: str | None, team: Team) -> None:
    """Collective. Finds the classes and the unlabelled rows of a source with `label_blocks`."""
    if source.label_blocks is None:
        return
    as_classes = not _as_stored(source, kind) or source.label_dtype.kind == "O"
    if as_classes and np.prod(source.label_shape) != 1:
        raise MatexError(
            f"{source.name} has labels of shape {source.label_shape}, and a class is one label "
            "for each sample. Leave label_kind out, or pass another label_variable."
        )
    reader = partial(_survey_blocks, source.label_blocks, as_classes)
    row_bytes = 8 * int(np.prod(source.label_shape))
    mine = team.share(range(source.rows))
    parts = team.gather(
        lambda: list(workers.read(source, reader, mine, row_bytes)),
        f"reading the labels of {source.name}",
    )
    blocks = [block for part in parts for block in part]
    for found, _ in blocks:
        for label, row in found.items():
            source.found.setdefault(label, f"{source.name}, record {row}")
    source.skipped = np.concatenate([source.skipped, *(rows for _, rows in blocks)])
    source.rows -= len(source.skipped)
    if len(source.skipped):
        source.unlabelled = len(source.skipped), f"record {source.skipped[0]}"


def _survey_blocks(
    blocks: LabelBlocks, as_classes: bool, start: int, stop: int
) -> Iterator[tuple[dict[Label, int], np.ndarray]]:
    for labels, absent in blocks(start, stop):
        rows = start + np.flatnonzero(~absent)
        found = first_rows(labels[~absent].ravel()) if as_classes else {}
        yield {label: int(rows[i]) for label, i in found.items()}, start + np.flatnonzero(absent)
        start += len(labels)


def _as_stored(source: Source, kind: str | None) -> bool:
    return kind == "values" or (kind is None and source.holds_values)


def check_alike(found: dict[Label, str], heading: str = "") -> None:
    """One stray word must not turn measurements into classes."""
    first = {isinstance(label, str): label for label in reversed(found)}
    if len(first) == 2:
        raise MatexError(
            f"{found[first[True]]}: the label is {first[True]!r}, but at {found[first[False]]} it "
            f"is the number {first[False]}. Mend the odd one, or pass label_kind='names' if each "
            f"label names a class.{heading}"
        )


def choose_classes(sources: list[Source], kind: str | None) -> list[Label] | None:
    """The label that each one-hot column stands for, or None where labels stay as stored."""
    seen: dict[Label, str] = {}
    for source in sources:
        seen |= {label: at for label, at in source.found.items() if label not in seen}
    check_alike(seen)
    rows, remedy = sum(source.rows for source in sources), sources[0].label_remedy
    if names := [label for label in seen if isinstance(label, str)]:
        _check_names(names, seen, rows, kind, remedy)
        return [*sorted(names)]
    if _as_stored(sources[0], kind):
        return None
    for label in (label for label in seen if isinstance(label, float)):
        if kind is None:
            return None
        raise MatexError(
            f"{seen[label]}: the label is {label}, which is no class. Leave label_kind={kind!r} "
            f"out to have the labels as stored. {remedy}".strip()
        )
    numbers = sorted(map(int, seen))
    if kind != "names" and (classes := _numbering(numbers, rows)):
        return classes
    if kind is not None:
        return [*numbers]
    odd = numbers[0] if numbers[0] < 0 else numbers[-1]
    raise MatexError(
        f"{seen[odd]}: the label is {odd}, and {rows:,} rows hold {len(numbers):,} different "
        f"labels from {numbers[0]} to {numbers[-1]}, so these may not be class numbers, which "
        "run from 0 or are -1 and 1. Pass label_kind='values' to have them as stored, or "
        f"label_kind='classes'. {remedy}".strip()
    )


def _numbering(numbers: list[int], rows: int) -> list[Label] | None:
    """The classes, if these sorted numbers plainly count them."""
    low, high = numbers[0], numbers[-1]
    if low < 0:
        return [-1, 1] if set(numbers) <= {-1, 1} else None
    if high >= _FEW_CLASSES and len(numbers) < 0.9 * high:
        return None
    return None if high >= _MANY_CLASSES and len(numbers) == rows else [*range(high + 1)]


def _check_names(
    names: list[str], seen: dict[Label, str], rows: int, kind: str | None, remedy: str
) -> None:
    if kind == "values":
        raise MatexError(
            f"{seen[names[0]]}: the label is {names[0]!r}, which is no number. Leave "
            f"label_kind='values' out to have the words as classes. {remedy}".strip()
        )
    if kind is None and 2 * len(names) > rows >= ENOUGH_ROWS:
        raise MatexError(
            f"{seen[names[0]]}: the label is {names[0]!r}, and {rows:,} rows hold {len(names):,} "
            "different labels, as identifiers or numbers with a unit do. If they name classes, "
            f"pass label_kind='names'. {remedy}".strip()
        )
    spellings: dict[str, str] = {}
    for name in names if kind != "names" else ():
        plain = unicodedata.normalize("NFKC", name).strip(".,;: ")
        # A single letter and its capital are usually two classes.
        plain = plain.casefold() if len(plain) > 1 else plain or name
        if (other := spellings.setdefault(plain, name)) != name:
            raise MatexError(
                f"{seen[name]}: the label is {name!r}, but at {seen[other]} it is {other!r}. "
                "Spell them alike, or pass label_kind='names' if they are two classes."
            )


def one_hot(labels: np.ndarray, classes: Iterable[Label], name: str) -> np.ndarray:
    known = np.array(classes, object if labels.dtype == object else None)
    labels = labels.ravel()
    columns = np.searchsorted(known, labels).clip(max=len(known) - 1)
    if (known[columns] != labels).any():
        raise changed(name)
    rows = np.zeros((len(labels), len(known)), np.float32)
    rows[np.arange(len(labels)), columns] = 1
    return rows
