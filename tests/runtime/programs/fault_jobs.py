"""The outside of a job that goes wrong: starts it, finds its ranks, and sees what it leaves."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
from launch import ENVIRONMENT, finish, launcher, start

PROGRAMS = Path(__file__).parent
IS_MPICH = Path(launcher(1)[0]).with_name("mpichversion").exists()
PER_RANK = {"MATEX_MODE": "per-rank"}
TWO_HOSTS = {"_MATEX_HOSTS": "a,b"}
# Workers find the functions of an order by their modules' names.
ON_THE_PATH = {"PYTHONPATH": f"{PROGRAMS}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}


class Job:
    """Runs in `folder`, with a TMPDIR of its own there.

    The words of `before` precede the launcher's, and those of `prefix` follow them.
    """

    def __init__(self, folder, program, *arguments, ranks=2, env=None, before=(), prefix=()):
        self.folder, self.scratch = folder, folder / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        script = [sys.executable, PROGRAMS / program, *arguments]
        own = {"TMPDIR": str(self.scratch), "PYTHONUNBUFFERED": "", **ON_THE_PATH}
        self.process = start(
            [*before, *launcher(ranks), *prefix, *script], folder, own | (env or {})
        )

    def wait_for(self, name, timeout=180):
        deadline = time.monotonic() + timeout
        while not (self.folder / name).exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"no file {name}: {finish(self.process, 1, check=False)}")
            time.sleep(0.01)

    def rank(self, number):
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                known = process.environ()
                rank = known.get("PMI_RANK", known.get("OMPI_COMM_WORLD_RANK"))
                if rank == str(number) and process.name().startswith("python"):
                    return process
        raise psutil.NoSuchProcess(self.process.pid, msg=f"no rank {number}")

    def end(self, timeout=60):
        """The outcome, once it is clear that no process and no scratch directory is left."""
        result = finish(self.process, timeout, check=False)
        deadline = time.monotonic() + 15
        while (left := self._leftovers()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, f"left behind: {left}\n{result.stderr}"
        return result

    def _leftovers(self):
        left = list(self.scratch.glob("matex-*"))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                sentinel = f"{self.scratch}/matex-" in " ".join(process.cmdline())
                if sentinel or process.environ().get("TMPDIR") == str(self.scratch):
                    left.append(process)
        return left


def reports(result):
    """Our messages, each up to the next, without the line that opens every run."""
    found = ("\n" + result.stderr).split("\nmatex: ")[1:]
    return [text for text in found if " each, through " not in text.partition("\n")[0]]


def only_report(result):
    """The one message of a job that failed."""
    assert result.returncode != 0, result.stderr
    assert len(reports(result)) == 1, result.stderr
    return reports(result)[0]


def succeeded(result, output):
    """Our messages in a job that printed this, and ended well."""
    assert (result.returncode, result.stdout.strip()) == (0, output), result.stderr
    return reports(result)
