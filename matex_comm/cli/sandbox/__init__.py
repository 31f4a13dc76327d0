"""Runs a script for `matex verify` and `matex plan`, where it can change none of the user's files.

Both cut training short, and the script would go on to save that model over the real one.
"""

import argparse
import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matex_comm.cli.sandbox import confine
from matex_comm.runtime.errors import MatexError

# All runs order their sets alike, and none opens a window, which would wait to be closed.
_VARIABLES = {"PYTHONHASHSEED": "1", "MPLBACKEND": "Agg"}
_GRACE_SECONDS = 10
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_REFUSALS = [os.strerror(n) for n in (errno.EROFS, errno.EACCES, errno.EOVERFLOW, errno.EXDEV)]


class Outcome(NamedTuple):
    status: int
    errors: str  # all of its standard error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=3600, help="seconds for each run (default: 3600)")
    add("--allow-writes", action="store_true", help="let the script change your real files")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


def find_program(name: str) -> str | None:
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    found = shutil.which(name, path=search)
    return found and os.path.abspath(found)


@contextlib.contextmanager
def opened(allow_writes: bool) -> Iterator["Sandbox"]:
    # A run has a session of its own, which a signal to us would leave running.
    usual = {each: signal.signal(each, lambda n, _: sys.exit(128 + n)) for each in _ENDINGS}
    try:
        with tempfile.TemporaryDirectory(prefix="matex-") as name:
            yield Sandbox(Path(name).resolve(), allow_writes)
    finally:
        for each, handler in usual.items():
            signal.signal(each, handler)


class Sandbox:
    """Each run begins from the user's files as they are. Only `scratch` keeps what it is given."""

    def __init__(self, folder: Path, allow_writes: bool) -> None:
        self.scratch, self._folder = folder / confine.SCRATCH, folder
        self.scratch.mkdir()
        self._confine = [] if allow_writes else self._find_mechanism()

    def _find_mechanism(self) -> list[str]:
        causes = []
        for name in confine.MECHANISMS:
            words = [sys.executable, "-I", "-S", confine.__file__, name]
            words += [str(self._folder), os.getcwd()]
            with self._fresh_folders():
                trial = subprocess.run(words, capture_output=True, text=True, errors="replace")
            if not trial.returncode:
                return words
            causes.append(trial.stderr.strip())
        raise MatexError(
            "The script was not run, as it could save a half-trained model over your files, and "
            f"this kernel has no way to prevent that ({'; '.join(causes)}). Use a machine with "
            "user namespaces or Linux 6.2's Landlock, or pass --allow-writes in a copy of your "
            "files that you can lose."
        )

    @contextlib.contextmanager
    def _fresh_folders(self) -> Iterator[None]:
        """All runs get the same names, as a script may compute with its paths."""
        links, temporary = self._folder / confine.LINKS, self._folder / confine.TEMPORARY
        links.mkdir(parents=True)
        temporary.mkdir()
        for entry in Path.cwd().iterdir():
            (links / entry.name).symlink_to(entry)
        try:
            yield
        finally:  # this removes a layer's folders whatever their permissions are
            with tempfile.TemporaryDirectory(dir=self._folder) as trash:
                links.parent.rename(Path(trash, "run"))

    def run(
        self,
        launcher: Sequence[str],
        command: Sequence[str],
        variables: Mapping[str, str],
        timeout: float,
        cores: Sequence[int] = (),
    ) -> Outcome:
        """The launcher is confined too, since ranks share memory only within one confinement."""
        # Not a pipe, which a child that outlives the script would hold open.
        with self._fresh_folders(), tempfile.TemporaryFile("w+", errors="replace") as errors:
            process = subprocess.Popen(
                [*self._confine, *launcher, *self._confine, *command],
                env={**os.environ, **_VARIABLES, **variables},
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
                preexec_fn=(lambda: os.sched_setaffinity(0, cores)) if cores else None,
            )
            status = _wait(process, timeout)
            errors.seek(0)
            said = errors.read()
        if status and self._confine and any(each in said for each in _REFUSALS):
            said += (
                "\nThe script may have tried to change a file that could be given no private copy. "
                "Have it write to new names in its working directory."
            )
        return Outcome(status, said)


def _wait(process: "subprocess.Popen[bytes]", timeout: float) -> int:
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise MatexError(f"No end to the script after {timeout:g} s. Raise --timeout.") from None
    finally:
        process.terminate()  # a launcher then ends its ranks
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # the children of a script cut short
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
