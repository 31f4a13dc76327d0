"""Launchers as sites run them: each launch is one job, one serial run, or loud.

Slurm, PALS and torchrun are played by their variables, and DeepXDE by its check at import.
"""

import os
import pty
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launch import ENVIRONMENT, finish, launcher, run, run_source

from matex_comm.runtime import launcher as launchers
from matex_comm.runtime.launcher import OPEN_MPI, PALS, PMI, PMI_PORT, PMIX, SRUN, Launch, detect

TWO = launcher(2)
PYTHON = [sys.executable, "train.py"]
TRAIN = """
import os, sys
def train():
    import tensorflow
world = sys.modules.get("matex_comm.runtime.world")
os.write(1, b"ranks %d\\n" % (world.current().size if world else 1))
"""
DRIVER = "import subprocess, sys; sys.exit(subprocess.run(sys.argv[1:]).returncode)"
STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4"
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=2"
IS_MPICH = Path(TWO[0]).with_name("mpichversion").exists()
mpich = pytest.mark.skipif(not IS_MPICH, reason="needs MPICH")


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def slurm_task(command):
    """Slurm tells each task its own process number."""
    return ["sh", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "sh", *command]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "driver.py").write_text(DRIVER)
    return tmp_path


def on_a_terminal(command, typed, folder, extra="", redirect="< /dev/null"):
    """Run task 0 of `srun -n 4 --pty COMMAND`, and type a line at it."""
    keyboard, terminal = pty.openpty()
    env = variables(f"{STEP} SLURM_PTY_PORT=1 OMPI_MCA_ess=singleton {extra}")
    try:
        process = subprocess.Popen(
            slurm_task(command),
            cwd=folder,
            env={**os.environ, **ENVIRONMENT, **env, "HISTFILE": str(folder / "history")},
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        os.write(keyboard, f"{shlex.join(typed)} {redirect}; exit\n".encode())
        return finish(process, timeout=60, check=False)
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize(
    ("text", "launch"),
    [
        ("PMI_ID=1 PMI_PORT=host:1", Launch(PMI_PORT, 1, None)),
        ("PMI_ID=1", None),
        ("PALS_RANKID=3 PALS_APID=a", Launch(PALS, 3, None)),
        ("PALS_RANKID=3 PMI_RANK=3 PMI_SIZE=4", Launch(PMI, 3, 4)),
        ("RANK=1 WORLD_SIZE=2", None),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", Launch(OPEN_MPI, 0, 1)),
        (f"{STEP} PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=1", Launch(PMIX, 0, 4)),
        (f"{STEP} PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=4 PMI_FD=999", Launch(PMIX, 0, 4)),
        (f"{STEP} PMI_RANK=0 PMI_SIZE=8 SLURM_TASK_PID=self", Launch(SRUN, 0, 4)),
    ],
)
def test_variables_that_arrive_together(text, launch):
    assert detect(variables(text.replace("self", str(os.getpid())))) == launch


def test_the_hook_wakes_for_every_launcher():
    hook = (Path(__file__).parents[2] / "matex_comm.pth").read_text()
    for kind in launchers._KINDS:
        assert f'"{kind.rank}"' in hook or f'"{kind.proof}"' in hook


@pytest.mark.parametrize(
    ("typed", "extra", "out"),
    [
        (PYTHON, "", "ranks 1\n"),
        (PYTHON, "PMI_RANK=0 PMI_SIZE=4", "ranks 1\n"),
        ([sys.executable, "driver.py", *PYTHON], "PMIX_RANK=0", "ranks 1\n"),
        (
            ["env", "-u", "OMPI_MCA_ess", sys.executable, "driver.py", *TWO, *PYTHON],
            "",
            "ranks 2\n",
        ),
    ],
    ids=["python", "pmi2", "pmix", "driver"],
)
def test_the_shell_of_srun_pty_is_no_rank(typed, extra, out, folder):
    # With no real Slurm to ask, mpirun must start the ranks itself.
    extra += " HYDRA_RMK=user HYDRA_LAUNCHER=fork PRTE_MCA_ras=^slurm PRTE_MCA_plm=^slurm"
    done = on_a_terminal(["bash", "--norc"], typed, folder, extra)
    assert (done.returncode, done.stdout) == (0, out), done.stderr
    assert "trains alone" not in done.stderr


@pytest.mark.parametrize(
    ("command", "typed"),
    [
        (["bash", "-c", f"{shlex.join(PYTHON)}; exit $?"], []),
        (["bash", "--norc"], ["env", "SLURM_STEP_ID=1", *slurm_task(PYTHON)]),
    ],
    ids=["a command", "srun in the shell"],
)
def test_what_every_task_of_srun_pty_runs_is_a_rank(command, typed, folder):
    done = on_a_terminal(command, typed, folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert "rank 0 of 4 to srun" in done.stderr


def test_a_container_hides_the_shell_of_srun_pty(folder):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or run([*container, "true"], folder, check=False).returncode:
        pytest.skip("needs PID namespaces")
    done = on_a_terminal(["bash", "--norc"], [*container, *PYTHON], folder, redirect="")
    assert (done.returncode, done.stdout) == (0, "ranks 1\n"), done.stderr

    step = ["env", "SLURM_STEP_ID=1", *slurm_task([*container, *PYTHON])]
    done = on_a_terminal(["bash", "--norc"], step, folder)
    assert done.returncode == 2 and "rank 0 of 4 to srun" in done.stderr


def test_a_batch_script_submitted_from_a_step_is_no_rank(folder):
    (folder / "slurm_script").write_text(f"{shlex.join(PYTHON)}; exit $?")
    done = run(slurm_task(["sh", folder / "slurm_script"]), folder, variables(STEP))
    assert (done.stdout, done.stderr) == ("ranks 1\n", "")


@mpich  # Open MPI's mpirun refuses to run inside its own job
def test_a_driver_that_is_itself_launched_starts_whole_jobs(folder):
    done = run([*TWO, sys.executable, "driver.py", *TWO, *PYTHON], folder)
    assert done.stdout == "ranks 2\n" * 2


def test_a_python_wrapper_that_holds_the_rank_is_named(folder):
    (folder / "keras.py").touch()
    done = run([*TWO, sys.executable, "driver.py", sys.executable, "-c", "import keras"], folder)
    assert done.stderr.count("Each of the 2 processes trains alone") == 1


@mpich
@pytest.mark.parametrize("ranks", [1, 2])
def test_mpirun_with_a_port(ranks, folder):
    command = [TWO[0], "-pmi-port", "-n", ranks, *PYTHON]
    done = run(command, folder, variables("PMI_RANK=0 PMI_SIZE=1 PMI_FD=999"))
    assert done.stdout == f"ranks {ranks}\n"
    assert ("matex:" in done.stderr) == (ranks > 1)


@mpich
def test_mpirun_whose_daemon_is_a_pmix_task(folder):
    command = [*TWO, "-genv", "PMIX_NAMESPACE", "the.callers.step", *PYTHON]
    done = run(command, folder, variables("PMIX_RANK=0 PMIX_NAMESPACE=the.daemons.step"))
    assert done.stdout == "ranks 2\n"


@mpich
def test_a_pmi2_step_started_from_a_pmix_one(folder):
    """Here mpirun stands in for slurmstepd, whose tasks get the caller's variables too."""
    step = "SLURM_STEP_ID=1 SLURM_PROCID=$PMI_RANK SLURM_STEP_NUM_TASKS=2 SLURM_TASK_PID=$$"
    task = f"{step} PMIX_RANK=0 PMIX_NAMESPACE=the.callers.step exec {shlex.join(PYTHON)}"
    done = run([*TWO, "sh", "-c", task], folder, variables("PMI_RANK=0 PMI_SIZE=1"))
    assert done.stdout == "ranks 2\n"


@pytest.mark.parametrize(("ranks", "stale"), [(2, 1), (1, 4)])
def test_another_launchers_stale_variables_do_not_count(ranks, stale, folder):
    prefix = "OMPI_COMM_WORLD" if IS_MPICH else "PMI"
    env = variables(f"{prefix}_RANK=0 {prefix}_SIZE={stale} {TORCHRUN}")
    assert run([*launcher(ranks), *PYTHON], folder, env).stdout == f"ranks {ranks}\n"


def test_a_wrapper_may_copy_the_rank_under_another_launchers_name(folder):
    copy = "PALS_RANKID=${PMI_RANK:-$PMIX_RANK}"
    done = run([*TWO, "sh", "-c", f"{copy} {shlex.join(PYTHON)}; exit $?"], folder)
    assert done.stdout == "ranks 2\n"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{STEP} PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=1", "PMIx"),
        (f"{STEP} PALS_RANKID=0", "PALS"),
        (TORCHRUN, "torchrun started this process as one of"),
    ],
)
def test_a_launch_that_mpi_cannot_join_is_refused(text, named, folder):
    done = run(slurm_task(PYTHON), folder, variables(text), timeout=60, check=False)
    assert done.returncode and done.stdout == ""
    assert named in done.stderr and "MATEX_ENABLE=0" in done.stderr


def test_a_pytorch_program_under_torchrun_may_use_tensorflow(tmp_path):
    for name in ("torch", "tensorflow"):
        (tmp_path / f"{name}.py").touch()
    done = run_source("import tensorflow, torch", tmp_path / "run", 0, variables(TORCHRUN))
    assert done.stderr == "matex: standing aside, as this program uses torch itself.\n"


@pytest.mark.parametrize(
    ("ranks", "backend", "horovod", "sees"),
    [
        (2, "tensorflow", False, False),
        (1, "tensorflow.compat.v1", False, False),
        (1, "tensorflow.compat.v1", True, True),
    ],
)
def test_deepxde_does_not_see_open_mpi_but_the_script_does(ranks, backend, horovod, sees, tmp_path):
    (tmp_path / "deepxde").mkdir()
    sources = {
        "deepxde/__init__.py": "from . import backend, config",
        "deepxde/backend.py": f"backend_name = {backend!r}",
        "deepxde/config.py": "import os; sees = 'OMPI_COMM_WORLD_SIZE' in os.environ",
        "horovod.py" if horovod else "other.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    source = TRAIN + "import deepxde\nprint(deepxde.config.sees, os.getenv('OMPI_COMM_WORLD_SIZE'))"
    done = run_source(source, tmp_path / "run", ranks, {"OMPI_COMM_WORLD_SIZE": str(ranks)})
    assert done.stdout == f"ranks {ranks}\n{sees} {ranks}\n"


PROFILER = """
#include <stddef.h>
#include <stdlib.h>
typedef size_t W;
int PMPI_Init_thread(W, W, W, W), PMPI_Iallreduce(W, W, W, W, W, W, W);
int calls, fork_safe;
int MPI_Init_thread(W a, W b, W c, W d) {
    fork_safe = getenv("RDMAV_FORK_SAFE") && getenv("FI_EFA_FORK_SAFE") && getenv("CXI_FORK_SAFE");
    return PMPI_Init_thread(a, b, c, d);
}
int MPI_Iallreduce(W a, W b, W c, W d, W e, W f, W g) {
    calls++;
    return PMPI_Iallreduce(a, b, c, d, e, f, g);
}
"""
SUM = """
import ctypes, os, numpy as np, matex_comm
from matex_comm.runtime.arrays import Reduction
def total():
    return set(Reduction([np.ones(1 << 18, np.float32)]).wait()[0].tolist())
def seen(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name).value
"""


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """Runs a script on two hosts, with a profiler in LD_PRELOAD that watches the calls to MPI."""
    library = next(Path(sys.prefix, "lib").glob("libmpi.so*"), None)
    if not library or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and an MPI library in this environment")
    folder = tmp_path_factory.mktemp("profiler")
    (folder / "profiler.c").write_text(PROFILER)
    link = [library, f"-Wl,-rpath,{library.resolve().parent}"]
    run(["cc", "-shared", "-fPIC", "-o", "profiler.so", "profiler.c", *link], folder)
    preload = f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')} {folder / 'profiler.so'}"
    per_rank = {"_MATEX_HOSTS": "a,b", "MATEX_MODE": "per-rank"}

    def run_profiled(source, **env):
        command = [*TWO, "env", preload, sys.executable, "-c", SUM + source]
        return run(command, folder, {**per_rank, **env}, timeout=60).stdout

    return run_profiled


def test_a_preloaded_profiler_sees_the_cores_calls(profiled):
    source = "before = seen('calls'); print(total(), seen('calls') > before)"
    assert profiled(source) == "{2.0} True\n"


@pytest.mark.parametrize("network", ["ucx", "ofi"] if IS_MPICH else ["default"])
def test_mpi_starts_ready_for_a_fork(network, profiled):
    source = """
before = total()
if (child := os.fork()) == 0:
    raise SystemExit(matex_comm.size() + 6)
print(seen("fork_safe"), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), before, total())
"""
    chosen = {"MPIR_CVAR_CH4_NETMOD": network, "MPIR_CVAR_NOLOCAL": "1"}
    assert profiled(source, **chosen) == "1 7 {2.0} {2.0}\n"


def test_a_user_may_decline_fork_safety(tmp_path):
    source = """
        import os
        from matex_comm.runtime import connection, launcher
        connection.start_mpi(launcher.Launch("a test", 0, 1))
        print(os.getenv("RDMAV_FORK_SAFE"))
    """
    assert run_source(source, tmp_path / "run", 0, {"FI_FORK_UNSAFE": "1"}).stdout == "None\n"
