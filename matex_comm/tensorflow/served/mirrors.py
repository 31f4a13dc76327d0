"""The workers' copies of the script's variables and constants, and when they must be sent again.

Every eager op and every call of a function passes a hook here. One that is given a variable, and
is no plain read, may have written it, so the copies are out of date.

A graph may keep a variable in shards, one on each rank. Rank 0's own variable then goes stale, and
the same hook first makes it whole. The shards stay in use until something else writes the variable.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from matex_comm.runtime import settings
from matex_comm.serving import interrupts, orders
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import copies, sharded

_ATTRIBUTE = "_matex_mirror"
_numbers = itertools.count()
Uses = Sequence[tuple["Mirror", Tensor]]  # each with its handle, or its constant


@dataclass(eq=False)
class Mirror:
    """What rank 0 knows of the copies of one variable, or of one constant."""

    kind: private.VariableKind | None  # None for a constant
    number: int = field(default_factory=lambda: next(_numbers))
    is_usable: bool = True  # not if it is no array, or if it can be written unseen
    was_sent: bool = False
    is_current: bool = False  # the workers' whole copies have its value
    may_differ: bool = False  # each rank has written its own since they were sent
    axis: int | None = None  # of the shards that have its value, if any have
    shape: tuple[int, ...] = ()  # of that value
    handle: Any = None  # a weak reference, for a variable that has been in shards


@dataclass
class _Ledger:
    variables: "weakref.WeakValueDictionary[str, Mirror]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    stale: "weakref.WeakSet[Mirror]" = field(default_factory=weakref.WeakSet)  # only in shards
    stepping: Sequence[Mirror] = ()
    step: int | None = None  # the number of the call that is running
    in_use: list[set[Mirror]] = field(default_factory=list)  # by work on rank 0 alone
    # Held while shards are fetched. No step begins or ends meanwhile, so they stay as they are.
    lock: threading.Condition = field(default_factory=threading.Condition)


_ledger = _Ledger()
_NO_VARIABLE = Mirror(None, is_usable=False)  # for an iterator, a table or the like


def of_handle(handle: Tensor) -> Mirror:
    """All handles of one variable have the same."""
    if (mirror := getattr(handle, _ATTRIBUTE, None)) is None:
        name, kind = private.describe_resource(handle)
        mirror = _NO_VARIABLE
        if kind and kind.dtype not in ir.OPAQUE:
            mirror = _ledger.variables.get(name) or _ledger.variables.setdefault(name, Mirror(kind))
        setattr(handle, _ATTRIBUTE, mirror)
    return mirror


def of_constant(tensor: Tensor) -> Mirror:
    if (mirror := getattr(tensor, _ATTRIBUTE, None)) is None:
        setattr(tensor, _ATTRIBUTE, mirror := Mirror(None))
    return mirror


def refresh() -> None:
    """Have the variables sent again that the ranks may have rounded apart."""
    for mirror in list(_ledger.variables.values()):
        if mirror.may_differ:
            mirror.is_current = mirror.may_differ = False


def escape(handles: Iterable[Tensor]) -> None:
    """A dataset has these, and may use them at any time. So from now on only rank 0 does."""
    for handle in handles:
        _make_whole(handle)
        of_handle(handle).is_usable = False


@contextlib.contextmanager
def used_alone(handles: Sequence[Tensor]) -> Iterator[None]:
    """Around work that rank 0 alone does on these variables."""
    changed = set(map(of_handle, handles)) - {_NO_VARIABLE}
    with _ledger.lock:
        if changed and _ledger.stepping:  # the step's own write would undo one that came before it
            _ledger.lock.wait_for(lambda: changed.isdisjoint(_ledger.stepping), _patience())
        _ledger.in_use.append(changed)
    try:
        for handle in handles if _ledger.stale else ():
            _make_whole(handle)
        yield
    finally:
        with _ledger.lock:
            _ledger.in_use.remove(changed)
            for mirror in changed:
                mirror.is_current = False
                mirror.axis = mirror.axis if mirror in _ledger.stale else None
            _ledger.lock.notify_all()


def _patience() -> float:
    """A wait this long is for work that waits for us. The last write then wins."""
    return settings.current().stall_warn or 60


def fast_path(original: Any, context: Any, op: str, *rest: Any) -> Any:
    if not (_ledger.stale or _takes_handles(op)):
        return original(context, op, *rest)
    return _run(op, rest, original, context, op, *rest)


def execute(original: Any, context: Any, device: str, op: Any, inputs: Any, *rest: Any) -> Any:
    if (name := os.fsdecode(op)).startswith(writing.PREFIX):
        return original(context, device, op, inputs, *rest)
    return _run(name, inputs, original, context, device, op, inputs, *rest)


def _run(op: str, inputs: Sequence[Any], original: Any, *args: Any) -> Any:
    handles = []
    for item in inputs:
        for each in item if isinstance(item, list | tuple) else (item,):
            if type(each) is private.EagerTensor:
                handles += [each] if each.dtype is tf.resource else []
            elif _ledger.stale and isinstance(each, private.BaseVariable):  # TensorFlow reads it
                _make_whole(each.handle)
    if op in ir.READS or not handles:
        for handle in handles if _ledger.stale else ():
            _make_whole(handle)
        return original(*args)
    if ir.keeps_handles(op):
        escape(handles)
    with used_alone(handles):
        return original(*args)


@functools.cache
def _takes_handles(op: str) -> bool:
    if op in ir.READS or (definition := private.op_definition(op)) is None:
        return op not in ir.READS
    resource = tf.resource.as_datatype_enum
    allowed = {attr.name: attr.allowed_values.list.type or [resource] for attr in definition.attr}
    return any(
        resource in allowed.get(arg.type_attr or arg.type_list_attr, [arg.type])
        for arg in definition.input_arg
    )


def is_stale(handle: Tensor) -> bool:
    return of_handle(handle) in _ledger.stale


def _make_whole(handle: Tensor) -> None:
    """This is no order, so that a thread may read while a step runs."""
    if (mirror := of_handle(handle)) not in _ledger.stale:
        return
    with interrupts.deferred(), _ledger.lock:
        if mirror in _ledger.stale:
            assert mirror.axis is not None
            key = mirror.number, mirror.axis
            catch_up(handle, sharded.fetched(key, mirror.shape, _ledger.step))


def catch_up(handle: Tensor, value: Any) -> None:
    """Give rank 0's own variable the value of its shards, if it still lacks that."""
    with _ledger.lock:
        if (mirror := of_handle(handle)) in _ledger.stale and mirror.kind:
            private.assign_variable(handle, value, mirror.kind.dtype)
            _ledger.stale.discard(mirror)


def make_all_whole() -> None:
    for mirror in list(_ledger.stale):
        if (handle := mirror.handle()) is not None:
            _make_whole(handle)


def forget_shards() -> None:
    make_all_whole()
    for mirror in list(_ledger.variables.values()):
        mirror.axis = None


def _forget_other_threads() -> None:
    _ledger.lock, _ledger.stepping = threading.Condition(), ()


# A child has no link to the other ranks.
os.register_at_fork(before=make_all_whole, after_in_child=_forget_other_threads)


def to_send(missing: Uses) -> tuple[list[copies.Delivery], list[tuple[sharded.Move, Tensor]]]:
    """For copies that are out of date: what to send, and what to gather from its shards. From
    now on they count as current."""
    deliveries, gathers = [], []
    for mirror, given in missing:
        mirror.is_current = True  # first, so that a write from now on is not missed
        _free_with(mirror)
        if (axis := mirror.axis) is not None and mirror.kind:
            move = sharded.Move(mirror.number, mirror.kind, mirror.shape, axis, None)
            gathers.append((move, given))
            continue
        if mirror.handle:
            orders.later(sharded.keep_only, mirror.number, None)
        value = private.read_variable(given, mirror.kind.dtype) if mirror.kind else given
        deliveries.append(copies.Delivery.of(mirror.number, mirror.kind, value))
    return deliveries, gathers


def note_whole_writes(written: Iterable[Mirror]) -> None:
    """Each rank is about to write its own whole copy of these, and rank 0's are not stale."""
    for mirror in written:
        mirror.may_differ = True
        if mirror.axis is not None:
            mirror.axis = None
            orders.later(sharded.keep_only, mirror.number, None)


def _free_with(mirror: Mirror) -> None:
    if not mirror.was_sent:
        mirror.was_sent = True
        weakref.finalize(mirror, orders.later, copies.free, mirror.number).atexit = False


@dataclass
class Step:
    cuts: list[tuple[sharded.Move, Tensor | None]]  # to make first, each with rank 0's value
    counts: list[bool]  # for each variable in shards: whether the step's write stands


@contextlib.contextmanager
def stepping(
    number: int, cut: Uses, axes: Collection[int], others: Iterable[Mirror]
) -> Iterator[Step]:
    """Around a step that keeps `cut` in shards along these axes. Other threads wait for its end
    before they write any of these variables."""
    mirrors, step = [mirror for mirror, _ in cut], Step([], [False] * len(cut))
    with _ledger.lock:
        if cut:
            _ledger.lock.wait_for(
                lambda: all(s.isdisjoint(mirrors) for s in _ledger.in_use), _patience()
            )
        _ledger.stepping, _ledger.step = [*mirrors, *others], number
    recut = [(m, handle, axis) for (m, handle), axis in zip(cut, axes) if m.axis != axis]
    try:
        step.cuts = list(itertools.starmap(_cutting, recut))
        yield step
    finally:
        with _ledger.lock:
            for (mirror, handle), axis, counts in zip(cut, axes, step.counts):
                mirror.is_current = False
                if counts:
                    mirror.axis, mirror.handle = axis, weakref.ref(handle)
                    _ledger.stale.add(mirror)
            _ledger.stepping, _ledger.step = (), None
            _ledger.lock.notify_all()
        if cut:
            orders.later(sharded.end_step)
        for mirror, _, _ in recut:
            orders.later(sharded.keep_only, mirror.number, mirror.axis)


def _cutting(mirror: Mirror, handle: Tensor, axis: int) -> tuple[sharded.Move, Tensor | None]:
    assert mirror.kind
    _free_with(mirror)
    value = None
    if (source := mirror.axis) is None:
        value = private.read_variable(handle, mirror.kind.dtype)
        mirror.shape = tuple(value.shape)
    return sharded.Move(mirror.number, mirror.kind, mirror.shape, source, axis), value
