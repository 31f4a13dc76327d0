"""Notices the launcher, and engages once it is clear that the program is a TensorFlow script.

`matex_comm.pth` calls `arm` in every Python process under a launcher, so this module imports next
to nothing and changes nothing until then.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from matex_comm.runtime import launcher

FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
_OFF = ("0", "false", "off", "no")
_HASH_SEED = "PYTHONHASHSEED"
_OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"


class _Lookout:
    """An import finder that finds nothing: it only hears of imports before they happen."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # A library that only asks whether TensorFlow is installed comes by another way.
        if name not in self.actions or sys._getframe(2).f_code.co_name == "find_spec":
            return None
        self.actions.pop(name)()
        from importlib.util import find_spec

        return find_spec(name)  # afresh: the action may have added finders


class _Blindfold:
    """An import finder that hides Open MPI from DeepXDE, which would go on to demand Horovod."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> object:
        if name != "deepxde.config":
            return None
        from importlib.machinery import PathFinder

        if not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_blind(module: object) -> None:
            size = os.environ.pop(_OPEN_MPI_SIZE, None) if self._is_serial() else None
            try:
                execute(module)
            finally:
                if size is not None:
                    os.environ[_OPEN_MPI_SIZE] = size

        loader.exec_module = execute_blind
        return spec

    def _is_serial(self) -> bool:
        """Not where DeepXDE can train in parallel itself, nor where nobody would."""
        from importlib import import_module
        from importlib.util import find_spec

        backend = import_module("deepxde.backend").backend_name  # which may engage this rank
        if backend == "tensorflow.compat.v1" and find_spec("horovod"):
            return False
        return _decided or not _launch()


_lookout = _Lookout({})
_armed = _decided = False


def _enabled() -> bool:
    return os.environ.get("MATEX_ENABLE", "").strip().lower() not in _OFF


def _launch() -> launcher.Launch | None:
    return launcher.claim() if _enabled() else None


def arm() -> None:
    global _armed
    if _lookout in sys.meta_path or not _enabled():
        return
    finders: list[Any] = [_lookout]
    sys.meta_path[:0] = finders + [_Blindfold()] * (_OPEN_MPI_SIZE in os.environ)
    _armed = bool(_launch())
    if _armed:
        # Python looks for `sitecustomize` when all of sys.path is in place, just before the script.
        _lookout.actions["sitecustomize"] = _before_script
    if _armed or launcher.wasted():
        _lookout.actions.update(dict.fromkeys(FRAMEWORKS, _before_framework))


def is_armed() -> bool:
    return _armed


def engage(restart: bool = False) -> None:
    """Become a rank, if a launcher started this process. `restart` is safe before the script."""
    global _decided
    launch = _launch()
    if _decided or not _enabled():
        return
    _decided = True
    if not launch:
        _warn_of_copies()
        return
    if restart:
        _restart_with_one_hash_seed(sys.orig_argv)
    try:
        from matex_comm.startup import session
    except Exception as error:  # Python would swallow it here, and every rank would train alone
        print(f"matex: matex-comm cannot be loaded ({error!r}). Install it again.", file=sys.stderr)
        os._exit(2)

    if not _proves_alone(launch):
        session.begin(
            launch,
            per_rank=os.environ.get("MATEX_BATCH") == "local"
            or os.environ.get("MATEX_FILES") == "all",
        )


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


def _rivals() -> Sequence[str]:
    """The libraries that show that a program joins its processes itself."""
    from matex_comm.startup import sniff

    launch = launcher.detect()
    for_torch = launch is not None and launch.launcher == launcher.TORCHRUN
    return sniff.PARALLEL + ("torch",) * for_torch


def _before_script() -> None:
    from matex_comm.startup import sniff

    verdict = sniff.program(sys.orig_argv, _rivals())
    if verdict == sniff.OURS:
        engage(restart=True)
    elif verdict:
        _lookout.actions.update(dict.fromkeys(FRAMEWORKS, lambda: _stand_aside(verdict)))


def _before_framework() -> None:
    from matex_comm.startup import sniff

    if _decided:
        return
    if reason := sniff.loaded(_rivals()):
        _stand_aside(reason)
    else:
        engage()


def _stand_aside(reason: str) -> None:
    launch = _launch()
    _lookout.actions.clear()
    if not _decided and launch:
        _say(launch, f"standing aside, as this program {reason}.")


def _say(launch: launcher.Launch, text: str) -> None:
    if launch.rank == 0 and os.environ.get("MATEX_LOG") != "error":
        print(f"matex: {text}", file=sys.stderr)


def _restart_with_one_hash_seed(command: Sequence[str]) -> None:
    """The order of a set of strings follows the hash seed, which is fixed as Python starts."""
    if os.environ.get(_HASH_SEED, "random") in ("", "random") and not sys.flags.ignore_environment:
        os.execve(sys.executable, [sys.executable, *command[1:]], {**os.environ, _HASH_SEED: "1"})
