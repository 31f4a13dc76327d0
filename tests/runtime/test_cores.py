"""How the ranks of a host divide its cores, within the launcher's binding and the user's wishes."""

import json
import os
import sys
from pathlib import Path

import pytest
from launch import launcher, run, run_source
from programs.fault_jobs import ON_THE_PATH, PER_RANK

from matex_comm.runtime.cores import is_default_binding, share_of

CORES = sorted(os.sched_getaffinity(0))[:2]
THREADS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
REPORT = f"""
import json, os
from matex_comm.runtime import world
mine = sorted(os.sched_getaffinity(0)), [int(os.environ[name]) for name in {THREADS}]
print(json.dumps(world.current().allgather(mine, "the test")))
"""
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.mark.parametrize(
    ("masks", "shares"),
    [
        ([[0, 1, 2, 3]] * 2, [[0, 1], [2, 3]]),
        ([[0, 1, 2, 3, 4]] * 2, [[0, 1], [2, 3, 4]]),
        ([[0, 1], [2, 3], [0, 1]], [[0], [2, 3], [1]]),
        ([[0, 1]] * 3, [[], [], []]),
    ],
)
def test_ranks_with_one_mask_divide_it(masks, shares):
    assert [share_of(masks, rank) for rank in range(len(masks))] == shares


def bound(source, masks, folder, env):
    """Run a job whose launcher binds the ranks to `masks`."""
    command = launcher(1)[:1]
    for mask in masks:
        bind = ["taskset", "-c", ",".join(map(str, mask))]
        command += ["-n", "1", *bind, sys.executable, "-c", source, ":"]
    unset = [word for name in THREADS if name not in env for word in ("-u", name)]
    return run(["env", *unset, *command[:-1]], folder, env)


def places(masks, folder, **env):
    """The cores and thread counts of each rank, in per-rank mode."""
    return json.loads(bound(REPORT, masks, folder, env | PER_RANK).stdout)


@two_cores
def test_unbound_ranks_take_a_core_each(tmp_path):
    assert sorted(places([CORES] * 2, tmp_path)) == [[[core], [1, 1, 1]] for core in CORES]


@two_cores
def test_the_launchers_binding_stands(tmp_path):
    masks = [CORES[1:], CORES[:1]]
    assert places(masks, tmp_path) == [[mask, [1, 1, 1]] for mask in masks]


@two_cores
def test_more_ranks_than_cores_stay_unbound(tmp_path):
    assert places([CORES] * 3, tmp_path) == [[CORES, [1, 1, 1]]] * 3


@two_cores
@pytest.mark.parametrize(("name", "threads"), [(THREADS[0], [2, 1, 1]), (THREADS[1], [2, 2, 1])])
def test_a_user_who_asks_for_more_threads_gets_them_unbound(name, threads, tmp_path):
    assert places([CORES] * 2, tmp_path, **{name: "2"}) == [[CORES, threads]] * 2


@two_cores
def test_numpy_uses_a_ranks_share_of_the_cores_though_it_is_imported_first(tmp_path):
    script = """
        import numpy, threadpoolctl
        from matex_comm.runtime import world

        cores = world.current().cores[world.current().rank]
        print(cores, max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
    """
    cores, threads = run_source(script, tmp_path / "run", 2, PER_RANK).stdout.split()[:2]
    assert int(threads) <= int(cores)


def one_rank(folder, *options, **env):
    """The cores, thread counts and reported cores of a rank with two cores to itself; its log."""
    source = f"""
import json, os
from matex_comm.runtime import connection, launcher
reported = connection.connect(launcher.detect()).cores
threads = [int(os.environ[name]) for name in {THREADS}]
print(json.dumps([len(os.sched_getaffinity(0)), threads, reported]))
"""
    unset = [word for name in THREADS if name not in env for word in ("-u", name)]
    job = ["env", *unset, "taskset", "-c", ",".join(map(str, CORES)), *launcher(1), *options]
    (folder / "rank.py").write_text(source)
    done = run([*job, sys.executable, "rank.py"], folder, {"MATEX_OVERLAP": "0", **env})
    return json.loads(done.stdout), done.stderr


@two_cores
@pytest.mark.parametrize(
    ("name", "threads", "reported"), [(THREADS[0], [1, 2, 2], 2), (THREADS[1], [1, 1, 2], 1)]
)
def test_only_tensorflows_own_variable_limits_its_threads(name, threads, reported, tmp_path):
    assert one_rank(tmp_path, **{name: "1"}) == ([2, threads, reported], "")


@two_cores
def test_cores_that_a_chosen_binding_leaves_idle_are_reported(tmp_path):
    place, log = one_rank(tmp_path, "--bind-to", "hwthread", "taskset", "-c", str(CORES[0]))
    assert place == [1, [1, 1, 1], 1]
    assert "bound to 1 of the job's 2 cores, and the rest are idle" in log


@two_cores
def test_open_mpis_default_binding_gives_way_to_the_jobs_cores(tmp_path):
    if not Path(launcher(1)[0]).with_name("ompi_info").exists():
        pytest.skip("needs Open MPI")
    assert one_rank(tmp_path) == ([2, [2, 2, 2], 2], "")


@pytest.mark.parametrize(
    ("command", "env", "default"),
    [
        ("prterun -n 2 python train.py", {"OMPI_MCA_btl": "self,tcp"}, True),
        ("/usr/bin/mpirun.openmpi --map-by ppr:1:node python train.py", {}, True),
        ("mpirun --bind-to core python train.py", {}, False),
        ("mpirun --map-by slot:PE=4 python train.py", {}, False),
        ("mpirun --cpu-set 0,1 python train.py", {}, False),
        ("mpirun -rf ranks python train.py", {}, False),
        ("mpirun python train.py", {"OMPI_MCA_hwloc_base_binding_policy": "core"}, False),
        ("prted", {}, False),
    ],
)
def test_a_chosen_binding_is_told_from_the_default(command, env, default):
    assert is_default_binding(command.split(), env) == default


def test_only_the_progress_thread_preempts_when_it_wakes(tmp_path):
    script = """
        import os, threading
        import matex_comm

        matex_comm.size()
        [progress] = [each for each in threading.enumerate() if each.name == "matex-progress"]
        print(os.sched_getscheduler(progress.native_id))
        threading.Thread(target=lambda: print(os.sched_getscheduler(0))).start()
    """
    out = run_source(script, tmp_path / "run", 2, {"_MATEX_HOSTS": "a,b"}).stdout
    assert out.split() == [str(os.SCHED_OTHER), str(os.SCHED_BATCH)]


SERVED = """
import json, os, subprocess, sys, threading
import numpy, threadpoolctl
from fault_steps import place
from matex_comm.runtime import cores
from matex_comm.serving import tasks

seen = {"worker": tasks.submit(1, place).result()}
with cores.narrowed():
    pool = threading.Thread(target=lambda: seen.update(pool=place()))
    pool.start()
    pool.join()
seen["script"] = place()
child = "import json; from fault_steps import place; print(json.dumps(place()))"
seen["child"] = json.loads(subprocess.check_output([sys.executable, "-c", child]))
seen["BLAS"] = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
print(json.dumps(seen))
"""
WITH_TENSORFLOW = """
import json, os
import tensorflow as tf

before = set(os.listdir("/proc/self/task"))
tf.matmul(tf.ones([256, 256]), tf.ones([256, 256]))
pools = set(os.listdir("/proc/self/task")) - before
print(json.dumps([sorted(os.sched_getaffinity(int(thread))) for thread in [0, *pools]]))
"""


def served(source, masks, folder):
    return json.loads(bound(source, masks, folder, ON_THE_PATH).stdout)


@two_cores
@pytest.mark.parametrize("masks", [[CORES] * 2, [CORES[:1], CORES[1:]]], ids=["unbound", "bound"])
def test_a_served_script_has_all_the_cores_and_only_what_is_narrowed_its_share(masks, tmp_path):
    seen, whole = served(SERVED, masks, tmp_path), [CORES, {}]
    assert (seen["script"], seen["child"], seen["BLAS"]) == (whole, whole, 2)
    assert sorted(seen["pool"][0] + seen["worker"][0]) == CORES
    assert seen["pool"][1] == {THREADS[2]: "2"}  # TensorFlow counts the cores for the other pool
    assert seen["worker"][1] == dict.fromkeys(THREADS, "1")


@two_cores
def test_a_served_scripts_tensorflow_computes_on_its_share(tmp_path):
    script, *pool = served(WITH_TENSORFLOW, [CORES] * 2, tmp_path)
    assert script == CORES
    assert [len(cores) for cores in pool].count(1) >= 2  # the intra-op and the inter-op thread
