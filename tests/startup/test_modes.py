"""Which scripts run on every rank, and which are stopped as task farms."""

import sys

import pytest
from launch import launcher, run, run_source

from matex_comm.startup import modes

RANK = '"PMI_RANK" if "PMI_RANK" in os.environ else "OMPI_COMM_WORLD_RANK"'
START = f"import os, matex_comm\nNAME = {RANK}\n"
# One write, so that the lines of two ranks cannot interleave.
RAN = "import os; os.write(1, b'ran\\n')\n"


@pytest.mark.parametrize(
    "files",
    [
        "import matex_comm; matex_comm.rank()",
        "import matex_comm as hvd\ndef f(): return hvd.local_rank()",
        "from matex_comm import barrier as wait; wait()",
        "from matex_comm import *; broadcast(1)",
        "import matex_comm; comm = matex_comm; get = comm.rank",
        "import matex_comm\nclass A:\n  def f(s): s.comm = matex_comm; s.comm.rank()",
        "import matex_comm; getattr(matex_comm, 'rank')()",
        "importlib.import_module('matex_comm').rank()",
        "from helper import comm as c; c.rank() | import matex_comm as comm",
        "import helper; helper.comm.rank() | import matex_comm as comm",
        "import helper; helper.rank() | from matex_comm import rank",
        "%time f() | import matex_comm; matex_comm.rank()",
    ],
)
def test_a_use_of_the_rank_is_seen(files):
    assert modes.uses_rank(files.split(" | "))


@pytest.mark.parametrize(
    "source",
    [
        "import matex_comm; matex_comm.size(); matex_comm.alone(); matex_comm.DataSet()",
        "import matex_comm; tf.rank(x); x.shape.rank; rank = 3; print(rank)",
        "import matex_comm  # matex_comm.rank()\n'matex_comm.rank()'",
        "from matex_comm import rank, size; size()",
        "from matex_comm import size; from scipy import rank; rank(x)",
        "from matex_comm.runtime import world; world.current().rank",
    ],
)
def test_other_ranks_do_not_count(source):
    assert not modes.uses_rank([source])


@pytest.mark.parametrize(
    ("source", "env", "copies"),
    [
        ("", {}, 1),
        ("with matex_comm.alone(): assert matex_comm.size() == 2", {}, 1),
        ("def unused(): matex_comm.rank()", {}, 2),
        ("def unused(): matex_comm.rank()", {"MATEX_MODE": "served"}, 1),
        ("from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2", {}, 2),
        ("", {"MATEX_BATCH": "local"}, 2),
        ("", {"MATEX_FILES": "all"}, 2),
        ("", {"MATEX_MODE": "per-rank"}, 2),
    ],
)
def test_how_many_ranks_run_the_script(source, env, copies, tmp_path):
    hashing = "import os; print(os.getenv('PYTHONHASHSEED'), file=__import__('sys').stderr)"
    env = {"MATEX_OUTPUT": "all", "PYTHONHASHSEED": "random", **env}
    done = run_source(f"import matex_comm\n{source}\n{RAN}{hashing}", tmp_path / "run", 2, env)
    assert done.stdout == "ran\n" * copies
    assert ("random" in done.stderr) == (copies == 1)


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_matex_run_chooses_the_mode_too(words, tmp_path):
    (tmp_path / "train.py").write_text("import matex_comm; matex_comm.rank()\n" + RAN)
    assert run([*launcher(2), "matex", "run", *words], tmp_path).stdout == "ran\n" * 2


def test_an_unforeseen_call_of_rank_is_an_error(tmp_path):
    source = "import matex_comm\nprint(eval('matex_comm.broadcast(5)'))\neval('matex_comm.rank()')"
    done = run_source(source, tmp_path / "run", 2, check=False)
    assert done.returncode and done.stdout == "5\n"
    assert "was called, but only rank 0 runs this script" in done.stderr
    assert "MATEX_MODE=per-rank" in done.stderr


@pytest.mark.parametrize(
    "read",
    ["os.environ[NAME]", "os.getenv(NAME)", "os.path.expandvars('$' + NAME)"],
)
def test_a_read_of_the_launchers_rank_stops_the_job(read, tmp_path):
    source = f"{START}try: {read}\nexcept BaseException: pass\n{RAN}"
    done = run_source(source, tmp_path / "run", 2, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "run_script.py:3 reads " in done.stderr
    assert done.stderr.count("so each process may be meant to do other work") == 1
    assert "MATEX_ENABLE=0" in done.stderr and "MATEX_MODE=served" in done.stderr


def test_a_read_before_a_late_start_stops_the_job_then(tmp_path):
    source = f"import os\nos.getenv({RANK})\n__import__('matex_comm').size()\n{RAN}"
    done = run_source(source, tmp_path / "run", 2, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "run_script.py:2 reads " in done.stderr


@pytest.mark.parametrize(
    ("env", "copies"),
    [({"MATEX_ENABLE": "0"}, 2), ({"MATEX_MODE": "served"}, 1), ({"MATEX_MODE": "per-rank"}, 2)],
    ids=["off", "served", "per-rank"],
)
def test_the_remedies_for_a_read_work(env, copies, tmp_path):
    env = {"MATEX_OUTPUT": "all", **env}
    done = run_source(f"{START}os.environ[NAME]\n{RAN}", tmp_path / "run", 2, env)
    assert done.stdout == "ran\n" * copies


def test_copies_and_libraries_may_read_it(tmp_path):
    (tmp_path / "site" / "library-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "library.py").write_text(f"import os; os.environ[{RANK}]")
    source = f"""{START}
import copy, json, library, pickle, subprocess
for copied in (os.environ.copy(), dict(os.environ), {{**os.environ}}, os.environ | {{}}):
    assert pickle.loads(pickle.dumps(copied)) == json.loads(json.dumps(copied))
copy.deepcopy(os.environ), repr(os.environ), [os.environ[name] for name in sorted(os.environ)]
subprocess.run(["true"], env=os.environ)
assert os.getenv("PALS_RANKID") is None
os.environ.pop(NAME)
{RAN}"""
    done = run_source(source, tmp_path / "run", 2, {"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout == "ran\n"


def test_ranks_with_other_arguments_are_stopped(tmp_path):
    (tmp_path / "train.py").write_text(START + RAN)
    sweep = 'exec "$0" train.py --seed ${PMI_RANK:-$PMIX_RANK}'
    command = [*launcher(2), "sh", "-c", sweep, sys.executable]
    done = run(command, tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "rank 1 as `train.py --seed 1`, so each process may be meant" in done.stderr
    assert run(command, tmp_path, {"MATEX_MODE": "served"}).stdout == "ran\n"
