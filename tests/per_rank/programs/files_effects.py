"""Commands, standard input, requests and native libraries: `files_effects.py REPORTS URL`.

Each case has a folder of its own, and returns what every rank must see as the serial run does.
"""

import fileinput
import glob
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from files_cases import attempt, case, engage, run

LARGE = 6 << 20


@case
def standard_input():
    return input(), json.loads(sys.stdin.readline()), sum(map(len, fileinput.input("-")))


@case
def statuses():
    return [
        os.system("exit 3"),
        os.spawnlp(os.P_WAIT, "mkdir", "mkdir", "once"),
        subprocess.run(["mkdir", "made"], check=True).returncode,
        subprocess.call("kill -TERM $$", shell=True),
        subprocess.getstatusoutput("echo out; echo err >&2; exit 2"),
        attempt(subprocess.check_output, ["false"]),
        attempt(subprocess.run, ["no such program"]),
        attempt(lambda: subprocess.run(["sleep", "60"], timeout=0.1)).partition(" after")[0],
        subprocess.run(["cat"], input=b"x" * 300_000, capture_output=True).stdout.count(b"x"),
        os.popen("exit 1").close(),
    ]


@case
def pipes():
    first = subprocess.Popen(["seq", "50000"], stdout=subprocess.PIPE)
    second = subprocess.Popen(["tail", "-n", "1"], stdin=first.stdout, stdout=subprocess.PIPE)
    first.stdout.close()
    seen = [second.communicate(), first.wait()]
    with subprocess.Popen(["cat"], stdin=-1, stdout=-1, text=True, bufsize=1) as echo:
        for word in ("one", "two"):
            print(word, file=echo.stdin)
            seen.append(echo.stdout.readline())
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        seen.append(endless.stdout.readline())
    counter = subprocess.Popen("seq 3; echo once >> log", shell=True, stdout=subprocess.PIPE)
    reader = threading.Thread(target=seen.extend, args=[counter.stdout])
    reader.start()
    while counter.poll() is None:
        time.sleep(0.01)
    reader.join()
    server = subprocess.Popen(["sleep", "60"], start_new_session=True)
    seen.append(server.poll())
    os.killpg(server.pid, signal.SIGTERM)
    return seen, endless.returncode, server.wait(), Path("log").read_text()


@case
def slow_command():
    return os.system("sleep ${PAUSE:-0}; echo done > late"), Path("late").read_text()


@case
def names_that_differ_between_ranks():
    os.mkdir(own := f"run{os.getpid()}")
    subprocess.run(["cp", "old.txt", own], check=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_text("b\na\n")
        os.system(f"sort {folder}/input > {folder}/output; rm {folder}/input")
        seen = os.listdir(folder), Path(folder, "output").read_text(), os.listdir(own)
    shutil.rmtree(own)
    return seen


@case
def copies_that_changed_nothing():
    open("old.txt", "a").close()
    attempt(os.rename, "tree", "old.txt")
    os.system("echo new > old.txt; rmdir tree")
    return Path("old.txt").read_text(), os.listdir()


@case
def a_removed_tree_is_filled_again():
    shutil.rmtree("tree")
    os.system("mkdir tree; for n in $(seq 200); do echo $n > tree/$n; done")
    return len(os.listdir("tree")), Path("tree/200").read_text()


def log_square(number):
    with open("log", "a") as log:
        log.write("square\n")
    return number**2


@case
def joblib_workers():
    import joblib

    squares = joblib.Parallel(2)(joblib.delayed(log_square)(n) for n in range(3))
    return squares, Path("log").read_text()


@case
def requests_that_change_something():
    import requests

    url = sys.argv[2]
    with urllib.request.urlopen(f"{url}/urllib", b"loss=1") as answer:
        seen = [answer.status, answer.read(), answer.headers["X-Count"]]
    answer = requests.post(f"{url}/requests", json={"loss": 1})
    seen += [answer.status_code, answer.text, attempt(urllib.request.urlopen, f"{url}/deny", b"")]
    return seen, attempt(requests.post, f"{url}/drop").partition(":")[0]


@case
def parquet():
    import pandas as pd
    import pyarrow.parquet as pq

    frame = pd.DataFrame({"x": range(6), "part": list("aabbcc")})
    os.mkdir("out")
    frame.to_parquet("out/parts", partition_cols=["part"])
    frame.to_parquet("out/plain.parquet")
    with open("out/named.parquet", "wb") as stream:  # as pandas 2 does it
        pq.write_table(pq.read_table("out/plain.parquet"), stream.name)
    frames = (pd.read_parquet(f"out/{n}") for n in ("parts", "plain.parquet", "named.parquet"))
    seen = [(sorted(read["x"]), sorted(read["part"])) for read in frames]
    seen.append(len(glob.glob("out/parts/*/*")))
    shutil.rmtree("out")
    return seen


@case
def database_of_a_killed_program():
    database = sqlite3.connect("killed.db")
    rows = database.execute("select * from runs").fetchall()
    database.close()
    return rows


@case
def virtual_dataset():
    import h5py

    layout = h5py.VirtualLayout((2, 2), "i")
    with h5py.File("new.h5", "w") as new:
        new["x"] = [3, 4]
    for row, name in enumerate(["source.h5", "new.h5"]):
        layout[row] = h5py.VirtualSource(name, "x", (2,))
    with h5py.File("all.h5", "w") as everything:
        everything.create_virtual_dataset("x", layout)
    with h5py.File("all.h5") as everything:
        return everything["x"][:].tolist(), os.path.abspath(everything.filename)


def scratch_is_small():
    """Where ranks share the disk, none holds a copy of a large file."""
    from matex_comm.replicas import files

    with files.untouched():
        found = Path(os.environ["TMPDIR"]).glob("matex-*/upper/**/large[!_]*")
        return "separate" in sys.argv or all(map(os.path.islink, found))


@case
def large_files_are_not_copied():
    os.chmod("large0", 0o600)
    os.rename("large0", "tree/large0")
    Path("tree/note").write_text("note")
    shutil.move("tree", "moved")
    os.rename("moved/large0", own := f"large{os.getpid()}")
    size = len(Path(own).read_bytes())
    small = scratch_is_small()
    os.remove(own)
    return small, size, sorted(os.listdir("moved")), Path("moved/note").read_text()


@case
def kept_checkpoints_leave_the_scratch():
    from matex_comm.runtime import world

    os.mkdir("kept")
    for epoch in range(3):
        Path(f"kept/large{epoch}").write_bytes(bytes(LARGE))
    time.sleep(0.5)
    world.current().numbers(0, "a step")
    Path("kept/log").write_text("next")
    world.current().numbers(0, "a step")
    return scratch_is_small(), sorted(os.listdir("kept")), os.path.getsize("kept/large0")


if __name__ == "__main__":
    engage()
    run()
