"""What the job spent its time on: a trace of all ranks, and a closing summary."""

import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from matex_comm import _core
from matex_comm.runtime import log
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.world import World

_EVENT_LIMIT = 1_000_000


class _Event(NamedTuple):
    name: str
    track: str
    begin: int  # in nanoseconds
    length: int
    size: int


class Timeline:
    """Collects the core's events, and writes them in the format of Chrome and Perfetto."""

    def __init__(self, world: World, path: str) -> None:
        self._world, self._path = world, Path(path).absolute()
        self._events: list[_Event] = []
        self._threads: dict[int, int] = {}
        if cause := world.broadcast(None if world.rank else _obstacle(self._path), "the start"):
            raise MatexError(
                f"MATEX_TIMELINE={path!r} cannot be written: {cause}. Name a file in a folder "
                "that exists and that you may write to."
            )
        self._origin = time.monotonic_ns()  # just after a collective, so alike on all hosts
        _core.record_events()

    def collect(self) -> None:
        events = _core.take_events()
        if len(self._events) < _EVENT_LIMIT:
            self._events += map(self._place, events)

    def _place(self, event: dict[str, int]) -> _Event:
        """Each thread has a track, and so has each bucket in flight."""
        kind, slot = _core.EVENTS[event["event"]], event["slot"]
        thread = self._threads.setdefault(event["thread"], len(self._threads))
        return _Event(
            kind if slot < 0 else f"{kind} bucket {slot}",
            f"bucket {slot}" if kind == "flight" else f"thread {thread}",
            event["begin"] - self._origin,
            event["end"] - event["begin"],
            event["size"],
        )

    def write(self) -> None:
        self.collect()
        everyone = self._world.allgather(self._events, "the timeline")
        if self._world.rank:
            return
        trace: list[dict[str, Any]] = []
        for rank, events in enumerate(everyone):
            name = {"name": self._world.name(rank)}
            trace.append({"ph": "M", "name": "process_name", "pid": rank, "args": name})
            tracks = {track: n for n, track in enumerate(dict.fromkeys(e.track for e in events))}
            trace += [
                {"ph": "M", "name": "thread_name", "pid": rank, "tid": n, "args": {"name": track}}
                for track, n in tracks.items()
            ]
            trace += [_slice(rank, tracks[event.track], event) for event in events]
        with open(self._path, "w") as file:
            json.dump({"traceEvents": trace}, file)


def _obstacle(path: Path) -> str | None:
    """Why the file cannot be written, found by trial. The disk is left as it was."""
    existed = os.path.exists(path)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
    except OSError as error:
        return error.strerror
    if not existed:
        path.resolve().unlink()
    return None


def _slice(rank: int, track: int, event: _Event) -> dict[str, Any]:
    return {
        "ph": "X",
        "name": event.name,
        "pid": rank,
        "tid": track,
        "ts": event.begin / 1e3,
        "dur": event.length / 1e3,
        "args": {"bytes": event.size},
    }


def summarize(world: World, began: float) -> None:
    mine = _core.statistics()
    everyone = world.allgather((time.monotonic() - began, mine), "the summary")
    waits = [counts["waited_ns"] / 1e9 for _, counts in everyone]
    work = [seconds - wait for (seconds, _), wait in zip(everyone, waits)]
    sent = max(counts["bytes_sent"] for _, counts in everyone)
    log.info(
        f"{mine['rounds']} steps. A rank spent {sum(work) / world.size:.1f} s in compute and "
        f"{sum(waits) / world.size:.1f} s waiting, and sent up to {sent / 1e6:.1f} MB in "
        f"{mine['messages']} messages. The slowest was {world.name(work.index(max(work)))}, with "
        f"{max(work):.1f} s of compute."
    )


def report_pinning() -> None:
    if _core.statistics()["unpinned_bytes"]:
        log.notice(
            "The memlock limit is too low to page-lock the buffers, so they are ordinary memory. "
            "Results are the same; `ulimit -l unlimited` can be a little faster."
        )
