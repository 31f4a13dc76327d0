"""Stops a task farm: a program whose processes each do other work, going by their rank.

Served, only rank 0's part would be done. Such a program reads the launcher's rank variable, or a
shell gives each of its processes other arguments.
"""

import glob
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from matex_comm import startup
from matex_comm.runtime import launcher
from matex_comm.startup import sniff

_REMEDIES = (
    "For separate runs, set MATEX_ENABLE=0. For one job, set MATEX_MODE=served to run the script "
    "once, or MATEX_MODE=per-rank to run it on every rank."
)
_Environ: Any = type(os.environ)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_first_read: str | None = None
_guarded_pid: int | None = None


class _Listed(str):
    """A name that came from listing the environment, as a copy of it does."""

    __slots__ = ()


class _Watched(_Environ):
    def __iter__(self) -> Iterator[str]:
        return (_Listed(n) if n in launcher.RANK_VARIABLES else n for n in super().__iter__())

    def __getitem__(self, name: str) -> str:
        value = super().__getitem__(name)
        if name in launcher.RANK_VARIABLES and not isinstance(name, _Listed):
            _on_read(name, sys._getframe(1))
        return value


def watch(stop_at_once: bool = False) -> None:
    """Note the script's reads from now on. Until it proves to be ours, they are no fault."""
    global _guarded_pid
    os.environ.__class__ = _Watched
    if stop_at_once:
        _guarded_pid = os.getpid()


def stop_watching() -> None:
    os.environ.__class__ = _Environ


def guard(started_with: list[list[str]]) -> None:
    """Once the job has begun: compare the ranks' `arguments`, and stop it at any read."""
    from matex_comm.runtime import settings, world

    if not world.current().served or settings.current().mode == "served":
        return stop_watching()
    watch(stop_at_once=True)
    if _first_read:
        _stop(_first_read)
    first, *others = map(shlex.join, started_with)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            _stop(f"Rank 0 was started as `{first}`, and rank {rank} as `{theirs}`")


def arguments(command: Sequence[str]) -> list[str]:
    """What all ranks of one job are started with. Each host may keep the script elsewhere."""
    _, name, rest = sniff.entry(command)
    return [os.path.basename(name), *rest]


def _on_read(name: str, frame: FrameType) -> None:
    global _first_read
    if frame.f_code.co_name in ("__contains__", "pop"):  # these look for it, or take it out
        return
    while frame.f_back and _is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    path = frame.f_code.co_filename
    if not _is_library(path):
        _first_read = _first_read or f"{path}:{frame.f_lineno} reads {name}"
        if _guarded_pid == os.getpid():
            _stop(_first_read)


def _is_standard(path: str) -> bool:
    is_inside = path.startswith(_STANDARD_LIBRARY) and "-packages" + os.sep not in path
    return is_inside or path.startswith("<frozen ")


def _is_library(path: str) -> bool:
    """Whether a file is ours, or lies among installed packages without being the program's own."""
    if path.startswith(os.path.dirname(os.path.dirname(__file__)) + os.sep):
        return True
    roots = (root for root in sys.path if root and path.startswith(root + os.sep))
    is_installed = any(
        r.endswith("-packages") or glob.glob("*.dist-info", root_dir=r) for r in roots
    )
    return is_installed and all(own.path != path for own in sniff.own_sources(sys.orig_argv))


def _stop(cause: str) -> NoReturn:
    """The script could catch an exception, and go on."""
    from matex_comm.runtime import log

    stop_watching()
    startup.engage()  # a notebook's runner has not yet, and the workers wait for it
    log.error(
        f"{cause}, so each process may be meant to do other work. But only rank 0 runs the "
        f"script, and the others' results would be lost. {_REMEDIES}"
    )
    sys.stdout.flush()
    os._exit(2)
