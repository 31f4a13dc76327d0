"""The orders that a worker carries out for the script's graphs."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.serving import workers
from matex_comm.tensorflow import private
from matex_comm.tensorflow.calls import plans
from matex_comm.tensorflow.graphs import ir, shipping
from matex_comm.tensorflow.partition import sourcing
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import copies, resident, sharded

_config, _determinism = tf.config, private.determinism
# What the script may have changed of how TensorFlow computes: how to get each, and to set it.
_SWITCHES = [
    (_config.get_soft_device_placement, _config.set_soft_device_placement),
    (_config.optimizer.get_jit, _config.optimizer.set_jit),
    (_config.optimizer.get_experimental_options, _config.optimizer.set_experimental_options),
    (
        _config.experimental.tensor_float_32_execution_enabled,
        _config.experimental.enable_tensor_float_32_execution,
    ),
    (
        _determinism.is_op_determinism_enabled,
        lambda on: (
            _determinism.enable_op_determinism() if on else _determinism.disable_op_determinism()
        ),
    ),
]


class Configuration(NamedTuple):
    environment: dict[str, str | None]
    uses_gpu: bool
    switches: list[Any]

    @classmethod
    def here(cls) -> "Configuration":
        uses_gpu = bool(tf.config.get_visible_devices("GPU"))
        return cls(workers.changed_environment(), uses_gpu, [get() for get, _ in _SWITCHES])

    def adopt(self) -> None:
        workers.adopt_environment(self.environment)
        if not self.uses_gpu:
            with contextlib.suppress(RuntimeError):  # too late, which costs only time
                tf.config.set_visible_devices([], "GPU")
        for (get, put), value in zip(_SWITCHES, self.switches):
            if get() != value:
                put(value)


class Call(NamedTuple):
    """One call of an installed graph."""

    graph: int
    number: int = 0  # the name of its step, and of what a pair keeps
    mirrors: dict[int, int] = {}  # by place: the number of each argument that the workers have
    labels: list[copies.Label] = []  # of those that rank 0 sends first
    gathers: list[sharded.Move] = []  # of those that are then made whole from their shards
    cuts: list[sharded.Move] = []  # and of those that are then cut
    resident: dict[int, tuple[Any, int]] = {}
    device: str = ""


@dataclass
class _Installed:
    runnable: plans.Runnable
    blanks: list[Tensor]  # for the arguments
    axes: dict[int, int]


_graphs: dict[int, _Installed] = {}
_kept: dict[int, list[Tensor]] = {}  # by the number of the call


def lacking(ops: list[str]) -> list[str]:
    return [op for op in ops if private.op_definition(op) is None]


@plans.uncollected()
def install(
    number: int, frozen: shipping.Frozen, rows: int | None, sources: sourcing.Sources
) -> None:
    if plan := plans.agreed(lambda: shipping.thaw(frozen), "", rows, sources):
        runnable = plans.Runnable(plan, has_results=False)
        _graphs[number] = _Installed(runnable, _blanks(runnable.args), shard_axes(runnable))


def uninstall(number: int) -> None:
    _graphs.pop(number, None)


def shard_axes(runnable: plans.Runnable) -> dict[int, int]:
    """By place: the axis along which each argument that is in shards is cut."""
    args = enumerate(runnable.args)
    return {place: arg.attr(ir.SHARD_AXIS, 0) for place, arg in args if arg.attr(ir.SHARD)}


def forward(call: Call) -> None:
    installed = _graphs[call.graph]
    if installed.axes:
        copies.empty(map(call.mirrors.__getitem__, installed.axes))
    _receive(call)
    for move in call.cuts:
        sharded.cut(move)
    args = list(installed.blanks)
    for place, number in call.mirrors.items():
        if place not in installed.axes:
            args[place] = copies.wholes[number]
    for place, (key, index) in call.resident.items():
        args[place] = resident.kept_rows(key, index, args[place].dtype)
    with _on(call.device):
        _, kept = installed.runnable.forward(with_shards(args, call, installed.axes))
    if installed.runnable.is_pair:
        _kept[call.number] = kept


def with_shards(args: list[Tensor], call: Call, axes: dict[int, int]) -> list[Tensor]:
    """The arguments, with this rank's shard in the place of each variable that is in shards."""
    if axes:
        args, keys = list(args), shard_keys(call, axes)
        for place, handle in zip(axes, sharded.begin_step(call.number, keys)):
            args[place] = handle
    return args


def shard_keys(call: Call, axes: dict[int, int]) -> list[sharded.Key]:
    return [(call.mirrors[place], axis) for place, axis in axes.items()]


def backward(call: Call) -> None:
    runnable = _graphs[call.graph].runnable
    _receive(call)
    with _on(call.device):
        runnable.backward(_blanks(runnable.cotangents), _kept[call.number])


def _receive(call: Call) -> None:
    copies.receive(call.labels)
    for move in call.gathers:
        copies.keep(move.number, move.kind, sharded.moved(move))


def gather(call: Call) -> None:
    _graphs[call.graph].runnable.gathered(_kept[call.number])


def forget(number: int) -> None:
    _kept.pop(number, None)


def _on(device: str) -> contextlib.AbstractContextManager[None]:
    return tf.device(device) if device else contextlib.nullcontext()


def _blanks(args: list[ir.Node]) -> list[Tensor]:
    """In the place of arguments that only rank 0 has."""
    return [_blank(arg.outputs[0].dtype) for arg in args]


@functools.cache
def _blank(dtype: tf.DType) -> Tensor:
    if dtype == tf.resource:
        return private.new_variable(private.VariableKind(tf.int32, (), "CPU"))
    return tf.raw_ops.OptionalNone() if dtype == tf.variant else tf.zeros([0], dtype.base_dtype)
