"""The paths for GPUs, against mocks of TensorFlow's list of devices, of CUDA and of NCCL."""

import json
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from launch import launcher, run, run_source

PROGRAMS = Path(__file__).parent / "programs"
PER_RANK = {"MATEX_MODE": "per-rank", "MATEX_OUTPUT": "rank0"}
PLACE = """
    import json, os
    from unittest import mock
    import tensorflow as tf
    from matex_comm.runtime import log, world
    from matex_comm.tensorflow import devices

    ranks = world.current()
    ranks.served = True  # for the notices

    def placed(visible, installed="wxyz", files=(), listed=None, fails=None):
        "The GPU, its number for CUDA, whether it takes memory as needed, and the notices."
        devices._choice, notices, configs = devices._Choice(), [], []
        ranks.views = ranks.allgather(ranks.views[ranks.rank]._replace(files=files), "the test")
        log.notice = notices.append
        with mock.patch.object(tf, "config") as config, mock.patch.object(devices, "_core") as core:
            config.list_physical_devices.return_value = list(installed)
            config.get_visible_devices.return_value = list(visible)
            config.get_logical_device_configuration.return_value = None
            core.use_cuda.side_effect = fails
            if listed == "all":
                devices.list_devices(configs.append)
                return configs[0].gpu_options.visible_device_list, devices._choice.is_made
            if listed is None:
                devices.before_first_op(id, mock.Mock(_initialized=False))
            else:
                own = tf.compat.v1.ConfigProto(gpu_options={"visible_device_list": listed})
                devices.new_session(lambda *args: configs.append(args[3]), None, config=own)
                return configs[0].gpu_options.visible_device_list, notices
            if not config.set_visible_devices.called:
                return None
            gpu, grows = config.set_visible_devices.call_args[0][0], config.experimental.mock_calls
            return gpu, core.use_cuda.call_args[0][1], bool(grows), notices

    mine = {
        "none": placed(""),
        "two": placed("yz"),
        "picked": placed("w"),
        "too few": placed("w", "w"),
        "one for each task": placed("w", "w", files=(ranks.rank,)),
        "no driver": placed("yz", fails=OSError("no driver")),
        "session": placed("wxyz", listed=""),
        "listing": placed("wxyz", listed="all"),
        "session's pick": placed("wxyz", listed="2"),
    }
    from tensorflow.python.client import device_lib

    mine["chosen"] = []
    for ask in (tf.test.is_gpu_available, tf.test.gpu_device_name, device_lib.list_local_devices):
        devices._choice = devices._Choice()
        ask()
        mine["chosen"].append(devices._choice.is_made)
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    mine["picked by variable"] = placed("z", "z")
    everyones, ranks.served = ranks.allgather(mine, "the test"), False
    ranks.rank or print(json.dumps(everyones))
"""


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    """By case, for ranks 0 and 2 on one host and rank 1 on another."""
    folder = tmp_path_factory.mktemp("devices") / "run"
    ranks = json.loads(run_source(PLACE, folder, 3, {"_MATEX_HOSTS": "a,b,a", **PER_RANK}).stdout)
    return {case: [rank[case] for rank in ranks] for case in ranks[0]}


def test_the_ranks_of_a_host_take_its_gpus_in_turn(placed):
    assert placed["none"] == [None] * 3
    assert placed["two"] == [["y", 2, False, []], ["y", 2, False, []], ["z", 3, False, []]]
    assert placed["session"] == [["0", []], ["0", []], ["1", []]]


def test_a_listing_of_devices_starts_only_the_ranks_own_gpu(placed):
    assert placed["listing"] == [["0", True], ["0", True], ["1", True]]


def test_tensorflows_questions_about_gpus_all_choose_one_first(placed):
    assert placed["chosen"] == [[True] * 3] * 3


def test_a_gpu_for_each_task_is_no_crowd(placed):
    assert placed["one for each task"] == [["w", 0, False, []]] * 3


def test_ranks_that_share_a_gpu_say_why(placed):
    first, other_host, _ = placed["too few"]
    assert first[2] and "2 ranks share 1 GPU" in first[3][0] and "one rank for each" in first[3][0]
    assert other_host == ["w", 0, False, []]
    for case in ("picked", "picked by variable", "session's pick"):
        assert "the script picks its GPU itself" in placed[case][0][-1][0]


def test_a_missing_driver_is_said(placed):
    assert "Buffers are not pinned with CUDA (no driver)" in placed["no driver"][0][3][0]


@pytest.fixture(scope="module")
def on_mock(tmp_path_factory):
    [version] = {metadata.version(name) for name in metadata.packages_distributions()["tensorflow"]}
    if tuple(map(int, version.split(".")[:2])) < (2, 19):
        pytest.skip("this TensorFlow has no interface for custom calls")
    folder = tmp_path_factory.mktemp("mock_gpu")
    run([shutil.which("cc"), "-shared", "-fPIC", PROGRAMS / "mock_gpu.c", "-o", "gpu.so"], folder)
    program = [sys.executable, PROGRAMS / "mock_gpu.py", folder / "gpu.so"]

    def launch(*words, ranks=2, check=True):
        env = {"CUDA_VISIBLE_DEVICES": "", **PER_RANK}
        return run([*launcher(ranks), *program, *words], folder, env, timeout=600, check=check)

    return launch


@pytest.fixture(scope="module")
def trained(on_mock):
    return json.loads(on_mock().stdout)


FAULTS = {
    "refusal": "CUDA or NCCL gave error 1",
    "network": "CUDA or NCCL gave error 6 on rank 1",
    "hang": "at NCCL's collectives on the GPU",
    "midway": "A rank failed in the middle of a compiled step",
    "full": "has no room for",
    "moved": "XLA moved a buffer",
}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "says"), FAULTS.items(), ids=FAULTS)
def test_a_fault_inside_a_program_ends_the_job(on_mock, fault, says):
    result = on_mock(fault, check=False)
    assert result.returncode and says in result.stderr


@pytest.mark.slow
def test_at_three_ranks_a_move_is_staged_only_if_the_others_terms_overlap(on_mock):
    outcome = json.loads(on_mock("collectives", ranks=3).stdout)
    # Two of the moves are such, in a program and in a graph.
    assert outcome == {"transport": "NCCL", "notices": [], "failures": [[], []], "staged": 4}


def test_without_xlas_interface_the_collectives_stay_outside(trained):
    old = trained["old"]
    assert old["transport"] is None and "MatexOnGpu" in old["ops"]
    assert "A compiled step runs as many XLA programs" in old["notices"][0]


def test_an_embeddings_gradient_is_summed_once_for_all_ranks(trained):
    assert "UnsortedSegmentMin" in trained["own"]["ops"]


def test_a_table_is_filled_from_the_sums_at_its_rows_first_mentions(trained):
    error, is_restated = trained["table"]
    assert error < 1e-5 and is_restated


def test_cudnns_ops_give_the_serial_values_from_a_ranks_rows(trained):
    error, rows = trained["cudnn"]
    assert error < 1e-3 and rows == [4]


@pytest.mark.parametrize("case", ["own", "not compiled", "shared", "connection", "old"])
def test_every_way_gives_the_serial_weights(trained, case):
    assert trained[case]["error"] < 1e-5 and trained[case]["identical"]


@pytest.mark.parametrize("case", ["own", "not compiled", "shared"])
def test_moves_and_replicas_give_what_the_cores_ops_give(trained, case):
    assert trained[case]["failures"] == []


@pytest.mark.parametrize("case", ["own", "not compiled"])
def test_with_nccl_nothing_is_copied_to_the_host(trained, case):
    assert (trained["own"]["transport"], trained["own"]["notices"]) == ("NCCL", [])
    calls, ops = trained[case]["calls"], trained[case]["ops"]
    assert calls["ncclAllReduce"] and "cuMemcpyDtoHAsync" not in calls
    assert trained[case]["staged moves"] == 0
    assert not {"MatexStart", "MatexWait"} & {*ops}


@pytest.mark.parametrize("case", ["own", "not compiled"])
def test_nccl_sums_gradients_beside_backprop(trained, case):
    assert trained[case]["calls"]["sums beside the computing stream"]


def test_the_hosts_meet_twice_in_a_program_however_many_sums_it_has(trained):
    """And once before it, to compare their data."""
    assert trained["exchanges"] == [[3, 2], [3, 7]]


@pytest.mark.parametrize("case", ["shared", "connection"])
def test_without_nccl_buffers_are_staged(trained, case):
    staged = trained[case]
    assert staged["transport"] == "pinned buffers" and "ncclAllReduce" not in staged["calls"]
    assert staged["calls"]["cuMemcpyDtoHAsync"] and staged["pinned"]


@pytest.mark.parametrize(
    ("case", "says"),
    [
        ("shared", None),
        ("missing", "no such library"),
        ("connection", "its first collective gave error 6 on rank 1"),
        ("silence", "took over 0 s"),
        ("wrong", "a wrong sum"),
    ],
)
def test_a_start_of_nccl_that_fails_is_said(trained, case, says):
    found = ["NCCL is not used" in notice and says in notice for notice in trained[case]["notices"]]
    assert found == [True] * bool(says) and trained[case]["transport"] == "pinned buffers"
