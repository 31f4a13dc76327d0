"""Where a rank is, and the wording of stall and mismatch reports."""

import os
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from matex_comm import _core
from matex_comm.runtime import log
from matex_comm.runtime.world import World

THE_END = "the end of the script"
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)


@dataclass(frozen=True)
class Whereabouts:
    waiting_at: str | None
    waited: float
    since_busy: float  # seconds since it was at long work that the other ranks know of
    stack: str  # the user's own frames, and the innermost one
    line: str
    last_words: str
    status: str  # what it has passed to `sys.exit` or its kin, if that is a failure

    @property
    def is_busy(self) -> bool:
        return self.since_busy == 0

    @classmethod
    def here(cls, since_busy: float, last_words: str, status: str) -> "Whereabouts":
        waited, what, _, _ = _core.watched()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = traceback.extract_stack(frame) if frame else []
        own = [f for f in frames if not is_library(f.filename)]
        shown = own + [f for f in frames[-1:] if f not in own]
        line = f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        stack = "".join(traceback.format_list(shown))
        return cls(what if waited else None, waited, since_busy, stack, line, last_words, status)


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


def stall(world: World, answers: dict[int, Whereabouts], what: str, seconds: float) -> str:
    missing = [r for r in range(world.size) if r not in answers or answers[r].waiting_at is None]
    who = f"{log.name_ranks(missing)} missing" if missing else "all ranks waiting on the network"
    return f"Stalled for {seconds:.0f} s at {what}, with {who}.\n{_places(world, answers, True)}"


def _places(world: World, answers: dict[int, Whereabouts], stacks: bool) -> str:
    groups = defaultdict(list)
    for rank in range(world.size):
        answer = answers.get(rank)
        if answer is None:
            place = "no answer (stopped, or stuck in native code)"
        elif answer.waiting_at is None:
            place = "running\n" + answer.stack if stacks else f"running, {answer.line}"
        else:
            place = ", ".join(filter(None, [f"at {answer.waiting_at}", answer.line]))
        groups[place.rstrip().replace("\n", "\n  ")].append(rank)
    lines = []
    for place, ranks in groups.items():
        hosts = sorted({world.hosts[rank] for rank in ranks})
        where = ", ".join(hosts[:3]) + ", ..." * (len(hosts) > 3)
        lines.append(f"  {log.name_ranks(ranks)} on {where}: {place}\n")
    return "".join(lines)
