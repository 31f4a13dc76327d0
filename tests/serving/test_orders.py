"""Orders and tasks on real ranks, with no TensorFlow."""

import json
import sys
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="module", params=["aaa", "aab", "abc"])
def outcomes(request, tmp_path_factory):
    command = [*launcher(3), sys.executable, PROGRAMS / "orders_script.py"]
    env = {"_MATEX_HOSTS": ",".join(request.param), "PYTHONPATH": str(PROGRAMS)}
    return json.loads(run(command, tmp_path_factory.mktemp("orders"), env).stdout)


def test_a_failure_at_any_point_on_any_ranks_is_raised_and_the_next_order_is_right(outcomes):
    assert outcomes["aborts"] == {"tried": 150, "wrong": []}


def test_a_failed_steps_bucket_does_not_wait_for_a_later_one_in_its_slot(outcomes):
    assert outcomes["dropped"] == ["ValueError: a", "ValueError: b"]


def test_an_exception_that_cannot_be_pickled_arrives_as_text(outcomes):
    assert "On rank 2" in outcomes["odd error"] and "stubborn" in outcomes["odd error"]


def test_a_large_order_arrives_whole(outcomes):
    assert outcomes["large order"] == [3_000_000] * 3


def test_tasks_return_their_arrays_and_their_errors_in_order(outcomes):
    assert outcomes["tasks"] == [2.0 * n * 200_000 for n in range(6)] + ["ZeroDivisionError"] * 2


def test_threads_take_turns(outcomes):
    assert outcomes["threads"] == [[0, 1, 2]] * 40


def test_what_is_put_off_comes_before_the_next_order(outcomes):
    assert outcomes["later"] == [["first", "second"]] * 3


def test_a_forked_child_is_told_that_it_has_no_workers(outcomes):
    assert "This needs the other ranks" in outcomes["child"][0]
    assert "serve only the script's own process" in outcomes["child"][1]
