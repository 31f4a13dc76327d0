"""Files are written once: by rank 0, while each other rank writes to a private overlay.

`overlay` is the private view, `routing` sends each call to it or past it, and `handover` drops the
copies again. `workers` orders threads and children, and `mirror` follows what commands do.
"""

import contextlib
import os
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from matex_comm.runtime import patching, world

from . import handover
from .listing import Lister
from .patches import binding, libraries, os_calls, saving, standard_library, tensorflow_io
from .patches.tensorflow_io import PATH_OP
from .routing import Router, Turn
from .workers import KNOWS_RANK

__all__ = [
    "PATH_OP",
    "expect_no_writes",
    "finish",
    "install",
    "router",
    "script_knows_rank",
    "untouched",
]

_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")
_router: Router | None = None


def install(rank: int, scratch: Path, turn: Turn) -> None:
    """Start to route this process's files.

    Every rank makes each change inside `with turn():`. On rank 0 that must wait until the others
    have left theirs, so that none of them sees a change before it has made it too.
    """
    if _router is None:
        _install(Router(rank, os.path.realpath(scratch), turn, os.getcwd()))


def _install(router: Router) -> None:
    global _router
    _router = router
    # Undoing the patches also disarms those that modules have since imported by name.
    patching.replace(router, "active", True)
    lister = Lister(router)
    patches = os_calls.patches(router, lister) + standard_library.patches(router)
    binding.rebind(patches)
    standard_library.mend_early_bindings(patches)
    libraries.install(router)
    saving.install(router)
    patching.when_imported("tensorflow", partial(tensorflow_io.install, router, lister))
    for module in _SPAWNERS:
        patching.when_imported(module, lambda m: patching.wrap(m, "get_preparation_data", _invite))


def _invite(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {**original(*args, **kwargs), "matex_comm": _Invitation()}


class _Invitation:
    """A spawned worker unpickles this first, and so joins its rank as a forked one has."""

    def __reduce__(self) -> tuple[Any, ...]:
        own = router()
        return _join, (own.rank, own.scratch, own.home, own.temporary)


def _join(rank: int, scratch: str, home: str, temporary: set[str]) -> None:
    if _router is None and os.path.isdir(scratch):
        _install(Router(rank, scratch, None, home))
        router().temporary = temporary


def router() -> Router:
    assert _router is not None
    return _router


def expect_no_writes(code: CodeType) -> None:
    """Tell the user if a function that ranks call for different rows changes a file after all."""
    if _router:
        _router.divided.add(code)


def untouched() -> AbstractContextManager[None]:
    """A block in which this thread uses the real file system, and takes no turn."""
    return _router.setting(untouched=True) if _router else contextlib.nullcontext()


def script_knows_rank() -> None:
    """From now on, send the script's own writes to the real file system.

    On the main thread this is a collective: up to their first question about the rank, all ranks
    run the same lines.
    """
    router = _router
    if router is None or router.knows_rank:
        return
    in_step = router.in_step and not router.thread.in_turn
    if in_step:
        # Rank 0 may still have to make, or to empty, the directory that this rank will write in.
        world.current().allgather(None, "the first call of matex_comm.rank()")
    router.gate.shared[KNOWS_RANK] = 1
    router.ledger = handover.Ledger()
    if overlay := router.overlay:
        overlay.sole_writer = False
        if in_step:
            handover.reopen_logs(overlay)
            router.catch_up()
        router.ledger.held_before = handover.holdings(overlay)


def finish() -> None:
    """Publish what Keras and TensorFlow saved under this rank's own names. A collective."""
    router = _router
    if router is None or router.finished:
        return
    router.finished = True
    router.gate.open()
    ranks = world.current()
    own = router.ledger.claim(router.overlay) if router.knows_rank else (set(), ())
    claims = ranks.allgather(own, "the list of saved files")
    with ranks.patience():
        if router.overlay:
            handover.publish(router.overlay, own, claims[: router.rank])
