"""Which programs become ranks, when, and which are left alone. Stand-ins replace the frameworks."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from launch import PATH, launcher, run, run_source

from matex_comm.runtime.launcher import OPEN_MPI, PMI, PMIX, SRUN, Launch, detect

TWO = launcher(2)
BANNER = "matex: 2 ranks on 1 host"
# One write, so that the lines of two ranks cannot interleave.
REPORT = "import os, sys; os.write(1, b'%d\\n' % ('matex_comm._core' in sys.modules))\n"
UNUSED_IMPORT = "def train():\n    import tensorflow\n"


def write(folder, **sources):
    for name, source in sources.items():
        path = folder / (name.replace("__in__", "/") + ".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))


def assert_one_job(done):
    assert done.stdout == "1\n"
    assert done.stderr.count(BANNER) == 1


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        ("", None),
        ("PMI_RANK=1 PMI_SIZE=4", Launch(PMI, 1, 4)),
        ("PMIX_RANK=1", Launch(PMIX, 1, None)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1", Launch(OPEN_MPI, 1, 2)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", Launch(SRUN, 2, 3)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0 PMI_RANK=5 PMI_SIZE=8", Launch(PMI, 5, 8)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
        ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4", None),
    ],
)
def test_the_innermost_launcher_is_detected(variables, launch):
    assert detect(dict(pair.split("=") for pair in variables.split())) == launch


@pytest.mark.parametrize(
    "env", [{}, {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}], ids=["", "sbatch"]
)
def test_nothing_is_imported_without_a_launcher(env, tmp_path):
    source = UNUSED_IMPORT + "import sys; print([m for m in sys.modules if 'matex_comm.' in m])"
    done = run_source(source, tmp_path / "run", 0, env)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("ranks", "env"), [(1, {}), (2, {"MATEX_ENABLE": "0"})])
def test_one_rank_or_the_switch_leaves_a_script_alone(ranks, env, tmp_path):
    done = run_source(UNUSED_IMPORT + REPORT, tmp_path / "run", ranks, env)
    assert (done.stdout, done.stderr) == ("0\n" * ranks, "")


def test_output_and_seeds_are_shared_before_the_import(tmp_path):
    source = """
        import random, numpy as np
        print("before the import")
        drawn = repr([random.random(), np.random.rand(), np.random.default_rng().random()])
        drawn += repr(list(set("abcdefghijklmnop")))
        from matex_comm.runtime import world
        everyone = world.current().allgather(drawn, "the test")
        print(len(everyone), len(set(everyone)))
    """
    assert run_source(source, tmp_path / "run", 3).stdout == "before the import\n3 1\n"


@pytest.mark.parametrize(
    "words",
    [["-m", "package"], ["-u", "-W", "ignore", "outer.py"], ["-c", UNUSED_IMPORT + REPORT]],
    ids=["module", "helper", "code"],
)
def test_python_command_lines(words, tmp_path):
    write(
        tmp_path,
        package__in____init__="",
        package__in____main__="from . import model\n" + REPORT,
        package__in__model=UNUSED_IMPORT,
        outer="import package.model\n" + REPORT,
    )
    assert_one_job(run([*TWO, sys.executable, *words], tmp_path))


def test_a_console_script(tmp_path):
    write(tmp_path, site__in__tool=UNUSED_IMPORT + REPORT)
    command = tmp_path / "bin" / "tool"
    command.parent.mkdir()
    command.write_text(f"#!{sys.executable}\nimport sys\nfrom tool import train\n")
    command.chmod(0o755)
    assert_one_job(run([*TWO, command], tmp_path, {"PYTHONPATH": str(tmp_path / "site")}))


def test_a_shell_wrapper_may_run_another_python_first(tmp_path):
    write(tmp_path, train=UNUSED_IMPORT + REPORT)
    wrapper = f"{sys.executable} -c pass && {sys.executable} train.py; exit $?"
    assert_one_job(run([*TWO, "sh", "-c", wrapper], tmp_path))


def test_a_child_of_a_rank_is_serial(tmp_path):
    write(
        tmp_path,
        child="import keras\n" + REPORT,
        keras="",
        train=UNUSED_IMPORT
        + "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])",
    )
    done = run([*TWO, sys.executable, "train.py"], tmp_path)
    assert done.stdout == "0\n" and "alone" not in done.stderr


@pytest.mark.slow
def test_a_library_that_imports_tensorflow_engages_then(tmp_path):
    """The one test here with the real TensorFlow. Asking whether it is installed does nothing."""
    write(
        tmp_path,
        site__in__library="import tensorflow",
        train="import importlib.util; importlib.util.find_spec('tensorflow')\n"
        + REPORT
        + "import library\n"
        + REPORT,
    )
    done = run([*TWO, sys.executable, "train.py"], tmp_path, {"PYTHONPATH": str(tmp_path / "site")})
    assert sorted(done.stdout.split()) == ["0", "0", "1"]
    assert done.stderr.count(BANNER) == 1


@pytest.mark.parametrize(
    ("source", "env", "reason"),
    [
        ("from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2", {}, None),
        ("import tensorflow\nfrom mpi4py import MPI", {}, "uses mpi4py itself"),
        ("import tensorflow\nimport horovod", {}, "uses horovod itself"),
        ("__import__('horovod'); __import__('tensorflow')", {}, "uses horovod itself"),
        ("import tensorflow as tf\ntf.MultiWorkerMirroredStrategy()", {}, "uses tf.distribute"),
        ("import keras", {"KERAS_BACKEND": "jax"}, "runs Keras on jax"),
        ("import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras", {}, "runs Keras on jax"),
    ],
)
def test_other_parallel_programs_are_untouched(source, env, reason, tmp_path):
    write(
        tmp_path,
        site__in__tensorflow="MultiWorkerMirroredStrategy = object",
        site__in__horovod="",
        site__in__keras="",
    )
    env = {"PYTHONPATH": str(tmp_path / "site"), **env}
    done = run_source(f"{source}\n{REPORT}", tmp_path / "run", 2, env)
    assert done.stdout == "0\n0\n"
    assert done.stderr == (f"matex: standing aside, as this program {reason}.\n" if reason else "")


def test_a_late_horovod_gets_every_rank_back(tmp_path):
    write(tmp_path, site__in__horovod="")
    source = UNUSED_IMPORT + "__import__('horovod')\n" + REPORT
    done = run_source(source, tmp_path / "run", 2, {"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout == "1\n1\n"
    assert "standing aside, as this program uses horovod itself" in done.stderr


def test_a_launcher_that_mpi_does_not_see_is_refused(tmp_path):
    env = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    env |= {"OMPI_MCA_ess": "singleton"}
    done = run_source(UNUSED_IMPORT + REPORT, tmp_path / "run", 0, env, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Each process would train alone" in done.stderr and "--mpi=pmi2" in done.stderr


def test_the_mpirun_of_another_mpi_is_refused(tmp_path):
    other = shutil.which("mpirun.openmpi", path="/usr/bin")
    if not other or not Path(shutil.which("mpirun", path=PATH)).with_name("mpichversion").exists():
        pytest.skip("needs MPICH in this environment, and the system's Open MPI")
    write(tmp_path, train=UNUSED_IMPORT + REPORT)
    done = run([other, "-n", "2", sys.executable, "train.py"], tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("Open MPI's mpirun started this process, but Python loaded MPICH") == 1
