"""What `DataSet` tells of the files that it has read."""

from collections.abc import Iterable
from functools import partial

from matex_comm.readers.source import Label, Missing, Source
from matex_comm.readers.team import Team
from matex_comm.runtime import log, settings


def labels(sources: Iterable[Source], names: list[Label] | None) -> None:
    """One line for all files that keep their labels in the same place."""
    files: dict[str, dict[str, None]] = {}
    remarks: dict[str, None] = {}
    for source in sources:
        if source.label_origin:
            files.setdefault(source.label_origin, {})[source.name] = None
        remarks |= dict.fromkeys(source.remarks)
        if source.unlabelled:
            count, first = source.unlabelled
            log.notice(
                f"{source.name} has {count:,} row(s) with no label, the first in {first}. They "
                "are left out."
            )
    if not files:
        return
    places = "; ".join(f"{origin} of {' and '.join(paths)}" for origin, paths in files.items())
    form = "as stored, not as classes"
    if names:
        form = f"with {len(names):,} class{'es' if names[1:] else ''}"
    if names and isinstance(names[0], str):
        shown = list(map(repr, names))
        form += f" ({', '.join(shown if len(shown) <= 6 else [*shown[:4], '...', shown[-1]])})"
    log.notice(" ".join([f"The labels are {places}, {form}.", *remarks]))


def missing_cells(sources: Iterable[Source], team: Team) -> None:
    """Collective, once all rows are loaded."""
    for tally in (tally for source in sources for tally in source.missing):
        # Ranks that hold the same rows count them under the same keys.
        parts = team.gather(tally.blocks.copy, "counting missing cells")
        if blocks := {row: cells for part in parts for row, cells in part.items()}:
            log.notice(
                f"{tally.name} has {sum(blocks.values()):,} missing cell(s), the first in record "
                f"{min(blocks)}. {tally.outcome}"
            )


def missing_cells_when_found(sources: Iterable[Source]) -> None:
    """No rank reads all of a stream, or knows when the others read, so each speaks for itself."""
    for tally in (tally for source in sources for tally in source.missing):
        tally.on_first = partial(_found, tally)


def _found(tally: Missing, row: int, cells: int) -> None:
    if settings.current().log != "error":
        log.error(
            f"{tally.name} has {cells:,} missing cell(s) in one block, the first in record {row}; "
            f"the rest of a stream is not counted. {tally.outcome}"
        )
