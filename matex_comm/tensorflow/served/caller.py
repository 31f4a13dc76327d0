"""Rank 0's side of a graph that the workers serve: it sends the graph once, and then each call."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.serving import orders
from matex_comm.tensorflow import partition, private, xla
from matex_comm.tensorflow.calls import plans
from matex_comm.tensorflow.graphs import ir, shipping, streams
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.partition import sourcing
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import copies, mirrors, resident, sharded, worker
from matex_comm.tensorflow.served.mirrors import Mirror, Uses

T = TypeVar("T")
_SELF_CONTAINED = ("Assert", "Random", "LookupTable", "MutableHashTable", "Print", "ReadVariable")
_numbers = itertools.count()
_KEPT_PLANS = 16  # of functions that may be gone
# Ranks may round apart, on unlike CPUs or where TensorFlow folds their constants differently. So
# now and then the workers take rank 0's weights again.
_FEWEST_CALLS, _SHARE_OF_TIME = 256, 0.002


@dataclass
class _Refresh:
    calls: int = 0  # since the last one
    due: float = 0  # the earliest time for the next


_refresh = _Refresh()
_recent: dict[Hashable, "Function"] = {}  # the latest last


def configure(turn: orders.Turn) -> None:
    turn.beside((worker.Configuration.here().adopt, ()), bool)


def has_programs(turn: orders.Turn) -> bool:
    """Whether collectives can run inside XLA."""
    configure(turn)
    return turn.everyone(_has_programs)


def _has_programs() -> bool:
    return bool(xla.transport())


def _foreign(ops: list[str]) -> set[str]:
    return set().union(*world.current().allgather(worker.lacking(ops), "the first run of a graph"))


def freeze(read: Callable[[], Graph], name: str) -> shipping.Frozen | None:
    with plans.or_whole(name):
        return shipping.freeze(read())
    return None


def ship(
    turn: orders.Turn,
    frozen: shipping.Frozen,
    name: str,
    rows: int | None = None,
    mirrored: Sequence[int] = (),
) -> tuple[int, partition.Plan] | None:
    """Have the workers install their parts of a graph. Returns its number, and rank 0's part."""
    configure(turn)
    sources = sourcing.Sources(set(mirrored), turn.everyone(_foreign, frozen.ops))
    order = worker.install, (number := next(_numbers), frozen, rows, sources)
    read = functools.partial(shipping.thaw, frozen)
    plan = turn.beside(order, lambda: plans.agreed(read, name, rows, sources))
    return (number, plan) if plan else None


def function(
    turn: orders.Turn, frozen: shipping.Frozen, name: str, rows: int | None, mirrored: Sequence[int]
) -> "Function | None":
    """A graph that differs from a recent one only in names gets that one's plan, so a sweep over
    rates or seeds plans once."""
    digest = frozen.digest()
    key = digest, rows, tuple(mirrored), repr(worker.Configuration.here())
    if digest and key in _recent:
        configure(turn)
        _recent[key] = _recent.pop(key)
        return _recent[key]
    if not (shipped := ship(turn, frozen, name, rows, mirrored)):
        return None
    made = Function(*shipped, frozen.names)
    if digest:
        _recent[key] = made
        for old in list(_recent)[:-_KEPT_PLANS]:
            del _recent[old]
    return made


def forget_plans() -> None:
    _recent.clear()


def keep_installed(number: int, owner: object) -> None:
    weakref.finalize(owner, orders.later, worker.uninstall, number).atexit = False


def calls_back(graph: Graph) -> bool:
    """Whether the graph may wait for the script's Python: through an op, an iterator or a queue."""
    own = (node for node in graph.walk() if sourcing.is_own(node) and node.stateful)
    return any(not node.op.startswith(_SELF_CONTAINED) for node in own)


class Function:
    """A function's divided form, for one way of passing it its arguments."""

    def __init__(self, number: int, plan: partition.Plan, names: list[str]) -> None:
        """`names` has those of the ops in the graph that was planned."""
        self.number, self.calls_back = number, calls_back(plan.graph)
        self.names, self.doubt = names, plan.doubt
        self._mirrored: list[int] = []  # these four have places among the arguments
        self._written_whole: list[int] = []
        self._own_handles: list[int] = []
        self._read_on_rank_0: list[int] = []
        readers = plan.graph.readers()
        for place, arg in enumerate(plan.graph.args):
            [value] = arg.outputs
            if not sourcing.is_own(arg):
                self._mirrored.append(place)
                is_read_only = all(node and node.op in ir.READS for node in readers[value])
                if value.dtype == tf.resource and not (is_read_only or arg.attr(ir.SHARD)):
                    self._written_whole.append(place)
            elif any(not (node and node.op.startswith("Matex")) for node in readers[value]):
                is_handle = value.dtype == tf.resource
                (self._own_handles if is_handle else self._read_on_rank_0).append(place)
        self._kernels = streams.keep_kernels(plan.graph)
        self.runnable = plans.Runnable(plan)
        self._axes = worker.shard_axes(self.runnable)
        self.has_shards = bool(self._axes)
        keep_installed(number, self)

    def __call__(self, turn: orders.Turn, args: list[Tensor]) -> tuple[list[Tensor], "Kept"]:
        args = resident.completed(args, self._read_on_rank_0)
        spread = resident.among(args)
        for place in spread:
            args[place] = resident.own_rows(args[place])
        copied = {place: _mirror_of(args[place]) for place in self._mirrored}
        axes, numbers = self._axes, {place: mirror.number for place, mirror in copied.items()}
        cut = [(copied[place], args[place]) for place in axes]
        wholes = [(mirror, args[place]) for place, mirror in copied.items() if place not in axes]
        written = [copied[place] for place in self._written_whole]
        own, turn.calls_back = [args[place] for place in self._own_handles], self.calls_back
        number, others = next(_numbers), () if self.calls_back else copied.values()

        def own_part() -> tuple[list[Tensor], list[Tensor]]:
            while step.cuts:
                sharded.cut(*step.cuts.pop(0))
            return self.runnable.forward(worker.with_shards(args, call, axes))

        with mirrors.used_alone(own), mirrors.stepping(number, cut, axes.values(), others) as step:
            cuts = [move for move, _ in step.cuts]
            call = worker.Call(self.number, number, numbers, cuts=cuts, resident=spread)
            try:
                results, kept = _order(turn, worker.forward, call, wholes, written, own_part)
                step.counts = [True] * len(cut)
            except BaseException:
                if keys := worker.shard_keys(call, axes):
                    step.counts = turn.everyone(sharded.undo_partial_writes, number, keys)
                raise
        return results, Kept(self, number, kept, wholes)


class Kept:
    """What all ranks keep from the forward call of a pair, for its backward one."""

    def __init__(self, function: Function, number: int, own: list[Tensor], wholes: Uses) -> None:
        self._function, self._own, self._wholes = function, own, wholes
        self._call = worker.Call(function.number, number)
        if function.runnable.is_pair:
            weakref.finalize(self, orders.later, worker.forget, number).atexit = False

    def backward(self, cotangents: list[Tensor]) -> list[Tensor]:
        handles = {mirrors.of_handle(each): each for each in self._own if each.dtype == tf.resource}
        wholes = [(m, handles.pop(m)) for m, _ in self._wholes if m in handles]
        own_part = functools.partial(self._function.runnable.backward, cotangents, self._own)
        with orders.turn() as maybe, mirrors.used_alone(list(handles.values())):
            turn = orders.required(maybe)
            turn.calls_back = self._function.calls_back
            written = [mirror for mirror, _ in wholes]
            return _order(turn, worker.backward, self._call, wholes, written, own_part)

    def gathered(self) -> list[Tensor]:
        own_part = functools.partial(self._function.runnable.gathered, self._own)
        with orders.turn() as turn:
            return orders.required(turn).beside((worker.gather, (self._call,)), own_part)


def _mirror_of(arg: Tensor) -> Mirror:
    return (mirrors.of_handle if arg.dtype is tf.resource else mirrors.of_constant)(arg)


def _order(
    turn: orders.Turn,
    verb: Callable[[worker.Call], None],
    call: worker.Call,
    wholes: Uses,
    written: list[Mirror],
    own_part: Callable[[], T],
) -> T:
    """Make a call that needs current copies of `wholes` on the workers, and may write some."""
    _refresh.calls += 1
    if _refresh.calls > _FEWEST_CALLS and time.monotonic() > _refresh.due:
        _refresh.calls = 0
        mirrors.refresh()

    def send_and_run() -> T:
        began = time.monotonic()
        copies.send(deliveries)
        deliveries.clear()  # while we hold a value, TensorFlow would copy it to write to it
        _refresh.due = max(_refresh.due, began + (time.monotonic() - began) / _SHARE_OF_TIME)
        for move, handle in gathers:
            mirrors.catch_up(handle, sharded.moved(move))
        mirrors.note_whole_writes(written)
        return own_part()

    missing = [(mirror, given) for mirror, given in wholes if not mirror.is_current]
    try:
        deliveries, gathers = mirrors.to_send(missing)
        call = call._replace(
            labels=[delivery.label for delivery in deliveries],
            gathers=[move for move, _ in gathers],
            device=private.device_scope(),
        )
        return turn.beside((verb, (call,)), send_and_run)
    except BaseException:
        # The ranks may have stopped at different writes.
        for mirror in (*(mirror for mirror, _ in missing), *written):
            mirror.is_current = False
        raise
