"""The faults that need a real model: Ctrl-C, a bad label, calls on one rank, and restarts."""

import json
import signal

import pytest
from programs.fault_jobs import PER_RANK, Job, only_report, reports


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith(("{", "["))]


def outcome(folder, *arguments, **options):
    result = Job(folder, "faults_keras.py", *arguments, **options).end(timeout=240)
    return result, printed(result)


def same(weights):
    return pytest.approx(weights, abs=1e-5)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """The result of a served job that is interrupted and then meets a bad label, and the serial
    one."""
    case = "interrupted_and_then_a_bad_label"
    running = Job(tmp_path_factory.mktemp("served"), "faults_keras.py", case)
    running.wait_for("ready")
    for rank in [running.rank(1), running.rank(0)]:
        rank.send_signal(signal.SIGINT)
    return running.end(timeout=240), outcome(tmp_path_factory.mktemp("alone"), case, ranks=0)[0]


def test_ctrl_c_inside_fit_is_caught_and_training_goes_on(troubled):
    served, alone = troubled
    assert served.stdout.startswith("interrupted"), served.stderr
    assert printed(served)[0] == {"weights": same(printed(alone)[0]["weights"]), "is divided": True}


def test_a_bad_label_is_shown_after_finally_has_saved(troubled):
    served, alone = troubled
    assert printed(served)[1] == {"saved": same(printed(alone)[1]["saved"])}
    assert (served.returncode, alone.returncode) == (1, 1)
    assert [text for text in reports(served) if "At the pace" not in text] == []
    assert served.stderr.count("Traceback (most recent call last)") == 1
    assert "InvalidArgumentError" in served.stderr and "label value of 7" in served.stderr


def test_evaluate_on_one_rank_works_alone_and_is_otherwise_named(tmp_path):
    result, [(alone, together)] = outcome(tmp_path, "evaluate_on_rank_0", env=PER_RANK)
    assert alone == same(together)
    report = only_report(result)
    assert "model.evaluate(X, Y, verbose=0)  # the habit" in report
    assert "with matex_comm.alone():" in report


@pytest.mark.slow
def test_unlike_models(tmp_path):
    report = only_report(outcome(tmp_path, "other_model", env=PER_RANK)[0])
    assert "The ranks disagree on weight 0 of their model" in report
    assert "float32[4, 5]" in report
    assert "float32[4, 6]" in report


@pytest.mark.slow
def test_restarts_at_other_rank_counts_and_alone_give_the_serial_result(tmp_path):
    _, [serial] = outcome(tmp_path / "serial", "uninterrupted", ranks=0)

    result, _ = outcome(tmp_path, "restartable", 1, ranks=2)
    assert (result.returncode, result.stderr.count("ValueError: a bad callback")) == (1, 1)

    result, [managed, *epochs] = outcome(tmp_path, "restartable", 2, ranks=3)
    assert "rank 0 on " in only_report(result)
    assert managed["first step"] == 3
    assert epochs == [{"epoch": n, "weights": same(serial["epochs"][n])} for n in (1, 2, 3)]

    result, [managed, saved, *epochs, backup, last] = outcome(tmp_path, "restartable", 3, ranks=0)
    assert result.returncode == 0, result.stderr
    assert managed == {"first step": 6, "weights": same(serial["managed"])}
    assert saved["weights"] == same(serial["epochs"][3])
    assert [each["epoch"] for each in epochs] == [3, 4]
    assert backup == {"backup": []}
    assert last["weights"] == same(serial["epochs"][5])
