"""What acts on the world outside the process acts once, and every rank gets its outcome."""

import os
from functools import partial

from matex_comm.replicas import files
from matex_comm.runtime import patching
from matex_comm.runtime.streams import Streams
from matex_comm.runtime.turns import Turns

from . import commands, libraries, network
from .once import Once


def install(turns: Turns, streams: Streams) -> None:
    once = Once(files.router(), turns)
    commands.install(once, streams)
    for module, patch in (network.PATCHES | libraries.PATCHES).items():
        patching.when_imported(module, partial(patch, once))


def share_input(streams: Streams) -> None:
    """Launchers connect their standard input to rank 0 alone."""
    try:
        os.fstat(0)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    streams.share(0)
