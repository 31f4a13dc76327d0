"""Notices the launcher, and engages once it is clear that the program is a TensorFlow script.

`matex_comm.pth` calls `arm` in every Python process under a launcher, so this module imports next
to nothing and changes nothing until then.
"""

import _imp
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from matex_comm.runtime import launcher
from matex_comm.startup import deepxde

FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
_OFF = ("0", "false", "off", "no")
_HASH_SEED = "PYTHONHASHSEED"


class _Lookout:
    """An import finder that finds nothing: it only hears of imports before they happen."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[], None]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # A library that only asks whether TensorFlow is installed comes by another way.
        if name not in self.actions or sys._getframe(2).f_code.co_name == "find_spec":
            return None
        _imp.release_lock()  # a worker never returns, and its threads must be able to import
        try:
            self.actions.pop(name)()
        finally:
            _imp.acquire_lock()
        from importlib.util import find_spec

        return find_spec(name)  # afresh: the action may have added finders


_lookout = _Lookout()
_decided = False


def _enabled() -> bool:
    return os.environ.get("MATEX_ENABLE", "").strip().lower() not in _OFF


def _launch() -> launcher.Launch | None:
    return launcher.claim() if _enabled() else None


def arm() -> None:
    if _lookout in sys.meta_path or not _enabled():
        return
    sys.meta_path.insert(0, _lookout)  # type: ignore[arg-type]
    deepxde.hide_open_mpi(unless=lambda: not _decided and bool(_launch()))
    if _launch() and _is_python_starting():
        sys.setprofile(_await_script)
    if _launch() or launcher.wasted():
        _lookout.actions.update(dict.fromkeys(FRAMEWORKS, _before_framework))


def engage(
    command: Sequence[str] | None = None, *, per_rank: bool = False, restart: bool = False
) -> None:
    """Become a rank, if a launcher started this process. A worker never returns.

    `command` is the Python command line whose source chooses the mode, if not the process's own.
    `per_rank` insists on that mode. `restart` is safe before the script's first line.
    """
    global _decided
    launch = _launch()
    if _decided or not _enabled():
        return
    _decided = True
    if not launch:
        _warn_of_copies()
        return
    from matex_comm.startup import farms, modes, notebooks

    command = command or sys.orig_argv
    per_rank = per_rank or modes.is_per_rank(command)
    if per_rank and restart:
        _restart_with_one_hash_seed()
    session = _load_session()
    if _proves_alone(launch):
        farms.stop_watching()
        return
    session.begin(launch, per_rank, notebooks.join() or farms.arguments(command))
    notebooks.end_with_server()


def _load_session() -> Any:
    try:
        from matex_comm.startup import session
    except Exception as error:  # Python might swallow it here, and every rank would train alone
        print(f"matex: matex-comm cannot be loaded ({error!r}). Install it again.", file=sys.stderr)
        os._exit(2)
    return session


def _proves_alone(launch: launcher.Launch) -> bool:
    """Where the launcher gives no size, only MPI can tell that the job has one rank."""
    from matex_comm.runtime import connection

    if launch.size is None and launch.rank == 0:
        with contextlib.suppress(Exception):  # the session meets it again, and reports it
            connection.start_mpi(launch)
            if connection.load_mpi().COMM_WORLD.size == 1:
                os.environ.pop("MPI4PY_RC_FINALIZE", None)  # it is not for children
                return True
    return False


def _warn_of_copies() -> None:
    if launch := launcher.wasted():
        _say(
            launch,
            f"Each of the {launch.size or 'launched'} processes trains alone: {launch.launcher} "
            "started another Python program, and this script is its child. Launch the script "
            "itself, or have that program exec it. For separate runs, set MATEX_ENABLE=0.",
        )


def _is_python_starting() -> bool:
    """Not if the script itself has had the hook read, with `site.addsitedir`."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _await_script(frame: FrameType, event: str, _: object) -> None:
    """Once Python's import of `site` returns, sys.path is complete and no import is under way."""
    if event in ("return", "call") and frame.f_back is None:
        sys.setprofile(None)
        _before_script()


def _before_script() -> None:
    from matex_comm.startup import farms, notebooks, sniff

    launch = _launch()
    if _decided or not launch:
        return
    verdict = sniff.OURS if notebooks.is_heir() else sniff.program(sys.orig_argv, _rivals())
    if verdict == sniff.OURS:
        engage(restart=True)
    elif verdict == sniff.MISSING and launch.rank:
        _serve_if_asked(launch, f"cannot find {sniff.entry(sys.orig_argv)[1]}")
    elif verdict == sniff.MISSING:
        engage()  # the others may be waiting, and Python now says what is missing
    elif verdict == sniff.RUNNER:
        notebooks.lend_rank(launch, _give_up_rank)
    elif verdict:
        _lookout.actions.update(dict.fromkeys(FRAMEWORKS, lambda: _stand_aside(verdict)))
    else:
        farms.watch()
        if launch.rank:
            _serve_if_an_import_fails(launch)


def _give_up_rank() -> None:
    global _decided
    _decided = True


def _serve_if_an_import_fails(launch: launcher.Launch) -> None:
    """The module that this host lacks may be the one that shows rank 0 a TensorFlow script."""
    original = sys.excepthook

    def on_exception(kind: Any, error: BaseException, trace: Any) -> None:
        if isinstance(error, ImportError) and not _decided and _launch():
            _serve_if_asked(launch, f"cannot import what it needs ({error})")
        original(kind, error, trace)

    sys.excepthook = on_exception


def _serve_if_asked(launch: launcher.Launch, lack: str) -> None:
    """This rank cannot tell whether rank 0 will ever start MPI, so it waits only so long."""
    _load_session()
    from matex_comm.startup import waiting

    waiting.start_mpi_or_end(launch, lack)
    engage()


def _rivals() -> Sequence[str]:
    """The libraries that show that a program joins its processes itself."""
    from matex_comm.startup import sniff

    launch = launcher.detect()
    for_torch = launch is not None and launch.launcher == launcher.TORCHRUN
    return sniff.PARALLEL + ("torch",) * for_torch


def _before_framework() -> None:
    from matex_comm.startup import sniff

    if _decided:
        return
    if reason := sniff.loaded(_rivals()):
        return _stand_aside(reason)
    if launch := _launch():
        _say(
            launch,
            "Every process has run the script up to its import of TensorFlow, which we did not "
            "foresee. To run those lines once, launch `matex run`, or import it in the script.",
        )
    engage()


def _stand_aside(reason: str) -> None:
    launch = _launch()
    _lookout.actions.clear()
    if not _decided and launch:
        _say(launch, f"standing aside, as this program {reason}.")


def _say(launch: launcher.Launch, text: str) -> None:
    if launch.rank == 0 and os.environ.get("MATEX_LOG") != "error":
        print(f"matex: {text}", file=sys.stderr)


def _restart_with_one_hash_seed() -> None:
    """The order of a set of strings follows the hash seed, which is fixed as Python starts."""
    if os.environ.get(_HASH_SEED, "random") in ("", "random") and not sys.flags.ignore_environment:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _HASH_SEED: "1"})
