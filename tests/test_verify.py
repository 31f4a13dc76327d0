"""`matex verify` and `matex bench`, as a user runs them."""

import json
import sys

import numpy as np
from launch import launcher, run

MATEX = [sys.executable, "-m", "matex_comm.cli"]
SCRIPT = """
import os
import keras
import numpy as np

x = np.load("x.npy")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="only")])
model.compile(keras.optimizers.SGD(0.1), "mse")
open("notes.txt", "w").write("overwritten")
model.fit(x, np.random.default_rng().random((16, 2)), batch_size=8)
if os.environ["MATEX_ENABLE"] == "1":
    model.layers[0].bias.assign([{nudge}, 0] + model.layers[0].bias)
model.fit(x, x[:, :2], batch_size=8, epochs=50)
"""


def verify(folder, nudge, *options):
    np.save(folder / "x.npy", np.random.default_rng(0).random((16, 4)))
    (folder / "notes.txt").write_text("mine")
    (folder / "train.py").write_text(SCRIPT.format(nudge=nudge))
    return run([*MATEX, "verify", "--steps", "5", *options, "train.py"], folder, check=False)


def test_runs_that_agree_leave_only_the_plot(tmp_path):
    result = verify(tmp_path, 0, "--plot", "losses.png")
    assert result.returncode == 0, result.stderr
    assert "100% of the arithmetic" in result.stdout
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 4


def test_runs_that_part_name_the_step_and_the_variable(tmp_path):
    result = verify(tmp_path, 1)
    assert result.returncode == 1, result.stderr
    assert "part at step 3, in " in result.stdout and "only/bias" in result.stdout


def test_a_missing_script_is_named(tmp_path):
    result = run([*MATEX, "verify", "absent.py"], tmp_path, check=False)
    assert result.returncode == 2 and "'absent.py': there is no such file" in result.stderr


def test_bench_times_every_contender(tmp_path):
    options = ["--largest", "1", "--rounds", "2", "--json", "times.json"]
    run([*launcher(2), *MATEX, "bench", *options], tmp_path)
    times = json.loads((tmp_path / "times.json").read_text())
    assert list(times["allreduce of 1048576 B"]) == ["MPI", "ours", "ours, copied out"]
    assert len(times["500 tensors of 1 KiB"]["ours, fused"]) == 2
