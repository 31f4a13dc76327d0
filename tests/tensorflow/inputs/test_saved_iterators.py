"""Iterators' checkpoints pass between serial and divided runs, and from release e6f038e."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAM = Path(__file__).parent / "programs" / "saved_iterators.py"
# The program's saves under that release, at 2 ranks. Other TensorFlows name their stages otherwise.
RELEASED = Path(__file__).parent / "saved_by_e6f038e"
HAS_ITS_TENSORFLOW = any(
    each.name.startswith("tensorflow") and each.version.startswith("2.22.")
    for each in metadata.distributions()
)
pytestmark = pytest.mark.parametrize("name", ["rows", "batches", "shuffled", "filtered", "padded"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("iterators")

    def printed(ranks, *folders):
        done = run([*launcher(ranks), sys.executable, PROGRAM, *folders], folder)
        return json.loads(done.stdout.splitlines()[-1])

    serial = printed(0, "serial")
    divided = printed(2, "divided", "serial", *[RELEASED] * HAS_ITS_TENSORFLOW)
    return serial["serial"], divided, printed(0, "last", "divided")


def test_a_save_leaves_the_iterator_divided_and_as_it_was(runs, name):
    expected, divided, _ = runs
    assert divided["divided"][name] == expected[name]
    assert divided["sent"][name] > 90 * 20


def test_ranks_restore_a_serial_iterator(runs, name):
    expected, divided, _ = runs
    assert divided["serial"][name] == expected[name]


def test_a_serial_run_restores_a_divided_iterator(runs, name):
    expected, _, last = runs
    assert last["divided"][name] == expected[name]


@pytest.mark.skipif(not HAS_ITS_TENSORFLOW, reason="saved by TensorFlow 2.22")
def test_ranks_restore_an_iterator_of_the_release(runs, name):
    expected, divided, _ = runs
    assert divided[str(RELEASED)][name] == expected[name]
