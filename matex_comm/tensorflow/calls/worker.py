"""The orders that a worker carries out for the script's graphs."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.serving import workers
from matex_comm.tensorflow import private
from matex_comm.tensorflow.calls import copies, plans, resident
from matex_comm.tensorflow.graphs import ir, shipping
from matex_comm.tensorflow.partition import sourcing
from matex_comm.tensorflow.private import Tensor


class Configuration(NamedTuple):
    """What the script may have changed of how TensorFlow computes."""

    environment: dict[str, str | None]
    uses_gpu: bool
    is_deterministic: bool
    allows_tensor_float: bool
    places_softly: bool
    clusters: str
    rewrites: dict[str, Any]

    @classmethod
    def here(cls) -> "Configuration":
        return cls(
            workers.changed_environment(),
            bool(tf.config.get_visible_devices("GPU")),
            private.determinism.is_op_determinism_enabled(),
            tf.config.experimental.tensor_float_32_execution_enabled(),
            tf.config.get_soft_device_placement(),
            tf.config.optimizer.get_jit(),
            tf.config.optimizer.get_experimental_options(),
        )

    def adopt(self) -> None:
        workers.adopt_environment(self.environment)
        if not self.uses_gpu:
            with contextlib.suppress(RuntimeError):  # too late, which costs only time
                tf.config.set_visible_devices([], "GPU")
        mine, switches = self.here(), private.determinism
        if self.is_deterministic != mine.is_deterministic:
            switches.disable_op_determinism() if mine[2] else switches.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(self.allows_tensor_float)
        if self[4:] != mine[4:]:
            tf.config.set_soft_device_placement(self.places_softly)
            tf.config.optimizer.set_jit(self.clusters)
            tf.config.optimizer.set_experimental_options(self.rewrites)


class Call(NamedTuple):
    """One call of an installed graph."""

    graph: int
    mirrors: list[int]  # for each argument that the workers have
    labels: list[Any]  # of those that rank 0 sends first
    shards: dict[int, int | None]  # by place: the version to begin with, or None to cut it anew
    resident: dict[int, tuple[Any, int]]
    device: str
    number: int  # its shards' new version, and the name of what a pair keeps


@dataclass
class _Installed:
    runnable: plans.Runnable
    blanks: list[Tensor]  # for the arguments
    mirrored: list[int]  # their places


_graphs: dict[int, _Installed] = {}
_kept: dict[int, list[Tensor]] = {}  # by the number of the call


def lacking(ops: list[str]) -> list[str]:
    return [op for op in ops if private.op_definition(op) is None]


def install(number: int, frozen: bytes, rows: int | None, sources: sourcing.Sources) -> None:
    if plan := plans.agreed(lambda: shipping.thaw(frozen), "", rows, sources):
        args = plan.graph.args
        _graphs[number] = _Installed(
            plans.Runnable(plan, has_results=False),
            [_blank(arg.outputs[0].dtype) for arg in args],
            [place for place, arg in enumerate(args) if not sourcing.is_own(arg)],
        )


def uninstall(number: int) -> None:
    _graphs.pop(number, None)


def forward(call: Call, keeps: bool) -> None:
    installed = _graphs[call.graph]
    copies.receive(call.labels)
    args, numbers = list(installed.blanks), dict(zip(installed.mirrored, call.mirrors))
    for place, number in numbers.items():
        args[place] = copies.wholes.get(number)
    for place, (key, index) in call.resident.items():
        args[place] = resident.kept_rows(key, index, args[place].dtype)
    with tf.device(call.device or None) if call.device else contextlib.nullcontext():
        _, kept = on_shards(installed.runnable, call, args, numbers)
    if keeps:
        _kept[call.number] = kept


def on_shards(
    runnable: plans.Runnable, call: Call, args: list[Tensor], numbers: dict[int, int]
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a rank's graph, with its own rows in the place of each variable that is in shards."""
    if not call.shards:
        return runnable.forward(args)
    dtypes = {place: tf.as_dtype(runnable.args[place].attr(ir.SHARD)) for place in call.shards}
    for place, version in call.shards.items():
        args[place] = copies.load_shard(numbers[place], version, args[place], dtypes[place])
    try:
        return runnable.forward(args)
    finally:
        for place in call.shards:
            copies.keep_shard(numbers[place], call.number, dtypes[place])


def backward(graph: int, number: int, labels: list[Any], device: str) -> None:
    runnable = _graphs[graph].runnable
    copies.receive(labels)
    with tf.device(device) if device else contextlib.nullcontext():
        runnable.backward([_blank(a.outputs[0].dtype) for a in runnable.cotangents], _kept[number])


def gather(graph: int, number: int) -> None:
    _graphs[graph].runnable.gathered(_kept[number])


def forget(number: int) -> None:
    _kept.pop(number, None)


@functools.cache
def _blank(dtype: tf.DType) -> Tensor:
    """In the place of an argument that only rank 0 has."""
    if dtype == tf.resource:
        return private.new_variable(private.VariableKind(tf.int32, (), "CPU"))
    return tf.raw_ops.OptionalNone() if dtype == tf.variant else tf.zeros([0], dtype.base_dtype)
