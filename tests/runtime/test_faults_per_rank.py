"""In per-rank mode, a fault ends in the right result, or in one message and a failing status."""

import functools
import signal
import socket
import sys
import time

import pytest
from launch import launcher, run
from programs.fault_jobs import IS_MPICH, TWO_HOSTS, Job, only_report, reports, succeeded

HOST = socket.gethostname()
IMPATIENT = {"MATEX_STALL_WARN": "1", "MATEX_STALL_ABORT": "3"}
SHORT_GRACE = {"MATEX_STALL_WARN": "2"}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
both_paths = pytest.mark.parametrize("env", [{}, slow(TWO_HOSTS)], ids=["one host", "two hosts"])
CAUSES = {
    "exception": "ValueError: a bad batch",
    "sys.exit": "status 3",
    "os._exit": "status 3",
    "segfault": "Segmentation fault",
    "SIGKILL": "was the first on its host to die without a word",
}


@pytest.fixture
def job(tmp_path):
    return functools.partial(Job, tmp_path, "faults_per_rank.py")


@pytest.mark.parametrize("how", CAUSES)
@pytest.mark.parametrize(("when", "rank"), [slow("first", 0), ("mid-step", 2)])
def test_one_rank_fails(job, how, when, rank):
    result = job("one_fails", how, when, rank, ranks=3).end()
    assert f"rank {rank} on {HOST}" in only_report(result).partition("\n")[0]
    assert CAUSES[how] in result.stderr


@pytest.mark.parametrize("how", ["os._exit", slow("segfault"), slow("SIGKILL")])
def test_one_rank_fails_in_an_exit_handler(job, how):
    result = job("one_fails", how, "exit", 1).end()
    assert f"rank 1 on {HOST}" in only_report(result)
    assert CAUSES[how] in result.stderr


@pytest.mark.parametrize("how", ["exception", slow("os._exit"), "segfault"])
def test_one_host_fails(job, how):
    result = job("one_fails", how, "mid-step", 1, env=TWO_HOSTS).end()
    assert result.returncode != 0
    assert "rank 1 on b" in reports(result)[0] and CAUSES[how] in result.stderr


def test_a_shared_traceback_is_printed_once_and_exit_handlers_run(job, tmp_path):
    result = job("all_fail", "exception", ranks=3).end()
    assert f"rank 0 on {HOST} failed, so the job ends" in only_report(result)
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 1)
    assert "unflushed" in result.stdout
    assert (tmp_path / "handler").read_text() == "ran"


@pytest.mark.parametrize("how", ["sys.exit", "os._exit"])
def test_a_shared_exit_keeps_its_status_and_needs_no_report(job, how):
    result = job("all_fail", how).end()
    assert (result.returncode, reports(result)) == (3, [])


@pytest.mark.slow
def test_a_thread_does_not_keep_a_failed_job_alive(job):
    result = job("fails_beside_a_thread", env=SHORT_GRACE).end()
    assert "a bad batch" in reports(result)[0]
    assert result.returncode != 0
    assert "Alarm clock" not in result.stdout + result.stderr


@pytest.mark.slow
def test_rank_0_finishes_a_save_that_came_before_the_exception(job, tmp_path):
    assert "a bad batch" in only_report(job("fails_after_a_save").end())
    assert (tmp_path / "saved").read_text() == "whole"


@pytest.mark.parametrize("how", ["exception", "segfault"])
def test_rank_0_loses_no_buffer_when_it_waits_for_a_failed_rank(job, tmp_path, how):
    assert f"rank 1 on {HOST}" in only_report(job("fails_with_a_file_open", how).end())
    if IS_MPICH or how == "exception":  # Open MPI leaves the others no time after a death
        assert (tmp_path / "log 0").read_text() == "unflushed"


def test_a_failing_exit_does_not_wait_for_the_next_collective(job):
    report = only_report(job("exits_while_the_others_work", env=SHORT_GRACE).end(timeout=40))
    assert f"rank 1 on {HOST} exited with status 3 while others were still at work" in report


def test_the_exit_message_of_a_rank_is_shown(job):
    assert "no data in /nowhere" in only_report(job("exits_with_a_message").end())


def test_an_exit_that_the_script_catches_is_no_failure(job):
    assert succeeded(job("catches_an_exit").end(), "9") == []


def test_another_status_after_the_last_step_is_named(job):
    result = job("exits_with_another_status").end()
    assert f"rank 1 on {HOST} exited with status 3, and rank 0 with status 0" in only_report(result)
    assert result.returncode == 3


@both_paths
def test_a_stuck_rank_is_shown_with_its_stack_and_then_ends_the_job(job, env):
    result = job("one_fails", "stuck", "first", 1, env=env | IMPATIENT).end()
    first, *_, last = reports(result)
    assert result.returncode != 0
    assert "at an allreduce, with rank 1 missing" in first
    assert ": running\n" in first and "time.sleep(600)  # stuck here" in first
    assert "Ending the job" not in first
    assert "Ending the job: MATEX_STALL_ABORT is 3 s." in last


@pytest.mark.parametrize(
    ("case", "rank"),
    [
        slow(["one_fails", "SIGSTOP", "mid-step", 0], 0),
        slow(["one_fails", "SIGSTOP", "exit", 1], 1),
        slow(["stopped_in_a_load"], 1),
    ],
)
def test_a_stopped_rank_ends_the_job(job, case, rank):
    env = {"MATEX_STALL_WARN": "0", "MATEX_STALL_ABORT": "1"}
    report = only_report(job(*case, ranks=3, env=env).end(timeout=40))
    assert f"rank {rank} on {HOST}: no answer (stopped, or stuck in native code)" in report
    assert "Ending the job" in report


@pytest.mark.slow
def test_a_rank_that_stops_after_the_last_collective_is_killed(job):
    result = job("stopped_while_python_exits", env={"MATEX_STALL_ABORT": "5"}).end()
    assert f"rank 1 on {HOST} has not exited long after the end of its script" in only_report(
        result
    )


def test_a_late_rank_is_reported_and_waited_for(job):
    env = {"MATEX_STALL_WARN": "0.5", "MATEX_STALL_ABORT": "0"}
    assert "with rank 1 missing" in succeeded(job("late", 2, env=env).end(), "9")[0]


@pytest.mark.parametrize(
    ("case", "output"), [slow("long_save", "9"), ("rank_0_works_on", "plotted")]
)
def test_known_work_is_no_stall(job, case, output):
    env = {"MATEX_STALL_WARN": "1.5", "MATEX_STALL_ABORT": "2"}
    assert succeeded(job(case, env=env).end(), output) == []


@pytest.mark.slow
def test_a_job_that_was_suspended_as_a_whole_goes_on(job):
    running = job("paced", env={"MATEX_STALL_WARN": "0", "MATEX_STALL_ABORT": "3"})
    running.wait_for("ready")
    ranks = [running.rank(0), running.rank(1)]
    for rank in ranks:
        rank.suspend()
    time.sleep(4)
    for rank in ranks:
        rank.resume()
    assert succeeded(running.end(), "9") == []


@both_paths
@pytest.mark.parametrize(("extra", "ended"), [(-1, 1), (1, 0)])
def test_unequal_numbers_of_steps(job, env, extra, ended):
    report = only_report(job("uneven", extra, env=env).end())
    assert f"out of step: rank {ended} on " in report
    assert "has ended while others still have steps to run" in report


@both_paths
@pytest.mark.parametrize("how", ["shape", "type", "order"])
def test_unlike_collectives(job, env, how):
    result = job("differs", how, env=env).end()
    report = only_report(result)
    assert "out of step: they are at different collectives, or their tensors differ" in report
    assert "went on" not in result.stdout
    assert "WRONG" not in result.stderr
    if how == "order":
        assert "at the loss" in report
        assert "at the accuracy" in report


def test_unlike_settings(tmp_path):
    python = [sys.executable, "-c", "import matex_comm; print('went on')"]
    command = [*launcher(1), *python, ":", "-n", 1, "env", "MATEX_OVERLAP=0", *python]
    result = run(command, tmp_path, timeout=60, check=False)
    assert f"MATEX_OVERLAP: rank 0 on {HOST} has True, but rank 1" in only_report(result)
    assert "went on" not in result.stdout


def test_ctrl_c(job, tmp_path):
    running = job("until_signalled", ranks=3)
    running.wait_for("ready")
    running.process.send_signal(signal.SIGINT)
    result = running.end()
    assert result.returncode != 0
    assert result.stderr.count("KeyboardInterrupt") == 1
    assert (tmp_path / "finally").exists()


def test_sigterm_without_a_handler(job):
    running = job("until_signalled")
    running.wait_for("ready")
    running.rank(1).terminate()
    assert f"rank 1 on {HOST}" in only_report(running.end())


@pytest.mark.parametrize(
    ("name", "targets", "env"),
    [("SIGTERM", [0, 1, 2], {}), ("SIGINT", [2], {}), ("SIGUSR1", [0], {"_MATEX_HOSTS": "a,a,b"})],
)
def test_handlers_run_once_and_at_the_same_step(job, name, targets, env):
    running = job("until_signalled", name, ranks=3, env=env)
    running.wait_for("ready")
    for rank in [running.rank(number) for number in targets]:
        rank.send_signal(signal.Signals[name])
    assert succeeded(running.end(), "stopped together: True 1") == []


def test_handlers_run_where_no_collective_comes(job):
    running = job("idle_until_signalled")
    running.wait_for("ready")
    for number in (0, 1):
        running.rank(number).terminate()
    result = running.end()
    assert (result.returncode, reports(result)) == (7, [])


@both_paths
def test_children_are_not_ranks(job, env):
    seen = {"fork": 1, "spawn": 1, "subprocess": 1}
    seen |= {"sys.exit": 3, "os._exit": 3, "exception": 1, "SIGKILL": -9, "SIGTERM": -15}
    assert succeeded(job("children", env=env).end(), f"{seen} True 9") == []


def test_a_file_size_limit_moves_the_sums_to_mpi(job):
    limited = ["sh", "-c", 'ulimit -f 400000 && exec "$@"', "sh"]
    (notice,) = succeeded(job("late", 0, prefix=limited).end(), "9")
    assert "cannot share memory" in notice


@pytest.mark.slow
def test_an_unusable_tmpdir_is_passed_over(job, tmp_path):
    env = {"TMPDIR": str(tmp_path / "missing"), "TEMP": str(tmp_path / "scratch")}
    assert succeeded(job("late", 0, env=env).end(), "9") == []


def test_scratch_directories_are_private(job):
    assert succeeded(job("privacy").end(), "['0o700', '0o700']") == []
