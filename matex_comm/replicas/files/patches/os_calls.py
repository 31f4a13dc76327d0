"""Patches on `open` and on the functions of `os` that take a path."""

import errno
import io
import os
import posix
from functools import partial
from typing import Any

from matex_comm.runtime import patching

from ..listing import Entries, Lister
from ..overlay import Use
from ..routing import Router, Target
from .binding import Call, Function, Patched

# Each function, and whether it follows a link unless told otherwise.
_READS = {
    "stat": True,
    "lstat": False,
    "access": True,
    "readlink": False,
    "chdir": True,
    "statvfs": True,
    "getxattr": True,
    "listxattr": True,
}
# Each function's paths: position, keyword, use, and the keyword of the directory descriptor.
_MOVE = ((0, "src", Use.MOVE_FROM, "src_dir_fd"), (1, "dst", Use.MOVE_TO, "dst_dir_fd"))
_CHANGES = {
    "rename": _MOVE,
    "replace": _MOVE,
    "link": ((0, "src", Use.METADATA, "src_dir_fd"), (1, "dst", Use.CREATE, "dst_dir_fd")),
    "symlink": ((1, "dst", Use.CREATE, "dir_fd"),),
    **{
        name: ((0, "path", use, "dir_fd"),)
        for use, names in {
            Use.CREATE: ("mkdir",),
            Use.RMDIR: ("rmdir",),
            Use.DELETE: ("remove", "unlink"),
            Use.UPDATE: ("truncate",),
            Use.METADATA: ("chmod", "chown", "utime", "setxattr", "removexattr"),
        }.items()
        for name in names
    },
}
_CAPABILITIES = (
    "supports_dir_fd",
    "supports_fd",
    "supports_follow_symlinks",
    "supports_effective_ids",
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NEW = os.O_CREAT | os.O_TRUNC
_UNNAMED = getattr(os, "O_TMPFILE", -1)


def patches(router: Router, lister: Lister) -> list[Patched]:
    """The patches for this rank. Rank 0 reads the real file system, and needs none for that."""
    wrappers = {name: partial(_change, router, slots) for name, slots in _CHANGES.items()}
    wrappers["open"] = partial(_open_descriptor, router)
    if router.overlay:
        wrappers |= {name: partial(_read, router, follow) for name, follow in _READS.items()}
        wrappers["listdir"] = partial(_listdir, lister)
        wrappers["scandir"] = partial(_scandir, lister)
        wrappers["getcwd"] = partial(_getcwd, router, str)
        wrappers["getcwdb"] = partial(_getcwd, router, os.fsencode)
    made = [Patched(os, name, wrapper) for name, wrapper in wrappers.items() if hasattr(os, name)]
    for capability in _CAPABILITIES:
        able = getattr(os, capability)
        patching.replace(os, capability, able | {p for p in made if p.original in able})
    return [*made, Patched(io, "open", partial(_open, router))]


def _read(router: Router, follow: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("path")
    place = router.locate(path, kwargs.get("follow_symlinks", follow), kwargs.get("dir_fd"))
    if place is path:
        return original(*args, **kwargs)
    return router.read(Call(original, args, kwargs, (0, "path")), path, place)


def _change(router: Router, slots: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(original, args, kwargs, *(slot[:2] for slot in slots))
    follow = kwargs.get("follow_symlinks", True)
    targets = [
        Target(path, use, kwargs.get(dir_fd), follow)
        for path, (_, _, use, dir_fd) in zip(call.paths, slots)
    ]
    return router.change(call, *targets)


def _open_descriptor(
    router: Router,
    original: Function,
    /,
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> int:
    if flags & _NEW == _NEW and dir_fd is None:
        made = router.create(path, flags, mode)
        if made is not None:
            return made

    def action(place: Any) -> int:
        descriptor: int = original(place, flags, mode, dir_fd=dir_fd)
        if place is not path and router.is_private_copy(place, router.absolute(path, dir_fd)):
            router.descriptors.add(descriptor)
        else:
            router.descriptors.discard(descriptor)
        return descriptor

    follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    if not flags & _WRITE_FLAGS or flags & _UNNAMED == _UNNAMED:
        return router.read(action, path, router.locate(path, follow, dir_fd))
    use = Use.OVERWRITE if flags & (os.O_TRUNC | os.O_EXCL) else Use.UPDATE
    return router.change(action, Target(path, use, dir_fd, follow))


def _open(
    router: Router, original: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    """Redirect through an opener, so that the file keeps the script's name for it."""
    reads = mode in ("r", "rb", "rt")
    if len(args) == 6 or kwargs.get("opener") or (reads and router.locate(file) is file):
        return original(file, mode, *args, **kwargs)
    kwargs["opener"] = partial(_open_descriptor, router, posix.open, mode=0o666)
    stream = original(file, mode, *args, **kwargs)
    if router.overlay and not reads and not isinstance(file, int):
        raw = getattr(getattr(stream, "buffer", stream), "raw", None)
        if raw and raw.fileno() in router.descriptors:
            raw.write = partial(_write_to_scratch, router, raw.fileno())
    return stream


def _write_to_scratch(router: Router, descriptor: int, data: bytes) -> int:
    try:
        return posix.write(descriptor, data)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise router.no_space() from error
        raise


def _merged(lister: Lister, path: Any) -> list[Any] | None:
    names = lister.names("." if path is None else path)
    in_bytes = names and isinstance(path, bytes | os.PathLike) and type(os.fspath(path)) is bytes
    return [os.fsencode(name) for name in names] if names and in_bytes else names


def _listdir(lister: Lister, original: Function, /, path: Any = None) -> Any:
    names = _merged(lister, path)
    return original(path) if names is None else names


def _scandir(lister: Lister, original: Function, /, path: Any = None) -> Any:
    names = _merged(lister, path)
    return original(path) if names is None else Entries("." if path is None else path, names)


def _getcwd(router: Router, convert: Function, original: Function, /) -> Any:
    return original() if router.thread.untouched else convert(router.cwd())
