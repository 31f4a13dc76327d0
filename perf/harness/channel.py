"""The worker's end of the driver's socket: one JSON command a line, and one reply to each.

Every rank that runs the script has a connection of its own, and sleeps on it between commands. In a
served job that is rank 0 alone.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
_COUNTS = ("divided_arithmetic", "arithmetic")
_counted: dict[str, float] = {}


def rank() -> int:
    return int(os.environ["PERF_RANK"])


def serve(*handlers: Callable[..., Message]) -> None:
    """Call the handler that each command names, until the driver hangs up."""
    by_name = {handler.__name__: handler for handler in handlers}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["PERF_SOCKET"])

        def reply(message: Message) -> None:
            connection.sendall(json.dumps(message).encode() + b"\n")

        reply({"served": _is_served()})
        for line in connection.makefile():
            command = json.loads(line)
            reply(by_name[command.pop("do")](**command))


def _is_served() -> bool:
    """The contender may be a release that has no such mode."""
    world = sys.modules.get("matex_comm.runtime.world")
    return bool(world and getattr(world.current(), "served", False))


def sleep_until(moment: float) -> None:
    """Start together with the other ranks: the monotonic clock is the same across one host."""
    time.sleep(max(0.0, moment - time.monotonic()))


def matex_engaged() -> bool:
    return "matex_comm.tensorflow" in sys.modules


def arithmetic() -> tuple[float, float]:
    """The multiply-adds that matex-comm has divided, and all, since this was last asked."""
    counts = sys.modules["matex_comm._core"].statistics() if matex_engaged() else {}
    part, whole = (counts.get(name, 0) - _counted.get(name, 0) for name in _COUNTS)
    _counted.update(counts)
    return part, whole


def divided() -> float | None:
    """As a share of all."""
    part, whole = arithmetic()
    return part / whole if whole else None


def bytes_sent() -> int:
    """By matex-comm's core, so far."""
    return sys.modules["matex_comm._core"].statistics()["bytes_sent"] if matex_engaged() else 0
