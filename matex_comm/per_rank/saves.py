"""Keras's and TensorFlow's saves, logs and downloads, each of which one rank carries out."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.per_rank.claims import Claims
from matex_comm.runtime import patching
from matex_comm.tensorflow import private

Function = Callable[..., Any]
_PACKAGES = ("tensorflow", "keras", "tf_keras")


class _Records(NamedTuple):
    """What a save changes in its object, for the ranks that did not carry it out."""

    read: Callable[[Any], Any] = lambda _: None
    write: Callable[[Any, Any], Any] = lambda *_: None


_NO_RECORDS = _Records()


@dataclass(frozen=True)
class _Argument:
    position: int
    keyword: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.keyword)

    def replaced(self, value: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), kwargs
        return args, {**kwargs, self.keyword: value}


class Saves:
    def __init__(self, claims: Claims) -> None:
        self._claims, self._scratch = claims, claims.scratch

    def install_tensorflow(self) -> None:
        v1 = tf.compat.v1
        counter = _Records(_read_counter, _write_counter)
        for checkpoint in {tf.train.Checkpoint, v1.train.Checkpoint}:
            patching.wrap(checkpoint, "save", self._saving(_Argument(1, "file_prefix"), counter))
            patching.wrap(checkpoint, "write", self._saving(_Argument(1, "file_prefix")))
        managing = self._saving(_attribute("directory"), _Records(_read_manager, _write_manager))
        patching.wrap(tf.train.CheckpointManager, "save", managing)
        kept = _Records(lambda saver: saver.last_checkpoints, v1.train.Saver.set_last_checkpoints)
        patching.wrap(v1.train.Saver, "save", self._saving(_Argument(2, "save_path"), kept))
        for export in (tf.saved_model.save, v1.saved_model.simple_save):
            patching.wrap_everywhere(export, self._saving(_Argument(1, "export_dir")), _PACKAGES)

        logging = self._logging(_Argument(1, "logdir"))
        patching.wrap(private.gen_summary, "create_summary_file_writer", logging)
        patching.wrap(v1.summary.FileWriter, "__init__", logging)
        profiling = self._logging(_Argument(0, "logdir"))
        patching.wrap_everywhere(tf.profiler.experimental.start, profiling, _PACKAGES)

    def install_keras(self, module: Any) -> None:
        saving = self._saving(_Argument(1, "filepath"))
        for name in ("save", "save_weights", "export"):
            patching.wrap(module.Model, name, saving)
        for name in ("save_model", "save_weights"):
            if function := getattr(module.saving, name, None):  # Keras 2 has only the first
                patching.wrap_everywhere(function, saving, _PACKAGES)
        patching.wrap_everywhere(module.utils.get_file, self._get_file, _PACKAGES)
        patching.wrap(module.callbacks.CSVLogger, "on_train_begin", self._open_csv)

        # These decide by a rank's own logs, or change several files, so each is one save.
        keras = private.Keras(module)
        best = _Records(lambda callback: callback.best, lambda c, best: setattr(c, "best", best))
        patching.wrap(*keras.checkpoint_save(), self._saving(_attribute("filepath"), best))
        for owner, name, folder in keras.backup_changes():
            patching.wrap(owner, name, self._saving(_attribute(folder)))

    def _saving(self, path_of: Function, records: _Records = _NO_RECORDS) -> Function:
        def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            path = _text(path_of(*args, **kwargs))
            if path is None or tf.inside_function():  # an open file, or a save in a graph
                return original(*args, **kwargs)
            owner = args[0] if args else None

            def follow(outcome: tuple[Any, Any]) -> tuple[Any, Any]:
                records.write(owner, outcome[1])
                return outcome

            return self._claims.once(
                path, lambda: (original(*args, **kwargs), records.read(owner)), follow
            )[0]

        return save

    def _is_writer(self, path: Any) -> bool:
        """For a log, which stays open."""
        text = _text(path)
        return text is None or self._claims.once(text, lambda: True, lambda _: False)

    def _logging(self, folder: _Argument) -> Function:
        """The other ranks log to their scratch folders, so that all trace the same graphs."""

        def log(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_writer(folder(*args, **kwargs)):
                args, kwargs = folder.replaced(str(self._scratch / "logs"), args, kwargs)
            return original(*args, **kwargs)

        return log

    def _open_csv(self, original: Function, logger: Any, /, *args: Any, **kwargs: Any) -> None:
        name = logger.filename
        if not self._is_writer(name):
            logger.filename = str(self._scratch / "log.csv")
        try:
            original(logger, *args, **kwargs)
        finally:
            logger.filename = name

    def _get_file(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        download = functools.partial(original, *args, **kwargs)
        home = os.environ.get("KERAS_HOME", "~/.keras")
        cache = os.path.expanduser(_Argument(9, "cache_dir")(*args, **kwargs) or home)
        origin = str(_Argument(1, "origin")(*args, **kwargs))
        name = _Argument(0, "fname")(*args, **kwargs) or os.path.basename(origin)
        return self._claims.once(
            os.path.join(cache, name),
            download,
            lambda path: path if os.path.exists(path) else download(),
        )


def _attribute(name: str) -> Function:
    return lambda owner, *_, **__: functools.reduce(getattr, name.split("."), owner)


def _text(path: Any) -> str | None:
    if tf.is_tensor(path) and (value := tf.get_static_value(path)) is not None:
        path = value if isinstance(value, bytes) else value.item()
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None


def _read_counter(checkpoint: Any) -> int | None:
    return int(checkpoint.save_counter) if tf.executing_eagerly() else None


def _write_counter(checkpoint: Any, count: int | None) -> None:
    if count is not None:
        checkpoint.save_counter.assign(count)


def _read_manager(manager: Any) -> tuple[int | None, dict[str, Any]]:
    return _read_counter(manager.checkpoint), private.records_of(manager)


def _write_manager(manager: Any, records: tuple[int | None, dict[str, Any]]) -> None:
    _write_counter(manager.checkpoint, records[0])
    vars(manager).update(records[1])
