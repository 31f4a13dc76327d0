"""One rank's private, copy-on-write view of the file system.

`upper/` mirrors absolute paths and holds what the rank has written. A plain file in `hidden/`
is a whiteout: it hides the real path and all below it. Both live on disk, so that a worker
process and its parent see each other's work.

A change is made by staging the path, which copies just enough into `upper/`, and then running the
real call on the copy. The call so succeeds or fails as it would have, with its own exception.

This module calls `posix`, which is never patched, in place of `os`.
"""

import contextlib
import enum
import errno
import hashlib
import mmap
import os
import posix
import re
import shutil
import stat
import threading
from io import FileIO
from os.path import basename, dirname, join, normpath
from typing import Any

PARTIAL = ".matex-partial"
# Names that differ between ranks, or last only while rank 0 saves.
BYPRODUCT = re.compile(rf"tfevents|\.tmp[0-9a-f]{{32}}$|_temp$|^tmp\w{{8}}|{PARTIAL}$")
# The sticky bit tells a directory that only stands for a real one from one that the script made.
_MIRROR = stat.S_ISVTX | stat.S_IRWXU
_MAX_LINKS = 40
_HEAVY_BYTES, _ENTRY_BYTES = 4 << 20, 16 << 10  # an entry costs as much as that much content
_STAMP, _HOLDS_FILES, _STARTED, _FIELDS = range(4)


class Use(enum.Enum):
    """What a call does to a path."""

    OVERWRITE = enum.auto()
    UPDATE = enum.auto()  # needs the old content
    METADATA = enum.auto()
    CREATE = enum.auto()  # a directory or a link
    DELETE = enum.auto()  # with all that is below
    RMDIR = enum.auto()
    MOVE_FROM = enum.auto()
    MOVE_TO = enum.auto()
    PREFIX = enum.auto()  # writes files whose names begin with the path
    TREE = enum.auto()  # reads and writes anywhere below the path


FOLLOWS_LINKS = {Use.OVERWRITE, Use.UPDATE, Use.METADATA, Use.TREE}
REPLACES_ENTRY = {Use.DELETE, Use.RMDIR, Use.MOVE_FROM, Use.MOVE_TO}


def mode_of(place: str) -> int:
    """The type and permissions of a path, or 0 if there is none."""
    try:
        return posix.lstat(place).st_mode
    except OSError:
        return 0


def names_in(place: str) -> list[str]:
    try:
        return posix.listdir(place)
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_directories(place: str) -> None:
    if not mode_of(place):
        make_directories(dirname(place))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(place)


def copy_entry(source: str, target: str, content: bool = True) -> None:
    """Copy a file or a link, so that nobody sees half of it."""
    status = posix.lstat(source)
    partial = join(dirname(target), f".{os.getpid()}-{threading.get_ident()}{PARTIAL}")
    try:
        if stat.S_ISLNK(status.st_mode):
            posix.symlink(posix.readlink(source), partial)
        else:
            with FileIO(partial, "w") as copy:
                if content:
                    with FileIO(source) as original, open(copy.fileno(), "wb", closefd=False) as to:
                        shutil.copyfileobj(original, to, 1 << 20)
            posix.chmod(partial, stat.S_IMODE(status.st_mode))
            posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        posix.rename(partial, target)
    finally:
        if mode_of(partial):
            posix.unlink(partial)


def remove_tree(place: str) -> None:
    if stat.S_ISDIR(mode := mode_of(place)):
        posix.chmod(place, stat.S_IRWXU)
        for name in names_in(place):
            remove_tree(join(place, name))
        posix.rmdir(place)
    elif mode:
        posix.unlink(place)


def share(path: str, count: int) -> Any:
    """Integers in a file, which every process that names it sees."""
    descriptor = posix.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        posix.posix_fallocate(descriptor, 0, 8 * count)
        return memoryview(mmap.mmap(descriptor, 8 * count)).cast("q")
    finally:
        posix.close(descriptor)


def _failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Methods take paths that `resolve` has returned. A "place" is where one really is."""

    def __init__(self, scratch: str, exempt: tuple[str, ...]) -> None:
        self.upper = join(scratch, "upper")
        self.hidden = join(scratch, "hidden")
        self._spare, self._drafts = join(scratch, "spare"), join(scratch, "drafts")
        self._shared = share(join(scratch, "stamps"), _FIELDS)
        if not self._shared[_STARTED]:  # else this is a worker of the rank that made it
            for place in (self.upper, self.hidden, self._spare, self._drafts):
                posix.mkdir(place, _MIRROR)
            self._shared[_STARTED] = posix.stat(self.hidden).st_ctime_ns
        self.started = self._shared[_STARTED]
        # How the paths begin that native code will open again by their place, and so must stay.
        self.pinned: tuple[str, ...] = ()
        self.lent: set[str] = set()  # the same for single files, of which there may be many
        self.dropping = threading.Lock()  # held from a look at those two to the removal of a copy
        self.updated: set[str] = set()  # would be copied again if their copies were dropped
        # Until a writer that we do not see may be at work, a directory that the script made and
        # filled lists only this rank's entries, and so none of the random names that rank 0 chose.
        self.sole_writer = True
        self._exempt = exempt
        self._stamp = 0  # each change to a directory or a link renews the shared one
        self._resolved: dict[str, str] = {}
        self._touched: dict[str, bool] = {}
        # Directories that are ready for new files, and whether they may have real ones.
        self._filling: dict[str, tuple[str, bool]] = {}

    @property
    def empty(self) -> bool:
        return not self._shared[_STAMP]

    @property
    def holds_files(self) -> bool:
        return bool(self._shared[_HOLDS_FILES])

    def changed(self) -> None:
        self._shared[_STAMP] = int.from_bytes(os.urandom(7), "little") + 1

    def pin(self, path: str) -> None:
        with self.dropping:
            if path not in self.pinned:
                self.pinned += (path,)

    def lend(self, path: str) -> None:
        with self.dropping:
            self.lent.add(path)

    def passes(self, path: str) -> bool:
        return (path + "/").startswith(self._exempt)

    def public(self, place: str) -> str:
        """The path that the script knows a place by."""
        inside = (place + "/").startswith(self.upper + "/")
        return (place[len(self.upper) :] or "/") if inside else place

    def is_new(self, path: str) -> bool:
        """Whether the real path has changed in this run."""
        try:
            return posix.lstat(path).st_ctime_ns >= self.started
        except OSError:
            return False

    # Looking

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """An absolute path without `..` or links; its last part may stay one."""
        if (stamp := self._shared[_STAMP]) != self._stamp:
            self._stamp, self._resolved, self._touched, self._filling = stamp, {}, {}, {}
        head, _, name = path.rpartition("/")
        parent = self._resolved.get(head) if head else "/"
        if parent is None:
            parent = self.resolve(head, True, links)
            if parent == normpath(head):  # others may change a link at any time
                self._resolved[head] = parent
        if name in ("", ".", ".."):
            return dirname(parent) if name == ".." else parent
        path = f"{parent}/{name}" if parent != "/" else "/" + name
        if not follow or self.passes(path):
            return path
        try:
            target = posix.readlink(self.find(path))
        except OSError:
            return path
        if links == _MAX_LINKS:
            raise _failure(errno.ELOOP, path)
        return self.resolve(join(parent, target), True, links + 1)

    def touches(self, directory: str) -> bool:
        """Whether this view of a directory may differ from the real one."""
        known = self._touched.get(directory)
        if known is None:
            known = self._touched[directory] = not self.passes(directory) and bool(
                mode_of(self.upper + directory)
                or mode_of(self.hidden + directory)
                or self.is_hidden(directory)
                or not mode_of(directory)
            )
        return known

    def is_hidden(self, path: str) -> bool:
        try:
            return stat.S_ISREG(posix.lstat(self.hidden + path).st_mode)
        except OSError as error:
            return error.errno == errno.ENOTDIR

    def find(self, path: str) -> str:
        """The place to read a path from."""
        if not self.touches(path.rpartition("/")[0] or "/") or self.passes(path):
            return path
        place = self.upper + path
        if self.is_hidden(path):
            return place
        mode = mode_of(place)
        return path if not mode or (is_mirror(mode) and mode_of(path)) else place

    def names(self, directory: str) -> list[str]:
        place = self.find(directory)
        names = posix.listdir(place)
        if not self.touches(directory):
            return names
        own = names if place != directory else names_in(self.upper + directory)
        if place != directory:
            opaque = (self.sole_writer and own) or self.is_hidden(directory)
            names = [] if opaque else names_in(directory)
        gone = {
            name
            for name in names_in(self.hidden + directory)
            if self.is_hidden(join(directory, name))
        }
        real = [
            name
            for name in names
            if name not in gone
            and not (BYPRODUCT.search(name) and self.is_new(join(directory, name)))
        ]
        return list(dict.fromkeys(real + own))

    def is_heavy(self, path: str) -> bool:
        """Whether to stage the whole of a path would copy much."""
        waiting, weight = [path], 0
        while waiting and weight < _HEAVY_BYTES:
            path = waiting.pop()
            with contextlib.suppress(OSError):
                status = posix.lstat(place := self.find(path))
                if stat.S_ISDIR(status.st_mode):
                    waiting += [join(path, name) for name in self.names(path)]
                weight += (status.st_size + _ENTRY_BYTES) * (place == path)
        return weight >= _HEAVY_BYTES

    # Changing

    def place_for_new(self, name: str) -> str | None:
        """A short cut through `resolve` and `prepare`, for one more file in a directory."""
        head, _, tail = name.rpartition("/")
        if head not in self._filling or self._stamp != self._shared[_STAMP]:
            return None
        parent, mirrors = self._filling[head]
        path = f"{parent}/{tail}"
        taken = mirrors and posix.access(path, os.F_OK, follow_symlinks=False)
        return None if taken else self.upper + path

    def expect_more(self, name: str) -> None:
        """A new file of this name has been made, so its directory is staged and writable."""
        head = name.rpartition("/")[0]
        parent = self.resolve(head or "/")
        mode = mode_of(self.upper + parent)
        if mode and parent == normpath(head) and not self.passes(parent):
            self._filling[head] = parent, is_mirror(mode) or not self.sole_writer

    def prepare(self, path: str, use: Use, undo: list[str]) -> str:
        """The place to change a path at. `undo` gains the files to remove if the change fails."""
        if self.passes(path):
            return path
        place, found = self.upper + path, self.find(path)
        mode = mode_of(found)
        if use in FOLLOWS_LINKS and mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return path  # a pipe, a socket or a device
        if use in REPLACES_ENTRY and mode:
            self._check_writable(dirname(path))
        elif use in (Use.OVERWRITE, Use.UPDATE) and stat.S_ISREG(mode):
            self._check_writable(path)
        if use in (Use.RMDIR, Use.MOVE_TO) and stat.S_ISDIR(mode):
            for name in self.names(path)[:1]:  # one entry makes the call fail as it should
                self.prepare(join(path, name), Use.CREATE, undo)
        if use is not Use.CREATE:
            self._shared[_HOLDS_FILES] = 1
        if use is Use.UPDATE:
            self.updated.add(path)
        elif use is Use.TREE:
            self.pin(path)
        if use is Use.PREFIX:
            self._stage(dirname(path))
        elif use is Use.TREE or (use is Use.MOVE_FROM and mode):
            self._stage_tree(path)
            self.hide(path)
        elif use in (Use.UPDATE, Use.METADATA):
            self._stage(path)
            if stat.S_ISDIR(mode) and found == path and use is Use.METADATA:
                return self._spare  # a mirror must keep its mark; rank 0 changes the real one
        else:
            self._stage(path, content=False)
            if found == path and mode and not stat.S_ISDIR(mode):
                undo.append(place)
        self.changed()
        return place

    def hide(self, path: str) -> None:
        """Hide a real path, even one that rank 0, which is behind, has yet to make."""
        if not self.passes(path) and not self.is_hidden(path):
            whiteout = self.hidden + path
            remove_tree(whiteout)
            make_directories(dirname(whiteout))
            FileIO(whiteout, "w").close()
            self.changed()

    def adopt_move(self, source: str, target: str) -> None:
        """Rank 0 has moved the real path, so take along what this view adds to it."""
        for root in (self.upper, self.hidden):
            remove_tree(root + target)
        if mode_of(self.upper + source):
            self._stage(dirname(target))
            posix.rename(self.upper + source, self.upper + target)
        if mode_of(self.hidden + source) and not self.is_hidden(target):
            make_directories(self.hidden + dirname(target))
            posix.rename(self.hidden + source, self.hidden + target)
        self.changed()

    def view(self, path: str) -> str:
        """A place where native code that walks a directory finds what this view has there."""
        place = self.find(path)
        if place != path:
            self.lend(path)
            place = self.find(path)
        if not stat.S_ISDIR(mode_of(place)) or not self.touches(path):
            return place
        view = join(dirname(self.upper), "views", hashlib.sha256(os.fsencode(path)).hexdigest())
        view = join(view, basename(path))
        make_directories(view)
        places = {name: self.view(join(path, name)) for name in self.names(path)}
        for name in names_in(view):
            entry = join(view, name)
            if places.get(name) == posix.readlink(entry):
                del places[name]
            else:
                posix.unlink(entry)
        for name, found in places.items():
            posix.symlink(found, join(view, name))
        return view

    def make_mirror(self, path: str) -> None:
        posix.chmod(self.upper + path, _MIRROR)

    def _stage(self, path: str, content: bool = True) -> None:
        place = self.upper + path
        if mode_of(place):
            return
        self._stage(dirname(path))
        mode = 0 if self.is_hidden(path) else mode_of(path)
        if stat.S_ISDIR(mode):
            with contextlib.suppress(FileExistsError):
                posix.mkdir(place, _MIRROR)
        elif mode:
            # Two workers may stage at once, and the later copy must not replace the earlier.
            draft = join(self._drafts, f"{os.getpid()}-{threading.get_ident()}")
            copy_entry(path, draft, content and stat.S_ISREG(mode))
            with contextlib.suppress(FileExistsError):
                posix.link(draft, place, follow_symlinks=False)
            posix.unlink(draft)
        else:
            self._check_writable(dirname(path))

    def _stage_tree(self, path: str) -> None:
        mode = mode_of(self.find(path))
        self._stage(path)
        if stat.S_ISDIR(mode):
            for name in self.names(path):
                self._stage_tree(join(path, name))
            posix.chmod(self.upper + path, stat.S_IMODE(mode))

    def _check_writable(self, path: str) -> None:
        if self.find(path) == path and mode_of(path) and not posix.access(path, os.W_OK):
            read_only = posix.statvfs(path).f_flag & os.ST_RDONLY
            raise _failure(errno.EROFS if read_only else errno.EACCES, path)


def is_mirror(mode: int) -> bool:
    return stat.S_ISDIR(mode) and bool(mode & stat.S_ISVTX)
