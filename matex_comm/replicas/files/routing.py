"""Decides, for each call that names a path, where it goes and whether it takes a turn."""

import contextlib
import errno
import os
import posix
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from os.path import dirname, join, normpath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from matex_comm.runtime import log, reports
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.turns import Turns

from . import handover, tensorflow_names
from .overlay import FOLLOWS_LINKS, PARTIAL, REPLACES_ENTRY, Overlay, Use, mode_of, remove_tree
from .workers import EPOCH, KNOWS_RANK, Gate

Function = Callable[..., Any]
Turn = Callable[[], AbstractContextManager[None]]
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_GO_BETWEENS = (sys.stdlib_module_names - {"__main__"}) | {"matex_comm", "h5py", "numpy"}
_NEARLY_FULL = 1 << 20
_SPELLED_OUT = (Use.MOVE_FROM, Use.METADATA)  # rank 0 says when it has made such a change
# Tidying's share of the time, the seconds of it that do not count, and its least period.
_TIDY_SHARE, _TIDY_FREE, _TIDY_SECONDS = 0.02, 0.005, 0.1


class Target(NamedTuple):
    path: Any
    use: Use
    dir_fd: int | None = None
    follow: bool = True


class _Thread(threading.local):
    untouched = False
    in_turn = False
    saving = False
    # On rank 0: the file that a save replaces, and whether its stand-in has been opened.
    replacing: str | None = None
    begun = False


class Router:
    """The state of one process. Rank 0 has no overlay."""

    def __init__(self, rank: int, scratch: str, turn: Turn | None, home: str) -> None:
        """A worker process has no `turn`. `home` is where its rank has started."""
        self.rank, self.scratch, self.home = rank, scratch, home
        self.exempt = (*_SYSTEM, scratch + "/")
        self.overlay = Overlay(scratch, self.exempt) if rank else None
        self.gate = Gate(scratch, home)
        self.thread = _Thread()
        self.active = False
        self.finished = False
        # Descriptors that were opened in the overlay on the script's behalf.
        self.descriptors: set[int] = set()
        # Rank 0's temporary files. Those of other ranks are under `scratch`.
        self.temporary: set[str] = set()
        self.ledger = handover.Ledger()
        self.divided: set[CodeType] = set()  # functions that a rank may call for only some rows
        self._turn = turn or contextlib.nullcontext
        self.turns = turn if isinstance(turn, Turns) else None
        self._main = threading.main_thread().ident if turn else None
        self._tidy_after = (0.0, 0.0)  # between steps, and after a save
        os.register_at_fork(after_in_child=lambda: setattr(self, "_main", None))
        if self.turns:
            self.gate.connect(self.turns)

    @property
    def knows_rank(self) -> bool:
        return bool(self.gate.shared[KNOWS_RANK])

    @property
    def in_step(self) -> bool:
        """Whether the other ranks can be expected to run this line too."""
        return threading.get_ident() == self._main and self.active and not self.finished

    @contextlib.contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        """Set fields of `thread` for a block."""
        before = {name: getattr(self.thread, name) for name in values}
        vars(self.thread).update(values)
        try:
            yield
        finally:
            vars(self.thread).update(before)

    # Names

    def absolute(self, path: Any, dir_fd: int | None = None) -> str | None:
        """The script's name for a local path, from the root; None for anything else."""
        if type(path) is not str:
            if not isinstance(path, str | bytes | os.PathLike):
                return None
            path = os.fsdecode(path)
        if not path or "://" in path or self.thread.untouched or not self.active:
            return None
        if path[0] == "/":
            return path
        try:
            folder = self.cwd() if dir_fd is None else self.path_of(dir_fd)
            return f"{folder}/{path}" if folder != "/" else "/" + path
        except OSError:
            return None

    def cwd(self) -> str:
        return self.overlay.public(posix.getcwd()) if self.overlay else posix.getcwd()

    def path_of(self, descriptor: int) -> str:
        place = posix.readlink(f"/proc/self/fd/{descriptor}")
        ours = self.overlay and descriptor in self.descriptors
        return self.overlay.public(place) if self.overlay and ours else place

    def is_private_copy(self, place: Any, name: str | None) -> bool:
        """Whether a place in the overlay stands for `name`.

        It does not if `name` itself leads into the scratch directory. A walk that removes that
        directory would otherwise come out at the real root.
        """
        overlay = self.overlay
        if not overlay or not name or not os.fsdecode(place).startswith(overlay.upper + "/"):
            return False
        return not overlay.passes(overlay.resolve(name))

    def is_shared(self, name: str | None) -> bool:
        """Whether ranks could meet at this path. All ranks give the same answer."""
        if name is None:
            return False
        name = normpath(name)
        if (name + "/").startswith(self.exempt):
            return False
        return not (self.temporary and self.temporary_root(name))

    def temporary_root(self, name: str) -> str | None:
        """The file or directory from `tempfile` that a normal path is in."""
        if name.startswith(own := self.scratch + "/tmp/"):
            return own + name[len(own) :].partition("/")[0]
        while name not in self.temporary and name.strip("/"):
            name = dirname(name)
        return name if name in self.temporary else None

    # Reading

    def locate(self, path: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        """What to read in place of `path`: the same object, if that will do."""
        overlay = self.overlay
        if overlay is None or overlay.empty or (name := self.absolute(path, dir_fd)) is None:
            return path
        try:
            place = overlay.find(overlay.resolve(name, follow))
        except OSError as error:
            error.filename = os.fspath(path)
            raise
        if place == name or place == normpath(name):
            relative = os.fspath(path)[:1] not in ("/", b"/")
            if not relative or (dir_fd is None and not posix.getcwd().startswith(overlay.upper)):
                return path
        return _like(path, place)

    def locate_by(self, path: Any, marker: str) -> Any:
        """Like `locate`, for a prefix or a directory that goes where `path + marker` is."""
        if self.overlay is None or self.absolute(path) is None:
            return path
        member = os.fsdecode(path) + marker
        place = self.locate(member)
        if place is member or not place.endswith(marker):
            return path
        return _like(path, place.removesuffix(marker))

    def locate_tree(self, path: Any) -> Any:
        """Like `locate`, for native code that reads what is below a directory."""
        overlay = self.overlay
        if overlay is None or overlay.empty or (name := self.absolute(path)) is None:
            return path
        place = overlay.view(overlay.resolve(name))
        return self.locate(path) if place == overlay.resolve(name) else _like(path, place)

    def read(self, action: Function, path: Any, place: Any) -> Any:
        """Call `action(place)`, with errors that speak of `path`."""
        try:
            return action(place)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and self.overlay and place is not path:
                # The main thread may just have dropped this copy for the real file.
                name = self.overlay.public(os.fsdecode(place))
                if name != os.fsdecode(place) and self.overlay.find(normpath(name)) == name:
                    return self.read(action, path, _like(path, name))
            if place is not path:
                _rename(error, place, path)
            raise

    # Changing

    @contextlib.contextmanager
    def turn(self, *names: str | None) -> Iterator[None]:
        """Keep rank 0 from a change until the others have made it. Inner turns count as none."""
        with self._order(names), self.setting(in_turn=True), self.watching_space():
            yield

    def _order(self, names: Any, destroys: bool = True) -> AbstractContextManager[Any]:
        if self.thread.in_turn:
            return contextlib.nullcontext()
        if not self.in_step:
            return self._by_path(list(filter(None, names)))
        if self.turns and self.thread.saving and destroys:
            self.turns.await_end_of_block()
            return contextlib.nullcontext()
        if self.turns and self.overlay and self.turns.is_level and not self.thread.saving:
            self._tidy()
        return self._turn()

    @contextlib.contextmanager
    def _by_path(self, names: list[str]) -> Iterator[None]:
        if self.divided and any(f.f_code in self.divided for f, _ in traceback.walk_stack(None)):
            self.divided = set()
            log.error(
                f"{reports.script_line()}: an input function changes {names[0]}. Each rank may "
                "call it for only some rows, and only rank 0's files are kept. Write them before "
                "training."
            )
        for name in () if self.overlay else names:
            self.gate.wait(name)
        try:
            yield
        finally:
            for name in names if self.overlay else ():
                self.gate.note(name)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """All ranks write side by side, but rank 0 removes and renames only after the others.

        No rank goes on before rank 0 is done, so that no later crash can cost the save.
        """
        turns = self.turns
        if not (turns and self.in_step) or self.thread.saving or self.thread.in_turn:
            with self.setting(saving=True), self.watching_space():
                yield
            return
        with self.turn():
            pass
        try:
            with self.setting(saving=True), self.watching_space():
                yield
        finally:
            turns.end_block()
        if self.overlay and not self.knows_rank and turns.await_rank_0():
            self._tidy(due=True)

    def _tidy(self, due: bool = False) -> None:
        """Drop the copies that are safe to drop. Rank 0 has made all of this rank's changes."""
        if self.overlay and not self.knows_rank and time.monotonic() > self._tidy_after[due]:
            begin = time.thread_time()
            self.gate.refresh()
            handover.catch_up(self.overlay, self.gate.has)
            cost = max(time.thread_time() - begin - _TIDY_FREE, 0)
            after = time.monotonic() + cost / _TIDY_SHARE
            self._tidy_after = (after + _TIDY_SECONDS, after)

    def catch_up(self, shared: tuple[str, ...] = ()) -> dict[str, handover.Signature]:
        """All ranks are at this call, and what rank 0 has written now takes the place of copies."""
        self.gate.shared[EPOCH] += 1
        if self.overlay is None or self.overlay.empty:
            return {}
        self.overlay.sole_writer = False
        in_use = handover.catch_up(self.overlay, shared=shared)
        with contextlib.suppress(OSError):
            os.chdir(self.cwd())  # into the real twin of a directory that the script made
        return in_use

    def is_direct(self) -> bool:
        """Whether a change comes from a script that knows its rank, and so is meant as it is."""
        if not self.knows_rank or self.thread.saving:
            return False
        frame: FrameType | None = sys._getframe(1)
        while frame:
            module = str(frame.f_globals.get("__name__"))
            package = module.partition(".")[0]
            if package not in _GO_BETWEENS and not module.startswith(tensorflow_names.PLAIN_IO):
                return package not in tensorflow_names.PACKAGES
            frame = frame.f_back
        return True

    def create(self, path: Any, flags: int, mode: int) -> int | None:
        """A short cut through `change` for a new file; None if this is not one."""
        thread, overlay = self.thread, self.overlay
        if thread.in_turn or thread.saving or self.knows_rank or not self.in_step:
            return None
        name = self.absolute(path)
        if name is None or not self.is_shared(name):
            return None
        if overlay is None:
            with self._turn():
                return posix.open(path, flags, mode)
        place = overlay.place_for_new(name)
        if place is None or (self.turns and self.turns.is_level):
            return None
        try:
            descriptor = posix.open(place, flags | os.O_EXCL, mode)
        except OSError:
            return None
        with self._turn():
            self.descriptors.add(descriptor)
        return descriptor

    def change(self, action: Function, *targets: Target) -> Any:
        """Call `action` with the place of each target."""
        names = [self.absolute(target.path, target.dir_fd) for target in targets]
        if not any(map(self.is_shared, names)):
            return action(*(self.locate(t.path, False, t.dir_fd) for t in targets))
        if self.is_direct():
            return self._make(action, targets, names, direct=True)
        turns, thread, use = self.turns, self.thread, targets[0].use
        plain = self.in_step and not (thread.in_turn or thread.saving or self.knows_rank)
        if turns and plain and use in _SPELLED_OUT and all(map(self.is_shared, names)):
            return self._change_or_leave(turns, action, targets, names)
        destroys = any(target.use in REPLACES_ENTRY for target in targets)
        with self._order(names, destroys), self.setting(in_turn=True), self.watching_space():
            if use is not Use.PREFIX:
                return self._make(action, targets, names)
            places = self._make(lambda *places: places, targets, names)
        try:  # a long write, which rank 0 need not wait for
            with self.watching_space():
                return action(*places)
        except Exception as error:
            _blame(error, targets, list(places))
            raise
        finally:
            if self.overlay:
                self.overlay.changed()

    def _change_or_leave(
        self, turns: Turns, action: Function, targets: tuple[Target, ...], names: list[Any]
    ) -> Any:
        """Leave a change that needs a large copy to rank 0, if this rank shares its disk."""
        overlay, first, last = self.overlay, targets[0], targets[-1]
        if overlay is None:
            try:
                with self.turn():
                    return self._make(action, targets, names)
            finally:
                turns.announce(names[-1])
        source = overlay.resolve(names[0], first.follow and first.use is Use.METADATA)
        before, moves = handover.signature(source), first.use is Use.MOVE_FROM
        if not (before and (moves or stat.S_ISREG(before[0])) and overlay.is_heavy(source)):
            with self.turn():
                return self._make(action, targets, names)
        with self.turn():
            pass
        if not turns.await_rank_0() or handover.signature(source) == before:
            with self.setting(in_turn=True), self.watching_space():
                return self._make(action, targets, names)
        target = overlay.resolve(names[-1], False)
        if moves:
            overlay.adopt_move(source, target)
        self.gate.refresh()
        handover.catch_up(overlay, self.gate.has)
        if last is not first and handover.signature(target)[2:3] != before[2:3]:
            # The ranks have chosen different names, as with a time stamp.
            remove_tree(overlay.upper + target)
            posix.symlink(turns.note, overlay.prepare(target, Use.CREATE, []))
            overlay.changed()
        return None

    def _make(
        self, action: Function, targets: tuple[Target, ...], names: list[Any], direct: bool = False
    ) -> Any:
        places = [target.path for target in targets]
        resolved: dict[int, str] = {}
        undo: list[str] = []
        try:
            for index, (target, name) in enumerate(zip(targets, names)):
                if name is not None:
                    follow = target.follow and target.use in FOLLOWS_LINKS
                    path = resolved[index] = self._resolve(name, follow)
                    place = self._place(path, target.use, direct, undo)
                    if place != path or self.overlay:
                        places[index] = _like(target.path, place)
            result = action(*places)
        except Exception as error:
            for placeholder in undo:
                with contextlib.suppress(OSError):
                    posix.unlink(placeholder)
            _blame(error, targets, places)
            raise
        finally:
            if self.overlay:
                self.overlay.changed()
        if self.overlay and not direct:
            for index, path in resolved.items():
                if targets[index].use in REPLACES_ENTRY:
                    self.overlay.hide(path)
                elif targets[index].use is Use.OVERWRITE and not mode_of(path):
                    self.overlay.expect_more(names[index])
        return result

    def _resolve(self, name: str, follow: bool) -> str:
        if self.overlay:
            return self.overlay.resolve(name, follow)
        if not self.knows_rank and not self.thread.replacing:
            return name  # nothing will compare it
        head, tail = os.path.split(name.rstrip("/") or "/")
        return os.path.realpath(name) if follow else join(os.path.realpath(head), tail)

    def _place(self, path: str, use: Use, direct: bool, undo: list[str]) -> str:
        if self.overlay and not direct:
            return self.overlay.prepare(path, use, undo)
        if self.overlay:
            handover.release(self.overlay, path, use in REPLACES_ENTRY)
        if self.knows_rank:
            self.ledger.record(path, use)
        if path == self.thread.replacing and (use is Use.OVERWRITE or self.thread.begun):
            self.thread.begun = True
            return _stand_in(path)
        return path

    @contextlib.contextmanager
    def replacing(self, path: Any) -> Iterator[None]:
        """On rank 0, give a file that the block writes its name only once it is whole."""
        name = None if self.overlay or self.thread.replacing else self.absolute(path)
        real = os.path.realpath(name) if name else ""
        mode = mode_of(real)
        plain = stat.S_ISREG(mode) and all(posix.access(p, os.W_OK) for p in (real, dirname(real)))
        if not name or (mode and not plain):
            yield
            return
        with self.setting(replacing=real, begun=False):
            try:
                yield
                if self.thread.begun:
                    if self.turns and self.in_step and not self.thread.in_turn:
                        self.turns.await_end_of_block()
                    if mode:
                        posix.chmod(_stand_in(real), stat.S_IMODE(mode))
                    posix.rename(_stand_in(real), real)
            finally:
                if self.thread.begun and mode_of(_stand_in(real)):
                    posix.unlink(_stand_in(real))

    # A full disk

    @contextlib.contextmanager
    def watching_space(self) -> Iterator[None]:
        try:
            yield
        except MatexError:
            raise
        except Exception as error:
            # HDF5, NumPy and TensorFlow report a full disk in words of their own.
            code = getattr(error, "errno", None)
            full = code in (errno.ENOSPC, errno.EDQUOT)
            if self.overlay and (full or (code is None and self._nearly_full())):
                raise self.no_space() from error
            raise

    def _nearly_full(self) -> bool:
        try:
            disk = posix.statvfs(self.scratch)
        except OSError:
            return False
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _NEARLY_FULL

    def no_space(self) -> MatexError:
        return MatexError(
            f"no space is left in {self.scratch}, where rank {self.rank} keeps a private copy of "
            "each file that the script writes. Set TMPDIR to a directory on a larger disk."
        )


def _stand_in(path: str) -> str:
    # One name for every run, so that the next save clears what a killed one left.
    head, tail = os.path.split(path)
    return join(head, f".{tail[-200:]}{PARTIAL}")


def _like(path: Any, place: str) -> str | bytes:
    """`place`, with the type and the final slash of `path`."""
    given = os.fspath(path)
    if given[-1:] in ("/", b"/") and not place.endswith("/"):
        place += "/"
    return os.fsencode(place) if isinstance(given, bytes) else place


def _blame(error: Exception, targets: tuple[Target, ...], places: list[Any]) -> None:
    for target, place in zip(targets, places):
        if place is not target.path:
            _rename(error, place, target.path)
    # The overlay itself refused, before every place was known.
    if isinstance(error, OSError) and error.filename and places[-1] is targets[-1].path:
        paths = [t.path if isinstance(t.path, int) else os.fspath(t.path) for t in targets]
        if error.filename not in paths or len(paths) == 2:
            error.filename = paths[0]
            if len(paths) == 2:
                error.filename2 = paths[1]


def _rename(error: Exception, place: str | bytes, path: Any) -> None:
    """Put the script's own path into an exception."""
    old, new = os.fsdecode(place), os.fsdecode(path)

    def mended(value: Any) -> Any:
        return value.replace(old, new) if isinstance(value, str) else value

    error.args = tuple(map(mended, error.args))
    vars(error).update({name: mended(value) for name, value in vars(error).items()})
    if isinstance(error, OSError):
        if error.strerror:
            error.strerror = mended(error.strerror)
        for field in ("filename", "filename2"):
            if getattr(error, field) in (old, place):
                setattr(error, field, os.fspath(path))
