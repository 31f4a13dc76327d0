"""The messages in docs/troubleshooting.md that no test of another subject brings about."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from launch import launcher, run, run_source
from programs.fault_jobs import IS_MPICH, PER_RANK

TWO = launcher(2)
# With no import statement, the process becomes a rank only here.
BECOME_A_RANK = "__import__('matex_comm').size()\n"
WENT_ON = "print('went on')"


def failure(folder, source, env=None, before=TWO):
    command = [*before, sys.executable, "-c", f"{source}\n{WENT_ON}"]
    result = run(command, folder, env, timeout=60, check=False)
    assert result.returncode != 0 and "went on" not in result.stdout, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("module", "source", "env", "message"),
    [
        ("wrapt", "raise ImportError('broken')", {}, "matex-comm cannot be loaded (ImportError"),
        ("mpi4py", "raise ImportError('broken')", {}, "No MPI library could be loaded (broken)"),
        ("tensorflow", "__version__ = '3'", {}, "lacks something that we rely on"),
    ],
)
def test_a_broken_installation_stops_the_job(module, source, env, message, tmp_path):
    """Python would swallow an error at its start, and every rank would train alone."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / f"{module}.py").write_text(source)
    env = {"PYTHONPATH": str(tmp_path / "site"), **env}
    script = "import tensorflow" if module == "tensorflow" else "def train():\n import tensorflow"
    assert message in failure(tmp_path, script, env)


@pytest.mark.skipif(not IS_MPICH, reason="needs MPICH")
def test_open_mpis_launcher_is_refused_by_mpich(tmp_path):
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert "which cannot work with it" in failure(tmp_path, BECOME_A_RANK, env, before=())


def test_a_doubtful_launcher_is_named_before_mpi_starts(tmp_path):
    env = {"PMIX_RANK": "0"} if IS_MPICH else {"PMI_RANK": "0", "PMI_SIZE": "2"}
    result = run([sys.executable, "-c", BECOME_A_RANK], tmp_path, env, timeout=60, check=False)
    assert "If MPI now fails to start, they do not match" in result.stderr


A_BAD_CHORE = """
import time
from matex_comm.startup import session
session.current()._ending._watchdog.chores.append(lambda: 1 / 0)
time.sleep(30)
"""


@pytest.mark.parametrize(
    ("source", "env", "message"),
    [
        (
            "from mpi4py import MPI\n" + BECOME_A_RANK,
            {"MPI4PY_RC_THREAD_LEVEL": "funneled"},
            "gives thread level 1, and we need MPI_THREAD_MULTIPLE",
        ),
        (
            "import tempfile; tempfile.tempdir = 'absent'\n" + BECOME_A_RANK,
            {},
            "cannot make a scratch directory",
        ),
        (A_BAD_CHORE, {"_MATEX_HOSTS": "a,a"}, "The watchdog of rank 0 on a failed: ZeroDivision"),
    ],
    ids=["threads", "scratch", "watchdog"],
)
def test_a_fault_ends_the_job(source, env, message, tmp_path):
    assert message in failure(tmp_path, source, env)


def test_a_timeline_that_cannot_be_written_stops_the_job_at_its_start(tmp_path):
    said = failure(tmp_path, "import matex_comm", {"MATEX_TIMELINE": str(tmp_path)})
    assert f"MATEX_TIMELINE='{tmp_path}' cannot be written: Is a directory" in said


def test_a_benchmark_that_cannot_fit_in_memory_is_refused(tmp_path):
    command = [*TWO, sys.executable, "-m", "matex_comm.cli", "bench", "--largest", 1 << 24]
    result = run(command, tmp_path, timeout=60, check=False)
    assert result.returncode != 0
    assert re.search(r"--largest 16777216 needs \d+ MiB on each rank", result.stderr)


def test_a_full_disk_under_the_timeline_fails_the_job(tmp_path):
    (tmp_path / "trace.json").symlink_to("/dev/full")
    command = [*TWO, sys.executable, "-c", "import matex_comm"]
    result = run(command, tmp_path, {"MATEX_TIMELINE": "trace.json"}, timeout=60, check=False)
    assert result.returncode != 0
    assert "failed at its end" in result.stderr and "No space left" in result.stderr


BAD_NETWORK = """
#include <stddef.h>
typedef size_t W;
int PMPI_Iallreduce(W, W, W, W, W, W, W), PMPI_Test(W, int*, W);
int error, deaf;
int MPI_Iallreduce(W a, W b, W c, W d, W e, W f, W g) {
    return error ? error : PMPI_Iallreduce(a, b, c, d, e, f, g);
}
int MPI_Test(W request, int* done, W status) {
    return deaf ? (*done = 0) : PMPI_Test(request, done, status);
}
"""
SUM = """
import ctypes, numpy as np
from matex_comm.runtime.arrays import Reduction
ctypes.c_int.in_dll(ctypes.CDLL(None), {!r}).value = 1
Reduction([np.ones(1 << 18, "f")]).wait()
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [("error", "MPI failed on rank"), ("deaf", "with all ranks waiting on the network")],
)
def test_a_bad_network_ends_the_job(fault, message, tmp_path):
    """A library in LD_PRELOAD makes MPI's sums fail, or never finish."""
    library = next(Path(sys.prefix, "lib").glob("libmpi.so*"), None)
    if not library or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and an MPI library in this environment")
    (tmp_path / "bad.c").write_text(BAD_NETWORK)
    link = [library, f"-Wl,-rpath,{library.resolve().parent}"]
    run(["cc", "-shared", "-fPIC", "-o", "bad.so", "bad.c", *link], tmp_path)
    preload = f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')} {tmp_path / 'bad.so'}"
    env = {"_MATEX_HOSTS": "a,b", "MATEX_STALL_WARN": "0", "MATEX_STALL_ABORT": "1"} | PER_RANK
    assert message in failure(tmp_path, SUM.format(fault), env, [*TWO, "env", preload])


def test_notices_without_tensorflow(tmp_path):
    (tmp_path / "a.csv").write_text("0,0.5\n1,1.5\n0,2.5\n1,3.5\n")
    source = 'import matex_comm; matex_comm.DataSet("csv", train_file="../a.csv")'
    env = {"MATEX_COMPRESSION": "fp16"} | PER_RANK
    said = run_source(source, tmp_path / "run", 2, env, 60).stderr
    assert "2 ranks on 1 host" in said
    assert "MATEX_COMPRESSION has no effect here" in said
    assert "DataSet gives each rank a shard" in said


@pytest.mark.parametrize(("size", "is_named"), [("1m", True), ("64m", False)])
def test_a_small_dev_shm_is_named_before_mpi_starts(size, is_named, tmp_path):
    """The job has a /dev/shm of its own, in a namespace that ends with it."""
    own = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} x /dev/shm && "$@"', "sh"]
    if not shutil.which("unshare") or run([*own, "true"], tmp_path, check=False).returncode:
        pytest.skip("needs user and mount namespaces")
    command = [*own, *TWO, sys.executable, "-c", "import matex_comm"]
    said = run(command, tmp_path, timeout=60, check=False).stderr
    assert ("MiB free. If MPI now fails with a bus error" in said) == is_named


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    command = [*TWO, sys.executable, Path(__file__).parent / "programs" / "messages.py"]
    folder = tmp_path_factory.mktemp("said")
    served, per_rank = (json.loads(run(command, folder, env).stdout) for env in ({}, PER_RANK))
    return served | per_rank


WITH_TENSORFLOW = {
    "a_gap_in_the_partitioner": "as we failed to divide its graph (KeyError('a gap')).",
    "a_tf_1_loop": "A Session.run runs whole, as its graph has a TF 1 loop",
    "a_tensorflow_without_the_c_interface": "MatexError: Our ops cannot be registered",
    "a_false_shape": "does not have the shape declared for it",
    "two_steps_at_once": "two steps are reducing gradients at once",
    "unlike_layers": "MatexError: The ranks disagree on layer",
    "unlike_tf_1_variables": "MatexError: The ranks disagree on variable 0",
    "local_gradients_under_xla": "gradients must be averaged, which XLA cannot compile",
}


@pytest.mark.parametrize("case", WITH_TENSORFLOW)
def test_with_tensorflow(said, case):
    assert WITH_TENSORFLOW[case] in said[case]
    assert "AssertionError" not in said[case]
