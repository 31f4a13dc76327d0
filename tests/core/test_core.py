"""The core against NumPy, on real ranks, through shared memory, MPI, and both together."""

import itertools
import json
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from launch import launcher, run, run_source

PROGRAM = Path(__file__).parent / "programs" / "core_cases.py"
PER_RANK = {"MATEX_MODE": "per-rank"}
EVERYDAY = [
    "fused_sums",
    "gathers_and_broadcasts",
    "blocking_sums",
    "collectives_of_several_chunks",
    "scatters_and_gathers",
    "moves",
    "a_repeated_move_allocates_nothing",
    "a_move_follows_one_ranks_change",
    "collectives_abort",
    "aborts_at_any_point",
    "a_scale_of_0_ignores_the_input",
    "every_16_bit_float_survives",
    "a_result_on_loan_is_not_overwritten",
    "buffers_are_aligned_and_reused",
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cases(names, hosts, folder, program=PROGRAM, **env):
    command = [*launcher(len(hosts)), sys.executable, program, *names]
    out = run(command, folder, {"_MATEX_HOSTS": ",".join(hosts), **PER_RANK, **env}).stdout
    assert out.endswith("passed\n")
    return out


@pytest.mark.parametrize(
    "hosts", ["a", "aaa", "ab", "aab", *map(slow, ["aa", "aaaa", "abc", "abab", "abcba"])]
)
def test_collectives_match_numpy(hosts, tmp_path):
    cases(EVERYDAY, hosts, tmp_path)


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.parametrize("hosts", ["aba", slow("aaa")])
def test_the_kernels(hosts, tmp_path):
    names = ["moves", "replicas_do_not_count", "sums_of_several_tensors", "scatters_and_gathers"]
    cases(names, hosts, tmp_path, PROGRAM.with_name("core_ops.py"))


def test_iallreduce_advances_without_the_caller(tmp_path):
    cases(["sums_advance_while_the_caller_is_busy"], "aa", tmp_path, MATEX_SHARED_MEMORY="0")


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("case", ["a_huge_sum", "a_huge_broadcast", "a_huge_gather"])
def test_tensors_past_two_gibibytes(case, hosts, tmp_path):
    """A job for each case, so that no more than two such tensors are in memory at once."""
    cases([case], hosts, tmp_path)


@pytest.mark.parametrize(("kind", "hosts"), [("fp16", "ab"), ("bf16", "ab"), ("bf16", "abcba")])
def test_compression_halves_the_bytes(kind, hosts, tmp_path):
    cases(["compressed_sums_are_close"], hosts, tmp_path, MATEX_COMPRESSION=kind)


@pytest.mark.parametrize(
    ("hosts", "mebibytes", "messages"),
    [
        ("a" * 8, 4, 1),
        slow("a" * 16, 4, 1),
        ("abcdefgh", 4, 5),
        slow("abcdefghijklmnop", 4, 5),
        slow("aaaabbbbccccdddd", 5, 2),
    ],
)
def test_traffic_of_a_rank_does_not_grow_with_ranks(hosts, mebibytes, messages, tmp_path):
    out = cases(["traffic_does_not_grow_with_ranks"], hosts, tmp_path)
    assert out.split()[:2] == [str(mebibytes << 20), str(messages)]


SUM = """
    import numpy as np
    import matex_comm
    from matex_comm import _core
    from matex_comm.runtime.arrays import Reduction
    {}
    assert Reduction([np.ones(1 << 20, "f")]).wait()[0][-1] == matex_comm.size()
"""


def test_a_low_memlock_limit_is_said_and_survived(tmp_path):
    forbid = """import ctypes, resource
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())"""
    err = run_source(SUM.format(forbid), tmp_path / "run", 2, PER_RANK).stderr
    assert err.count("The memlock limit is too low") == 1


def test_a_tensor_larger_than_dev_shm_is_summed(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    private += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if run([*private, "true"], tmp_path, check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = textwrap.dedent(SUM.format("")).replace("1 << 20", "1 << 25")
    (tmp_path / "sum.py").write_text(script)
    err = run([*private, *launcher(2), sys.executable, "sum.py"], tmp_path, PER_RANK).stderr
    assert "through shared memory" in err


def test_timeline_and_summary_cover_all_ranks(tmp_path):
    env = {"MATEX_TIMELINE": "trace.json", "MATEX_LOG": "info", **PER_RANK}
    err = run_source(SUM.format(""), tmp_path / "run", 3, env).stderr
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    assert sorted(e["pid"] for e in events if e["name"] == "flight bucket 0") == [0, 1, 2]
    assert "sent up to 4.2 MB" in err and "The slowest was rank" in err


def test_events_on_one_track_of_the_timeline_never_overlap(tmp_path):
    script = """
        import threading, time
        import numpy as np
        import matex_comm
        from matex_comm import _core
        from matex_comm.runtime import world

        def start():
            time.sleep(0.1)
            started.append(_core.Allreduce(0, [np.ones(9, "f")], _core.TYPES["float32"], 1))

        started, thread = [], threading.Thread(target=start)
        thread.start()
        time.sleep(0.5 * matex_comm.rank())  # rank 0 starts its bucket while it waits here
        world.current().numbers(0, "the test")
        thread.join()
        started[0].wait(True)
    """
    run_source(script, tmp_path / "run", 2, {"MATEX_TIMELINE": "trace.json"})
    events = json.loads((tmp_path / "run" / "trace.json").read_text())["traceEvents"]
    slices = sorted((e["pid"], e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert len({tid for pid, tid, *_ in slices if pid == 0}) == 3
    for (*track, begin, length), (*other, following, _) in itertools.pairwise(slices):
        assert track != other or begin + length <= following + 1e-3


@pytest.mark.slow  # Its 40,000 meetings take minutes on cores that other tests are using.
@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_weights_stay_right_when_the_script_keeps_every_block(tmp_path):
    script = """
        import numpy as np, tensorflow as tf

        x, want = np.random.normal(size=(5, 64)).astype("f"), np.zeros((64, 64))
        kernel, rows = tf.Variable(tf.zeros([64, 64])), tf.constant(x)

        @tf.function
        def step():
            return kernel.assign_sub(1e-6 * tf.matmul(rows, rows @ kernel - 1, transpose_a=True))

        kept = [tf.convert_to_tensor(step()) for _ in range(8200)]
        for got in kept:
            want -= 1e-6 * x.T @ (x @ want - 1)
            assert np.abs(got.numpy() - want).max() < 1e-5
        print(np.abs(want).max() > 1e-3)
    """
    assert run_source(script, tmp_path / "run", 2).stdout == "True\n"
