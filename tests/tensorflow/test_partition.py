"""Every rule against its op, and generated graphs against themselves, on real ranks."""

import functools
import json
import sys
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAM = Path(__file__).parent / "programs" / "partition_checks.py"
sys.path.append(str(PROGRAM.parent))

import partition_checks  # noqa: E402

_EACH = "test_the_parts_put_together_are_the_whole"
CHECKS = [
    pytest.param(ranks, name, marks=[pytest.mark.slow] * (ranks > 2 and not is_quick))
    for ranks in (2, 3, 4, 5)
    for name in partition_checks.names(ranks)
    for is_quick in [name.startswith({3: "exact", 4: "windows"}.get(ranks, "?"))]
]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Of one job for all the chosen checks at so many ranks."""
    chosen = [item.callspec.params for item in request.session.items if item.originalname == _EACH]

    @functools.cache
    def at(ranks):
        folder = tmp_path_factory.mktemp("partition")
        names = [each["check"] for each in chosen if each["ranks"] == ranks]
        command = [*launcher(ranks), sys.executable, PROGRAM, "outcomes", *names]
        ended = run(command, folder, timeout=900, check=False)
        return ended.stderr if ended.returncode else json.loads((folder / "outcomes").read_text())

    return at


@pytest.mark.parametrize(("ranks", "check"), CHECKS)
def test_the_parts_put_together_are_the_whole(outcomes, ranks, check):
    assert isinstance(outcomes(ranks), dict), outcomes(ranks)
    assert check not in outcomes(ranks)["failures"], outcomes(ranks)["failures"][check]


def test_every_rule_was_tried(outcomes):
    """At 2 ranks, as more get fewer cuts."""
    assert outcomes(2)["without a case"] == outcomes(2)["never divided"] == []
    assert outcomes(2)["never cut along a window"] == []
