"""Which programs become ranks, when, and which are left alone. Stand-ins replace the frameworks."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from launch import PATH, launcher, run, run_source

from matex_comm.runtime.launcher import OPEN_MPI, PMI, PMIX, SRUN, Launch, detect

TWO = launcher(2)
IS_MPICH = Path(TWO[0]).with_name("mpichversion").exists()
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


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "package"],
        ["-u", "-W", "ignore", "outer.py"],
        ["-c", UNUSED_IMPORT + REPORT],
        ["-m", "cProfile", "-o", "profile", "outer.py"],
    ],
    ids=["module", "helper", "code", "profiler"],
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


@pytest.mark.skipif(not IS_MPICH, reason="Open MPI 5.0 may never end the input of any script")
def test_a_script_on_standard_input(tmp_path):
    write(tmp_path, train=REPORT)
    assert_one_job(
        run(["sh", "-c", '"$@" < train.py', "sh", *TWO, sys.executable], tmp_path, None, 60)
    )


@pytest.mark.parametrize(
    ("library", "ranks_before"),
    [
        ("from . import layers", 1),
        ("def load():\n    from . import layers", 2),
        ("'''Use it so:\nimport tensorflow\n'''", 2),
    ],
    ids=["always", "sometimes", "in a docstring"],
)
def test_a_library_that_imports_tensorflow(library, ranks_before, tmp_path):
    write(
        tmp_path,
        site__in__library__in____init__=library,
        site__in__library__in__layers="import tensorflow",
        train=REPORT + "def train():\n    import library\n",
    )
    done = run([*TWO, sys.executable, "train.py"], tmp_path, {"PYTHONPATH": str(tmp_path / "site")})
    assert len(done.stdout.split()) == ranks_before


def test_an_unforeseen_import_of_tensorflow_engages_then(tmp_path):
    """With the real TensorFlow. Asking whether it is installed does nothing."""
    source = (
        "import importlib.util; importlib.util.find_spec('tensorflow')\n"
        + REPORT
        + "tf = __import__('tensorflow')\n"
        + "assert tf.function(lambda x: x @ x)(tf.ones((600, 600)))[-1, -1] == 600\n"
        + REPORT
    )
    done = run_source(source, tmp_path / "run", 2)
    assert sorted(done.stdout.split()) == ["0", "0", "1"]
    assert done.stderr.count("Every process has run the script up to its import") == 1
    assert done.stderr.count(BANNER) == 1


def in_folders(tmp_path, *words):
    """Rank 0 starts in the folder `full`, and rank 1 in `bare`."""
    for name in ("full", "bare"):
        (tmp_path / name).mkdir(exist_ok=True)
    enter = 'if [ "${PMI_RANK:-$PMIX_RANK}" = 0 ]; then cd full; else cd bare; fi; exec "$@"'
    return [*TWO, "sh", "-c", enter, "sh", *words]


@pytest.mark.parametrize(
    "words",
    [
        [sys.executable, "train.py"],
        [sys.executable, "-m", "train"],
        [sys.executable, "outer.py"],
        ["matex", "run", "train.py"],
    ],
    ids=["script", "module", "helper", "matex run"],
)
def test_a_worker_needs_no_files(words, tmp_path):
    write(tmp_path / "full", train=UNUSED_IMPORT + REPORT, outer="import train")
    write(tmp_path / "bare", outer="import train")
    assert_one_job(run(in_folders(tmp_path, *words), tmp_path, timeout=100))


def test_a_rank_without_the_script_does_not_wait_for_ever(tmp_path):
    write(tmp_path / "full", other="print('not a TensorFlow script')")
    command = in_folders(tmp_path, sys.executable, "other.py")
    done = run(command, tmp_path, {"MATEX_STALL_WARN": "1"}, timeout=60, check=False)
    assert done.returncode
    if IS_MPICH:  # Open MPI ends such a job itself
        assert "cannot find other.py, and rank 0 has not taken it as a worker" in done.stderr


@pytest.mark.parametrize("words", [[sys.executable], ["matex", "run"]], ids=["python", "matex run"])
def test_a_script_that_no_rank_has_is_named_once(words, tmp_path):
    done = run([*TWO, *words, "typo.py"], tmp_path, timeout=50, check=False)
    assert (done.returncode, done.stderr.count("typo.py")) == (2, 1)


@pytest.mark.parametrize(
    ("source", "env", "reason"),
    [
        ("from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2", {}, None),
        ("import tensorflow\nfrom mpi4py import MPI", {}, "uses mpi4py itself"),
        ("import tensorflow\nimport horovod", {}, "uses horovod itself"),
        ("__import__('horovod'); __import__('tensorflow')", {}, "uses horovod itself"),
        ("import torch; __import__('tensorflow')", {}, "uses torch itself"),
        ("import keras", {"KERAS_BACKEND": "jax"}, "runs Keras on jax"),
        ("import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras", {}, "runs Keras on jax"),
    ],
)
def test_other_parallel_programs_are_untouched(source, env, reason, tmp_path):
    write(
        tmp_path,
        site__in__tensorflow="",
        site__in__torch="",
        site__in__horovod="",
        site__in__keras="",
    )
    env = {"PYTHONPATH": str(tmp_path / "site"), **env}
    done = run_source(f"{source}\n{REPORT}", tmp_path / "run", 2, env)
    assert done.stdout == "0\n0\n"
    assert done.stderr == (f"matex: standing aside, as this program {reason}.\n" if reason else "")


def test_naming_a_strategy_changes_nothing(tmp_path):
    source = UNUSED_IMPORT + "    tensorflow.distribute.MirroredStrategy()\n" + REPORT
    assert_one_job(run_source(source, tmp_path / "run", 2))


@pytest.mark.parametrize("mode", ["served", "per-rank"])
def test_a_late_horovod_stops_the_job(mode, tmp_path):
    write(tmp_path, site__in__horovod="")
    source = UNUSED_IMPORT + "__import__('horovod')\n" + REPORT
    env = {"PYTHONPATH": str(tmp_path / "site"), "MATEX_MODE": mode}
    done = run_source(source, tmp_path / "run", 2, env, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "run_script.py:3 imports Horovod, which cannot share the ranks" in done.stderr


def test_a_library_that_uses_mpi4py_gets_what_it_gets_alone(tmp_path):
    library = """
        from mpi4py import MPI
        print(MPI.COMM_WORLD.size, MPI.COMM_WORLD.allreduce(5))
        MPI.Finalize()
    """
    write(tmp_path, site__in__library=library)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    done = run_source(UNUSED_IMPORT + "import library", tmp_path / "run", 2, env, timeout=60)
    assert done.stdout == "1 5\n"
    assert done.stderr.count("A library uses mpi4py, and sees one rank") == 1


def test_keras_on_a_backend_that_turns_up_late_runs_once(tmp_path):
    write(tmp_path, site__in__keras="class backend:\n    def backend(): return 'jax'")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    done = run_source("import keras\n" + REPORT, tmp_path / "run", 2, env, timeout=60)
    assert_one_job(done)
    assert "standing aside, as this program runs Keras on jax" in done.stderr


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
