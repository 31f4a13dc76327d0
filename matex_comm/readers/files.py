"""Opening files, gzipped or not, with errors that say what to do."""

import gzip
import importlib
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import IO, cast

from matex_comm.runtime.errors import MatexError

GZIP_MAGIC = b"\x1f\x8b"
_SAMPLE_BYTES = 4096

# For each path as the script gave it: where rank 0 finds the file, and the file's identity.
Pins = dict[str, tuple[str, tuple[int, ...]]]
_pins: ContextVar[Pins | None] = ContextVar("pins", default=None)


def pin(paths: Iterable[str]) -> Pins:
    return {path: (os.path.realpath(path), _identity(path)) for path in paths}


@contextmanager
def only(pins: Pins) -> Iterator[None]:
    """Within this, a worker's thread opens the very files that rank 0 has pinned, or none."""
    token = _pins.set(pins)
    try:
        yield
    finally:
        _pins.reset(token)


def locate(path: str) -> str:
    """The path by which this process opens a file of the script's."""
    if (pins := _pins.get()) is None:
        return path
    place, identity = pins[path]
    if not os.path.isfile(place) or _identity(place) != identity:
        raise MatexError(f"{place} is missing on this host, or is another file.")
    return place


def _identity(path: str) -> tuple[int, ...]:
    """The same on every host that mounts the file, which its device number is not.

    No program can set an inode's number or its time of change, so a copy never passes.
    """
    with _open(path) as file:
        status, top = os.fstat(file.fileno()), file.read(_SAMPLE_BYTES)
        file.seek(max(0, status.st_size - _SAMPLE_BYTES))
        ends = zlib.crc32(top + file.read(_SAMPLE_BYTES))
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, ends


def open_stored(path: str) -> IO[bytes]:
    """The bytes on disk."""
    return _open(locate(path))


def _open(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise MatexError(
            f"{path} cannot be opened: {error.strerror}. Check the path. The working folder is "
            f"{os.getcwd()}."
        ) from None


@contextmanager
def open_content(path: str) -> Iterator[IO[bytes]]:
    """The bytes after gunzip, which is chosen by content and not by name."""
    with open_stored(path) as file:
        packed = file.read(2) == GZIP_MAGIC
        file.seek(0)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise MatexError(
                f"{path} is a truncated or damaged gzip file ({error}). Copy or download it again."
            ) from None


def stored_size(path: str) -> int:
    with open_stored(path) as file:
        return file.seek(0, os.SEEK_END)


def content_size(path: str) -> int:
    """For gzip this inflates the whole file in constant memory, and so checks its checksum."""
    with open_content(path) as file:
        return file.seek(0, os.SEEK_END)


def read_exactly(file: IO[bytes], count: int, name: str) -> bytes:
    raw = file.read(count)
    if len(raw) < count:
        raise MatexError(
            f"{name} ends at byte {file.tell():,}, sooner than when it was opened. "
            "Leave the file unchanged while the job runs."
        )
    return raw


def changed(path: str) -> MatexError:
    return MatexError(
        f"{path} has changed since it was opened. Leave the file unchanged while the job runs."
    )


def is_gzip(path: str) -> bool:
    with open_stored(path) as file:
        return file.read(2) == GZIP_MAGIC


def refuse_gzip(path: str) -> None:
    if is_gzip(path):
        raise MatexError(
            f"{path} is gzipped, and this format is read by seeking. Unpack it with gunzip."
        )


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MatexError(
            f"This format needs {module}, which cannot be imported ({error}). "
            "Install it with: pip install 'matex-comm[readers]'"
        ) from None
