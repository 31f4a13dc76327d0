"""Gives each rank a GPU of its own, where there are enough, and rank 0 a device for all cores."""

import os
import threading
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import cores, log, world
from matex_comm.tensorflow import private

CUDA_DRIVER = "libcuda.so.1"
NARROW, WIDE = "/device:CPU:0", "/device:CPU:1"  # the script does not see the second


@dataclass
class _Choice:
    is_made: bool = False
    ordinal: int | None = None  # as CUDA counts
    is_shared: bool = False
    hidden: int = 0  # of the GPUs that the script would see alone
    wide_cores: int = 0
    address: tuple[str, str] | None = None  # its host, and its place on that host's bus


_choice = _Choice()
_starting = threading.RLock()


def taken() -> tuple[str, str] | None:
    """This rank's GPU, by a name that is the same on all ranks that share it."""
    return _choice.address


def hidden() -> int:
    return _choice.hidden


def wide_cores() -> int:
    """Those of the device `WIDE`; 0 if there is none."""
    return _choice.wide_cores


def before_first_op(original: Any, context: Any) -> None:
    """No GPU is sought until TensorFlow does: the script may yet set CUDA_VISIBLE_DEVICES."""
    if private.is_running(context):
        return
    if not _choice.is_made:
        place(tf.config.get_visible_devices("GPU"))
    with _starting:
        if not private.is_running(context):
            with cores.narrowed():
                original(context)
            _choice.wide_cores = _add_wide_device(context)


def _add_wide_device(context: Any) -> int:
    """TensorFlow sizes a device's threads once, by the cores of the thread that makes it. The
    script's own choice of threads or of devices stands."""
    has_chosen = tf.config.threading.get_intra_op_parallelism_threads()
    if has_chosen or len(tf.config.list_logical_devices()) > 1 or not (count := cores.wider()):
        return 0
    private.add_cpu_device(context)
    return count


def new_session(
    original: Any, session: Any, target: Any = "", graph: Any = None, config: Any = None
) -> None:
    config = _with_own_gpu(config)
    with cores.narrowed():
        original(session, target, graph, config)


def list_devices(original: Any, session_config: Any = None) -> Any:
    """TensorFlow starts each GPU that it lists, as `tf.test.is_gpu_available` has it do."""
    config = _with_own_gpu(session_config or tf.compat.v1.ConfigProto())
    with cores.narrowed():
        return original(config)


def _with_own_gpu(config: Any) -> Any:
    """A TF 1 config names its GPUs itself."""
    is_own = isinstance(config, tf.compat.v1.ConfigProto)
    if not _choice.is_made and not (is_own and config.device_count.get("GPU") == 0):
        listed = config.gpu_options.visible_device_list if is_own else ""
        installed = tf.config.list_physical_devices("GPU")
        named = [
            gpu for n, gpu in enumerate(installed) if str(n) in map(str.strip, listed.split(","))
        ]
        place(named or tf.config.get_visible_devices("GPU"))
    if is_own and _choice.ordinal is not None:
        config = tf.compat.v1.ConfigProto.FromString(config.SerializeToString())
        config.gpu_options.visible_device_list = str(_choice.ordinal)
        config.gpu_options.allow_growth |= _choice.is_shared
    return config


def place(gpus: list[Any]) -> None:
    ranks, installed = world.current(), tf.config.list_physical_devices("GPU")
    _choice.is_made = True
    if not gpus or ranks.size == 1:
        return
    # Ranks that the launcher has given other GPUs, as with --gpus-per-task, are no rivals.
    rivals = [rank for rank, view in enumerate(ranks.views) if view == ranks.views[ranks.rank]]
    gpu = gpus[rivals.index(ranks.rank) % len(gpus)]
    tf.config.set_visible_devices(gpu, "GPU")
    _choice.ordinal, _choice.is_shared = installed.index(gpu), len(rivals) > len(gpus)
    _choice.hidden = len(gpus) - 1
    if _choice.is_shared and not tf.config.get_logical_device_configuration(gpu):
        tf.config.experimental.set_memory_growth(gpu, True)  # or the first rank takes all of it
    if _choice.is_shared and ranks.served:
        at_launch = ranks.views[ranks.rank].listed
        chose = len(gpus) < len(installed) or os.environ.get("CUDA_VISIBLE_DEVICES") != at_launch
        log.notice(
            f"{len(rivals)} ranks share {len(gpus)} GPU{'s' * (len(gpus) > 1)} on a host, and gain "
            + (
                "little, as the script picks its GPU itself. Take that line out."
                if chose
                else "little. Start one rank for each GPU."
            )
        )
    try:
        _choice.address = ranks.hosts[ranks.rank], _core.use_cuda(CUDA_DRIVER, _choice.ordinal)
    except OSError as error:
        log.notice(f"Buffers are not pinned with CUDA ({error}), so copies to the GPU are slower.")
