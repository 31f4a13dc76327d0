"""Puts the layers together for one rank, and takes them apart if the program proves not ours."""

import os
import sys
import time
from typing import Any

from matex_comm.replicas import effects, files, output, seeds
from matex_comm.runtime import connection, log, patching, settings, timeline, world
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.failure.ending import Ending
from matex_comm.runtime.failure.sentinel import Sentinel
from matex_comm.runtime.failure.watchdog import Watchdog
from matex_comm.runtime.launcher import Launch
from matex_comm.runtime.signals import Relay
from matex_comm.runtime.streams import Streams
from matex_comm.runtime.turns import Turns


class Session:
    def __init__(self, launch: Launch) -> None:
        chosen, began = settings.current(), time.monotonic()
        self.link = connection.connect(launch)
        self.world = ranks = self.link.world
        world.make_current(ranks)
        os.register_at_fork(after_in_child=lambda: world.make_current(world.World()))

        sentinel = Sentinel(self.link)
        watchdog = Watchdog(self.link, sentinel)
        self._ending = Ending(self.link, sentinel, watchdog)
        self._relay = Relay()
        self._turns = Turns(self.link.control, watchdog)
        self._streams = Streams(self.link.control)
        watchdog.chores += [self._relay.tick, self.link.keep_freed_memory, ranks.shards.serve]
        self._ending.steps += [self._relay.switch_off, self._turns.close, self._streams.close]
        self._ending.steps.append(timeline.report_pinning)
        if chosen.timeline:
            trace = timeline.Timeline(ranks, chosen.timeline)
            watchdog.chores.append(trace.collect)
            self._ending.steps.append(trace.write)
        if chosen.log == "info":
            self._ending.steps.append(lambda: timeline.summarize(ranks, began))

        if not ranks.local_batches:
            seeds.share()
        effects.share_input(self._streams)
        if chosen.output == "rank0" and ranks.rank:
            output.mute(sentinel.stderr)
        if chosen.files == "rank0":
            files.install(ranks.rank, sentinel.scratch, self._turns)
            effects.install(self._turns, self._streams)
            self._ending.steps.append(files.finish)

        # Each may import the other, so Keras can be ready before TensorFlow is.
        self._keras_waiting: list[Any] | None = []
        patching.when_imported("tensorflow", self._on_tensorflow)
        patching.when_imported("keras", self._on_keras)
        patching.when_imported("tf_keras", self._on_keras)
        patching.when_imported("horovod", lambda _: self.stand_down("uses horovod itself"))
        hosts = len(set(ranks.hosts))
        log.notice(
            f"{ranks.size} ranks on {hosts} host{'s' * (hosts > 1)}, {self.link.cores} "
            f"core{'s' * (self.link.cores > 1)} each, through {self.link.transport}; "
            + ("each feeds its own batch." if ranks.local_batches else "they divide each batch.")
        )

    def script_knows_rank(self) -> None:
        if self.world.script_knows_rank:
            return
        self.world.script_knows_rank = True
        output.unmute()
        if settings.current().files == "rank0":
            files.script_knows_rank()

    def stand_down(self, reason: str) -> None:
        global _session
        log.notice(f"standing aside, as this program {reason}.")
        if self._keras_waiting is None:  # TensorFlow has been imported
            from matex_comm import tensorflow

            tensorflow.withdraw()
        self._relay.switch_off()
        self._turns.close()
        self._streams.close()
        patching.undo_all()
        output.unmute()
        self._ending.withdraw()
        world.make_current(world.World())
        _session = None

    def _on_tensorflow(self, _: Any) -> None:
        from matex_comm import tensorflow

        tensorflow.install(self.stand_down)
        self._ending.steps.insert(0, tensorflow.finish)
        waiting, self._keras_waiting = self._keras_waiting or [], None
        for keras in waiting:
            self._on_keras(keras)

    def _on_keras(self, keras: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            self.stand_down(f"runs Keras on {keras.backend.backend()}")
        elif self._keras_waiting is not None:
            self._keras_waiting.append(keras)
        else:
            from matex_comm import tensorflow

            tensorflow.install_keras(keras)


_session: Session | None = None


def current() -> Session | None:
    return _session


def begin(launch: Launch) -> None:
    """Python would swallow an exception here and run the script N times over, so exit instead."""
    global _session
    log.open_for(launch.rank)
    leave = os._exit
    try:
        _session = Session(launch)
    except Exception as error:
        time.sleep(2 if launch.rank else 0)  # rank 0 has most likely met the same, and says so
        if isinstance(error, MatexError):
            log.error(str(error))
        else:
            sys.__excepthook__(type(error), error, error.__traceback__)
        leave(2)
