import sys
from pathlib import Path

import pytest
from launch import launcher, run

CASES = [
    "gradients_are_weighted_by_rows",
    "variables_may_be_listed_in_any_order",
    "uneven_shards_fit_as_their_union_does",
    "dropout_differs_between_ranks",
    "a_streamed_file_trains_one_model",
    "a_tf_1_session_trains_as_on_the_whole_batch",
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    program = Path(__file__).parent / "programs" / "local_batches.py"
    command = [*launcher(3), sys.executable, program, *CASES]
    return run(command, tmp_path_factory.mktemp("local"), {"MATEX_BATCH": "local"}, check=False)


@pytest.mark.parametrize("name", CASES)
def test_local_batches(outcome, name):
    assert f"passed {name}\n" in outcome.stdout, outcome.stderr
