"""A served script does what it does alone, once."""

import sys
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAM = Path(__file__).parent / "programs" / "habits.py"
HABITS = [
    "appends_to_a_file",
    "makes_and_removes_a_folder",
    "inserts_a_row",
    "writes_from_native_code",
    "imports_a_module_that_it_wrote",
    "takes_a_lock",
    "binds_a_socket",
    "runs_a_command",
    "writes_from_a_thread",
    "writes_from_a_forked_pool",
    "writes_from_a_spawned_pool",
    "reads_standard_input",
    "handles_a_signal",
]


def outcome(ranks, folder):
    command = ["sh", "-c", 'echo typed | "$@"', "sh", *launcher(ranks), sys.executable, PROGRAM]
    done = run(command, folder, {"MATEX_OUTPUT": "all"}, check=False)
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    return done, files


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return outcome(0, tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return outcome(3, tmp_path_factory.mktemp("served"))


def said(done, name):
    return [line for line in done.stdout.splitlines() if line.startswith(f"{name} ")]


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_acts_once(name, alone, served):
    assert said(served[0], name) == said(alone[0], name) != [], served[0].stderr


def test_the_files_and_the_status_are_the_serial_ones(alone, served):
    assert said(served[0], "ranks") == ["ranks 3"]
    assert (served[0].returncode, served[1]) == (3, alone[1])
