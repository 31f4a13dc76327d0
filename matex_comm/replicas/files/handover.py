"""Moves paths out of an overlay, once the real file system should have the say."""

import contextlib
import errno
import fcntl
import os
import posix
import shutil
import signal
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import FileIO
from os.path import dirname, join

from .overlay import (
    BYPRODUCT,
    Overlay,
    Use,
    copy_entry,
    is_mirror,
    make_directories,
    mode_of,
    names_in,
    remove_tree,
)

Claim = tuple[set[str], tuple[str, ...]]
Signature = tuple[int, ...]
_FAMILIES = {Use.PREFIX: (".index", ".data-", "_0."), Use.TREE: ("/",), Use.MOVE_TO: ("/",)}


def _below(root: str, top: str) -> Iterator[tuple[str, int]]:
    """Each path at or below `top` that the mirror `root` holds, with its mode; children first."""
    mode = mode_of(root + top)
    if stat.S_ISDIR(mode):
        for name in names_in(root + top):
            yield from _below(root, join(top, name))
    if mode:
        yield top, mode


def catch_up(
    overlay: Overlay, spare: Callable[[str], bool] | None = None, shared: tuple[str, ...] = ()
) -> dict[str, Signature]:
    """Show what rank 0 has written in place of this rank's copies, and return those still in use.

    Rank 0 must have made every change that this rank has. On a host that does not share its file
    system nothing real is new, and the copies stay. So does what the script has given a name of
    this rank's own. With `spare`, those paths stay too, and so does any copy that is in doubt.
    Paths that begin with one of `shared` are known to be rank 0's too, new or not.
    """
    replaced, in_use, held = set(), {}, set(map(_link, names_in("/proc/self/fd")))
    for path, mode in list(_below(overlay.hidden, "/")):
        stays = path.startswith(overlay.pinned) or (spare and spare(path))
        settled = (path + "/").startswith(shared) or overlay.is_new(path) or not mode_of(path)
        if stat.S_ISREG(mode) and settled and not stays:
            posix.unlink(overlay.hidden + path)
            replaced.add(path)

    def visit(path: str, moved: bool) -> None:
        """What rank 0 has moved with its directory bears no mark of that."""
        place, real = overlay.upper + path, signature(path)
        if not real or overlay.is_hidden(path) or (spare and spare(path)) or path.endswith("_temp"):
            return
        own, moved = signature(place), moved or path in replaced
        if not own or stat.S_IFMT(own[0]) != stat.S_IFMT(real[0]):
            return
        new = moved or real[-1] >= overlay.started or (path + "/").startswith(shared)
        if stat.S_ISDIR(own[0]):
            names = names_in(place)
            if new and not is_mirror(own[0]):
                if spare and any(not BYPRODUCT.search(n) for n in {*names_in(path)} - {*names}):
                    # Rank 0 has names of its own here, which a merged listing would add.
                    names = [n for n in names if stat.S_ISDIR(mode_of(join(place, n)))]
                else:
                    overlay.make_mirror(path)
            for name in names:
                visit(join(path, name), moved)
        elif new and not (spare and (own[1] != real[1] or path in overlay.updated)):
            with overlay.dropping:
                needed = place in held or path in overlay.lent or path.startswith(overlay.pinned)
                if needed or (stat.S_ISREG(own[0]) and _is_open(place)):
                    in_use[path] = real
                else:
                    posix.unlink(place)

    visit("/", False)
    overlay.changed()
    return in_use


def follow(overlay: Overlay, in_use: dict[str, Signature]) -> None:
    """After `catch_up`, and a command on rank 0: do to what is left what the command has done."""
    for path, before in in_use.items():
        place, now = overlay.upper + path, signature(path)
        if not now or not stat.S_ISREG(now[0]):
            remove_tree(place)
        elif now != before and mode_of(place):
            with FileIO(path) as real, open(posix.open(place, os.O_WRONLY), "wb") as copy:
                shutil.copyfileobj(real, copy)
                copy.truncate()

    def prune(path: str) -> None:
        mode = mode_of(overlay.upper + path)
        if is_mirror(mode) and not stat.S_ISDIR(mode_of(path)):
            remove_tree(overlay.upper + path)
        elif is_mirror(mode):
            with contextlib.suppress(OSError):  # NFS looks anew at a directory that is opened
                posix.close(posix.open(path, os.O_RDONLY))
            for name in names_in(overlay.upper + path):
                prune(join(path, name))

    prune("/")
    overlay.changed()


def signature(place: str) -> Signature:
    """Mode, size, inode and the time of the last change; empty if there is nothing."""
    try:
        status = posix.lstat(place)
    except OSError:
        return ()
    return status.st_mode, status.st_size, status.st_ino, status.st_ctime_ns


def _is_open(place: str) -> bool:
    """Whether a worker or a memory map may still write to a file: it then has no lease."""
    try:
        with FileIO(place) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would kill
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _link(descriptor: str) -> str:
    try:
        return posix.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def reopen_logs(overlay: Overlay) -> None:
    """Point the files that are open for appending at their real twins."""
    for name in names_in("/proc/self/fd"):
        try:
            place = _link(name)
            path = overlay.public(place)
            flags = fcntl.fcntl(int(name), fcntl.F_GETFL)
            if path == place or not flags & os.O_APPEND or not overlay.is_new(path):
                continue
            real = posix.open(path, flags & (os.O_APPEND | os.O_ACCMODE))
        except OSError:
            continue
        posix.dup2(real, int(name), inheritable=os.get_inheritable(int(name)))
        posix.close(real)


def release(overlay: Overlay, path: str, whole_tree: bool) -> None:
    """Make a path real, so that the script can change it there."""
    if overlay.passes(path):
        return
    if stat.S_ISDIR(mode_of(overlay.upper + dirname(path))):
        make_directories(dirname(path))
    whiteout = path
    while overlay.is_hidden(dirname(whiteout)):
        whiteout = dirname(whiteout)
    if overlay.is_hidden(whiteout):
        posix.unlink(overlay.hidden + whiteout)
    own = mode_of(overlay.upper + path)
    if stat.S_ISDIR(own) and not whole_tree:
        make_directories(path)
    elif own:
        for entry, mode in list(_below(overlay.upper, path)):
            if stat.S_ISDIR(mode):
                make_directories(entry)
                posix.rmdir(overlay.upper + entry)
            else:
                if not overlay.is_new(entry):
                    _copy_out(overlay, entry)
                posix.unlink(overlay.upper + entry)
    overlay.changed()


def holdings(overlay: Overlay) -> dict[str, int]:
    """The files in the overlay, and when each last changed."""
    return {
        path: posix.lstat(overlay.upper + path).st_ctime_ns
        for path, mode in _below(overlay.upper, "/")
        if not stat.S_ISDIR(mode)
    }


@dataclass
class Ledger:
    """What a rank has changed since the script first asked for its rank."""

    began: int = field(default_factory=time.time_ns)
    held_before: dict[str, int] = field(default_factory=dict)
    paths: set[str] = field(default_factory=set)  # changed on the real file system
    families: set[str] = field(default_factory=set)  # how the names of more such paths begin

    def record(self, path: str, use: Use) -> None:
        self.paths.add(path)
        self.families.update(path + ending for ending in _FAMILIES.get(use, ()))

    def claim(self, overlay: Overlay | None) -> Claim:
        """Rank 0 claims what it has written; another rank, what it has saved in its overlay."""
        if overlay is None:
            return self.paths, tuple(self.families)
        return {
            path
            for path, changed in holdings(overlay).items()
            if changed != self.held_before.get(path)
            and "tfevents" not in path
            and not self._written_by_another(path)
        }, ()

    def _written_by_another(self, path: str) -> bool:
        # Rank 0 has no record of what its graphs write.
        recent = mode_of(path) and posix.lstat(path).st_ctime_ns >= self.began
        return bool(recent) and path not in self.paths


def publish(overlay: Overlay, own: Claim, lower_ranks: list[Claim]) -> None:
    """Copy out the files that this rank claims and no lower rank does."""
    for path in own[0]:
        if not any(path in paths or path.startswith(starts) for paths, starts in lower_ranks):
            _copy_out(overlay, path)


def _copy_out(overlay: Overlay, path: str) -> None:
    make_directories(dirname(path))
    copy_entry(overlay.upper + path, path)
