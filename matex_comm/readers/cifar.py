"""CIFAR-10 and CIFAR-100, in the binary or the Python edition, unpacked or in their archive."""

import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from matex_comm.readers import inert_pickle
from matex_comm.readers.files import content_size, is_gzip, open_content, read_exactly
from matex_comm.readers.source import Block, Request, Source, Split, spans
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

_PIXELS = 3072


@dataclass(frozen=True)
class _Kind:
    classes: int
    label_bytes: int  # the last one is the (fine) label
    label_key: str
    batches: dict[Split, list[str]]
    places: tuple[str, ...]  # best first: binary batches can be read in part


_KINDS = {
    "cifar10": _Kind(
        10,
        1,
        "labels",
        {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]},
        (
            "cifar-10-batches-bin",
            "cifar-10-batches-py",
            "",
            "cifar-10-binary.tar.gz",
            "cifar-10-python.tar.gz",
        ),
    ),
    "cifar100": _Kind(
        100,
        2,
        "fine_labels",
        {"train": ["train"], "test": ["test"]},
        (
            "cifar-100-binary",
            "cifar-100-python",
            "",
            "cifar-100-binary.tar.gz",
            "cifar-100-python.tar.gz",
        ),
    ),
}


@dataclass(frozen=True)
class _Batch:
    """One batch file: `size` bytes at `offset` in the content of `path`."""

    kind: _Kind
    name: str
    path: str
    offset: int
    size: int

    def count(self) -> int:
        if not self.name.endswith(".bin"):
            return len(self._unpickle()[0])
        record = self.kind.label_bytes + _PIXELS
        if self.size % record or not self.size:
            raise MatexError(
                f"{self.name} is truncated or damaged: its {self.size:,} bytes are no whole "
                f"number of {record}-byte images. Copy or download it again."
            )
        return self.size // record

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        read = self._binary_blocks if self.name.endswith(".bin") else self._pickled_blocks
        for data, labels in read(start, stop):
            for row in np.flatnonzero((labels < 0) | (labels >= self.kind.classes)):
                raise MatexError(
                    f"{self.name}, row {start + row}: the label {labels[row]} is outside "
                    f"0..{self.kind.classes - 1}. Check data_name, or download the file again."
                )
            start += len(labels)
            yield data, labels

    def _binary_blocks(self, start: int, stop: int) -> Iterator[Block]:
        record = self.kind.label_bytes + _PIXELS
        with open_content(self.path) as file:
            file.seek(self.offset + start * record)
            for span in spans(start, stop, record):
                raw = read_exactly(file, (span.stop - span.start) * record, self.name)
                rows = np.frombuffer(raw, np.uint8).reshape(-1, record)
                yield rows[:, -_PIXELS:], rows[:, -_PIXELS - 1]

    def _pickled_blocks(self, start: int, stop: int) -> Iterator[Block]:
        data, labels = self._unpickle()
        return ((data[span], labels[span]) for span in spans(start, stop, _PIXELS))

    def _unpickle(self) -> Block:
        with open_content(self.path) as file:
            file.seek(self.offset)
            loaded = inert_pickle.load(read_exactly(file, self.size, self.name), self.name)
        entries = loaded if isinstance(loaded, dict) else {}
        arrays = []
        for key in "data", self.kind.label_key:
            value = entries.get(key, entries.get(key.encode()))
            if value is None:
                raise MatexError(
                    f"{self.name} has no entry {key!r}, so it is no CIFAR-{self.kind.classes} "
                    "batch. Check data_name and data_directory."
                )
            arrays.append(inert_pickle.array(value, f"{key!r} in {self.name}"))
        data, labels = arrays
        if labels.ndim != 1 or data.shape != (len(labels), _PIXELS):
            raise MatexError(
                f"{self.name} has data of shape {data.shape} and labels of shape {labels.shape}, "
                f"not (N, {_PIXELS}) and (N,). Copy or download it again."
            )
        return data, labels


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    kind, folder = _KINDS[request.name], request.folder("CIFAR_data")
    what = f"reading {request.name} in {folder}"
    found = team.once(lambda: _find(kind, folder), what)
    # A pickle must be read whole to be counted, so the ranks take one each.
    mine = list(found.items())[team.rank :: team.size]
    counted = team.gather(lambda: {stem: batch.count() for stem, batch in mine}, what)
    counts = {stem: rows for part in counted for stem, rows in part.items()}
    return {
        split: _join(kind, [(found[stem], counts[stem]) for stem in stems])
        for split, stems in kind.batches.items()
    }


def _join(kind: _Kind, batches: list[tuple[_Batch, int]]) -> Source:
    name = batches[0][0].name + (" and its sequels" if batches[1:] else "")
    source = Source(name, sum(rows for _, rows in batches), (_PIXELS,), partial(_blocks, batches))
    source.found = dict.fromkeys(range(kind.classes), name)
    if all(batch.name.endswith(".bin") and not is_gzip(batch.path) for batch, _ in batches):
        source.files = tuple(batch.path for batch, _ in batches)
    return source


def _blocks(batches: list[tuple[_Batch, int]], start: int, stop: int) -> Iterator[Block]:
    for batch, rows in batches:
        if start < rows and stop > 0:
            yield from batch.blocks(max(start, 0), min(stop, rows))
        start, stop = start - rows, stop - rows


def _find(kind: _Kind, folder: str) -> dict[str, _Batch]:
    stems = [stem for stems in kind.batches.values() for stem in stems]
    lack = f"{os.path.abspath(folder)} has none of {', '.join(filter(None, kind.places))}"
    for place in (os.path.join(folder, name) for name in kind.places):
        listed = _list_archive(kind, place) if os.path.isfile(place) else None
        for suffix in ".bin", "":
            batches = {
                stem: _loose(kind, os.path.join(place, stem + suffix))
                if listed is None
                else listed.get(stem + suffix)
                for stem in stems
            }
            present = {stem: batch for stem, batch in batches.items() if batch}
            if len(present) == len(stems):
                return present
            if present:
                lack = f"{place} lacks {', '.join(s + suffix for s in stems if s not in present)}"
    raise MatexError(
        f"{lack}, and DataSet downloads nothing. Put the CIFAR-{kind.classes} files there, or "
        "pass data_directory."
    )


def _loose(kind: _Kind, stem: str) -> _Batch | None:
    for path in stem, stem + ".gz":
        if os.path.isfile(path):
            return _Batch(kind, stem, path, 0, content_size(path))
    return None


def _list_archive(kind: _Kind, path: str) -> dict[str, _Batch]:
    """Members are read in place. Nothing is extracted, so no member's name can do harm."""
    with open_content(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        members = [member for member in archive if member.isfile()]
        file.seek(0, os.SEEK_END)  # verifies the checksum
    return {
        os.path.basename(m.name): _Batch(kind, f"{path}/{m.name}", path, m.offset_data, m.size)
        for m in members
    }
