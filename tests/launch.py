"""Runs Python alone or under a real mpirun, always with a time limit."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ENVIRONMENT = {
    "PATH": PATH,
    "PYTHONPATH": str(Path(__file__).parent),
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "MPLBACKEND": "Agg",
    # Open MPI refuses root, and more ranks than cores, unless told otherwise.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launcher(ranks):
    """The words that go before a command; none for a serial run (`ranks=0`)."""
    return [shutil.which("mpirun", path=PATH), "-n", str(ranks)] if ranks else []


def start(command, cwd, env=None):
    return subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **ENVIRONMENT, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def finish(process, timeout=240, check=True):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()
        try:
            out, err = process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out = err = ""
        raise AssertionError(f"no end after {timeout} s\n{out}\n{err}") from None
    assert not check or process.returncode == 0, f"exit {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, cwd, env=None, timeout=240, check=True):
    return finish(start(command, cwd, env), timeout, check)


def run_source(source, cwd, ranks, env=None, timeout=240, check=True):
    """Save `source` beside the folder `cwd`, and run it there."""
    cwd.mkdir(exist_ok=True)
    script = cwd.parent / f"{cwd.name}_script.py"
    script.write_text(textwrap.dedent(source))
    return run([*launcher(ranks), sys.executable, script], cwd, env, timeout, check)
