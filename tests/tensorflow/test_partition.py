"""Every rule against its op, and generated graphs against themselves, on real ranks."""

import json
import sys
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAM = Path(__file__).parent / "programs" / "partition_checks.py"
RANKS = [2, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (3, 5))]


@pytest.fixture(scope="module", params=RANKS, ids="{} ranks".format)
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("partition")
    run([*launcher(request.param), sys.executable, PROGRAM, "outcomes"], folder, timeout=900)
    return json.loads((folder / "outcomes").read_text())


def test_the_parts_put_together_are_the_whole(outcomes):
    assert outcomes["checked"] > 200
    assert not outcomes["failures"], "\n".join(f"{k}: {v}" for k, v in outcomes["failures"].items())


@pytest.mark.parametrize("outcomes", [2], indirect=True)  # more ranks get fewer cuts
def test_every_rule_was_tried(outcomes):
    assert outcomes["without a case"] == outcomes["never divided"] == []
