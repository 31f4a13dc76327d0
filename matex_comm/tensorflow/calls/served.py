"""Rank 0's side of a graph that the workers serve: it sends the graph once, and then each call."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.serving import orders
from matex_comm.tensorflow import partition, private, xla
from matex_comm.tensorflow.calls import copies, mirrors, plans, resident, worker
from matex_comm.tensorflow.calls.mirrors import Mirror
from matex_comm.tensorflow.graphs import ir, shipping
from matex_comm.tensorflow.graphs.ir import Graph
from matex_comm.tensorflow.partition import sourcing
from matex_comm.tensorflow.private import Tensor

_numbers = itertools.count()
# Ranks on unlike CPUs may round apart, so now and then the workers take rank 0's weights again.
_FEWEST_CALLS, _SHARE_OF_TIME = 256, 0.002


@dataclass
class _Refresh:
    calls: int = 0  # since the last one
    due: float = 0  # the earliest time for the next


_refresh = _Refresh()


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


def ship(
    turn: orders.Turn,
    read: Callable[[], Graph],
    name: str,
    rows: int | None = None,
    mirrored: Sequence[int] = (),
) -> tuple[int, partition.Plan] | None:
    """Have the workers install their parts of a graph. Returns its number, and rank 0's part."""
    frozen = None
    with plans.or_whole(name):
        graph = read()
        ops, frozen = sorted({node.op for node in graph.walk()}), shipping.freeze(graph)
    if frozen is None:
        return None
    configure(turn)
    sources = sourcing.Sources(set(mirrored), turn.everyone(_foreign, ops))
    order = worker.install, (number := next(_numbers), frozen, rows, sources)
    plan = turn.beside(
        order, lambda: plans.agreed(lambda: shipping.thaw(frozen), name, rows, sources)
    )
    return plan and (number, plan)


def keep_installed(number: int, owner: object) -> None:
    weakref.finalize(owner, orders.later, worker.uninstall, number).atexit = False


def calls_back(graph: Graph) -> bool:
    """Whether the graph may wait for the script's Python: through an op, an iterator or a queue."""
    own = (node for node in graph.walk() if sourcing.is_own(node) and node.stateful)
    return any(not node.op.startswith(_SELF_CONTAINED) for node in own)


_SELF_CONTAINED = ("Assert", "Random", "LookupTable", "MutableHashTable", "Print", "ReadVariable")


class Function:
    """A function's divided form, for one way of passing it its arguments."""

    def __init__(self, number: int, plan: partition.Plan) -> None:
        args, readers = plan.graph.args, plan.graph.readers()
        own = [place for place, arg in enumerate(args) if sourcing.is_own(arg)]
        self._number, self._calls_back = number, calls_back(plan.graph)
        self._mirrored = [place for place, arg in enumerate(args) if not sourcing.is_own(arg)]
        self._sharded = [place for place in self._mirrored if args[place].attr(ir.SHARD)]
        used = [place for place in own if readers[args[place].outputs[0]]]
        self._own_handles = [p for p in used if args[p].outputs[0].dtype == tf.resource]
        self._read_by_rank_0 = [
            place
            for place in used
            if any(not (n and n.op.startswith("Matex")) for n in readers[args[place].outputs[0]])
        ]
        self._runnable = plans.Runnable(plan)
        keep_installed(number, self)

    def __call__(self, turn: orders.Turn, args: list[Tensor]) -> tuple[list[Tensor], "Kept"]:
        args = resident.completed(args, self._read_by_rank_0)
        spread = resident.among(args)
        for place in spread:
            args[place] = resident.own_rows(args[place])
        copied = {place: _mirror_of(args[place]) for place in self._mirrored}
        with mirrors.used_alone([args[place] for place in self._own_handles]):
            turn.calls_back = self._calls_back
            return self._run(turn, args, copied, spread)

    def _run(
        self, turn: orders.Turn, args: list[Tensor], copied: dict[int, Mirror], spread: Any
    ) -> tuple[list[Tensor], "Kept"]:
        sharded = [(copied[place], args[place]) for place in self._sharded]
        with mirrors.stepping(sharded) as versions:
            shards = {place: copied[place].version for place in self._sharded}
            wholes = [(m, args[p]) for p, m in copied.items() if shards.get(p) is None]
            deliveries = _deliveries(wholes)
            numbers = {place: mirror.number for place, mirror in copied.items()}
            call = worker.Call(
                self._number,
                list(numbers.values()),
                [delivery.label() for delivery in deliveries],
                shards,
                spread,
                private.device_scope(),
                next(_numbers),
            )

            def own_part() -> tuple[list[Tensor], list[Tensor]]:
                _send(deliveries)
                return worker.on_shards(self._runnable, call, args, numbers)

            try:
                results, kept = turn.beside((worker.forward, (call, self._is_pair)), own_part)
            except BaseException:
                for mirror, _ in wholes:  # the ranks may have stopped at different writes
                    mirror.is_current = False
                asked = [mirror.number for mirror, _ in sharded], call.number
                done = turn.everyone(copies.changed_everywhere, *asked) if sharded else []
                versions.update(
                    {m: call.number for (m, _), is_done in zip(sharded, done) if is_done}
                )
                raise
            versions.update({mirror: call.number for mirror, _ in sharded})
        return results, Kept(self, call.number, kept, wholes)

    @functools.cached_property
    def _is_pair(self) -> bool:
        return hasattr(self._runnable, "cotangents")


class Kept:
    """What all ranks keep from the forward call of a pair, for its backward one."""

    def __init__(
        self,
        function: Function,
        number: int,
        own: list[Tensor],
        wholes: list[tuple[Mirror, Tensor]],
    ) -> None:
        self._function, self._number, self._own, self._wholes = function, number, own, wholes
        if function._is_pair:
            weakref.finalize(self, orders.later, worker.forget, number).atexit = False

    def backward(self, cotangents: list[Tensor]) -> list[Tensor]:
        function = self._function
        handles = [tensor for tensor in self._own if tensor.dtype == tf.resource]
        wanted = set(map(mirrors.of_handle, handles))
        wholes = [(mirror, given) for mirror, given in self._wholes if mirror in wanted]
        own = [h for h in handles if mirrors.of_handle(h) not in {m for m, _ in wholes}]
        with orders.turn() as maybe, mirrors.used_alone(own):
            turn, deliveries = orders.required(maybe), _deliveries(wholes)
            turn.calls_back = function._calls_back
            labels = [delivery.label() for delivery in deliveries]
            order = function._number, self._number, labels, private.device_scope()

            def own_part() -> list[Tensor]:
                _send(deliveries)
                return function._runnable.backward(cotangents, self._own)

            try:
                return turn.beside((worker.backward, order), own_part)
            except BaseException:
                mirrors.spoil_all()
                raise

    def gathered(self) -> list[Tensor]:
        with orders.turn() as turn:
            order = worker.gather, (self._function._number, self._number)
            own_part = functools.partial(self._function._runnable.gathered, self._own)
            return orders.required(turn).beside(order, own_part)


def _mirror_of(arg: Tensor) -> Mirror:
    return (mirrors.of_handle if arg.dtype is tf.resource else mirrors.of_constant)(arg)


def _deliveries(wholes: list[tuple[Mirror, Tensor]]) -> list[copies.Delivery]:
    """For a call that uses these whole, and so may write them."""
    _refresh.calls += 1
    if _refresh.calls > _FEWEST_CALLS and time.monotonic() > _refresh.due:
        _refresh.calls = 0
        mirrors.spoil_all()
    outdated = [(mirror, given) for mirror, given in wholes if not mirror.is_current]
    try:
        deliveries = mirrors.outdated(outdated)
    except BaseException:
        mirrors.spoil_all()
        raise
    for mirror, _ in wholes:
        mirror.version = None
    return deliveries


def _send(deliveries: list[copies.Delivery]) -> None:
    if deliveries:
        began = time.monotonic()
        copies.send(deliveries)
        deliveries.clear()  # while we hold a value, TensorFlow would copy it to write to it
        ended = time.monotonic()
        _refresh.due = max(_refresh.due, ended + (ended - began) / _SHARE_OF_TIME)
