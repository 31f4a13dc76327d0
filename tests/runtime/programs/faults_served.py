"""Served scripts with one fault each, and no TensorFlow: `faults_served.py CASE [ARGUMENT ...]`."""

import atexit
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import fault_steps
from fault_steps import fail

import matex_comm
from matex_comm.serving import orders, tasks

FORWARDED = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
say = functools.partial(print, flush=True)


def train(count=3, pause=0.0):
    """Alone too, so that a script's end can be compared with its serial run's."""
    return orders.everyone(fault_steps.steps, count, pause) if matex_comm.size() > 1 else 0


def ends(how):
    def after_the_script():
        threading.main_thread().join()
        train()
        say("the thread")

    atexit.register(lambda: (train(), say("the exit handler")))
    threading.Thread(target=after_the_script).start()
    try:
        train()
        if how == "a message":
            sys.exit("no data in /nowhere")
        elif how == "os._exit(0)":
            os._exit(0)
        elif how != "return":
            fail(how)
    finally:
        train()
        say("finally")


def exits_from_a_thread(status, step_seconds):
    threading.Timer(0.5, os._exit, [int(status)]).start()
    while True:
        with orders.turn() as turn:  # None once the workers have left
            if turn:
                turn.everyone(fault_steps.slow_step, 0, step_seconds)
        time.sleep(0.01)


def leaves_a_daemon_thread_training():
    def for_ever():
        while True:
            train()

    threading.Thread(target=for_ever, daemon=True).start()
    say(train())


def leaves_a_daemon_thread_stuck():
    stuck = functools.partial(orders.everyone, fault_steps.slow_step, 0, 600)
    threading.Thread(target=stuck, daemon=True).start()
    time.sleep(0.5)


def untouched():
    hooks = [sys.excepthook, sys.exit, signal.signal, signal.getsignal, os.kill]
    say(all(type(hook) is type(len) or not hasattr(hook, "__wrapped__") for hook in hooks))
    try:
        os.wait()
    except ChildProcessError:
        say("no children")


def reads_its_input():
    for _ in range(2):
        say(input(), train())


def trains_on_after_each_signal():
    caught = []
    for number in FORWARDED:
        signal.signal(number, lambda number, _: caught.append((number, train())))
    Path("ready").touch()
    while len(caught) < len(FORWARDED):
        train()
    time.sleep(0.5)
    say(sorted(number for number, _ in caught) == sorted(FORWARDED), train())


def until_interrupted():
    try:
        Path("ready").touch()
        while True:
            train()
    except KeyboardInterrupt:
        say("interrupted", train())


def idles():
    train()
    Path("ready").touch()
    while not Path("done").exists():
        time.sleep(0.05)
    say(train())


def writes_and_then(how, where, rank):
    print("printed")
    with open("log", "w") as log:
        log.write("unflushed")
        if where == "task":
            tasks.submit(int(rank), fail, how).result()
        else:
            orders.everyone(fault_steps.fail_in_a_step, how, rank)


def takes_its_time(seconds):
    """Between steps, inside one, with the GIL, and beside a task that it does not wait for."""
    seconds = int(seconds)
    train()
    tasks.submit(1, time.sleep, 600)
    time.sleep(seconds)
    orders.everyone(fault_steps.slow_step, 0, seconds)
    ctypes.PyDLL(None).sleep(seconds)
    say(train())


def waits_for_a_late_worker(seconds):
    say(orders.everyone(fault_steps.slow_step, 1, seconds))


def waits_for_known_work(seconds):
    say(orders.everyone(fault_steps.known_work, float(seconds)))


def children():
    train()
    say(fault_steps.what_children_do(), train())


def idles_with_a_child():
    if not os.fork():
        while not Path("done").exists():
            time.sleep(0.05)
        os._exit(0)
    idles()


def target(count, pause):
    train(1)
    Path("ready").touch()
    total = 0
    for number in range(int(count)):
        total += orders.everyone(fault_steps.step, number)
        time.sleep(float(pause))
    say(total)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
