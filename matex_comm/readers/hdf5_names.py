"""Which arrays of an HDF5 file are data and labels, where their names say so."""

import re

from matex_comm.readers.source import Split

_DATA = {"x", "data", "input", "inputs", "image", "images", "features", "samples"}
_PLAINLY_LABELS = {"y", "label", "labels", "targets"}
# Alone, these may be the name of a class.
_LABELS = _PLAINLY_LABELS | {"target", "output", "outputs", "mask", "masks"}
_SPLITS: dict[Split, set[str]] = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing"},
}


def pairs(names: list[str], split: Split) -> list[tuple[str, str]]:
    """The (data, labels) that may serve `split`. None do unless every array is in some pair."""
    words = {name: _words(name) for name in names}
    found = [
        (data, labels)
        for labels in names
        if words[labels] & _LABELS
        for data in names
        if words[data] & _DATA
        and not words[data] & _LABELS
        and words[data] - _DATA == words[labels] - _LABELS - _DATA
    ]
    if not found and len(names) == 2:
        found = [(a, b) for a, b in (names, names[::-1]) if b.lower() in _PLAINLY_LABELS]
    if {name for pair in found for name in pair} != set(names):
        return []
    return [pair for pair in found if words[pair[0]] & _SPLITS[split]] or found


def names_labels(name: str) -> bool:
    """Whether the name means labels and nothing else: `y` is also an axis."""
    return bool(_words(name) & {"label", "labels", "class", "classes", "target", "targets"})


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}
