"""`tf.distribute` under a launcher. A strategy with one replica is divided like any script."""

from typing import Any

import tensorflow as tf

from matex_comm.runtime import log
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import devices


def after_init(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    original(strategy, *args, **kwargs)
    if isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return
    name = type(strategy).__name__
    if devices.hidden() and not name.startswith("_Default"):
        raise MatexError(
            f"Alone, {name} would use {devices.hidden() + 1} GPUs, but each rank has one. Take the "
            "strategy out and write the whole batch's size, as the ranks divide each batch. To "
            "keep it, run the script without a launcher."
        )
    if strategy.num_replicas_in_sync > 1:
        log.notice(
            f"{name} has {strategy.num_replicas_in_sync} replicas, so its work is not divided "
            "among the ranks. Take the strategy out, and write the whole batch's size."
        )


def refuse_cluster(original: Any, *args: Any, **kwargs: Any) -> None:
    """It would wait for ever for workers that never run the script."""
    raise MatexError(
        "This script joins its processes through tf.distribute, but only rank 0 runs it. Take the "
        "strategy out, as the ranks divide each batch; or set MATEX_ENABLE=0 to run it on each."
    )
