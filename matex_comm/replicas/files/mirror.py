"""Shows the other ranks what rank 0 has done to the disk by means that no overlay sees."""

import contextlib
import functools
import os
import posix
import re
import shutil
import stat
import time
from collections.abc import Iterator
from io import FileIO
from os.path import basename, dirname, join
from typing import Any

from matex_comm.runtime import log, reports, world

from . import handover
from .overlay import mode_of
from .routing import Router

_WHAT = "the files of a command"
_BATCH_BYTES, _MAX_ENTRIES = 16 << 20, 500_000
_CLOCK_TICK = 0.01  # a change this soon after another may get the same time stamp
_LOCAL = re.compile("ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|overlay|squashfs|tmpfs|ramfs|rootfs")
_SCRATCH = re.compile(r"matex-\w{8}")
State = dict[str, tuple[int, ...]]


class Mirror:
    """All ranks make one before rank 0 acts, and call `update` after it has. Both are collectives.

    Each rank names the same places in its own words: its working directory, its temporary files.
    Where its name leads to rank 0's files, it only drops its copies. Elsewhere it is sent what
    has changed.
    """

    def __init__(self, router: Router, names: list[str]) -> None:
        self._router, self._ranks = router, world.current()
        self._in_use: State = {}
        own = [_root(router, name) for name in [".", *names]]
        first, *others = everyone = self._ranks.allgather([(r, _identity(r)) for r in own], _WHAT)
        # Rank 0's name for each place, with this rank's where that leads to other files.
        self._names = {
            theirs: mine if identity != same else None
            for (theirs, same), (mine, identity) in zip(first, everyone[router.rank])
        }
        self._shared = tuple(root for root, mine in self._names.items() if not mine)
        self.catch_up()
        self._roots = {a[0] for roots in others for a, b in zip(first, roots) if a[1] != b[1]}
        self._is_unshared = bool(self._roots)  # on all ranks, even if rank 0 gives its search up
        self._before: State = {}
        if self._roots and not router.rank:
            self._before = self._scan()
            time.sleep(_CLOCK_TICK)
        self._ranks.numbers(0, _WHAT)

    def catch_up(self) -> None:
        """Drop the copies that rank 0 has too. It must have made all of this rank's changes."""
        self._in_use = {**self._router.catch_up(self._shared), **self._in_use}

    def update(self) -> None:
        if overlay := self._router.overlay:
            handover.follow(overlay, self._in_use)
        if not self._is_unshared:
            return
        batches = iter(()) if overlay else self._batches()
        while batch := self._ranks.broadcast(next(batches, None), _WHAT):
            for path, *change in batch if overlay else ():
                root = max(filter((path + "/").startswith, self._names), key=len)
                if mine := self._names[root]:
                    with self._router.setting(in_turn=True):
                        _apply((mine + (path + "/")[len(root) :]).rstrip("/"), *change)

    def _scan(self) -> State:
        found: State = {}
        for root in sorted(self._roots):
            folder, stem = os.path.split(root)
            waiting = [join(folder, n) for n in _names(folder) if n.startswith(stem)]
            while waiting and len(found) < _MAX_ENTRIES:
                path = waiting.pop()
                if path in found or (path + "/").startswith(self._router.exempt):
                    continue
                with contextlib.suppress(OSError):
                    s = posix.lstat(path)
                    if stat.S_ISREG(s.st_mode) or stat.S_ISLNK(s.st_mode):
                        found[path] = (s.st_mode, s.st_size, s.st_ino, s.st_ctime_ns)
                    elif stat.S_ISDIR(s.st_mode) and not _SCRATCH.fullmatch(basename(path)):
                        found[path] = (s.st_mode,)
                        waiting += [join(path, name) for name in _names(path)]
            if waiting:
                log.notice(
                    f"{reports.script_line()}: {root} has over {_MAX_ENTRIES} entries, too many to "
                    "search for what this line changes, so ranks that do not share it with rank 0 "
                    "will not see those changes. Run from a smaller folder, or from a shared one."
                )
                self._roots = set()
                return {}
        return found

    def _batches(self) -> Iterator[list[Any]]:
        batch, size = [], 0
        for change in self._changes():
            batch.append(change)
            size += 256 + len(change[-1])
            if size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch

    def _changes(self) -> Iterator[tuple[str, int, int, int, bytes]]:
        """Path, mode, time, offset and data. A mode of 0 is a removal."""
        before, after = self._before, self._scan()
        for path in before if self._roots else ():
            if stat.S_IFMT(before[path][0]) != stat.S_IFMT(after.get(path, (0,))[0]):
                yield path, 0, 0, 0, b""
        for path in sorted(path for path in after if after[path] != before.get(path)):
            mode = after[path][0]
            with contextlib.suppress(FileNotFoundError):
                when = posix.lstat(path).st_mtime_ns
                if not stat.S_ISREG(mode):
                    link = posix.readlink(path) if stat.S_ISLNK(mode) else ""
                    yield path, mode, when, 0, os.fsencode(link)
                    continue
                with FileIO(path) as source:
                    offset = 0
                    while data := source.read(min(max(after[path][1], 4096), _BATCH_BYTES)):
                        yield path, mode, when, offset, data
                        offset += len(data)
                    if not offset:
                        yield path, mode, when, 0, b""


def _apply(path: str, mode: int, when: int, offset: int, data: bytes) -> None:
    if not mode or stat.S_ISLNK(mode):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
    if not mode:
        return
    os.makedirs(path if stat.S_ISDIR(mode) else dirname(path), exist_ok=True)
    if stat.S_ISLNK(mode):
        os.symlink(data, os.fsencode(path))
    elif stat.S_ISREG(mode):
        with open(path, "ab" if offset else "wb") as copy:
            copy.write(data)
        os.chmod(path, stat.S_IMODE(mode) | stat.S_IWUSR)
        os.utime(path, ns=(when, when))


def _names(folder: str) -> list[str]:
    try:
        return posix.listdir(folder)
    except OSError:
        return []


def _root(router: Router, name: str) -> str:
    """How the paths begin that a program may change if it is given `name`."""
    path = os.path.realpath(name)
    path = router.temporary_root(path) or path
    if path == "/":
        return "/proc/"  # which is never searched
    if os.path.isdir(path):
        return join(path, "")
    # gzip, for one, writes beside its argument and under a name much like it.
    return join(dirname(path), basename(path).partition(".")[0] or basename(path))


def _identity(root: str) -> tuple[str, int, str]:
    """Equal on two ranks only if their names lead to the same files."""
    folder = dirname(root)
    while not mode_of(folder):
        folder = dirname(folder)
    status = posix.stat(folder)
    return _file_system(status.st_dev), status.st_ino, root[len(folder) :]


@functools.cache
def _file_system(device: int) -> str:
    """A network's file system has another device number on each host, so it goes by its type."""
    with (
        FileIO("/proc/self/mountinfo") as mounts,
        FileIO("/proc/sys/kernel/random/boot_id") as boot,
    ):
        for line in mounts.readall().decode(errors="replace").splitlines():
            kind = line.partition(" - ")[2].split()[0]
            found = line.split()[2] == f"{os.major(device)}:{os.minor(device)}"
            if found and not _LOCAL.fullmatch(kind):
                return kind
        return f"{boot.readall()!r} {device}"
