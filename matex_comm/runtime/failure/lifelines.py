"""Idle TCP connections between hosts, which the kernel closes when a rank dies.

MPI does not tell of a death, and not every launcher ends the job after one. Nor is silence a sign:
the script may be stopped in a debugger. So the first rank of each host is linked to that of the
next. A job on one host has no links, and a link that a firewall forbids is done without.
"""

import contextlib
import os
import secrets
import socket
from typing import Any

from matex_comm.runtime.connection import Connection

_SECONDS = 2.0
_LOOPBACK = "127.0.0.1"


class Lifelines:
    def __init__(self, connection: Connection) -> None:
        """All ranks call this together."""
        self._links: dict[int, socket.socket] = {}  # by the rank at the other end
        everyone = connection.control
        firsts = everyone.Split(min(connection.host.rank, 1), everyone.rank)
        if connection.host.rank == 0 and firsts.size > 1:
            self._links = _link(firsts, everyone.rank)
        firsts.Free()
        os.register_at_fork(after_in_child=self._close)

    def first_death(self) -> int | None:
        """A rank at the other end that has died, if any has."""
        for rank, link in list(self._links.items()):
            try:
                if not link.recv(1):
                    return rank
                self._links.pop(rank).close()  # it has said that it is leaving
            except BlockingIOError:
                pass
            except OSError:
                return rank
        return None

    def leave(self) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(b".", socket.MSG_NOSIGNAL)
        self._close()

    def _close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()


def _link(firsts: Any, rank: int) -> dict[int, socket.socket]:
    """Each rank listens for the next one, only until that has had its chance to call."""
    place, host, password = firsts.rank, socket.gethostname(), secrets.token_bytes(16)
    ranks, hosts = zip(*firsts.allgather((rank, host)))
    links, listener = {}, None
    with contextlib.suppress(OSError):
        if place + 1 < firsts.size:
            listener = socket.create_server((_LOOPBACK if hosts[place + 1] == host else "", 0))
    offers = firsts.allgather(listener and (listener.getsockname()[1], password))
    with contextlib.suppress(OSError):
        if place and (offer := offers[place - 1]):
            address = _LOOPBACK if hosts[place - 1] == host else hosts[place - 1]
            links[ranks[place - 1]] = socket.create_connection((address, offer[0]), _SECONDS)
            links[ranks[place - 1]].sendall(offer[1])
    called = firsts.allgather(bool(links))
    if listener:
        with listener, contextlib.suppress(OSError):
            listener.settimeout(_SECONDS)
            if called[place + 1]:
                caller = listener.accept()[0]
                caller.settimeout(_SECONDS)
                if caller.recv(len(password)) == password:
                    links[ranks[place + 1]] = caller
    linked = dict(zip(ranks, firsts.allgather(set(links))))
    for link in links.values():
        link.setblocking(False)
    return {other: link for other, link in links.items() if rank in linked[other]}
