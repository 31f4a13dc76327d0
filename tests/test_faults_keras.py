"""The faults that need a real model: calls on one rank, unlike models, and restarts."""

import json

import pytest
from programs.fault_jobs import Job, only_report


def outcome(folder, *arguments, ranks=2):
    result = Job(folder, "faults_keras.py", *arguments, ranks=ranks).end(timeout=240)
    lines = result.stdout.splitlines()
    return result, [json.loads(line) for line in lines if line.startswith(("{", "["))]


def same(weights):
    return pytest.approx(weights, abs=1e-5)


def test_evaluate_on_one_rank_works_alone_and_is_otherwise_named(tmp_path):
    result, [(alone, together)] = outcome(tmp_path, "evaluate_on_rank_0")
    assert alone == same(together)
    report = only_report(result)
    assert "model.evaluate(X, Y, verbose=0)  # the habit" in report
    assert "with matex_comm.alone():" in report


@pytest.mark.slow
def test_unlike_models(tmp_path):
    report = only_report(outcome(tmp_path, "other_model")[0])
    assert "The ranks disagree on weight 0 of their model" in report
    assert "float32[4, 5]" in report
    assert "float32[4, 6]" in report


@pytest.mark.slow
def test_restarts_at_other_rank_counts_and_alone_give_the_serial_result(tmp_path):
    _, [serial] = outcome(tmp_path / "serial", "uninterrupted", ranks=0)

    result, _ = outcome(tmp_path, "restartable", 1, ranks=2)
    assert "rank 1 on " in only_report(result)
    assert "ValueError: a bad callback" in only_report(result)

    result, [managed, *epochs] = outcome(tmp_path, "restartable", 2, ranks=3)
    assert "rank 0 on " in only_report(result)
    assert managed["first step"] == 3
    assert epochs == [{"epoch": n, "weights": same(serial["epochs"][n])} for n in (1, 2, 3)]

    result, [managed, saved, *epochs, backup, last] = outcome(tmp_path, "restartable", 3, ranks=0)
    assert result.returncode == 0, result.stderr
    assert managed == {"first step": 6, "weights": same(serial["managed"])}
    assert saved["weights"] == same(serial["epochs"][3])  # the save before the broken one
    assert [each["epoch"] for each in epochs] == [3, 4]
    assert backup == {"backup": []}
    assert last["weights"] == same(serial["epochs"][5])
