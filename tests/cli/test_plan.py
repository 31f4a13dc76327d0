"""`matex plan` as a user runs it, and its model of a step."""

import json
import re
import sys

import numpy as np
import psutil
import pytest
from launch import ENVIRONMENT, run

from matex_comm.cli import main
from matex_comm.cli.rehearser import Script
from matex_comm.forecast import boxes, model, plot
from matex_comm.forecast.costs import Cost, Kind, Place
from matex_comm.forecast.model import Cluster, Event, Link, Peers, Rehearsal
from matex_comm.forecast.report import Report

FIT = """\
import keras, numpy as np
x = np.load("x.npy")
open("notes.txt", "w").write("overwritten")
model = keras.Sequential([
    keras.Input((32, 32, 3)),
    keras.layers.Conv2D(32, 3),
    keras.layers.Conv2D(64, 5, name="costly"),
    keras.layers.GlobalMaxPooling2D(),
    keras.layers.BatchNormalization(),
    keras.layers.Dense(1024),
    keras.layers.Dense(1024),
])
model.compile("sgd", "mse")
model.fit(x, np.ones((640, 1024)), batch_size=32, epochs=500)
"""
# The first start has eager steps for one rehearsal, and then others. The second has TF 1 steps.
TWO_STYLES = """\
import matex_comm, tensorflow as tf
is_first = matex_comm.size() == 4
x, dense = tf.ones((64, 128)), tf.keras.layers.Dense(256, use_bias=False)
dense.build(x.shape)
for _ in range(4 * is_first):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(dense(x))
    tape.gradient(loss, dense.trainable_variables)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    x = tf.compat.v1.placeholder(tf.float32, (None, 128))
    y = x @ tf.compat.v1.get_variable("w", (128, 32 + is_first))
    train = tf.compat.v1.train.GradientDescentOptimizer(0).minimize(tf.reduce_sum(y))
    session.run(tf.compat.v1.global_variables_initializer())
    for _ in range(20):
        assert session.run([train, y], {x: [[1] * 128] * 64})[1].shape[0] == 64
"""
# Its first layer is wide, so that between hosts it lies in shards, which the callback reads.
DECODING = """\
import keras, numpy as np, tensorflow as tf
jpeg = tf.io.encode_jpeg(np.random.randint(256, size=(400, 400, 3), dtype="uint8"))
def load(jpeg):
    return tf.reshape(tf.image.resize(tf.io.decode_jpeg(jpeg), (19, 19)) / 255, [1083]), 1.0
data = tf.data.Dataset.from_tensor_slices([jpeg] * 1600).map(load).batch(16)
model = keras.Sequential([keras.Input((1083,)), keras.layers.Dense(1024), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.0), "mse")
def read(batch, logs):
    assert model.weights[0].numpy().shape == (1083, 1024)
model.fit(data, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=read)])
"""
# One image: its lines are cut, the segments' sums are divided by, and the kernels lie in shards.
ONE_SAMPLE = """\
import keras, numpy as np, tensorflow as tf
first, second = (keras.layers.Conv2D(64, 3, padding="same") for _ in range(2))
optimizer, ids = keras.optimizers.Adam(), np.arange(96 * 96) % 1000
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        y = tf.exp(tf.tanh(tf.reshape(second(first(x)), [-1, 64])))
        loss = tf.reduce_mean((y / tf.gather(tf.math.unsorted_segment_sum(y, ids, 1000), ids)) ** 2)
    weights = first.weights + second.weights
    optimizer.apply(tape.gradient(loss, weights), weights)
    return loss
x = tf.random.normal((1, 96, 96, 64))
for _ in range(100):
    assert np.isfinite(step(x))
"""
SLOW = Link(latency=0, bandwidth=100)


def test_it_names_layers_and_lines_and_leaves_only_the_plot(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((640, 32, 32, 3), "f"))
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "train.py").write_text(FIT)
    times = {"MPI": [4e-6], "ours": [1e-5]}, {"MPI": [1], "ours": [0.004]}
    bench = {f"allreduce of {size} B": each for size, each in zip((4, 10**6), times)}
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    options = ["--link", "bench.json", "--ranks", "8", "--ranks-per-host", "2", "--steps", "2"]
    command = [sys.executable, "-m", "matex_comm.cli", "plan", *options, "--plot", "plan.png"]
    result = run([*command, "train.py"], tmp_path)
    assert re.search(r"Divided\ncostly \(Conv2D\) +train.py:7 .* (9\d|100)%\n", result.stdout)
    assert "links of 2 Gbit/s and 4 µs" in result.stdout
    rows = re.findall(r"^ +(\d+) +(\d+) +\S+ +(\S+) .* (\w+)$", result.stdout, re.MULTILINE)
    assert [(ranks, hosts, float(link) > 0, label) for ranks, hosts, link, label in rows] == [
        ("1", "1", False, "measured"),
        ("2", "1", False, "estimate"),
        ("8", "4", True, "projection"),
    ]
    assert re.search(r"How they divide a step\n +2  2: the batch", result.stdout)
    assert "Two real ranks here" in result.stdout, result.stderr
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.slow
def test_a_rehearsal_has_the_bytes_of_eager_and_tf1_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TWO_STYLES)
    cluster = Cluster(Link(0, 1e12))
    rehearsals = Script(["train.py"], 1, 200).rehearse([(4, cluster), (8, cluster)])
    for rehearsal, width in zip(rehearsals, (256, 32), strict=True):
        sizes = {(event.kind, event.amount) for event in rehearsal.events}
        assert rehearsal.divided == 1
        assert ("start", 128 * width * 4) in sizes  # the gradient
        assert ("sum", 64 * width * 4 // 2) in sizes  # the gathered output counts half
        assert ("sum", 64 * 128 * 4 // 2) in sizes  # and so does the batch that rank 0 deals


def test_a_rehearsal_has_divided_input_and_whole_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(DECODING)
    cluster = Cluster(Link(0, 1e8))
    for each in Script(["train.py"], 2, 200).rehearse([(2, cluster), (4, cluster)]):
        assert "loading" in {event.kind for event in each.events}
        assert not [event for event in each.events if event.kind == "start" and event.amount > 1e6]


def test_a_rehearsal_of_one_sample_has_its_halos_and_its_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(ONE_SAMPLE)
    cluster = Cluster(Link(0, 1e10))
    for each in Script(["train.py"], 1, 200).rehearse([(4, cluster), (8, cluster)]):
        assert each.divided == 1
        assert each.splits.startswith(f"{each.ranks}: each sample") and "in shards" in each.splits
        moves = {(event.amount, event.peers) for event in each.events if event.kind == "move"}
        assert (2 * 96 * 64 * 4, Peers(2, each.ranks)) in moves  # a line from each neighbour
        # The two kernels are gathered and their gradients scattered, at half a sum's cost each.
        started = sum(event.amount for event in each.events if event.kind == "start") / each.steps
        assert started == pytest.approx(2 * 9 * 64 * 64 * 4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "source", "phrase"),
    [
        ([], "pass", "ended before 13 training steps"),
        ([], "raise KeyError('mine')", "KeyError: 'mine'"),
        (["--timeout", "0.5"], "import time; time.sleep(60)", "Raise --timeout"),
        (["--link", "absent.json"], "", "--link absent.json is no number, nor a file"),
        (["--link", "train.py"], "[1]", "not a file that matex bench wrote"),
        (["--link", "0"], "", "--link 0 --latency 20 is not valid"),
        (["--ranks", "1,x"], "", "--ranks 1,x is not valid"),
        (["--steps", "0"], "", "--steps 0 is not valid"),
        (["--cores", "99999"], "", "--cores 99999 cannot be timed here"),
        (["--plot", "absent/a.png"], "", "its folder does not exist"),
    ],
)
def test_it_refuses_with_a_reason(options, source, phrase, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(source)
    assert main(["plan", *options, "train.py"]) == 2
    assert phrase in capsys.readouterr().err


def test_a_signal_ends_the_script_too(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "train.py").write_text(
        "import os, signal, time; time.sleep(0.1); os.kill(os.getppid(), signal.SIGTERM); "
        "time.sleep(60)"
    )
    command = [sys.executable, "-m", "matex_comm.cli", "plan", "train.py"]
    result = run(command, tmp_path, {"TMPDIR": str(tmp_path / "scratch")}, check=False)
    assert result.returncode == 143
    assert not list((tmp_path / "scratch").glob("matex-*"))
    running = psutil.process_iter(["cmdline"])
    assert not [p for p in running if str(tmp_path / "train.py") in (p.info["cmdline"] or ())]


def rehearsal(ranks, seconds, *events, label="x"):
    costs = [Cost(Kind.DIVIDED, Place(label, "a.py:1"), seconds)]
    return Rehearsal(ranks, seconds, 1, list(events), costs, 0, 1)


def test_buckets_travel_in_turn_behind_backprop():
    starts = [Event(2, "start", 300, slot=0), Event(3, "start", 400, slot=1)]
    step = rehearsal(2, 10, *starts, Event(6, "wait", 0, slot=0), Event(7, "wait", 0, slot=1))
    assert model.forecast(step, Cluster(SLOW)).seconds == 12  # the second arrives at 9
    assert model.forecast(step, Cluster(SLOW, compressed=True)).seconds == 10
    assert model.forecast(step, Cluster(SLOW, ranks_per_host=2)).seconds == 10


def test_a_host_divides_the_update_and_all_ranks_the_input():
    step = rehearsal(4, 10, Event(4, "loading", 4), Event(5, "sum", 100), Event(9, "update", 2))
    assert model.forecast(step, Cluster(SLOW, crowding=2)).seconds == 7 + 1.5
    assert model.forecast(step, Cluster(SLOW, 2, crowding=2)).seconds == 2 * 6 + 1


@pytest.mark.parametrize(
    ("shape", "held", "start", "size", "adds", "halo", "expected"),
    [
        pytest.param([8, 5], [0, 0], [-2, -1], [12, 7], False, 0, (20, 2), id="halo"),
        pytest.param([12, 5], [-2, 0], [0, 0], [8, 5], True, 0, (20, 2), id="its gradient"),
        pytest.param([8, 5], [0, 0], [-3, 0], [11, -1], False, 0, (15, 1), id="causal"),
        pytest.param([8, 5], [0, 0], [0, 0], [8, 5], True, 0, (0, 1), id="no halo"),
        pytest.param([8, 5], [0, 0], [0, 0], [32, 5], False, None, (120, 3), id="gather"),
        pytest.param([8, 20], [0, 0], [0, 0], [32, 5], False, None, (120, 3), id="all-to-all"),
        pytest.param([32, 5], [0, 0], [0, 0], [8, 5], True, None, (120, 3), id="reduce-scatter"),
        pytest.param([], [], [], [], True, None, (3, 3), id="sum"),
    ],
)
def test_what_a_move_among_four_exchanges(shape, held, start, size, adds, halo, expected):
    assert boxes.exchanged([4, 0, 1, *held, *start, *size], shape, adds, halo) == expected


@pytest.mark.parametrize(
    ("peers", "seconds"),
    [
        pytest.param(Peers(2, 16), 3, id="only a host's outer halos cross"),
        pytest.param(Peers(2, 4), 0, id="a group within a host"),
        pytest.param(Peers(2, 4, stride=4), 12, id="a group with a rank on each host"),
        pytest.param(Peers(15, 16), 12 * 12 / 15, id="all-to-all"),
    ],
)
def test_a_move_takes_the_link_for_its_peers_on_other_hosts(peers, seconds):
    step = rehearsal(16, 10, Event(5, "move", 300, peers=peers))
    assert model.forecast(step, Cluster(SLOW, ranks_per_host=4)).waiting == pytest.approx(seconds)


def test_the_advice_is_the_fewest_ranks_near_the_best_and_names_stay_text(tmp_path):
    name = r"$\frac$ <b>"
    times = {1: 16, 2: 8, 4: 9, 8: 4.5, 16: 4}
    report = Report([rehearsal(*pair, label=name) for pair in times.items()], Cluster(SLOW))
    assert report.advice() == "Little is gained past 8 ranks."
    plot.draw(report, str(tmp_path / "plan.svg"))
    assert r"$\frac$ &lt;b&gt;" in (tmp_path / "plan.svg").read_text()


def test_a_pair_that_fails_is_told_of_and_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "train.py").write_text("raise SystemExit(3)")
    cluster = Cluster(SLOW, ranks_per_host=2)
    assert Script(["train.py"], 1, 60).calibrate(cluster, rehearsal(2, 1)) == cluster
    assert "Two real ranks could not be timed" in capsys.readouterr().err
