"""Where a rank is, and the wording of reports on faults and stalls."""

import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from matex_comm import _core
from matex_comm.runtime import log
from matex_comm.runtime.connection import load_mpi
from matex_comm.runtime.world import World

THE_END = "the end of the script"
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), _PACKAGE)
_SERVING = _PACKAGE + "serving" + os.sep
_WORKER_FRAMES = 4


class Wait(NamedTuple):
    seconds: float
    what: str
    worker: int | None = None  # the one that is waited for, if it is not all of them


@dataclass(frozen=True)
class Whereabouts:
    waiting_at: str | None
    waited: float
    since_busy: float  # seconds since it was at long work that the other ranks know of
    stack: str
    line: str
    last_words: str
    status: str  # what it has passed to `sys.exit` or its kin, if that is a failure

    @property
    def is_busy(self) -> bool:
        return self.since_busy == 0

    @classmethod
    def here(cls, world: World, since_busy: float, last_words: str, status: str) -> "Whereabouts":
        waited, what, _, _ = _core.watched()
        stack, line = (_worker_stack(), "") if world.is_worker else _script_stack()
        return cls(what if waited else None, waited, since_busy, stack, line, last_words, status)


def _script_stack() -> tuple[str, str]:
    """The user's own frames with the innermost one, and the last line of the user's own."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.extract_stack(frame) if frame else []
    own = [f for f in frames if not is_library(f.filename)]
    shown = own + [f for f in frames[-1:] if f not in own]
    line = f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return "".join(traceback.format_list(shown)), line


def _worker_stack() -> str:
    """The innermost frames of each thread that serves. Any of the script's lie outside those."""
    stacks = []
    for frame in sys._current_frames().values():
        frames = traceback.extract_stack(frame)
        ours = list(itertools.dropwhile(lambda f: not f.filename.startswith(_SERVING), frames))
        stacks.append("".join(traceback.format_list(ours[-_WORKER_FRAMES:])))
    return "  and\n".join(dict.fromkeys(filter(None, stacks)))


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES) or "-packages" + os.sep in filename


def script_line() -> str:
    """The innermost line of the user's own code in this thread, or else in the main one."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for innermost in filter(None, (sys._getframe(), main)):
        for frame, line in traceback.walk_stack(innermost):
            if not is_library(frame.f_code.co_filename):
                return f"{frame.f_code.co_filename}:{line}"
    return "a library"


def mismatch(world: World, answers: dict[int, Whereabouts]) -> str:
    ended = [rank for rank, answer in answers.items() if answer.waiting_at == THE_END]
    if failed := [rank for rank in ended if answers[rank].status]:
        return early_exit(world, min(failed), answers)
    if ended:
        cause = f"{world.name(min(ended))} has ended while others still have steps to run."
    else:
        cause = "they are at different collectives, or their tensors differ in shape or type."
    words = answers[min(ended)].last_words if ended else ""
    return (
        f"The ranks are out of step: {cause}\n{_places(world, answers, stacks=False)}"
        + (f"  Its last output: {words}\n" if words else "")
        + "Every rank must make the same model calls in the same order. To run a model on one "
        "rank, put the call inside `with matex_comm.alone():`."
    )


def early_exit(world: World, rank: int, answers: dict[int, Whereabouts]) -> str:
    status, words = answers[rank].status, answers[rank].last_words
    return (
        f"{world.name(rank)} exited with {status} while others were still at work.\n"
        + _places(world, answers, stacks=False)
        + (f"  Its last output: {words}\n" if words and words not in status else "")
    )


def fault(world: World, what: str, kind: str, code: int) -> str:
    """For one of the core's faults, on this rank."""
    if kind == "memory":
        return (
            f"{world.name()} could not allocate {code} bytes at {what}. Ask for more memory, raise "
            "ulimit -v, or run fewer ranks on each host."
        )
    if kind == "gpu":
        return (
            f"CUDA or NCCL gave error {code} on {world.name()} at {what}. A GPU or the network "
            "may have failed. Run `matex doctor` under the same launcher, with NCCL_DEBUG=WARN."
        )
    if kind == "gpu memory":
        return (
            f"The GPU of {world.name()} has no room for {code} bytes at {what}. Set "
            "TF_FORCE_GPU_ALLOW_GROWTH=true, so that TensorFlow does not take all of it."
        )
    if kind == "stranded":
        return (
            f"A rank failed in the middle of a compiled step, after {world.name()} had handed "
            "collectives to NCCL, which cannot take them back. Look above for that rank's error."
        )
    if kind == "moved":
        return (
            f"XLA moved a buffer that a collective was using on {world.name()}. Turn jit_compile "
            "off, and report it."
        )
    return (
        f"MPI failed on {world.name()} at {what}: {load_mpi().Get_error_string(code)}\n"
        "Another rank or the network may have failed."
    )


def stall(world: World, answers: dict[int, Whereabouts], wait: Wait) -> str:
    ranks = range(world.size) if wait.worker is None else [0, wait.worker]
    silent = [rank for rank in ranks if rank not in answers]
    running = [rank for rank in ranks if rank in answers and answers[rank].waiting_at is None]
    # A silent worker holds up an order, so that the others do not yet wait in its collectives.
    missing = silent if silent and world.served else silent + running
    missing = missing if wait.worker is None else [wait.worker]
    who = f"{log.name_ranks(missing)} missing" if missing else "all ranks waiting on the network"
    places = _places(world, answers, stacks=True, ranks=ranks)
    return f"Stalled for {wait.seconds:.0f} s at {wait.what}, with {who}.\n{places}"


def _places(
    world: World, answers: dict[int, Whereabouts], stacks: bool, ranks: Sequence[int] = ()
) -> str:
    groups = defaultdict(list)
    for rank in ranks or range(world.size):
        answer = answers.get(rank)
        if answer is None:
            place = "no answer (stopped, or stuck in native code)"
        elif answer.waiting_at is None:
            place = "running\n" + answer.stack if stacks else f"running, {answer.line}"
        else:
            place = ", ".join(filter(None, [f"at {answer.waiting_at}", answer.line]))
        groups[place.rstrip().replace("\n", "\n  ")].append(rank)
    lines = []
    for place, group in groups.items():
        hosts = sorted({world.hosts[rank] for rank in group})
        where = ", ".join(hosts[:3]) + ", ..." * (len(hosts) > 3)
        lines.append(f"  {log.name_ranks(group)} on {where}: {place}\n")
    return "".join(lines)
