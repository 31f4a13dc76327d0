"""Keras's and TensorFlow's saves, logs and progress happen once, whichever ranks call them."""

import shutil
import sys
from pathlib import Path

import pytest
from launch import launcher, run, run_source

PROGRAM = Path(__file__).parent / "programs" / "saves.py"
CASES = [
    "all_save_and_load_at_once",
    "only_some_save",
    "a_guarded_save_comes_before_one_of_all",
    "each_saves_to_a_path_of_its_own",
    "a_failed_save_raises_everywhere",
    "exports",
    "checkpoints",
    "a_tf_1_saver_and_log",
    "summaries",
    "callbacks",
    "a_download",
]
HOSTS = {"_MATEX_HOSTS": "a,b,b"}


@pytest.fixture(scope="module", params=["keras 3", pytest.param("keras 2", marks=pytest.mark.slow)])
def outcome(request, tmp_path_factory):
    env = {"TF_USE_LEGACY_KERAS": "1", "MATEX_BATCH": "local"} if "2" in request.param else HOSTS
    command = [*launcher(3), sys.executable, PROGRAM, *CASES]
    return run(command, tmp_path_factory.mktemp("saves"), env, timeout=400, check=False)


@pytest.mark.parametrize("name", CASES)
def test_saves(outcome, name):
    assert f"passed {name}\n" in outcome.stdout, outcome.stderr


def test_progress_appears_once(outcome):
    assert outcome.stdout.count("Epoch 4/4") == 1


@pytest.mark.slow
def test_a_save_does_not_wait_for_ever(tmp_path):
    command = [*launcher(2), sys.executable, PROGRAM, "rank_0_waits_by_other_means"]
    assert "passed" in run(command, tmp_path, {"MATEX_STALL_WARN": "2"}).stdout


@pytest.mark.slow
def test_a_disk_that_rank_0_lacks_gets_the_file_too(tmp_path):
    apart = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or run([*apart, "true"], tmp_path, check=False).returncode:
        pytest.skip("needs mount namespaces")
    for name in ("local", "other"):
        (tmp_path / name).mkdir()
    python = [sys.executable, PROGRAM, "a_disk_that_rank_0_lacks"]
    mounted = ["sh", "-c", 'mount --bind other local && exec "$@"', "sh", *python]
    command = [*apart, *launcher(1), *python, ":", "-n", "2", "unshare", "--mount", *mounted]
    assert "passed" in run(command, tmp_path, HOSTS).stdout


@pytest.mark.slow
def test_every_rank_may_act_for_itself(tmp_path):
    source = """
        import tensorflow as tf
        tf.summary.create_file_writer("logs").close()
    """
    run_source(source, tmp_path / "run", 2, {"MATEX_FILES": "all"})
    assert len(list((tmp_path / "run" / "logs").iterdir())) == 2
