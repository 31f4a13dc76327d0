"""Runs a function of a served script on rank 0 alone: as it is, or as a copy that has all the
host's cores or that shares its random streams with the divided form."""

import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import devices, private
from matex_comm.tensorflow.calls import errors, pacing, plans
from matex_comm.tensorflow.graphs import reading, streams, writing
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.served import mirrors, resident

AsItIs = Callable[[], list[Tensor] | None]
_Copy = tuple[writing.Registered, object]  # with what must live as long as it does
_FORGETFUL = ("Assert", "PrintV2", "PyFunc", "EagerPyFunc", "Random", "TruncatedNormal")


class Whole:
    """It holds no reference to the function, whose record it is part of."""

    def __init__(self, name: str, owner: str, has_streams: bool, may_be_divided: bool) -> None:
        self._name, self._owner = name, owner
        # Once a stream has begun in the function's own kernels or in ours, it must stay there.
        self._shares_streams = has_streams and may_be_divided
        self._is_stuck = has_streams and not may_be_divided
        self._copies: dict[bool, _Copy | None] = {}  # by width
        self._width = pacing.Width(name) if devices.wide_cores() and pacing.is_wanted() else None

    def __call__(
        self, function: Any, args: list[Tensor], as_it_is: AsItIs, is_wide: bool | None = None
    ) -> list[Tensor] | None:
        """If `is_wide` is None, that is found by trial."""
        is_in_step = threading.current_thread() is threading.main_thread()
        if is_wide is not None or not (self._width and is_in_step) or private.is_asynchronous():
            return self._run(function, args, as_it_is, bool(is_wide))
        is_wide, began = self._width.is_wide(), time.perf_counter()
        try:
            return self._run(function, args, as_it_is, is_wide)
        finally:
            self._width.seconds += time.perf_counter() - began

    def _run(
        self, function: Any, args: list[Tensor], as_it_is: AsItIs, is_wide: bool
    ) -> list[Tensor] | None:
        is_wide &= not self._is_stuck
        if not (copy := (is_wide or self._shares_streams) and self._copy(function, is_wide)):
            return as_it_is()
        try:
            with mirrors.used_alone([arg for arg in args if arg.dtype == tf.resource]):
                return copy[0](resident.completed(args)) or None
        except tf.errors.OpError as error:
            raise errors.as_the_scripts(error, function) from None

    def _copy(self, function: Any, is_wide: bool) -> _Copy | None:
        if is_wide not in self._copies:
            made: _Copy | None = None
            with plans.or_whole(self._name):
                library = reading.Library([function])
                library.opens_compiled = False
                graph = reading.read_function(function, library)
                if not is_wide or all(map(_can_be_copied, graph.walk())):
                    streams.share(graph, self._owner)
                    kernels = streams.keep_kernels(graph)
                    if is_wide:
                        _widen(graph)
                    made = writing.Registered(graph), kernels
            if is_wide and not made and self._shares_streams:
                made = self._copy(function, False)
            self._copies[is_wide] = made
        return self._copies[is_wide]


def _can_be_copied(node: Node) -> bool:
    """Not an op whose own kernel may hold its state, or one that XLA compiles."""
    has_handle = any(value.dtype == tf.resource for value in node.inputs)
    is_known = not node.stateful or node.bodies or has_handle or node.op.startswith(_FORGETFUL)
    return bool(is_known) and reading.COMPILE not in node.attrs


def _widen(top: Graph) -> None:
    """State and results stay on the device that the script knows. Tensors pass with no copy."""
    for node in top.walk():
        is_arithmetic = all(value.is_plain for value in node.inputs + node.outputs)
        moves = is_arithmetic and not (node.stateful or node.bodies)
        node.device = devices.WIDE if moves else node.device or devices.NARROW
    b = Builder(top)
    for place, value in enumerate(top.outputs):
        if value.node.device == devices.WIDE:
            top.outputs[place] = b("Identity", value)
            top.outputs[place].node.device = devices.NARROW
