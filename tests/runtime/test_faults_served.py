"""A served script ends as it does alone, and a worker's fault ends the job. No TensorFlow."""

import functools
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
from programs.fault_jobs import IS_MPICH, TWO_HOSTS, Job, only_report, reports, succeeded

HOST = socket.gethostname()
IMPATIENT = {"MATEX_STALL_WARN": "1", "MATEX_STALL_ABORT": "3"}
FORWARDED = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
both_paths = pytest.mark.parametrize("env", [{}, TWO_HOSTS], ids=["one host", "two hosts"])
needs_mpich = pytest.mark.skipif(not IS_MPICH, reason="needs MPICH's mpirun")


@pytest.fixture
def job(tmp_path):
    return functools.partial(Job, tmp_path, "faults_served.py")


def launchers_status(alone):
    """MPICH's mpirun gives the number of a fatal signal, and Open MPI's adds 128 to it."""
    return alone if alone >= 0 else -alone + 128 * (not IS_MPICH)


@pytest.mark.parametrize(
    "how",
    ["return", "exception", "sys.exit", slow("a message"), "os._exit", "os._exit(0)", "SIGINT"],
)
def test_the_script_ends_as_it_does_alone(job, how):
    alone, served = job("ends", how, ranks=0).end(), job("ends", how, ranks=3).end()
    assert served.returncode == launchers_status(alone.returncode), served.stderr
    assert served.stdout.partition("\n\n====")[0].split() == alone.stdout.split()
    assert not alone.stderr or served.stderr.count(alone.stderr) == 1, served.stderr
    assert reports(served) == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", slow("SIGKILL")])
def test_a_signal_without_a_handler_kills_the_script(job, name):
    """MPI's libraries take SIGHUP and SIGUSR1 for themselves as they start."""
    result = job("ends", name).end()
    status = launchers_status(-signal.Signals[name])
    assert result.returncode in (status, status | 9)  # MPICH mixes in that of a worker it kills
    assert only_report(result).startswith(f"rank 0 on {HOST} was the first on its host to die")
    assert "finally" not in result.stdout


@pytest.mark.parametrize("status", [0, 3])
def test_a_hard_exit_from_a_thread_keeps_its_status(job, status):
    result = job("exits_from_a_thread", status, 0.01, ranks=3).end()
    assert (result.returncode, reports(result)) == (status, [])


@pytest.mark.slow
def test_a_hard_exit_does_not_wait_for_a_stuck_step(job):
    result = job("exits_from_a_thread", 3, 600).end()
    assert result.returncode in (3, 9)  # MPICH may give the status of a worker that it kills
    assert reports(result) == []


@both_paths
def test_a_daemon_thread_that_trains_does_not_spoil_the_end(job, env):
    assert succeeded(job("leaves_a_daemon_thread_training", env=env).end(), "9") == []


def test_a_daemon_thread_that_is_stuck_in_a_step_is_named_at_the_end(job):
    result = job("leaves_a_daemon_thread_stuck", env={"MATEX_STALL_WARN": "1"}).end()
    assert "The script has ended, but a daemon thread is stuck inside a step" in only_report(result)


def test_the_script_keeps_its_hooks_and_has_no_child_of_ours(job):
    assert succeeded(job("untouched").end(), "True\nno children") == []


def test_standard_input_is_the_scripts(job):
    fed = ["sh", "-c", 'printf "a\\nb\\n" | "$@"', "sh"]
    assert succeeded(job("reads_its_input", before=fed).end(), "a 9\nb 9") == []


@both_paths
def test_workers_outlive_the_signals_that_the_script_handles(job, env):
    running = job("trains_on_after_each_signal", env=env)
    running.wait_for("ready")
    for rank in [running.rank(1), running.rank(0)]:
        for number in FORWARDED:
            rank.send_signal(number)
    assert succeeded(running.end(), "True 9") == []


@needs_mpich
def test_ctrl_c_at_the_launcher_is_the_scripts_to_catch(job):
    running = job("until_interrupted", ranks=3)
    running.wait_for("ready")
    running.process.send_signal(signal.SIGINT)
    result = running.end()
    assert "interrupted 18" in result.stdout
    assert (result.returncode, reports(result)) == (0, [])


@both_paths
def test_children_are_not_ranks(job, env):
    seen = {"fork": 1, "spawn": 1, "subprocess": 1}
    seen |= {"sys.exit": 3, "os._exit": 3, "exception": 1, "SIGKILL": -9, "SIGTERM": -15}
    assert succeeded(job("children", env=env).end(), f"{seen} 9") == []


@pytest.mark.parametrize(
    ("how", "where", "hosts", "cause"),
    [
        ("SIGKILL", "step", "a,a,a", "was the first on its host to die without a word"),
        ("SIGKILL", "task", "a,a,b", "was the first on its host to die without a word"),
        ("segfault", "step", "a,b,b", "Segmentation fault"),
        ("memory", "step", "a,a,b", "could not allocate"),
    ],
)
def test_a_failed_worker_is_named_and_nothing_written_is_lost(
    job, tmp_path, how, where, hosts, cause
):
    result = job("writes_and_then", how, where, 2, ranks=3, env={"_MATEX_HOSTS": hosts}).end()
    report = only_report(result) if IS_MPICH else reports(result)[0]
    assert result.returncode != 0
    assert report.startswith(f"rank 2 on {hosts[-1]} ") and cause in report
    assert result.stdout.startswith("printed")
    if IS_MPICH or how == "memory":  # Open MPI leaves the others no time after a death
        assert (tmp_path / "log").read_text() == "unflushed"


@needs_mpich
@pytest.mark.parametrize(("hosts", "victim"), [slow("a,a,a", 0), ("a,a,b,b", 0), ("a,b,b", 2)])
def test_no_rank_is_left_behind_by_a_launcher_that_kills_none(job, tmp_path, hosts, victim):
    """A shell around each rank hides its death from the launcher. The script has a forked child."""
    hiding = ["sh", "-c", '"$@"; until [ -e done ]; do sleep 0.1; done', "sh"]
    size = len(hosts.split(","))
    running = job("idles_with_a_child", ranks=size, env={"_MATEX_HOSTS": hosts}, prefix=hiding)
    running.wait_for("ready")
    ranks = [running.rank(number) for number in range(size)]
    ranks[victim].kill()
    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, ranks))) and time.monotonic() < deadline:
        time.sleep(0.05)
    Path(tmp_path, "done").touch()
    death, sequel = reports(running.end())
    assert not alive
    assert death.startswith(f"rank {victim} on ") and sequel.startswith(f"rank {victim} on ")
    assert "has died, and the launcher has not ended the job" in sequel


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("where", "env"), [("step", {}), slow("step", TWO_HOSTS), ("task", {})], ids=str
)
def test_a_stuck_worker_is_shown_with_its_stack_and_then_ends_the_job(job, tmp_path, where, env):
    result = job("writes_and_then", "stuck", where, 1, env=env | IMPATIENT).end()
    first, *_, last = reports(result)
    assert result.returncode != 0
    assert "with rank 1 missing" in first and "Ending the job" not in first
    stack = first.partition("\n  rank 1 on ")[2]
    assert "time.sleep(600)  # stuck here" in stack and "faults_served.py" not in stack
    assert "Ending the job: MATEX_STALL_ABORT is 3 s." in last
    assert (tmp_path / "log").read_text() == "unflushed"


@pytest.mark.parametrize("where", ["step", slow("task")])
def test_a_stopped_worker_ends_the_job(job, where):
    env = {"MATEX_STALL_WARN": "0", "MATEX_STALL_ABORT": "1"}
    report = only_report(job("writes_and_then", "SIGSTOP", where, 2, ranks=3, env=env).end())
    assert "with rank 2 missing" in report
    assert f"rank 2 on {HOST}: no answer (stopped, or stuck in native code)" in report


@pytest.mark.slow
def test_a_late_worker_is_reported_and_waited_for(job):
    env = {"MATEX_STALL_WARN": "0.5", "MATEX_STALL_ABORT": "0"}
    said = succeeded(job("waits_for_a_late_worker", 2, env=env).end(), "9")
    assert "with rank 1 missing" in said[0]


@pytest.mark.parametrize("case", ["takes_its_time", slow("waits_for_known_work")])
def test_time_that_is_no_stall(job, case):
    env = {"MATEX_STALL_WARN": "1.5", "MATEX_STALL_ABORT": "1.5"}
    assert succeeded(job(case, 2, env=env).end(), "9") == []


@both_paths
def test_workers_wait_for_a_script_that_a_debugger_has_stopped_and_take_no_time(job, tmp_path, env):
    running = job("idles", env=env | {"MATEX_STALL_WARN": "1.5", "MATEX_STALL_ABORT": "1.5"})
    running.wait_for("ready")
    script, worker = running.rank(0), running.rank(1)
    script.suspend()
    time.sleep(1)
    began, before = time.monotonic(), cpu_seconds(worker)
    time.sleep(3)
    share = (cpu_seconds(worker) - before) / (time.monotonic() - began)
    script.resume()
    Path(tmp_path, "done").touch()
    assert succeeded(running.end(), "9") == []
    assert share < 0.01


def cpu_seconds(process):
    """To the nanosecond. Other load on the machine can only lower it."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
