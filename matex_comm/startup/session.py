"""Puts the layers together for one rank."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from matex_comm.per_rank import output
from matex_comm.per_rank.claims import Claims
from matex_comm.runtime import connection, log, network, patching, settings, timeline, world
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.failure.ending import Ending
from matex_comm.runtime.failure.sentinel import Sentinel
from matex_comm.runtime.failure.watchdog import Watchdog
from matex_comm.runtime.launcher import Launch
from matex_comm.runtime.signals import Relay
from matex_comm.serving import orders, tasks, workers
from matex_comm.startup import farms, rivals


class Session:
    def __init__(self, launch: Launch, per_rank: bool, arguments: Sequence[str]) -> None:
        chosen, began = settings.current(), time.monotonic()
        self.link = connection.connect(launch, per_rank)
        self.world = ranks = self.link.world
        world.make_current(ranks)
        os.register_at_fork(after_in_child=lambda: world.make_current(world.World()))
        self.arguments = ranks.allgather(list(arguments), "the start")  # by rank
        speed = network.measure(self.link)

        sentinel = Sentinel(self.link)
        watchdog = Watchdog(self.link, sentinel)
        self._ending = Ending(self.link, sentinel, watchdog)
        watchdog.chores.append(self.link.keep_freed_memory)
        self._ending.steps.append(timeline.report_pinning)
        if chosen.timeline:
            trace = timeline.Timeline(ranks, chosen.timeline)
            watchdog.chores.append(trace.collect)
            self._ending.steps.append(trace.write)
        if chosen.log == "info":
            self._ending.steps.append(lambda: timeline.summarize(ranks, began))

        self._claims: Claims | None = None
        if ranks.served:
            tasks.connect(self.link.control.Dup())
            watchdog.task_wait, self._ending.is_free = tasks.longest_wait, orders.is_free
            self._ending.first_steps += (
                [tasks.close] if ranks.rank else [orders.dismiss, tasks.close]
            )
        else:
            relay = Relay()
            watchdog.chores.append(relay.tick)
            self._ending.steps.append(relay.switch_off)
        if not ranks.served and chosen.files == "rank0":
            self._claims = Claims(self.link.control.Dup(), sentinel.scratch)
            self._ending.steps.append(self._claims.close)
        if ranks.rank and chosen.output == "rank0":
            output.mute(sentinel.stderr)
        elif ranks.served and not ranks.rank:
            watchdog.chores.append(orders.flush_if_quiet)
            patching.before_import("tensorflow", workers.announce_tensorflow)
            rivals.show_mpi4py_one_rank()
        patching.when_imported("horovod", rivals.refuse_horovod)

        # Each may import the other, so Keras can be ready before TensorFlow is.
        self._keras_waiting: list[Any] | None = []
        patching.when_imported("tensorflow", self._on_tensorflow)
        patching.when_imported("keras", self._on_keras)
        patching.when_imported("tf_keras", self._on_keras)
        hosts = len(set(ranks.hosts))
        log.notice(
            f"{ranks.size} ranks on {hosts} host{'s' * (hosts > 1)}, {self.link.cores} "
            f"core{'s' * (self.link.cores > 1)} each, through {self.link.transport}"
            + (f", at {speed}; " if speed else "; ")
            + ("each feeds its own batch." if ranks.local_batches else "they divide each batch.")
        )
        if speed and (shortfall := speed.shortfall()):
            log.notice(shortfall)

    def _on_tensorflow(self, _: Any) -> None:
        from matex_comm import tensorflow

        tensorflow.install()
        if self._claims:
            from matex_comm.per_rank.saves import Saves

            Saves(self._claims).install_tensorflow()
        self._ending.first_steps.insert(0, tensorflow.finish)
        waiting, self._keras_waiting = self._keras_waiting or [], None
        for keras in waiting:
            self._on_keras(keras)

    def _on_keras(self, keras: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            log.notice(f"standing aside, as this program runs Keras on {keras.backend.backend()}.")
        elif self._keras_waiting is not None:
            self._keras_waiting.append(keras)
        else:
            from matex_comm import tensorflow

            tensorflow.install_keras(keras)
            if self._claims:
                from matex_comm.per_rank.saves import Saves

                Saves(self._claims).install_keras(keras)


_session: Session | None = None


def current() -> Session | None:
    return _session


def begin(launch: Launch, per_rank: bool, arguments: Sequence[str] = ()) -> None:
    """Rank 0's `per_rank` holds for all, and a worker never returns.

    After an exception here the script might run N times over, so the process exits instead.
    """
    global _session
    log.open_for(launch.rank)
    leave = os._exit
    try:
        _session = Session(launch, per_rank, arguments)
    except Exception as error:
        time.sleep(2 if launch.rank else 0)  # rank 0 has most likely met the same, and says so
        if isinstance(error, MatexError):
            log.error(str(error))
        else:
            sys.__excepthook__(type(error), error, error.__traceback__)
        leave(2)
    if world.current().is_worker:
        _work()
    assert _session
    farms.guard(_session.arguments)


def _work() -> NoReturn:
    try:
        workers.serve()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
    os._exit(0)
