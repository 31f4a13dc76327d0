"""Each rank parses its share of the bytes; the counts tell every rank where any row lies."""

import bisect
import itertools
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from matex_comm.readers.csv import label_column, lines, rows
from matex_comm.readers.csv.layout import Layout, detect
from matex_comm.readers.files import open_content, read_exactly, stored_size
from matex_comm.readers.labels import first_rows
from matex_comm.readers.source import Block, Request, Source, Split
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

PIECE_BYTES = 1 << 19
_MOST_CLASSES = 1000


@dataclass
class _Scan:
    """What one rank found. Its lines count from the top of its share."""

    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # offset, bytes, rows
    lines: int = 0
    classes: dict[int, int] = field(default_factory=dict)
    last_column: set[float] = field(default_factory=set)  # its least few values
    marks: rows.Marks = field(default_factory=dict)
    fault: tuple[int, str] | None = None


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    opened = {split: _open(path, request, team) for split, path in request.paths().items()}
    sources = {split: source for split, (source, _, _) in opened.items()}
    label_column.check_order({source.name: column for source, column, _ in opened.values()})
    _, column, last = next(iter(opened.values()))
    label_column.check_values(list(sources.values()), column, last)
    return sources


def _open(
    path: str, request: Request, team: Team
) -> tuple[Source, label_column.LabelColumn, set[float]]:
    """The rows, the column of their labels, and the values in the last column."""
    what = f"reading {path}"
    team.agree(lambda: f"{stored_size(path):,} bytes", what)
    layout = team.once(lambda: detect(path, request), what)
    file = _File(path, layout)
    scans = team.gather(lambda: file.scan(team, keep=not request.stream), what)

    line = layout.first_line
    classes: dict[int, str] = {}
    marks: rows.Marks = {}
    for scan in scans:
        if scan.fault:
            number, cause = line + scan.fault[0], scan.fault[1]
            hint = f" If it is a heading, pass skip_rows={number}."
            raise MatexError(
                f"{path}, line {number}: {cause}{hint if number == layout.first_line else ''}"
            )
        for label, number in scan.classes.items():
            classes.setdefault(label, f"{path}, line {line + number}")
        for key, (number, text) in scan.marks.items():
            marks.setdefault(key, (line + number, text))
        line += scan.lines
        file.pieces += scan.pieces
    if layout.decimal is None:
        _check_marks(path, marks, layout.delim)
    total = sum(count for _, _, count in file.pieces)
    source = Source(path, total, (layout.width - 1,), file.blocks, classes)
    source.label_origin, source.label_remedy = str(layout.label), label_column.REMEDY
    source.remarks = layout.label.remarks()
    return source, layout.label, _least(*(scan.last_column for scan in scans))


def _least(*values: Iterable[float]) -> set[float]:
    """Enough of a column to tell whether it holds classes, and the same however it was divided."""
    return set(sorted(set().union(*values))[: _MOST_CLASSES + 1])


def _check_marks(path: str, marks: rows.Marks, delim: str) -> None:
    """Each number was read by its own decimal mark. That is right if the whole file agrees."""
    remedy = "Pass decimal='.' or decimal=',' to say which is the decimal mark."
    point = marks.get((".", True)) or marks.get((".", False))
    comma = marks.get((",", True)) or marks.get((",", False))
    if point and comma:
        raise MatexError(
            f"{path}, line {comma[0]}: {comma[1]!r} seems to have a decimal comma, but "
            f"{point[1]!r} on line {point[0]} a decimal point, so the file is ambiguous. {remedy}"
        )
    # Semicolons are the habit where a point separates thousands.
    for mark in ",." if delim == ";" else ",":
        if (mark, True) in marks and (mark, False) not in marks:
            line, text = marks[mark, True]
            raise MatexError(
                f"{path}, line {line}: {text!r} is ambiguous: the {mark!r} may mark decimals or "
                f"thousands, and no other number tells. {remedy}"
            )


class _File:
    def __init__(self, path: str, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.pieces: list[tuple[int, int, int]] = []
        # A rank's rows are mostly those that it scanned, so it need not parse them again.
        self._parsed: dict[int, Block] = {}

    def scan(self, team: Team, keep: bool) -> _Scan:
        layout, scan = self.layout, _Scan()
        # Whole code units keep UTF-16 and UTF-32 aligned.
        unit = len("\n".encode(layout.encoding))
        mine = team.share(range(layout.start, layout.size, unit))
        if not mine:
            return scan
        start, stop = mine[0], mine[-1] + unit
        cuts = [*range(start, stop, PIECE_BYTES), stop]
        # The line that crosses a border belongs to the rank before it.
        borrowed = start > layout.start
        with open_content(self.path) as file:
            pieces = lines.pieces(file, start, cuts if borrowed else cuts[1:], layout.encoding)
            for offset, raw in itertools.islice(pieces, borrowed, None):
                text = lines.split(raw, layout.encoding)
                try:
                    table = rows.parse(text, layout)
                except rows.BadLine as bad:
                    scan.fault = scan.lines + bad.line, bad.cause
                    break
                for label, row in first_rows(table.values[:, 0]).items():
                    scan.classes.setdefault(label, scan.lines + table.lines[row])
                last = np.unique(table.values[:, -1])[: _MOST_CLASSES + 1]
                scan.last_column = _least(scan.last_column, last.tolist())
                for key, (number, token) in table.marks.items():
                    scan.marks.setdefault(key, (scan.lines + number, token))
                scan.lines += len(text)
                if table.lines:
                    scan.pieces.append((offset, len(raw), len(table.lines)))
                    if keep:
                        self._parsed[offset] = _releasable(table.values)
        return scan

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        firsts = [0, *itertools.accumulate(count for _, _, count in self.pieces)]
        wanted = range(bisect.bisect_right(firsts, start) - 1, bisect.bisect_left(firsts, stop))
        with open_content(self.path) as file:
            for index in wanted:
                offset, size, count = self.pieces[index]
                if not (block := self._parsed.pop(offset, None)):
                    file.seek(offset)
                    block = self._parse_again(read_exactly(file, size, self.path), count)
                part = slice(max(0, start - firsts[index]), stop - firsts[index])
                yield block[0][part], block[1][part]

    def _parse_again(self, raw: bytes, count: int) -> Block:
        try:
            values = rows.parse(lines.split(raw, self.layout.encoding), self.layout).values
        except rows.BadLine:
            values = np.empty(0)
        if len(values) != count:
            raise MatexError(
                f"{self.path} has changed since it was opened. Leave the file unchanged while "
                "the job runs."
            )
        return values[:, 1:], values[:, 0].astype(np.int32)


def _releasable(values: np.ndarray) -> Block:
    """A copy in pages of its own, which return to the system as the shard takes the rows over.

    The C heap would keep them, and the peak would be twice the shard.
    """
    pages = mmap.mmap(-1, 4 * values.size, flags=mmap.MAP_PRIVATE)
    table = np.frombuffer(pages, np.float32).reshape(values.shape)
    data, labels = table[:, 1:], table.view(np.int32)[:, 0]
    data[:], labels[:] = values[:, 1:], values[:, 0]
    return data, labels
