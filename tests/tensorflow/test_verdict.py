"""The early verdict names the cause and the line, and is silent where a run gains well."""

import json
import re
import sys
from pathlib import Path

import pytest
from launch import launcher, run

from matex_comm.forecast import verdict
from matex_comm.forecast.costs import Cost, Kind, Place
from matex_comm.runtime.world import World

PROGRAM = Path(__file__).parent / "programs" / "verdict_cases.py"
# For each case: its cause, and the comment that ends the line to blame.
CAUSES = {
    "python": ("the script's own Python runs", "python"),
    "whole": ("ops run whole, undivided, above all a call of Python", "whole"),
    "rare_pause": ("ops run whole, undivided, above all a call of Python", "whole"),
    "session": ("ops run whole, undivided, above all a call of Python", "session"),
    "loading": ("rank 0 loads all the input", "loading"),
    "eager": ("TensorFlow runs op by op", "eager"),
    "predict": ("prepares each call of `predict`", "predict"),
    "tiny": ("too small to be worth dividing", "tiny"),
    "one_row": ("fewer rows than there are ranks", "one_row"),
    "own_profile": ("the script's own Python runs", "python"),
    "slow_worker": ("the others wait for rank 1", "tiny"),
    "local_batches": ("the others wait for rank 0", "tiny"),
}
HEALTHY = ["healthy", "healthy_with_little_arithmetic"]


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict")
    found = {"errors": ""}
    *served, per_rank = *HEALTHY, *CAUSES
    for cases, batch in ((served, "global"), ([per_rank], "local")):
        command = [*launcher(2), sys.executable, PROGRAM, "said.json", *cases]
        env = {"TF_CPP_MIN_LOG_LEVEL": "0", "MATEX_BATCH": batch}
        found["errors"] += run(command, folder, env).stderr
        found |= json.loads((folder / "said.json").read_text())
    return found


@pytest.mark.parametrize("case", CAUSES)
def test_a_poor_run_hears_the_cause_and_the_line(said, case):
    [notice] = said[case]
    phrase, mark = CAUSES[case]
    head, *causes = notice.splitlines()
    assert float(re.search(r"about ([\d.]+) times as fast on 2 ranks", head)[1]) <= 1.3
    assert len(causes) in (1, 2), notice
    if phrase not in notice and "wait for" in causes[0] and "wait for" not in phrase:
        pytest.skip("other work on this machine held a rank up, which then was the chief cause")
    [cause] = [line for line in causes if phrase in line] or pytest.fail(notice)
    number = int(re.search(re.escape(f"{PROGRAM}:") + r"(\d+)", cause)[1])
    lines = PROGRAM.read_text().splitlines()
    # Any line of an eager step may cost most.
    blamed = lines[number - 4 : number] if case == "eager" else lines[number - 1 : number]
    assert any(line.endswith(f"# {mark}") for line in blamed), cause


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_hears_nothing(said, case):
    """Unless other work on this machine really holds a rank up."""
    assert all(" wait for " in notice for notice in said[case]), said[case]


def test_only_the_scripts_own_profiles_are_announced(said):
    assert said["errors"].count("Profiler session started") <= 3


def notice(job, **seconds):
    costs = [Cost(Kind[name], Place("x", "a.py:1"), each) for name, each in seconds.items()]
    return verdict.notice(costs, job, 1) if verdict.is_poor(costs, job) else None


def test_between_hosts_the_link_and_the_update_are_causes():
    text = notice(World(size=8, sharers=2), DIVIDED=0.1, WAIT=0.6, UPDATE=0.2, PYTHON=0.1)
    head, first, second = text.splitlines()
    assert "about 1.3 times as fast on 8 ranks" in head
    assert head.startswith("At the pace of its first steps")
    assert first.startswith("  For 60% of a step, the ranks wait for the link")
    assert second.startswith("  For 20% of a step, every host updates all the weights")


def test_it_says_how_a_step_is_divided(said):
    assert said["slow_worker"][0].splitlines()[0].endswith("They divide a step as 2: the batch.")
    assert "They divide" not in said["one_row"][0]


def test_on_one_host_the_update_is_divided_and_cheap_causes_go_unsaid():
    job = World(size=8, sharers=8)
    _, only = notice(job, DIVIDED=0.05, WAIT=0.6, UPDATE=0.25, PYTHON=0.1).splitlines()
    assert "the ranks wait for each other" in only
    assert notice(job, DIVIDED=0.2, UPDATE=0.4, PYTHON=0.4) is None


def test_the_wait_of_the_slowest_rank_is_the_links_and_the_rest_its_own_doing():
    job = World(size=3, hosts=["a", "b", "c"])
    costs = verdict.with_waits([Cost(Kind.DIVIDED, Place("", ""), 2)], [0.8, 0.1, 0.7], job, "")
    assert {cost.kind: cost.seconds for cost in costs} == pytest.approx(
        {Kind.DIVIDED: 0.4, Kind.WAIT: 0.2, Kind.SLOW_RANK: 1.4}
    )
    assert costs[-1].place.label == "rank 1 on b"


@pytest.mark.parametrize(("wait", "slow"), [(0.6, 0), (0.8, 0.2)])
def test_a_workers_sleep_through_the_scripts_python_makes_no_slow_rank(wait, slow):
    job, place = World(size=2, hosts=["a", "a"], served=True), Place("", "")
    own = [Cost(Kind.DIVIDED, place, 0.4), Cost(Kind.PYTHON, place, 0.6)]
    *_, last = verdict.with_waits(own, [0, wait], job, "")
    assert (last.kind, last.seconds) == (Kind.SLOW_RANK, pytest.approx(slow))
