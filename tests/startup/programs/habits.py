"""Things that ordinary scripts do, and that would clash or repeat if they ran on every rank.

Each prints a line that must be the same alone and under a launcher.
"""

import ctypes
import fcntl
import importlib
import multiprocessing
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import matex_comm

HABITS = []
habit = HABITS.append


def append(name):
    with open(name, "a") as file:
        file.write("x")
    return Path(name).read_text()


@habit
def appends_to_a_file():
    return append("log")


@habit
def makes_and_removes_a_folder():
    os.mkdir("fresh")
    shutil.rmtree("fresh")
    return os.path.exists("fresh")


@habit
def inserts_a_row():
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (n)")
        database.execute("insert into runs values (1)")
        return database.execute("select count(*) from runs").fetchone()


@habit
def writes_from_native_code():
    libc = ctypes.CDLL(None)
    libc.write(libc.open(b"native", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), b"x", 1)
    return Path("native").read_text()


@habit
def imports_a_module_that_it_wrote():
    Path("generated.py").write_text("VALUE = 7")
    sys.path.append(os.getcwd())
    return importlib.import_module("generated").VALUE


@habit
def takes_a_lock():
    return fcntl.flock(os.open("lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)


@habit
def binds_a_socket():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server")
        return server.getsockname()


@habit
def runs_a_command():
    return subprocess.check_output("echo x >> command; cat command", shell=True)


@habit
def writes_from_a_thread():
    thread = threading.Thread(target=append, args=["thread"])
    thread.start()
    thread.join()
    return Path("thread").read_text()


@habit
def writes_from_a_forked_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(append, ["forked"])


@habit
def writes_from_a_spawned_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(append, ["spawned"])


@habit
def reads_standard_input():
    return input()


@habit
def handles_a_signal():
    caught = []
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
    signal.raise_signal(signal.SIGUSR1)
    return caught


if __name__ == "__main__":
    print("ranks", matex_comm.size())
    for each in HABITS:
        print(each.__name__, each())
    sys.exit(3)
