"""`DataSet`, the reader of the MaTEx paper."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from matex_comm.readers import arguments, cifar, csv, hdf5, labels, mnist, netcdf, notices, tf_data
from matex_comm.readers.batches import Feed, batch_sizes, count_steps, shuffled
from matex_comm.readers.memory import Room
from matex_comm.readers.shard import Shard, hold_out
from matex_comm.readers.source import Block, Label, Request, Source, Split
from matex_comm.readers.team import Team
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError

Path = str | os.PathLike[str]

_FORMATS: dict[str, Callable[[Request, Team], dict[Split, Source]]] = {
    "csv": csv.open_sources,
    "mnist": mnist.open_sources,
    "cifar10": cifar.open_sources,
    "cifar100": cifar.open_sources,
    "pnetcdf": netcdf.open_sources,
    "hdf5": hdf5.open_sources,
}
_PREFIX: dict[Split, str] = {"train": "training", "validation": "validation", "test": "testing"}


class DataSet:
    """The rows of a data set. The ranks divide the reading.

    In per-rank mode all ranks construct it together, with equal arguments, and each gets a shard.

    `data_name` is `csv`, `mnist`, `cifar10`, `cifar100`, `pnetcdf` or `hdf5`. The data is divided
    by `normalize`. `valid_pct` and `test_pct` are the fractions taken from the end of the
    training rows. With `stream=True` the rows stay on disk until a batch needs them.
    docs/readers.md describes the formats and the other arguments.
    """

    training_data: np.ndarray | None = None
    training_labels: np.ndarray | None = None
    validation_data: np.ndarray | None = None
    validation_labels: np.ndarray | None = None
    testing_data: np.ndarray | None = None
    testing_labels: np.ndarray | None = None
    # What each column of the one-hot labels stands for. None where labels are as stored.
    class_names: list[Label] | None = None

    def __init__(
        self,
        data_name: str,
        train_batch_size: int | None = None,
        test_batch_size: int | None = None,
        normalize: float | np.ndarray = 1.0,
        train_file: Path | None = None,
        validation_file: Path | None = None,
        test_file: Path | None = None,
        valid_pct: float = 0.0,
        test_pct: float = 0.0,
        delim: str | None = None,
        data_directory: Path | None = None,
        *,
        stream: bool = False,
        decimal: str | None = None,
        skip_rows: int | None = None,
        data_variable: str | dict[Split, str] | None = None,
        label_variable: str | dict[Split, str] | None = None,
        label_column: int | str | None = None,
        label_kind: str | None = None,
        data_columns: Iterable[int | str] | None = None,
        fill_value: float | None = None,
    ) -> None:
        for argument, size in ("train", train_batch_size), ("test", test_batch_size):
            if size is not None:
                arguments.count(f"{argument}_batch_size", size, 1)
        arguments.fractions(valid_pct, test_pct)
        name = arguments.choice("data_name", data_name, tuple(_FORMATS))
        arguments.only_for(name, "label_column", label_column, "csv")
        arguments.only_for(name, "data_columns", data_columns, "csv")
        arguments.only_for(name, "fill_value", fill_value, "pnetcdf")
        given = zip(_PREFIX, (train_file, validation_file, test_file))
        files = {s: arguments.path(f"{s}_file", f) for s, f in given if f is not None}
        if label_column is not None:
            label_column = arguments.column("label_column", label_column)
        if label_kind is not None:
            label_kind = arguments.choice("label_kind", label_kind, labels.KINDS)
        # In a served job only rank 0 is here, and `workers` divides its reading.
        ranks = world.World() if world.current().served else world.current()
        self._part, self._parts = (ranks.rank, ranks.size) if world.use_local_batches() else (0, 1)
        request = Request(
            name=name,
            files=files,
            directory=arguments.path("data_directory", data_directory) if data_directory else None,
            stream=stream,
            delim=None if delim is None else arguments.delimiter(delim),
            decimal=None if decimal is None else arguments.choice("decimal", decimal, (".", ",")),
            skip_rows=None if skip_rows is None else arguments.count("skip_rows", skip_rows, 0),
            data_variables=arguments.variables("data_variable", data_variable, files),
            label_variables=arguments.variables("label_variable", label_variable, files),
            label_column=label_column,
            label_kind=label_kind,
            data_columns=None if data_columns is None else arguments.columns(data_columns),
            fill_value=None if fill_value is None else arguments.fill(fill_value),
            room=Room(self._parts),
        )
        self.train_batch_size, self.test_batch_size = train_batch_size, test_batch_size
        self._totals: dict[Split, int] = {}
        self._streams: dict[Split, Shard] = {}
        self._feeds: dict[Split, Feed] = {}
        self._cursors = dict.fromkeys(_PREFIX, 0)
        self._steps_known = False
        with world.current().patience():
            self._open(request, Team(ranks), normalize, valid_pct, test_pct)

    def next_train_batch(self) -> list[np.ndarray]:
        """The next `train_batch_size` rows, as `[data, labels]`. Wraps around."""
        batch = self._next("train")
        self._warn_of_uneven_loops(len(batch[0]))
        return batch

    def next_validation_batch(self) -> list[np.ndarray]:
        """The next `test_batch_size` validation rows. Wraps around."""
        return self._next("validation")

    def next_test_batch(self) -> list[np.ndarray]:
        """The next `test_batch_size` test rows. Wraps around."""
        return self._next("test")

    def steps(self, split: Split = "train") -> int:
        """The number of batches in one pass. Unlike a shard's length, all ranks share it."""
        self._steps_known = True
        batch = self._batch_size(split)
        return count_steps(self._totals[split], self._parts, batch)

    def tf_dataset(self, split: Split = "train", shuffle: int = 0) -> Any:
        """A `tf.data.Dataset` that gives each row once, in `steps(split)` batches.

        `shuffle` is the number of consecutive rows that are mixed, anew on every pass.
        """
        steps, batch = self.steps(split), self._batch_size(split)
        window = arguments.count("shuffle", shuffle, 0)
        random = np.random.default_rng([self._seed() if window else 0, self._part])
        shard = self._streams.get(split)
        held = shard.allocate(0) if shard else self._held(split)
        rows = len(shard.rows if shard else held[0])
        if rows < steps:
            raise MatexError(
                f"{_PREFIX[split]}_data was cut to {rows} rows, too few for {steps} batches. "
                "Build a tf.data.Dataset from the changed arrays yourself."
            )

        def batches() -> Iterator[Block]:
            blocks = shard.blocks() if shard else [held]
            feed = Feed(shuffled(blocks, rows, window, random) if window else blocks)
            return map(feed.take, batch_sizes(rows, batch, steps))

        return tf_data.from_batches(batches, held, steps)

    def _seed(self) -> int:
        """From NumPy's global generator, which a script can seed."""
        seed, ranks = np.random.randint(2**31), world.current()
        if ranks.served or ranks.alone or self._parts > 1:
            return seed
        return ranks.broadcast(seed, "shuffling a DataSet")  # all ranks feed the same batches

    def _open(
        self, request: Request, team: Team, normalize: Any, valid_pct: float, test_pct: float
    ) -> None:
        plan = request.name, list(request.files), request.stream, valid_pct, test_pct
        choices = request.label_column, request.label_kind, request.data_columns
        fill = str(request.fill_value)  # NaN differs from itself
        team.agree(lambda: (*plan, *choices, fill), "comparing the arguments of DataSet")
        sources = _FORMATS[request.name](request, team)
        found = {split: (source.rows, source.shape) for split, source in sources.items()}
        team.agree(lambda: found, f"comparing the shapes of the {request.name} files")
        first, shape = next(iter(sources.values())), _common_shape(list(sources.values()))
        divisor = arguments.divisor(normalize, shape)

        def require_room(row_bytes: int) -> None:
            total = 0 if request.stream else row_bytes * sum(s.rows for s in sources.values())
            team.keep(lambda: request.room.require(total, first.name), "measuring the memory")

        require_room(4 * math.prod(shape))
        for source in sources.values():
            labels.survey(source, request.label_kind, team)
            _require_rows(source)
        classes = labels.choose_classes(list(sources.values()), request.label_kind)
        self.class_names = classes and list(first.class_names or classes)

        shards = {}
        for split, (source, rows) in hold_out(sources, valid_pct, test_pct).items():
            if len(rows) < self._parts:
                raise MatexError(
                    f"{source.name} has {len(rows)} {split} rows for {self._parts} rank(s), and "
                    "each rank needs one. Give that split more rows, or use fewer ranks."
                )
            self._totals[split] = len(rows)
            mine = rows[world.rows_of(self._part, len(rows), self._parts)]
            shards[split] = Shard(source, mine, divisor, classes)
        require_room(max(shard.row_bytes for shard in shards.values()))
        notices.labels(sources.values(), self.class_names)
        if request.stream:
            notices.missing_cells_when_found(sources.values())
            self._streams = shards
            return
        for split, shard in shards.items():
            block = team.keep(shard.load, f"reading {shard.source.name}")
            setattr(self, f"{_PREFIX[split]}_data", block[0])
            setattr(self, f"{_PREFIX[split]}_labels", block[1])
        notices.missing_cells(sources.values(), team)
        if self.class_names and (valid_pct or test_pct):
            self._warn_of_untrained_classes(self.class_names, team)

    def _batch_size(self, split: Split) -> int:
        if split not in _PREFIX:
            raise MatexError(f"split={split!r} is unknown. Use 'train', 'validation' or 'test'.")
        if split not in self._totals:
            other = {"train": "", "validation": " or valid_pct", "test": " or test_pct"}[split]
            raise MatexError(f"This DataSet has no {split} rows. Pass {split}_file{other}.")
        argument = "train_batch_size" if split == "train" else "test_batch_size"
        return arguments.count(argument, getattr(self, argument), 1)

    def _held(self, split: Split) -> Block:
        # Looked up on each use, because MaTEx scripts reshape or shuffle these attributes.
        return getattr(self, f"{_PREFIX[split]}_data"), getattr(self, f"{_PREFIX[split]}_labels")

    def _next(self, split: Split) -> list[np.ndarray]:
        size = self._batch_size(split)
        if split in self._streams:
            if split not in self._feeds:
                self._feeds[split] = Feed(_forever(self._streams[split]))
            return list(self._feeds[split].take(size))
        held = self._held(split)
        rows = (self._cursors[split] + np.arange(size)) % len(held[0])
        self._cursors[split] = int(rows[-1]) + 1
        return [array[rows] for array in held]

    def _warn_of_untrained_classes(self, names: list[Label], team: Team) -> None:
        mine = {split: self._held(split)[1].any(axis=0) for split in self._totals}
        parts = team.gather(lambda: mine, "comparing the classes of the splits")
        trained = np.any([part["train"] for part in parts], axis=0)
        present = np.any([row for part in parts for row in part.values()], axis=0)
        missed = np.flatnonzero(present & ~trained)
        if len(missed) and team.rank == 0:
            warnings.warn(
                f"Class {names[missed[0]]!r} has no training rows: valid_pct and test_pct take "
                "the last rows of the file. If the file is sorted by label, shuffle it.",
                stacklevel=4,
            )

    def _warn_of_uneven_loops(self, batch: int) -> None:
        if self._steps_known:
            return
        self._steps_known = True
        rows, extra = divmod(self._totals["train"], self._parts)
        if extra and (rows + 1) % batch == 0 and self._part == 0 and not self._streams:
            warnings.warn(
                f"Shards hold {rows} or {rows + 1} rows, so len(training_data) // {batch} differs "
                "between ranks. A loop of that length puts them out of step: use "
                "range(dataset.steps()).",
                stacklevel=3,
            )


def _forever(shard: Shard) -> Iterator[Block]:
    while True:
        yield from shard.blocks()


def _require_rows(source: Source) -> None:
    if not source.rows:
        which = " that have a label" if source.unlabelled else ""
        raise MatexError(f"{source.name} holds no rows{which}. Check the step that wrote it.")


def _common_shape(sources: list[Source]) -> tuple[int, ...]:
    first = sources[0]
    for source in sources:
        _require_rows(source)
        if source.shape != first.shape:
            raise MatexError(
                f"{source.name} has samples of shape {source.shape}, but {first.name} has "
                f"{first.shape}. Write the files with the same columns or dimensions."
            )
        if (source.holds_values, source.label_shape) != (first.holds_values, first.label_shape):
            raise MatexError(
                f"{source.name} and {first.name} store labels of different type or shape. "
                "Write them alike."
            )
    return first.shape
