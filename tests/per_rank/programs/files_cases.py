"""Runs file cases, each in a folder of its own, and reports what this process saw.

    python files_plain.py REPORTS serial|alone|ranks

`alone` makes the process rank 1 of a run whose rank 0 is on a host that shares no file system.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import matex_comm
from matex_comm.replicas import files

CASES = []
REPORTS = Path(sys.argv[1])


def case(function):
    CASES.append(function)
    return function


def attempt(function, *args, **kwargs):
    """A call's result, or its exception as text."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def engage():
    if "alone" in sys.argv:
        files.install(1, Path(tempfile.mkdtemp(dir=REPORTS.parent)), contextlib.nullcontext)
    else:
        matex_comm.size()  # joins the other ranks, even where no start-up hook is installed


def run():
    home, seen = os.getcwd(), {}
    for function in CASES:
        os.chdir(os.path.join(home, function.__name__))
        seen[function.__name__] = function()
    os.chdir(home)
    text = json.dumps(seen, default=repr).replace(home, "")
    with files.untouched():
        (REPORTS / f"{os.getpid()}.json").write_text(text)
