"""Gives each rank the GPU of its local rank."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world

CUDA_DRIVER = "libcuda.so.1"
_placed = False


def choose(gpus: Sequence[Any], local_rank: int) -> Any:
    """TensorFlow lists only the GPUs in CUDA_VISIBLE_DEVICES; ranks share them if they must."""
    return gpus[local_rank % len(gpus)]


def before_first_op(original: Any, context: Any) -> None:
    """No GPU is sought until TensorFlow does: the script may yet set CUDA_VISIBLE_DEVICES."""
    global _placed
    if not _placed:
        _placed = True
        place()
    original(context)


def place() -> None:
    ranks, gpus = world.current(), tf.config.get_visible_devices("GPU")
    if not gpus or ranks.size == 1:
        return
    gpu = choose(gpus, ranks.local_rank)
    tf.config.set_visible_devices(gpu, "GPU")
    crowded = ranks.hosts.count(ranks.hosts[ranks.rank]) > len(gpus)
    if crowded and not tf.config.get_logical_device_configuration(gpu):
        tf.config.experimental.set_memory_growth(gpu, True)  # or the first rank takes all of it
    try:
        _core.pin_with_cuda(CUDA_DRIVER, tf.config.list_physical_devices("GPU").index(gpu))
    except OSError as error:
        log.notice(f"Buffers are not pinned with CUDA ({error}), so copies to the GPU are slower.")
