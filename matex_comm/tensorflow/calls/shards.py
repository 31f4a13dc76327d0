"""Variables that a divided graph keeps in shards between its calls, one on each rank.

The graph gets a variable of ours with this rank's rows, and the script's own goes stale. Every
eager op and every call of a function passes `execute`, which first makes whole each such variable
that the op is given.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.runtime import world
from matex_comm.runtime.shards import rows_of
from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, writing
from matex_comm.tensorflow.graphs.ir import Graph

Tensor = Any
_HOLDERS = {tf.resource, tf.variant}
_keys, _calls = itertools.count(), itertools.count(1)
_reading = threading.RLock()  # no call begins meanwhile, so the others keep the version asked for


class _Shard:
    def __init__(self, handle: Tensor, dtype: tf.DType) -> None:
        self._handle, self._dtype, self.key = weakref.ref(handle), dtype, next(_keys)
        self._version = self._whole_version = self._call = 0
        whole = self._value(handle)
        self._total, self._rows = whole.shape[0], rows_of(world.current().rank, whole.shape[0])
        self.own = private.ResourceVariable(whole[self._rows], trainable=False).handle
        self._mine = self._own_rows()

    @property
    def is_stale(self) -> bool:
        return self._whole_version != self._version

    def begin(self, call: int) -> None:
        if not self.is_stale:  # the script may have changed it
            rows = self._value(self._handle())[self._rows]
            private.unwatched("AssignVariableOp", [self.own, rows], self._dtype)
            self._mine = self._own_rows()
        self._call = call

    def end(self) -> None:
        self._mine = self._own_rows()
        world.current().shards.publish(self.key, self._call, self._mine)
        self._version = self._call

    def make_whole(self) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        # A signal's handler runs as the call returns, and so before `end`.
        if in_main and self._call > self._version and not self._is_unchanged():
            self.end()
        if self.is_stale:
            with _reading:
                if self.is_stale and (handle := self._handle()) is not None:
                    version = self._version
                    whole = world.current().shards.read(self.key, version, self._total)
                    private.unwatched("AssignVariableOp", [handle, whole], self._dtype)
                    self._whole_version = version

    def _is_unchanged(self) -> bool:
        """TensorFlow writes to no buffer that we still hold."""
        return np.may_share_memory(self._mine, self._own_rows())

    def _own_rows(self) -> np.ndarray:
        return self._value(self.own)

    def _value(self, handle: Tensor) -> np.ndarray:
        return private.view_of(private.unwatched("ReadVariableOp", [handle], self._dtype)[0])


_shards: dict[int, _Shard] = {}  # by the id of the script's handle
# Handles that an op may have kept, as a dataset does. They can be read without passing `execute`.
_escaped: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def registered(graph: Graph) -> Callable[[list[Tensor]], list[Tensor]]:
    """A rank's graph, to be called with the script's own arguments."""
    run = writing.Registered(graph)
    dtypes = {p: tf.as_dtype(t) for p, arg in enumerate(graph.args) if (t := arg.attr(ir.SHARD))}
    if not dtypes:
        return run
    world.current().shards.keep([shard.key for shard in list(_shards.values())])

    def call(args: list[Tensor]) -> list[Tensor]:
        # Ranks may capture variables in different orders, but they made them in the same.
        places = sorted(dtypes, key=lambda place: private.age(args[place]))
        shards = {place: _shard_of(args[place], dtypes[place]) for place in places}
        number = next(_calls)
        with _reading:
            for shard in shards.values():
                shard.begin(number)
        try:
            return run([shards[p].own if p in shards else arg for p, arg in enumerate(args)])
        finally:
            for shard in shards.values():
                shard.end()
            for place in places:
                if id(args[place]) in _escaped:
                    shards[place].make_whole()

    return call


def _shard_of(handle: Tensor, dtype: tf.DType) -> _Shard:
    if id(handle) not in _shards:
        _shards[id(handle)] = _Shard(handle, dtype)
        weakref.finalize(handle, _shards.pop, id(handle), None).atexit = False
    return _shards[id(handle)]


def execute(original: Any, *args: Any) -> Any:
    for tensor in _tensors(args) if _shards else ():
        if shard := _shards.get(id(tensor)):
            shard.make_whole()
    results = original(*args)
    if holders := [tensor for tensor in _tensors([results]) if tensor.dtype in _HOLDERS]:
        given = [tensor for tensor in _tensors(args) if tensor.dtype == tf.resource]
        _escaped.update((id(each), each) for each in given and given + holders)
    return results


def _tensors(items: Sequence[Any]) -> Iterator[Tensor]:
    for item in items:
        for each in item if isinstance(item, list | tuple) else (item,):
            if type(each) is private.EagerTensor:
                yield each
            elif private.BaseVariable in type(each).__mro__:
                yield each.handle


def is_stale(variable: Any) -> bool:
    shard = _shards.get(id(variable.handle))
    return shard is not None and shard.is_stale


def make_all_whole() -> None:
    for shard in list(_shards.values()):
        shard.make_whole()


def close() -> None:
    """After this, no rank needs another's rows. It is a collective if there have been any."""
    job = world.current()
    if job.shards and job.shards.is_in_use:
        make_all_whole()
        _shards.clear()
        job.shards.keep([])


os.register_at_fork(before=make_all_whole)  # a child has no link to the other ranks
