"""The ranks parse the file in pieces; the counts of the pieces tell where any row lies."""

import bisect
import contextlib
import itertools
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from matex_comm.readers import labels, workers
from matex_comm.readers.csv import columns, credibility, fields, lines, rows
from matex_comm.readers.csv.layout import Layout, detect
from matex_comm.readers.files import changed, open_content, read_exactly, stored_size
from matex_comm.readers.source import Block, Label, Request, Source, Split
from matex_comm.readers.team import Team
from matex_comm.runtime.errors import MatexError

PIECE_BYTES = 1 << 19
_MOST_CLASSES = 1000
_SAMPLES = 32


@dataclass
class _Scan:
    """What was found in a run of lines, which count from its top."""

    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # offset, bytes, rows
    lines: int = 0
    labels: dict[Label, int] = field(default_factory=dict)
    last_line: int = 0  # that holds a row
    unlabelled: tuple[int, int] | None = None  # the number of such rows, and the first
    last_column: set[float] = field(default_factory=set)  # its least few values
    marks: rows.Marks = field(default_factory=dict)
    fault: tuple[int, str] | None = None

    def extend(self, later: "_Scan") -> None:
        if self.fault:
            return
        self.fault = later.fault and (self.lines + later.fault[0], later.fault[1])
        self.pieces += later.pieces
        if later.pieces:
            self.last_line = self.lines + later.last_line
        for label, number in later.labels.items():
            self.labels.setdefault(label, self.lines + number)
        if later.unlabelled:
            count, first = self.unlabelled or (0, self.lines + later.unlabelled[1])
            self.unlabelled = count + later.unlabelled[0], first
        self.last_column = _least(self.last_column, later.last_column)
        for key, (number, text) in later.marks.items():
            self.marks.setdefault(key, (self.lines + number, text))
        self.lines += later.lines


def open_sources(request: Request, team: Team) -> dict[Split, Source]:
    files = {split: _find_layout(path, request, team) for split, path in request.paths().items()}
    columns.check_order({file.path: file.layout.columns for file in files.values()})
    first = next(iter(files.values()))
    what = f"reading {first.path}"
    keep = not request.stream and team.keep(lambda: _has_room(list(files.values()), request), what)
    opened = {split: _open(file, team, keep) for split, file in files.items()}
    sources = {split: source for split, (source, _) in opened.items()}
    _, last = next(iter(opened.values()))
    credibility.check_values(list(sources.values()), first.layout.columns, last)
    return sources


def _find_layout(path: str, request: Request, team: Team) -> "_File":
    what = f"reading {path}"
    team.agree(lambda: f"{stored_size(path):,} bytes", what)
    return _File(path, team.once(lambda: detect(path, request), what))


def _has_room(files: list["_File"], request: Request) -> bool:
    """Whether the parsed rows can wait beside the arrays. Refuses files that cannot fit at all."""
    # A number and its separator take two bytes at least, and four in memory.
    if request.room.holds(2 * sum(2 * file.layout.size for file in files)):
        return True
    total = sum(4 * len(file.layout.columns.data) * file.estimate_rows() for file in files)
    request.room.require(0.8 * total, files[0].path)
    return request.room.holds(2.5 * total)


def _open(file: "_File", team: Team, keep: bool) -> tuple[Source, set[float]]:
    """The rows, and the values in the last column."""
    path, layout = file.path, file.layout
    scan = _Scan(lines=layout.first_line)
    for part in team.gather(lambda: file.scan(team, keep), f"reading {path}"):
        scan.extend(part)
    heading = f" If line {layout.first_line} is a heading, pass skip_rows={layout.first_line}."
    if scan.fault:
        number, cause = scan.fault
        hint = heading if number == layout.first_line else ""
        raise MatexError(f"{path}, line {number}: {cause}{hint}")
    if layout.decimal is None:
        _check_marks(path, scan.marks, layout.delim)
    found = {label: f"{path}, line {number}" for label, number in scan.labels.items()}
    kinds = [isinstance(label, str) for label in found]
    labels.check_alike(found, heading if kinds and kinds[0] not in kinds[1:] else "")
    if layout.label_kind != "names":
        credibility.check_total(found, f"{path}, line {scan.last_line}")
    file.pieces = scan.pieces
    total = sum(count for _, _, count in file.pieces)
    source = Source(path, total, (len(layout.columns.data),), file.blocks, found)
    source.label_origin, source.label_remedy = str(layout.columns), columns.REMEDY
    source.label_dtype, source.remarks = np.dtype(np.float64), layout.columns.remarks()
    if scan.unlabelled:
        source.unlabelled = scan.unlabelled[0], f"line {scan.unlabelled[1]}"
    return source, scan.last_column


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
    """Parsing is the cost, so a worker is sent the bytes of its pieces, and needs no file."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.pieces: list[tuple[int, int, int]] = []
        # A rank's rows are mostly those that it scanned, so it need not parse them again.
        self._parsed: dict[int, Block] = {}

    def estimate_rows(self) -> float:
        layout, count, size = self.layout, 0, 0
        unit = len("\n".encode(layout.encoding))
        starts = range(layout.start, layout.size, unit)
        starts = starts[:: max(1, len(starts) // _SAMPLES)]
        with open_content(self.path) as file:
            for start in starts:
                file.seek(start)
                raw = file.read(min(starts.step, 1 << 16))
                text = lines.split(raw, layout.encoding)[1:]  # the first line began earlier
                count += sum(bool(fields.trim(line, layout.delim)) for line in text)
                size += len(raw)
        return count / size * (layout.size - layout.start)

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
            jobs = ((layout, *piece, keep) for piece in itertools.islice(pieces, borrowed, None))
            for part, block in workers.spread(_scan_piece, jobs, 4 * PIECE_BYTES):
                scan.extend(part)
                if scan.fault:
                    break
                if block:
                    self._parsed[part.pieces[0][0]] = _releasable(block[0]), block[1]
        return scan

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        firsts = [0, *itertools.accumulate(count for _, _, count in self.pieces)]
        wanted = range(bisect.bisect_right(firsts, start) - 1, bisect.bisect_left(firsts, stop))
        unparsed = [self.pieces[i] for i in wanted if self.pieces[i][0] not in self._parsed]
        parsed = workers.spread(_parse_again, self._read(unparsed), 4 * PIECE_BYTES)
        for index in wanted:
            block = self._parsed.pop(self.pieces[index][0], None) or next(parsed)
            part = slice(max(0, start - firsts[index]), stop - firsts[index])
            yield block[0][part], block[1][part]

    def _read(self, pieces: list[tuple[int, int, int]]) -> Iterator[tuple[str, Layout, bytes, int]]:
        with open_content(self.path) as file:
            for offset, size, count in pieces:
                file.seek(offset)
                yield self.path, self.layout, read_exactly(file, size, self.path), count


def _scan_piece(layout: Layout, offset: int, raw: bytes, keep: bool) -> tuple[_Scan, Block | None]:
    text = lines.split(raw, layout.encoding)
    try:
        table = rows.parse(text, layout)
    except rows.BadLine as bad:
        return _Scan(fault=(bad.line, bad.cause)), None
    scan = _Scan(lines=len(text), marks=table.marks)
    if table.unlabelled:
        scan.unlabelled = len(table.unlabelled), table.unlabelled[0]
    if not table.lines:
        return scan, None
    scan.pieces, scan.last_line = [(offset, len(raw), len(table.lines))], table.lines[-1]
    every = layout.label_kind != "values" or layout.columns.assumed
    found = labels.first_rows(table.labels, every)
    scan.labels = {label: table.lines[row] for label, row in found.items()}
    scan.last_column = set(np.unique(table.data[:, -1])[: _MOST_CLASSES + 1].tolist())
    return scan, (table.data.astype(np.float32), table.labels) if keep else None


def _parse_again(path: str, layout: Layout, raw: bytes, count: int) -> Block:
    with contextlib.suppress(rows.BadLine):
        if len((table := rows.parse(lines.split(raw, layout.encoding), layout)).lines) == count:
            return table.data.astype(np.float32), table.labels
    raise changed(path)


def _releasable(data: np.ndarray) -> np.ndarray:
    """A copy in pages of its own, which return to the system as the shard takes the rows over.

    The C heap would keep them, and the peak would be twice the shard.
    """
    pages = mmap.mmap(-1, data.nbytes, flags=mmap.MAP_PRIVATE)
    copy = np.frombuffer(pages, data.dtype).reshape(data.shape)
    copy[:] = data
    return copy
