"""What a run leaves for the runs after it, and for the verdict."""

import hashlib
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SERIAL, PARALLEL = "serial", "parallel"
# Serial runs from weights moved by a little rounding, by the sign of the move. A value within
# rounding of a kink, as a ReLU's input may be, crosses it in one of the two.
CONTROLS = {"first control": 1, "second control": -1}
LOSS = "the loss"


class Place(NamedTuple):
    """Where the script takes steps of one sort."""

    line: str
    action: str
    trains: bool


class Value(NamedTuple):
    name: str
    digest: str


class Difference(NamedTuple):
    size: float  # relative, up to 2; infinite if no size describes it
    how: str = ""  # what differs, where the size is infinite


@dataclass
class Step:
    # In the serial run: the variables before it, and its results and the variables after it.
    before: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    after: list[Value] = field(default_factory=list)
    # In the others: how each of those that has moved differs, by name.
    differences: dict[str, Difference] = field(default_factory=dict)
    loss: float | None = None
    clock: float = 0.0  # at its end, less the time that comparing has taken


@dataclass
class Record:
    steps: dict[tuple[Place, int], Step] = field(default_factory=dict)  # in order; numbered from 1
    passed_over: int = 0  # steps that ran without being compared
    cut: str = ""  # where and why the script was ended, if it was
    divided: float = 0.0  # the share of the arithmetic
    local_batches: bool = False


class Folder:
    """Shared by all runs. It holds each distinct value of the serial run once."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def put(self, value: Any) -> str:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        digest = hashlib.sha256(data).hexdigest()
        if not (self.path / digest).exists():
            self._write(digest, data)
        return digest

    def get(self, name: str) -> Any:
        """A value by its digest, or a record by its run."""
        return pickle.loads((self.path / name).read_bytes())

    def save(self, run: str, record: Record) -> None:
        self._write(run, pickle.dumps(record))

    def _write(self, name: str, data: bytes) -> None:
        try:
            (self.path / name).write_bytes(data)
        except OSError as error:  # raised, it would pass for the script's own
            text = (
                f"matex: The serial run's weights cannot be kept in {self.path}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or lower --steps.\n"
            )
            os.write(2, text.encode())
            os._exit(2)
