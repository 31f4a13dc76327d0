"""Time the safety checks against a training step: mpirun -n 2 python perf/checks.py

They are too small to show in a difference of step times, so each is timed by itself.
"""

import argparse
import threading
import time
from collections.abc import Callable
from statistics import median

import report
import tensorflow as tf
from harness.workloads import WORKLOADS
from workers import models

from matex_comm.runtime import world
from matex_comm.tensorflow import consistency, ops


def seconds(function: Callable[[], object], rounds: int = 15) -> float:
    times = []
    for _ in range(rounds):
        world.current().numbers(0, "a benchmark")
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return median(times)


def background_seconds() -> float:
    """The CPU time so far of the watchdog's thread."""
    [thread] = [t for t in threading.enumerate() if t.name == "matex-watchdog"]
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))


def measure(name: str) -> list[str]:
    model = models.BUILDERS[name](WORKLOADS[name].size)
    model.compile(models.optimizer(), tf.keras.losses.SparseCategoricalCrossentropy(True))
    batch = tf.nest.map_structure(tf.constant, models.synthetic_batch(model, WORKLOADS[name].batch))
    model.train_on_batch(*batch)
    began, before = time.monotonic(), background_seconds()
    step = seconds(lambda: model.train_on_batch(*batch))
    watchdog = step * (background_seconds() - before) / (time.monotonic() - began)
    costs = [
        seconds(lambda: ops.agree(tf.nest.flatten(batch), "a benchmark")),
        2 * seconds(lambda: world.current().numbers(0, "the buckets' order, and stop_training")),
        seconds(consistency.check) / consistency.LONGEST_INTERVAL,
        watchdog,
    ]
    return [name, *(f"{1e3 * s:.2f}" for s in (step, *costs)), f"{sum(costs) / step:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["mlp", "alexnet"])
    options = parser.parse_args()
    if world.current().size == 1:
        parser.error("there is only one rank: run it under mpirun")
    header = ["Model", "Step, ms", "Batch", "Order", "Weights", "Watchdog", "Share of a step"]
    print(report.markdown(header, map(measure, options.models)))


if __name__ == "__main__":
    main()
