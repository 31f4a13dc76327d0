"""Has the kernel keep a command, and all its children, from changing any file outside a folder.

Usage: python -I -S confine.py MECHANISM FOLDER WORKING_DIRECTORY [COMMAND ...]

FOLDER/scratch stays writable. This runs before any start-up hook or thread, so it imports only
the standard library.
"""

import contextlib
import ctypes
import errno
import os
import re
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SCRATCH, LINKS, TEMPORARY = "scratch", "scratch/run/links", "scratch/run/temporary"
_SHARED_MEMORY = Path("/dev/shm")
_SYSTEM = {Path(name) for name in ("/dev", "/proc", "/run", "/sys")}  # devices and sockets

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PR_SET_NO_NEW_PRIVS = 444, 445, 446, 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_ALL_CHANGES = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))  # make, remove, move

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *args: int | str | bytes | Path | None) -> int:
    words = (os.fsencode(each) if isinstance(each, str | Path) else each for each in args)
    result = getattr(_libc, name)(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def overlay(folder: Path, work: Path) -> list[Path]:
    """Make every mount read-only, and then lay a copy-on-write layer over each that takes one.

    Returns those that did. A missing layer costs the script an error, and never the user a file.
    """
    _unshare_mounts()
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = {Path(os.fsdecode(_unescaped(line.split()[4]))) for line in lines}
    # A layer cannot copy another user's folder, so the likeliest ones get layers of their own.
    wanted = {work, folder.parent, Path(os.path.expanduser("~")).resolve(), _SHARED_MEMORY}
    wanted.update(_trees(Path("/"), points))
    lowers = {path: _by_descriptor(path) for path in sorted(wanted) if _is_writable(path)}
    _call("mount", folder / SCRATCH, folder / SCRATCH, None, _MS_BIND, None)
    for point in points:
        if not point.is_relative_to("/proc") and _is_writable(point):
            kept = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _call("mount", None, point, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None)

    disk, memory = (tempfile.mkdtemp(dir=folder / TEMPORARY) for _ in range(2))
    _call("mount", "tmpfs", memory, "tmpfs", 0, None)
    stores, real = [_by_descriptor(disk), _by_descriptor(memory)], _by_descriptor(folder)
    covered = [
        path
        for path, lower in lowers.items()
        if any(_cover(path, lower, store) for store in stores[path == _SHARED_MEMORY :])
    ]
    if _SHARED_MEMORY in lowers and _SHARED_MEMORY not in covered:  # MPI must write there
        _call("mount", "tmpfs", _SHARED_MEMORY, "tmpfs", 0, None)
        folder.mkdir(parents=True, exist_ok=True)
    _call("mount", real, folder, None, _MS_BIND | _MS_REC, None)
    return covered


def _unshare_mounts() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)  # no mount gets out, and none in


def _unescaped(field: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field)


def _trees(top: Path, points: set[Path]) -> Iterator[Path]:
    """The largest folders with no mount inside them, which a layer would hide."""
    if not any(top in point.parents for point in points):
        yield top
        return
    with contextlib.suppress(OSError):
        for entry in os.scandir(top):
            if entry.is_dir(follow_symlinks=False) and Path(entry) not in _SYSTEM:
                yield from _trees(Path(entry), points)


def _is_writable(path: Path) -> bool:
    """Whether its mount is. What we cannot reach, the script cannot either."""
    try:
        return not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return False


def _by_descriptor(path: Path | str) -> str:
    """A name that outlasts a mount over the path, and needs no quoting among a mount's options."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _cover(path: Path, lower: str, store: str) -> bool:
    try:
        upper, work = (f"{store}/{Path(tempfile.mkdtemp(dir=store)).name}" for _ in range(2))
        options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
        _call("mount", "overlay", path, "overlay", 0, options)
    except OSError:
        return False
    return True


def landlock(folder: Path, work: Path) -> list[Path]:
    """Refuse every change outside the scratch folder and the shared memory that MPI needs."""
    if work.is_relative_to(_SHARED_MEMORY) or folder.is_relative_to(_SHARED_MEMORY):
        raise OSError(f"it cannot guard {_SHARED_MEMORY}")
    rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", _ALL_CHANGES), 8, 0)
    allowed = {folder / SCRATCH: _ALL_CHANGES, _SHARED_MEMORY: _ALL_CHANGES}
    allowed |= {Path(name): _WRITE_FILE | _TRUNCATE for name in ("/dev", "/proc")}
    for path, rights in allowed.items():
        beneath = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        _call("syscall", _ADD_RULE, rules, 1, beneath, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)
    return []


MECHANISMS = {"overlay": overlay, "landlock": landlock}  # the best first


def _is_confined(folder: Path) -> bool:
    """A rank is confined with its launcher, unless a daemon has started it."""
    try:
        (folder / "probe").write_bytes(b"")
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES):
            return True
        raise
    return False


def main(mechanism: str, name: str, work: str, *command: str) -> None:
    folder = Path(name)
    try:
        if not _is_confined(folder):
            covered = MECHANISMS[mechanism](folder, Path(work))
            os.chdir(work if Path(work) in covered else folder / LINKS)
            if folder.parent not in covered:
                os.environ["TMPDIR"] = str(folder / TEMPORARY)
        if not _is_confined(folder):
            raise OSError("files can still be written")
    except OSError as error:
        sys.exit(f"{mechanism}: {error}")
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
