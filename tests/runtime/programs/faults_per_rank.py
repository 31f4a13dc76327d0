"""Per-rank scripts with one fault each, and no TensorFlow: `faults_per_rank.py CASE [WORD ...]`."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path

from fault_steps import RANKS, fail, fail_in_a_step, step, steps, what_children_do

import matex_comm

LAST = matex_comm.rank() == matex_comm.size() - 1


def say(*words):
    if RANKS.rank == 0:
        print(*words, flush=True)


def say_ready():
    if LAST:
        Path("ready").touch()


def one_fails(how, when, rank):
    mine = RANKS.rank == int(rank)
    if mine and when == "first":
        fail(how)
    fail_in_a_step(how, rank if when == "mid-step" else -1)
    if mine and when == "exit":
        atexit.register(fail, how)


def all_fail(how):
    atexit.register(Path("handler").write_text, "ran")
    steps(3)
    print("unflushed")
    fail(how)


def fails_beside_a_thread():
    threading.Thread(target=time.sleep, args=[600]).start()
    one_fails("exception", "first", 0)


def fails_after_a_save():
    if RANKS.rank == 0:
        time.sleep(2)
        Path("saved").write_text("whole")
    fail("exception")


def fails_with_a_file_open(how):
    with open(f"log {RANKS.rank}", "w") as log:
        log.write("unflushed")
        one_fails(how, "first", 1)


def exits_while_the_others_work():
    steps(3)
    fail("sys.exit" if LAST else "stuck")


def exits_with_a_message():
    if LAST:
        sys.exit("no data in /nowhere")
    steps(3)


def exits_with_another_status():
    steps(3)
    sys.exit(3 * LAST)


def late(seconds):
    time.sleep(float(seconds) * LAST)
    say(steps(3))


def long_save():
    if RANKS.rank == 0:
        with RANKS.patience():
            time.sleep(3)
        time.sleep(0.5)
    say(steps(3))


def stopped_in_a_load():
    with RANKS.patience():
        one_fails("SIGSTOP", "first", 1)


def rank_0_works_on():
    steps(3)
    if RANKS.rank == 0:
        time.sleep(3)
        print("plotted")


def uneven(extra):
    steps(5 + int(extra) * LAST)


def differs(how):
    steps(2)
    if how == "shape":
        step(size=1000 + 500 * LAST)
    elif how == "type":
        step(dtype="int64" if LAST else "float64")
    else:
        for what in ["the loss", "the accuracy"][:: -1 if LAST else 1]:
            RANKS.numbers(0, what)
    print("went on")


def until_signalled(name=None):
    caught = []
    if name:
        signal.signal(signal.Signals[name], lambda number, _: caught.append(number))
    count = 0
    try:
        steps(1)
        say_ready()
        while not caught:
            count += 1
            step(count)
            time.sleep(0.002 * RANKS.rank)
    finally:
        Path("finally").touch()
    say("stopped together:", len(set(RANKS.numbers(count, "the count"))) == 1, len(caught))


def idle_until_signalled():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    steps(1)
    say_ready()
    fail("stuck")


def paced():
    steps(1)
    say_ready()
    for _ in range(10 * LAST):
        time.sleep(0.1)
    say(steps(3))


def target(count, pause):
    steps(1)
    say_ready()
    say(steps(int(count), float(pause)))


def catches_an_exit():
    with contextlib.suppress(SystemExit):
        sys.exit(3 * LAST)
    say(steps(3))


def stopped_while_python_exits():
    class Stopper:
        __del__ = staticmethod(functools.partial(os.kill, os.getpid(), signal.SIGSTOP))

    steps(3)
    sys.stopper = Stopper() if LAST else None  # outlives all exit handlers


def children():
    steps(2)
    seen = what_children_do()
    everyone = RANKS.allgather(seen, "what the children did")
    say(seen, everyone == [seen] * RANKS.size, steps(3))


def privacy():
    steps(1)
    folders = Path(os.environ["TMPDIR"]).glob("matex-*")
    say(sorted(oct(folder.stat().st_mode & 0o777) for folder in folders))
    steps(1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
