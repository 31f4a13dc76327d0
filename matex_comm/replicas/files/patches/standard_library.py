"""Patches on the standard library, where those on `os` and `open` are not enough."""

import contextlib
import glob
import inspect
import os
import pathlib
import posix
import shutil
import tempfile
from functools import partial
from typing import Any

from matex_comm.runtime import patching

from ..overlay import mode_of
from ..routing import Router
from .binding import Call, Function, Patched

# Calls that take one turn, since the number of changes within may differ between ranks.
_COMPOSITES = {
    (os, "makedirs"): ((0, "name"),),
    (shutil, "rmtree"): ((0, "path"),),
    (shutil, "copytree"): ((1, "dst"),),
}


def patches(router: Router) -> list[Patched]:
    made = [
        Patched(module, name, partial(_in_one_turn, router, slots))
        for (module, name), slots in _COMPOSITES.items()
    ]
    made += [
        Patched(shutil, "move", partial(_move, router)),
        Patched(tempfile, "mkdtemp", partial(_temporary, router, 2)),
        Patched(tempfile, "_mkstemp_inner", partial(_temporary, router, 0)),
        Patched(tempfile, "_get_default_tempdir", partial(_untouched, router)),
    ]
    if router.overlay:
        os.makedirs(os.path.join(router.scratch, "tmp"), exist_ok=True)
    return made


def mend_early_bindings(made: list[Patched]) -> None:
    """Reach the originals that classes took hold of when they were defined."""
    by_original = {id(patch.original): patch for patch in made}
    # Python 3.10's pathlib, and 3.13's glob.
    for owner in (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)):
        for name in list(vars(owner)) if owner else ():
            if patch := by_original.get(id(getattr(owner, name))):
                patching.replace(owner, name, patch)
    closer = vars(tempfile)["_TemporaryFileCloser"]
    for name in ("close", "cleanup"):
        if hasattr(closer, name) and "unlink" in inspect.signature(vars(closer)[name]).parameters:
            patching.wrap(closer, name, lambda original, self: original(self, unlink=os.unlink))


def _in_one_turn(
    router: Router, slots: Any, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    paths = Call(original, args, kwargs, *slots).paths
    names = [router.absolute(path, kwargs.get("dir_fd")) for path in paths]
    shared = any(map(router.is_shared, names)) and not router.is_direct()
    with router.turn(*names) if shared else contextlib.nullcontext():
        return original(*args, **kwargs)


def _move(router: Router, original: Function, /, src: Any, dst: Any, *args: Any, **kw: Any) -> Any:
    """Where a rename will do, it is a change of its own, which may need no copy."""
    names = [router.absolute(path) for path in (src, dst)]
    if all(map(router.is_shared, names)):
        folders = (os.path.dirname(os.path.normpath(str(names[0]))), str(names[1]))
        if len(set(map(_device, folders))) == 1:
            return original(src, dst, *args, **kw)
    return _in_one_turn(router, ((0, "src"), (1, "dst")), original, src, dst, *args, **kw)


def _device(folder: str) -> int:
    while not mode_of(folder):
        folder = os.path.dirname(folder)
    return posix.lstat(folder).st_dev


def _untouched(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with router.setting(untouched=True):
        return original(*args, **kwargs)


def _temporary(router: Router, index: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the default directory's files real and private: imports and C code must find them."""
    call = Call(original, args, kwargs, (index, "dir"))
    (directory,) = call.paths
    default = directory is None or os.fsdecode(directory) == tempfile.gettempdir()
    if router.thread.untouched or not router.active or not default:
        return original(*args, **kwargs)
    if router.overlay:
        directory = os.path.join(router.scratch, "tmp")
        if any(isinstance(value, bytes) for value in (*args, *kwargs.values())):
            directory = os.fsencode(directory)
        if index >= len(args):
            kwargs["dir"] = directory
    with router.setting(untouched=True), router.watching_space():
        made = call(directory)
    if not router.overlay:
        router.temporary.add(os.path.abspath(os.fsdecode(made[1] if type(made) is tuple else made)))
    return made
