"""The faults that need a real model: calls on one rank, unlike models, and restarts."""

import json

import numpy as np
import pytest
from programs.fault_jobs import Job, only_report

TWO_HOSTS = {"_MATEX_HOSTS": "a,b"}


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


def test_rank_0_saves_whole_weights_after_the_holder_of_a_shard_has_failed(tmp_path):
    job = Job(tmp_path, "faults_keras.py", "saves_shards", "fails", env=TWO_HOSTS)
    assert "ValueError: a bad host" in only_report(job.end(timeout=240))
    np.testing.assert_allclose(np.load(tmp_path / "kernel.npy"), np.full([600, 600], 0.25), 1e-5)


@pytest.mark.slow
def test_a_shard_that_never_comes_ends_the_job(tmp_path):
    limits = {"MATEX_STALL_WARN": "8", "MATEX_STALL_ABORT": "8"}
    job = Job(tmp_path, "faults_keras.py", "saves_shards", "stops", env=TWO_HOSTS | limits)
    result = job.end(timeout=240)
    assert result.returncode and not (tmp_path / "kernel.npy").exists()
    assert "holds some rows, and that rank has not sent them" in result.stderr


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
