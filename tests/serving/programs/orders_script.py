"""Gives orders and tasks, and prints what came of them."""

import json
import multiprocessing
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orders_work as work

import matex_comm
from matex_comm.serving import orders, tasks


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def aborts(count=150):
    rng, wrong = np.random.default_rng(0), []
    for seed in range(count):
        ranks = rng.choice(3, rng.choice(4, p=[0.2, 0.5, 0.2, 0.1]), replace=False)
        failing = {int(rank): int(rng.integers(9)) for rank in ranks}
        got = outcome(orders.everyone, work.step, seed, failing)
        orders.everyone(work.forget)
        if got != (f"ValueError: planted {seed}" if failing else "fine"):
            wrong.append((seed, failing, got))
    return {"tried": count, "wrong": wrong}


def some_tasks():
    arrays = [np.full(200_000, n, float) for n in range(6)]
    good = [tasks.submit(1 + n % 2, np.add, array, array) for n, array in enumerate(arrays)]
    bad = [tasks.submit(rank, operator.truediv, 1, 0) for rank in (1, 2)]
    return [task.result().sum() for task in good] + [type(t.exception()).__name__ for t in bad]


def in_a_child(_):
    task = tasks.submit(1, bool)
    return outcome(orders.everyone, bool), outcome(task.result)


assert matex_comm.size() == 3
orders.later(work.note, "first")
with ThreadPoolExecutor(4) as threads, multiprocessing.get_context("fork").Pool(1) as children:
    results = {
        "later": orders.everyone(work.note, "second"),
        "aborts": aborts(),
        "dropped": [
            outcome(orders.everyone, work.drop_a_failed_steps_bucket_within_a_later_step, message)
            for message in "ab"
        ],
        "odd error": outcome(orders.everyone, work.fail_oddly),
        "large order": orders.everyone(work.everyones, bytes(3_000_000)),
        "tasks": some_tasks(),
        "threads": list(threads.map(lambda _: orders.everyone(work.everyones), range(40))),
        "child": children.map(in_a_child, [0])[0],
    }
print(json.dumps(results))
