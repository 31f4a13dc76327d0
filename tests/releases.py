"""A short set for the releases of TensorFlow and Keras between those that get the whole suite.

`tox` runs it. It is not collected unless it is named.
"""

import runpy
import sys
from pathlib import Path

import pytest
from cases import Setup, is_case
from launch import launcher, run

TESTS = Path(__file__).parent
SMOKE = TESTS / "tensorflow" / "programs" / "smoke.py"
sys.path.append(str(SMOKE.parent))
NAMES = [each.__name__ for each in runpy.run_path(str(SMOKE)).values() if is_case(each)]


@pytest.mark.parametrize(
    ("setup", "program", "name"), [(Setup("2 ranks", "aa"), SMOKE, n) for n in NAMES], ids=NAMES
)
def test_same_as_serial(same_as_serial, setup, program, name):
    same_as_serial(setup, program, name)


def test_local_batches(tmp_path):
    name = "uneven_shards_fit_as_their_union_does"
    command = [*launcher(3), sys.executable, TESTS / "per_rank/programs/local_batches.py", name]
    assert f"passed {name}\n" in run(command, tmp_path, {"MATEX_BATCH": "local"}).stdout
