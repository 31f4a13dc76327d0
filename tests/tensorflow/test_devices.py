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
        "session's pick": placed("wxyz", listed="2"),
    }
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
    command = [*launcher(2), sys.executable, PROGRAMS / "mock_gpu.py", folder / "gpu.so"]
    return lambda *fault: run(
        [*command, *fault], folder, {"CUDA_VISIBLE_DEVICES": "", **PER_RANK}, check=not fault
    )


@pytest.fixture(scope="module")
def trained(on_mock):
    return json.loads(on_mock().stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "says"), [("nccl", "CUDA or NCCL gave error 1"), ("moved", "XLA moved a buffer")]
)
def test_a_fault_inside_a_program_ends_the_job(on_mock, fault, says):
    result = on_mock(fault)
    assert result.returncode and says in result.stderr


def test_without_xlas_interface_the_collectives_stay_outside(trained):
    old = trained["old"]
    assert old["transport"] is None and "MatexSum" in old["ops"]
    assert "A compiled step runs as many XLA programs" in old["notices"][0]


def test_an_embeddings_gradient_is_summed_once_for_all_ranks(trained):
    assert "UnsortedSegmentMin" in trained["own"]["ops"]


@pytest.mark.parametrize("case", ["own", "shared", "missing", "wrong", "old"])
def test_every_way_gives_the_serial_weights(trained, case):
    assert trained[case]["error"] < 1e-5 and trained[case]["identical"]


def test_with_nccl_nothing_is_copied_to_the_host(trained):
    own = trained["own"]
    assert (own["transport"], own["notices"], own["copied"]) == ("NCCL", [], 0) and own["sums"]


@pytest.mark.parametrize(
    ("case", "says"), [("shared", None), ("missing", "no such library"), ("wrong", "a wrong sum")]
)
def test_without_nccl_buffers_are_staged(trained, case, says):
    staged = trained[case]
    assert (staged["transport"], staged["sums"]) == ("pinned buffers", 0)
    assert staged["copied"] and staged["pinned"]
    found = ["NCCL is not used" in notice and says in notice for notice in staged["notices"]]
    assert found == [True] * bool(says)
