"""A function called under an eager tape, which TensorFlow parts into a forward and a backward one.

They are partitioned as one graph, so that activations stay divided between the two calls. Where a
higher derivative may be taken, the tape sees the activations, and each is divided by itself.
"""

import weakref
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from matex_comm.tensorflow import context, private
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Graph, Node
from matex_comm.tensorflow.partition.flow import LATER
from matex_comm.tensorflow.private import Tensor
from matex_comm.tensorflow.timing import steps

_owners: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def forward(original: Any, functions: Any, args: list[Tensor], tangents: list[Tensor]) -> Any:
    function = original(functions, args, tangents)
    if not tangents:
        _owners[function] = weakref.ref(functions)
    return function


def wrap_backward(original: Any, functions: Any, graph: Any, backward: Any, outputs: Any) -> Any:
    """TensorFlow asks for this straight after the forward call."""
    call, state.forward_call = state.forward_call, None
    is_ours = call is not None and any(output is call.mark for output in outputs)
    return original(functions, graph, _Backward(backward, call) if is_ours else backward, outputs)


def pair_of(function: Any) -> "Pair | None":
    return Pair(_owners[function]()) if function in _owners else None


class Kept(Protocol):
    """What one forward call has left on the ranks for its backward one."""

    def backward(self, cotangents: list[Tensor]) -> list[Tensor]: ...

    def gathered(self) -> list[Tensor]:
        """First the serial backward function's captures."""


class _Call(NamedTuple):
    mark: Tensor  # among the outputs that TensorFlow got
    kept: Kept


class Pair:
    def __init__(self, functions: Any) -> None:
        graph, self._backward, self._results = private.pair_of(functions)
        places = {id(tensor): place for place, tensor in enumerate(graph.outputs)}
        # For each capture of the backward function: the forward one's output, or else a tensor.
        self._sources = [places.get(id(t), t) for t in self._backward.captured_inputs]
        self.captures = [source for source in self._sources if not isinstance(source, int)]
        self._outputs = len(graph.outputs)

    def join(self, graph: Graph) -> Graph:
        function = private.atomic(self._backward)
        body = reading.read_function(function, reading.Library([function]))
        inputs = []
        for place, source in enumerate(self._sources):
            if not isinstance(source, int):
                shape = ir.static_shape(source.shape)
                graph.args.append(ir.argument(f"matex_capture_{place}", source.dtype, shape))
            inputs.append(
                graph.outputs[source] if isinstance(source, int) else graph.args[-1].outputs[0]
            )
        graph.outputs = graph.outputs[: self._results]
        later = Node(LATER, "backward", inputs + self._shapes(graph, body), dtypes=[])
        later.bodies, later.stateful = [body], True
        graph.nodes.append(later)
        graph.tidy()
        return graph

    def _shapes(self, graph: Graph, body: Graph) -> list[ir.Value]:
        """Tell the body that each cotangent has the shape of its output."""
        cotangents = body.args[: len(body.args) - len(self._sources)]
        outputs = [value for value in graph.outputs if private.is_trainable(value.dtype)]
        shapes, changes, added = [], {}, Graph()
        for arg, output in zip(cotangents, outputs, strict=True):
            if output.is_plain:
                shapes.append(ir.Builder(graph)("Shape", output))
                body.args.append(ir.argument(f"matex_shape_{len(shapes)}", tf.int32))
                sized = ir.Builder(added)("BroadcastTo", arg.outputs[0], body.args[-1].outputs[0])
                changes[arg.outputs[0]] = sized
        body.substitute(changes)
        body.nodes[:0] = added.nodes
        return shapes

    def hand_over(self, results: list[Tensor], kept: Kept) -> list[Tensor]:
        """The forward function's outputs. Its activations stay with us, so they are blanks."""
        given = results + [tf.constant(0.0) for _ in range(self._outputs - self._results)]
        if given:
            state.forward_call = _Call(given[-1], kept)
        return given


class _Backward:
    """Stands in for the backward function, whose captures we keep ourselves."""

    captured_inputs: list[Tensor] = []

    def __init__(self, serial: Any, call: _Call) -> None:
        self._serial, self._kept = serial, call.kept
        self._captures = len(serial.captured_inputs)
        self.inputs = serial.inputs[: len(serial.inputs) - self._captures]
        self.outputs, self.structured_outputs = serial.outputs, serial.structured_outputs

    def _call_flat(self, cotangents: list[Tensor], _: object) -> Any:
        is_recorded = private.record.should_record_backprop(cotangents)
        if tf.executing_eagerly() and not is_recorded and not private.in_forward_mode(cotangents):
            with private.record.stop_recording(), context.setting(solo=True):
                with steps.within(private.atomic(self._serial)):
                    gradients = self._kept.backward(cotangents)
                return self._serial.function_type.pack_output(gradients)
        with tf.init_scope():  # as for a Jacobian, which traces the serial function once more
            wholes = self._kept.gathered()[: self._captures]
        return private.call_concrete(self._serial, cotangents, wholes)
