"""`matex run` against python itself, and `matex doctor` on sound and broken set-ups."""

import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from launch import PATH, launcher, run

import matex_comm
from matex_comm.cli import COMMANDS
from matex_comm.runtime import settings

MATEX = [sys.executable, "-m", "matex_comm.cli"]
DOCTOR = [*MATEX, "doctor", "--no-tensorflow"]
SCRIPT = """
import atexit, pickle, sys
class Thing: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Thing)) is Thing))
print(__name__, __file__, __package__, sys.argv, sys.path[0])
{}
"""


def without_the_hook():
    """-S skips every .pth file, so the packages have to come by PYTHONPATH."""
    folders = [os.path.dirname(matex_comm.__path__[0]), *sys.path]

    env = {"PYTHONPATH": os.pathsep.join(folders)}
    if any(Path(sys.prefix, "lib").glob("libmpi.*")):  # -S also forgets the virtual environment
        env["MPI4PY_LIBMPI"] = str(Path(sys.prefix, "lib"))
    return [sys.executable, "-S", *MATEX[1:]], env


def problems(done):
    return [line for line in done.stdout.splitlines() if line.startswith("PROBLEM")]


def test_help_lists_every_command(tmp_path):
    out = run([*MATEX, "--help"], tmp_path).stdout
    assert all(f"\n    {name} " in out for name in COMMANDS)


@pytest.mark.parametrize(
    ("words", "last_line"),
    [
        ("app/__main__.py -m --help -- x", ""),
        ("app/__main__.py", "sys.exit(3)"),
        ("app/__main__.py", "1 / 0"),
        ("app/__main__.py", "not python"),
        ("-m app --epochs 3", ""),
        ("app x", ""),
    ],
)
def test_run_behaves_as_python(words, last_line, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(SCRIPT.format(last_line))
    theirs = run([sys.executable, *words.split()], tmp_path, check=False)
    ours = run([*MATEX, "run", *words.split()], tmp_path, check=False)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr == theirs.stderr


@pytest.mark.parametrize(
    ("words", "message"), [([], "Nothing to run"), (["no.py"], "no such file")]
)
def test_run_says_what_is_missing(words, message, tmp_path):
    done = run([*MATEX, "run", *words], tmp_path, check=False)
    assert done.returncode == 2 and message in done.stderr


def test_run_engages_any_script_without_the_hook(tmp_path):
    (tmp_path / "train.py").write_text("print('once')")
    matex, env = without_the_hook()
    done = run([*launcher(2), *matex, "run", "train.py"], tmp_path, env)
    assert done.stdout == "once\n" and "matex: 2 ranks" in done.stderr


def test_an_exception_under_run_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text("import matex_comm; 1 / (matex_comm.rank() - 1)")
    done = run([*launcher(2), *MATEX, "run", "train.py"], tmp_path, timeout=60, check=False)
    assert done.returncode and done.stderr.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("ranks", [0, 3])
def test_doctor_passes_a_sound_installation(ranks, tmp_path):
    out = run([*launcher(ranks), *DOCTOR], tmp_path).stdout
    topics = [line.split()[1] for line in out.splitlines()]
    for once in ("versions", "hook", "memlock", "/dev/shm", "MPI", "threads", "allreduce"):
        assert topics.count(once) == 1
    assert topics.count("cores") == max(ranks, 1)
    assert all(f"{name}=" in out for name in settings.definitions())


@pytest.mark.slow
def test_doctor_tries_the_collectives_inside_xla(tmp_path):
    out = run([*launcher(2), *MATEX, "doctor"], tmp_path).stdout
    [line] = [line for line in out.splitlines() if line.split()[1] == "XLA"]
    version = re.search(r"TensorFlow +2\.(\d+)", out)[1]
    assert ("is one program" if int(version) >= 19 else "is many programs") in line


def test_doctor_names_the_rank_with_a_bad_setting(tmp_path):
    command = [*launcher(1), *DOCTOR, ":", "-n", "1", "env", "MATEX_LOG=loud", *DOCTOR]
    done = run(command, tmp_path, check=False)
    (problem,) = problems(done)
    assert done.returncode and "rank 1: MATEX_LOG='loud' is not valid" in problem


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"},
        {"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
    ],
    ids=["srun", "PMIx", "Open MPI"],
)
def test_doctor_survives_a_launcher_that_mpi_cannot_talk_to(env, tmp_path):
    done = run([*DOCTOR, "--timeout", "10"], tmp_path, env, check=False)
    (problem,) = problems(done)
    assert done.returncode == 1 and "Use the mpirun that came with" in problem


def test_doctor_names_a_python_wrapper(tmp_path):
    wrapper = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    found = problems(run([*launcher(2), *wrapper, *DOCTOR], tmp_path))
    assert found and all("holds the rank" in problem for problem in found)


@pytest.mark.parametrize("own_python", [True, False], ids=["its own Python", "the one on PATH"])
def test_doctor_catches_the_package_on_pythonpath_alone(own_python, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare" / "bin" / "python"
    env = without_the_hook()[1] | {"PATH": f"{python.parent}{os.pathsep}{PATH}"}
    done = run([python if own_python else sys.executable, *DOCTOR[1:]], tmp_path, env, check=False)
    (problem,) = problems(done)
    assert done.returncode == 1 and f"{python} does not read matex_comm.pth" in problem


def test_doctor_passes_a_module_that_has_the_hooks_folder(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    site = tmp_path / "site"
    shutil.copytree(matex_comm.__path__[0], site / "matex_comm")
    shutil.copy(Path(sysconfig.get_path("purelib"), "matex_comm.pth"), site)
    env = without_the_hook()[1]
    env["PYTHONPATH"] = os.pathsep.join([f"{site}/matex_comm/hook", str(site), env["PYTHONPATH"]])
    assert not problems(run([tmp_path / "bare" / "bin" / "python", *DOCTOR[1:]], tmp_path, env))


def test_doctor_says_when_no_mpi_loads(tmp_path):
    done = run(DOCTOR, tmp_path, {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, check=False)
    (problem,) = problems(done)
    assert done.returncode == 1 and "[mpich]" in problem


@pytest.mark.parametrize(
    ("source", "message"),
    [("raise ImportError('no AVX')", "no AVX"), ("__version__ = '9.0'", "We support TensorFlow")],
)
def test_doctor_says_what_is_wrong_with_tensorflow(source, message, tmp_path):
    (tmp_path / "tensorflow.py").write_text(source)
    done = run([*MATEX, "doctor"], tmp_path, check=False)
    (problem,) = problems(done)
    assert done.returncode == 1 and message in problem
