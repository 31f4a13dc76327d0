"""The outside of a job that goes wrong: starts it, finds its ranks, and sees what it leaves."""

import contextlib
import sys
import time
from pathlib import Path

import psutil
from launch import finish, launcher, start


class Job:
    """Runs in `folder`, with a TMPDIR of its own there."""

    def __init__(self, folder, program, *arguments, ranks=2, env=None, prefix=()):
        self.folder, self.scratch = folder, folder / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name(program)
        command = [*launcher(ranks), *prefix, sys.executable, script, *arguments]
        self.process = start(command, folder, {"TMPDIR": str(self.scratch), **(env or {})})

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
                if known.get("PMI_RANK", known.get("OMPI_COMM_WORLD_RANK")) == str(number):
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
