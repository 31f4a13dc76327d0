"""Directory listings that merge the overlay with the real file system, in rank 0's order."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterable, Iterator
from os.path import join
from typing import Any

from .overlay import BYPRODUCT, names_in
from .routing import Router

# How often a rank waits in vain for rank 0 to make the files that it lists.
_MAX_VAIN_WAITS = 3
_WILDCARD = re.compile(r"[*?\[\\]")


class Lister:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._unshared: set[str] = set()

    def names(self, path: Any) -> list[str] | None:
        """The entries of a directory or descriptor; None if the real call gives the same."""
        router, overlay = self._router, self._router.overlay
        if overlay is None or overlay.empty:
            return None
        name = router.absolute(".", path) if isinstance(path, int) else router.absolute(path)
        if name is None:
            return None
        directory = overlay.resolve(name)
        if not overlay.touches(directory) and router.locate(path) is path:
            return None
        try:
            return self._in_real_order(directory, overlay.names(directory))
        except OSError as error:
            error.filename = path if isinstance(path, int) else os.fspath(path)
            raise

    def _in_real_order(self, directory: str, names: list[str]) -> list[str]:
        """Each file system orders entries its own way, and a script may train in that order.

        Rank 0 is a moment behind, and cannot pass this rank, so the real order is worth a wait.
        """
        router = self._router
        wanted = {name for name in names if not BYPRODUCT.search(name)}
        if len(wanted) < 2:
            return names
        may_wait = (
            router.in_step
            and not router.thread.saving  # rank 0 then waits for this rank's save to end
            and not (router.thread.in_turn or router.knows_rank or directory in self._unshared)
            and len(self._unshared) < _MAX_VAIN_WAITS
        )
        if may_wait and router.turns and not wanted.issubset(names_in(directory)):
            router.turns.await_idle_rank_0(lambda: wanted.issubset(names_in(directory)))
        if not wanted.issubset(real := names_in(directory)):
            if may_wait:
                self._unshared.add(directory)
            return names
        position = {name: index for index, name in enumerate(real)}
        return sorted(names, key=lambda name: position.get(name, len(real)))

    def matches(self, pattern: str) -> list[str] | None:
        """What TensorFlow's glob finds; None if the real call gives the same."""
        router, overlay = self._router, self._router.overlay
        fixed = _WILDCARD.split(pattern, maxsplit=1)[0]
        top = fixed[: fixed.rfind("/") + 1]
        name = router.absolute(top or ".") if "://" not in pattern else None
        if overlay is None or overlay.empty or name is None:
            return None
        if not overlay.touches(overlay.resolve(name)) and router.locate(top or ".") == (top or "."):
            return None
        if fixed == pattern:
            return [pattern] if os.path.exists(pattern) else []
        found = [top or "./"]
        for part in filter(None, pattern[len(top) :].split("/")):
            part = re.sub(r"\\(.)", r"[\1]", part.replace("[^", "[!"))
            found = [
                join(directory, entry)
                for directory in found
                if os.path.isdir(directory)
                for entry in fnmatch.filter(os.listdir(directory), part)
            ]
        return found


class Entry:
    """An `os.DirEntry` of the merged view."""

    def __init__(self, directory: Any, name: Any) -> None:
        self._dir_fd = directory if isinstance(directory, int) else None
        self.name = name
        self.path = name if isinstance(directory, int) else join(directory, name)
        self._status: dict[bool, os.stat_result] = {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._status:
            status = os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)
            self._status[follow_symlinks] = status
        return self._status[follow_symlinks]

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except FileNotFoundError:
            return 0


class Entries:
    """What `os.scandir` returns."""

    def __init__(self, directory: Any, names: Iterable[Any]) -> None:
        self._entries: Iterator[Entry] = (Entry(directory, name) for name in names)

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Entries":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
