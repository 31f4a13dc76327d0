"""Notebooks under a launcher, and in the kernel that `matex kernel` installs."""

import json
import sys

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from launch import ENVIRONMENT, launcher, run

TWO = launcher(2)
CELL = """
import matex_comm
with open("runs", "a") as file:
    file.write(f"{matex_comm.size()} ranks;")
"""
NBCONVERT = ["jupyter", "nbconvert", "--to", "notebook", "--execute"]


@pytest.fixture
def env(tmp_path):
    """Keeps Jupyter and IPython out of the user's folders."""
    names = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    return {name: str(tmp_path / name.lower()) for name in names}


def write_notebook(path, *cells, kernel="python3"):
    spec = {"name": kernel, "display_name": kernel, "language": "python"}
    cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), path)


@pytest.mark.parametrize(
    "words",
    [
        [*NBCONVERT, "train.ipynb"],
        ["jupyter", "execute", "train.ipynb"],
        ["papermill", "train.ipynb", "trained.ipynb"],
        ["ipython", "train.py"],
    ],
    ids=["nbconvert", "execute", "papermill", "ipython"],
)
def test_a_runner_runs_it_once(words, env, tmp_path):
    write_notebook(tmp_path / "train.ipynb", CELL)
    (tmp_path / "train.py").write_text(CELL)
    done = run([*TWO, *words], tmp_path, env)
    assert (tmp_path / "runs").read_text() == "2 ranks;"
    assert done.stderr.count("matex:") == 1, done.stderr


def test_a_kernel_may_be_slow_to_exit(env, tmp_path):
    write_notebook(tmp_path / "train.ipynb", "import atexit, time; atexit.register(time.sleep, 6)")
    assert run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env).stdout == ""


@pytest.mark.slow
def test_a_notebook_trains_as_it_does_alone(env, tmp_path):
    cell = """
import keras, numpy as np
from matex_comm import _core
keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 64))
model = keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(1)])
model.compile("sgd", "mse")
losses = model.fit(x, x[:, :1], epochs=2, verbose=0).history["loss"]
print([losses, _core.statistics()["collectives"]])
"""
    write_notebook(tmp_path / "train.ipynb", cell)

    def outcome(ranks):
        run([*launcher(ranks), "papermill", "train.ipynb", "trained.ipynb"], tmp_path, env)
        outputs = nbformat.read(tmp_path / "trained.ipynb", 4).cells[0].outputs
        return next(json.loads(output.text) for output in outputs if output.get("name") == "stdout")

    (alone, _), (served, collectives) = outcome(0), outcome(2)
    assert served == pytest.approx(alone, rel=1e-4) and collectives > 16


def test_a_second_kernel_runs_without_the_workers(env, tmp_path):
    for name in ("first.ipynb", "second.ipynb"):
        write_notebook(tmp_path / name, CELL)
    done = run([*TWO, "jupyter", "execute", "first.ipynb", "second.ipynb"], tmp_path, env)
    assert (tmp_path / "runs").read_text() == "2 ranks;1 ranks;"
    assert "A further kernel runs without the workers" in done.stderr


def test_a_kernel_that_never_starts_mpi(env, tmp_path):
    folder = tmp_path / "jupyter_data_dir" / "kernels" / "other"
    folder.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "other", "env": {"MATEX_ENABLE": "0"}}
    (folder / "kernel.json").write_text(json.dumps(spec))
    write_notebook(tmp_path / "train.ipynb", CELL, kernel="other")
    done = run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env)
    assert (tmp_path / "runs").read_text() == "1 ranks;"
    assert "The notebook ran without the workers" in done.stderr


def test_the_kernels_ports_stay_taken_until_it_binds_them(env, tmp_path):
    look_first = """
import errno, json, os, socket, sys
connection = json.load(open(sys.argv[1]))
for port in (value for name, value in connection.items() if name.endswith("_port")):
    try:
        socket.socket().bind((connection["ip"], port))
    except OSError as error:
        print(errno.errorcode[error.errno], file=open("ports", "a"))
os.execv(sys.executable, [sys.executable, "-m", "ipykernel_launcher", "-f", sys.argv[1]])
"""
    folder = tmp_path / "jupyter_data_dir" / "kernels" / "other"
    folder.mkdir(parents=True)
    argv = [sys.executable, "-c", look_first, "{connection_file}"]
    spec = {"argv": argv, "display_name": "other", "env": {"MATEX_ENABLE": "0"}}
    (folder / "kernel.json").write_text(json.dumps(spec))
    write_notebook(tmp_path / "train.ipynb", CELL, kernel="other")
    run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env)
    assert (tmp_path / "ports").read_text().split() == ["EADDRINUSE"] * 5


def test_a_runner_that_fails_before_any_kernel(env, tmp_path):
    done = run([*TWO, "jupyter", "execute", "typo.ipynb"], tmp_path, env, check=False)
    assert done.returncode == 1 and "typo.ipynb" in done.stderr


@pytest.mark.parametrize(
    ("cell", "named"),
    [("1 / 0", "ZeroDivisionError"), ("import os; os.kill(os.getpid(), 9)", "die")],
    ids=["an error", "a dead kernel"],
)
def test_a_failing_notebook_ends_the_job(cell, named, env, tmp_path):
    write_notebook(tmp_path / "train.ipynb", cell)
    done = run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env, check=False)
    assert done.returncode and named in done.stderr


def test_a_runner_refuses_per_rank_mode(env, tmp_path):
    env |= {"MATEX_BATCH": "local"}
    done = run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env, check=False)
    assert done.returncode == 2
    assert "MATEX_BATCH=local would run the notebook on every rank" in done.stderr


def test_a_runner_keeps_its_own_ranks_for_our_kernel(env, tmp_path):
    run(["matex", "kernel", "-n", "5"], tmp_path, env)
    write_notebook(tmp_path / "train.ipynb", CELL, kernel="matex-5")
    run([*TWO, "jupyter", "execute", "train.ipynb"], tmp_path, env)
    assert (tmp_path / "runs").read_text() == "2 ranks;"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["-n", "0"], "-n 0"),
        (["-n", "2", "--name", "../up"], "'../up'"),
        (["-n", "2", "--launcher", "absent -x"], "'absent'"),
    ],
)
def test_matex_kernel_refuses_bad_options(words, named, env, tmp_path):
    done = run(["matex", "kernel", *words], tmp_path, env, check=False)
    assert done.returncode == 2 and named in done.stderr


def execute(client, code, on_print=lambda: None):
    """What a cell prints, and the name of its error."""
    printed = []

    def hear(message):
        if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
            printed.append(message["content"]["text"])
            on_print()

    reply = client.execute_interactive(code, output_hook=hear, timeout=200, stop_on_error=False)
    return "".join(printed).strip(), reply["content"].get("ename")


def test_the_installed_kernel_is_interrupted_restarted_and_shut_down(env, tmp_path, monkeypatch):
    for name, value in {**ENVIRONMENT, **env}.items():
        monkeypatch.setenv(name, value)
    run(["matex", "kernel", "-n", "2"], tmp_path)
    manager, client = start_new_kernel(200, "matex-2", cwd=str(tmp_path))

    def job():
        return psutil.Process(manager.provisioner.pid).children(recursive=True)

    try:
        first = """
import tensorflow as tf
from matex_comm import _core
square = tf.function(lambda x: tf.reduce_sum(x @ x))
step = lambda: int(square(tf.ones((512, 512))))
count = lambda: _core.statistics()["collectives"]
print(step(), flush=True)
while True:
    step()
"""
        assert execute(client, first, manager.interrupt_kernel)[1] == "KeyboardInterrupt"
        again = "n = count(); print(step(), n < count())"
        assert execute(client, again) == (f"{512**3} True", None)

        before = job()
        manager.restart_kernel()
        client.wait_for_ready(200)
        size = "import matex_comm; print(matex_comm.size(), 'step' in globals())"
        assert execute(client, size) == ("2 False", None)
        before += job()
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    _, alive = psutil.wait_procs(before, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_installed_kernel_ends_when_its_server_dies(env, tmp_path):
    server = """
import os, jupyter_client.manager
manager, _ = jupyter_client.manager.start_new_kernel(200, "matex-2")
print(manager.provisioner.pid, flush=True)
os._exit(0)
"""
    run(["matex", "kernel", "-n", "2"], tmp_path, env)
    # The shell reaps the server, and the job holds the output open for as long as it lives.
    done = run(["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", server], tmp_path, env, 100)
    assert done.stdout.split()[0].isdecimal() and "matex: 2 ranks" in done.stderr
