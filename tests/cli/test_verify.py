"""`matex verify` and `matex bench`, as a user runs them."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from launch import launcher, run, run_source

from matex_comm.cli.verify import measures
from matex_comm.cli.verify.record import LOSS, Difference, Folder, Place, Record, Step
from matex_comm.cli.verify.verdict import judge

MATEX = [sys.executable, "-m", "matex_comm.cli"]
PROGRAMS = Path(__file__).parent / "programs"


def marked_lines(program):
    """The line of each comment that follows a call."""
    lines = (PROGRAMS / program).read_text().splitlines()
    found = (re.search(r"\)  # (.*)", line) for line in lines)
    return {mark[1]: f"train.py:{number}" for number, mark in enumerate(found, 1) if mark}


SOUND, FAULTS = marked_lines("verify_sound.py"), marked_lines("verify_faulty.py")


def verify(folder, program, *options):
    shutil.copy(PROGRAMS / program, folder / "train.py")
    return run([*MATEX, "verify", *options, "train.py"], folder, timeout=600, check=False)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    np.save(folder / "x.npy", np.random.default_rng(0).random((40, 6, 6, 1), "float32"))
    (folder / "notes.txt").write_text("mine")
    return folder, verify(folder, "verify_sound.py", "--steps", "4", "--plot", "losses.png")


def test_sound_nets_raise_no_alarm_with_adam_and_rmsprop(sound):
    _, result = sound
    assert result.returncode == 0, result.stdout + result.stderr
    assert "100% of the arithmetic" in result.stdout
    assert re.search("Rounding: .*before/bias", result.stdout)


@pytest.mark.parametrize("mark", [mark for mark in SOUND if mark != "command"])
def test_every_kind_of_step_is_compared(sound, mark):
    assert re.search(rf"^{SOUND[mark]}: .* 4  \d", sound[1].stdout, re.MULTILINE)


def test_only_the_plot_is_left_and_no_command_gets_a_half_trained_model(sound):
    folder, result = sound
    assert f"from {SOUND['command']}, where it runs a command" in result.stdout
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.iterdir())) == 4


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    result = verify(tmp_path_factory.mktemp("faulty"), "verify_faulty.py", "--steps", "3")
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_raises_an_alarm_at_its_line(faulty, fault):
    details = {
        "a row is lost": "has the shape (10, 2), but alone (11, 2)",
        "a weight moves between steps": "at step 3, in moved",
        "a gradient is 5% too large": "first/",
        "a step too many": "is taken only in parallel",
    }
    [line] = re.findall(rf"The runs part .*\({FAULTS[fault]}:.*", faulty)
    assert details.get(fault, "differs by") in line


@pytest.mark.slow
def test_a_fault_raises_no_alarm_at_later_lines(faulty):
    assert faulty.count("The runs part") == len(FAULTS)


@pytest.mark.slow
def test_data_from_the_clock_is_named_and_not_taken_for_a_fault(faulty):
    [doubt] = re.findall("Even two serial runs differ at .*", faulty)
    assert "'on_the_clock'" in doubt


PER_RANK = """
import keras, matex_comm, numpy as np
x = np.random.rand(256, 64)
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, x[:, :1], batch_size=16, epochs=50)
if matex_comm.rank() == 0:
    model.save("best.keras")
    keras.models.load_model("best.keras")
model.evaluate(x, x[:, :1])
"""


@pytest.mark.slow
def test_a_per_rank_script_is_compared_and_its_checkpoint_survives(tmp_path):
    (tmp_path / "train.py").write_text(PER_RANK)
    (tmp_path / "best.keras").write_text("mine")
    out = run([*MATEX, "verify", "--steps", "3", "train.py"], tmp_path).stdout
    assert "train.py:10: evaluate" in out and "100% of the arithmetic" in out
    assert (tmp_path / "best.keras").read_text() == "mine"


ENDLESS = """
    import numpy as np, os, sys
    from matex_comm.cli.verify import record, recorder

    recorder._LEAST_PATIENCE = 0.2
    steps = recorder.Recorder(record.Folder("."), os.environ["RUN"], 3)
    train = recorder.Call("train", lambda: 1.0, list, lambda x: [("x", np.array(x))], loss=float)
    for _ in range(50):
        steps.take(train)
    steps.take(train._replace(action="test", loss=None))
    while True:
        steps.take(train)
"""


def test_a_loop_is_followed_past_its_first_steps_but_not_for_ever(tmp_path):
    for name in ("serial", "parallel"):
        run_source(ENDLESS, tmp_path / "run", 0, {"RUN": name}, timeout=30)
    serial, other = (Folder(tmp_path / "run").get(name) for name in ("serial", "parallel"))
    assert [place.action for place, _ in serial.steps] == ["train"] * 3 + ["test"] + ["train"] * 3
    assert list(other.steps) == list(serial.steps)
    assert "where it came to no new step" in serial.cut


HERE = Place("train.py:1", "fit", True)


def record(*steps):
    return Record(
        {
            (HERE, number): Step(differences={k: Difference(size) for k, size in sizes.items()})
            for number, sizes in enumerate(steps, 1)
        }
    )


def verdict(parallel, *controls):
    return judge(record({}, {}, {}), record(*parallel), [record(*c) for c in controls], 1e-3)


def test_a_kink_that_a_control_run_crosses_excuses_only_its_step():
    calm, kink = {LOSS: 1e-6, "kernel": 1e-6}, {LOSS: 1e-6, "kernel": 0.02}
    assert verdict([calm, kink, calm], [calm] * 3).faults
    excused = verdict([calm, kink, calm], [calm] * 3, [calm, kink, calm])
    assert excused.rounding and not excused.faults and not excused.unsteady
    assert [each.step for each in verdict([kink] * 3, [calm, kink, calm]).faults] == [1, 3]


def test_a_script_that_does_not_repeat_itself_is_neither_passed_nor_failed():
    noisy = [{LOSS: 0.2, "kernel": 0.9}] * 3
    for unsure in (verdict(noisy, noisy), verdict([{}, {}], [{}])):
        assert HERE in unsure.unsteady and not unsure.faults


def test_a_few_values_that_are_all_rounding_leave_no_doubt():
    steps = [{LOSS: 0.0, "kernel": 0.0, "moment": 1e-6, "bias": 1.2, "its moment": 0.9}] * 3
    excused = verdict(steps, steps)
    assert excused.rounding and not excused.faults and not excused.unsteady


@pytest.mark.parametrize(
    ("ours", "theirs", "size"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0], 0),
        ([math.nan, 1.0], [0.0, 1.0], math.inf),
        ([-math.inf], [math.inf], math.inf),
        (np.float32([1]), np.float64([1]), math.inf),
        ([1e-9], [2e-9], 0.5),
        ([2**62, 1], [2**62 + 1, 1], 0.5),
        ([], [], 0),
    ],
)
def test_differences(ours, theirs, size):
    assert measures.difference(np.array(ours), np.array(theirs)).size == pytest.approx(size)


def test_a_missing_script_is_named(tmp_path):
    result = run([*MATEX, "verify", "absent.py"], tmp_path, check=False)
    assert result.returncode == 2 and "'absent.py': there is no such file" in result.stderr


def test_bench_times_every_contender(tmp_path):
    options = ["--largest", "1", "--rounds", "2", "--json", "times.json"]
    run([*launcher(2), *MATEX, "bench", *options], tmp_path)
    times = json.loads((tmp_path / "times.json").read_text())
    assert list(times["allreduce of 1048576 B"]) == ["MPI", "ours", "ours, copied out"]
    assert len(times["500 tensors of 1 KiB"]["ours, fused"]) == 2
