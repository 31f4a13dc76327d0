"""A script under `matex verify` or `matex plan` changes none of the user's files."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from launch import ENVIRONMENT, launcher

from matex_comm.cli import sandbox
from matex_comm.cli.sandbox import confine
from matex_comm.runtime.errors import MatexError

# Each is a way in which scripts replace a checkpoint, and what they can then see.
HABITS = {
    "overwrite": ("Path('model').write_text('new')", "Path('model').read_text() == 'new'"),
    "append": ("open('runs/a', 'a').write('!')", "Path('runs/a').read_text() == 'mine!'"),
    "truncate": ("os.truncate('model', 0)", "not Path('model').read_text()"),
    "remove": ("os.remove('runs/a')", "not os.listdir('runs')"),
    "clear a folder": ("shutil.rmtree('runs'); os.mkdir('runs')", "not os.listdir('runs')"),
    "replace": (
        "Path('next').write_text('new'); os.replace('next', 'runs/a')",
        "Path('runs/a').read_text() == 'new'",
    ),
    "map": (
        "f = open('model', 'r+b'); mmap.mmap(f.fileno(), 0)[:] = b'ours'",
        "Path('model').read_text() == 'ours'",
    ),
    "a command": ("os.system('echo new > model')", "Path('model').read_text() == 'new\\n'"),
    "a full path": ("Path(far).write_text('new')", "Path(far).read_text() == 'new'"),
    "a link": ("Path('link').write_text('new')", "Path(far).read_text() == 'new'"),
}
PREFACE = "import mmap, os, shutil, sys; from pathlib import Path; far = sys.argv[1]\n"
# Ranks need no privileges, so the tests give theirs up, if they have any.
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's files, which must be the same after the test."""
    work = tmp_path / "my, odd: work\\ é"
    (work / "runs").mkdir(parents=True)
    for path in (work / "model", work / "runs" / "a", tmp_path / "far"):
        path.write_text("mine")
    (work / "link").symlink_to(tmp_path / "far")
    monkeypatch.chdir(work)
    before = contents(tmp_path)
    yield tmp_path
    assert contents(tmp_path) == before


@pytest.fixture(params=["overlay", "overlay as a user", "landlock"])
def box(request, home, monkeypatch):
    name = request.param.split()[0]
    monkeypatch.setattr(confine, "MECHANISMS", [name])
    try:
        with sandbox.opened(allow_writes=False) as box:
            if request.param != name:
                if os.geteuid():
                    pytest.skip("the tests already run as a user")
                box.run = lambda *args, run=box.run: as_a_user(box, run, *args)
            box.has_layers = name == "overlay"
            yield box
    except MatexError as error:
        pytest.skip(str(error))


def as_a_user(box, run, words, command, *rest):
    own, box._confine = box._confine, []
    try:
        return run([shutil.which(AS_A_USER[0]), *AS_A_USER[1:], *own, *words], own + command, *rest)
    finally:
        box._confine = own


def run(box, source, *arguments, ranks=0):
    command = [sys.executable, "-c", PREFACE + source, *map(str, arguments or [""])]
    return box.run(launcher(ranks), command, ENVIRONMENT | {"MATEX_ENABLE": "0"}, 120)


@pytest.mark.parametrize("habit", HABITS)
def test_a_change_is_the_scripts_own_or_is_refused(box, home, habit):
    change, check = HABITS[habit]
    status, errors = run(box, f"{change}\nassert {check}", home / "far")
    assert bool(status) != box.has_layers, errors


def test_each_run_reads_the_data_and_its_own_new_files(box):
    source = """
import tempfile
assert Path('runs/a').read_text() == 'mine'
for folder in ('logs', tempfile.gettempdir() + '/matex-test-logs'):
    os.mkdir(folder)
    Path(folder, 'new').write_text('ours')
    assert Path(folder, 'new').read_text() == 'ours'
with open(far, 'a') as file:
    print(os.getcwd(), file=file)
"""
    for _ in range(2):
        assert run(box, source, box.scratch / "kept") == (0, "")
    first, second = (box.scratch / "kept").read_text().splitlines()
    assert first == second


def test_ranks_run_inside_it(box):
    source = """
from mpi4py import MPI
assert MPI.COMM_WORLD.allreduce([bytes(1 << 20)])[1]
os.system('echo new > runs/a')
"""
    status, errors = run(box, source, ranks=2)
    assert not status, errors


def test_layers_cover_shared_memory_too(box):
    if not box.has_layers:
        pytest.skip("Landlock leaves it open, for MPI")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert run(box, "Path(far).write_text('new')", file.name) == (0, "")
        assert not Path(file.name).read_text()


def test_a_refused_change_is_explained(box):
    if box.has_layers:
        pytest.skip("nothing here is refused")
    assert "could be given no private copy" in run(box, HABITS["overwrite"][0]).errors


def test_without_a_mechanism_nothing_runs_unless_writes_are_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(confine, "MECHANISMS", [])
    with (
        pytest.raises(MatexError, match="this kernel has no way to prevent that"),
        sandbox.opened(False),
    ):
        pass
    with sandbox.opened(allow_writes=True) as box:
        run(box, "Path('new').write_text('real')")
    assert (tmp_path / "new").read_text() == "real"
