"""The iterator of a divided dataset, which tells the exchange who is fetching."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.runtime import log, patching, world
from matex_comm.tensorflow import context, ops, private
from matex_comm.tensorflow.inputs import exchange, reseeding, shards, windows
from matex_comm.tensorflow.inputs.exchange import Mode, Outcome
from matex_comm.tensorflow.inputs.shards import Shared
from matex_comm.tensorflow.inputs.stages import Dataset, Tensor


def for_loop(original: Any, dataset: Dataset, *rest: Any) -> Any:
    """AutoGraph would put the loop's body in tf.data, out of step with the other ranks."""
    if context.can_divide() or (world.current().local_batches and not context.is_solo()):
        return private.for_loops[private.Iterator](iter(dataset), *rest)
    return original(dataset, *rest)


def iterate(original: Any, dataset: Dataset) -> Any:
    reseeding.count_iterator(dataset)
    if not (shards.plan_of(dataset) and context.can_divide()):
        return original(dataset)
    forms = []
    with shards.or_in_full():
        shared = shards.shared(dataset)
        is_cached = any(is_full() for is_full in shared.caches)
        # Options may turn off the fusion on which `exact` rests.
        shared.exchange.exact &= shared.exact and dataset.options() == tf.data.Options()
        forms = [shared.in_step, dataset]
    if not forms:
        return original(dataset)
    if shared.caches and any(world.current().numbers(is_cached, "a dataset's cache")):
        forms.reverse()
    elif shared.draws:
        log.notice(
            "An input pipeline with random stages is divided: its draws have the serial run's "
            "distribution, but not its values. Random Keras layers keep the values too."
        )
    resource = private.iterator_resource(original(forms[0]))
    number = tf.constant(shared.exchange.number)
    return _Iterator(resource, number, dataset.element_spec, _Origin(dataset, shared, forms))


def keras_function(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 3 fetches a batch and passes it to a graph, with none of the script's code between."""
    function = original(model, *args, **kwargs)

    @patching.as_written
    def step(iterator: Any) -> Any:
        is_graph = tf.executing_eagerly() and not tf.config.functions_run_eagerly()
        if not (isinstance(iterator, _Iterator) and is_graph and context.can_divide()):
            return function(iterator)
        with iterator.deferring():
            return function(iterator)

    return function if model.run_eagerly or world.current().local_batches else step


class _Origin(NamedTuple):
    dataset: Dataset  # the script's
    shared: Shared
    forms: list[Dataset]  # the one that is read, and the other

    @property
    def is_whole(self) -> bool:
        return self.forms[0] is self.dataset


class _Fetched(NamedTuple):
    """An optional that gives back the very tensors that it was given."""

    element: Any

    def has_value(self) -> bool:
        return True

    def get_value(self) -> Any:
        return self.element


class _Iterator(private.Iterator):  # type: ignore[misc, name-defined]
    """Stays what it is when it is passed to a tf.function, by way of its own spec."""

    def __init__(
        self, resource: Tensor, number: Tensor, spec: Any, origin: _Origin | None = None
    ) -> None:
        super().__init__(components=[resource], element_spec=spec)
        private.set_dataset(self, origin and origin.dataset)
        self.number = number  # of the exchange: a tensor, so that one trace serves all datasets
        self._origin, self._defers = origin, False

    def _next_internal(self) -> Any:
        return self._fetch(super()._next_internal)

    def get_next_as_optional(self) -> Any:
        if not (self._defers and tf.executing_eagerly()):
            return self._fetch(super().get_next_as_optional)
        optional = self._fetch(super().get_next_as_optional, Mode.DEFERRED)
        meeting = exchange.numbered(self.number)
        deferred, meeting.deferred = meeting.deferred, None
        if not optional.has_value():
            return optional
        element = optional.get_value()
        windows.expect(tf.nest.flatten(element), deferred)
        return _Fetched(element)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For a caller that passes the next batch straight to a graph."""
        is_dense = all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(self.element_spec))
        self._defers = bool(self._origin and self._origin.shared.direct and is_dense)
        try:
            with windows.step():
                yield
        finally:
            self._defers = False

    def _fetch(self, fetch: Callable[[], Any], mode: Mode = Mode.WHOLE) -> Any:
        mode = mode if context.can_communicate() else Mode.SOLO
        if not tf.executing_eagerly():
            return _fetch_in_graph(fetch, self.number, mode)
        meeting = exchange.numbered(self.number)
        with meeting.lock:
            meeting.mode = mode
            try:
                return fetch()
            except tf.errors.OpError as error:
                is_whole = self._origin and self._origin.is_whole
                outside_work = meeting.outcome == Outcome.RECEIVED and not is_whole
                if outside_work and not isinstance(error, tf.errors.OutOfRangeError):
                    exchange.warn_of_error()
                raise

    @property
    def _type_spec(self) -> Any:
        return _IteratorSpec(self.element_spec)

    def _restore_from_tensors(self, tensors: Any) -> Any:
        try:
            return super()._restore_from_tensors(tensors)
        except tf.errors.NotFoundError:  # it was saved alone, or on the other side of a full cache
            if not self._origin:
                raise
        self._origin.forms.reverse()
        variant = tf.data.experimental.to_variant(self._origin.forms[0])
        tf.raw_ops.MakeIterator(dataset=variant, iterator=private.iterator_resource(self))
        if self._origin.is_whole and not self._origin.shared.caches:
            shards.run_in_full("its iterator was restored from the checkpoint of an undivided one")
        return super()._restore_from_tensors(tensors)


def _fetch_in_graph(fetch: Callable[[], Any], number: Tensor, mode: Mode) -> Any:
    def begin(number: Any) -> Any:
        exchange.numbered(number).mode = mode
        return number

    def branch() -> Any:
        begun = tf.numpy_function(begin, [number], number.dtype)
        if mode != Mode.SOLO:
            begun = ops.same([begun], exchange.WHAT)
        with tf.control_dependencies([begun]):
            return fetch()

    # As one op with a collective in it, the fetch takes its turn among the graph's others.
    return tf.switch_case(tf.constant(0), [branch])


class _IteratorSpec(tf.data.IteratorSpec):  # type: ignore[misc]
    @property
    def _component_specs(self) -> tuple[Any, ...]:
        return tf.TensorSpec([], tf.resource), tf.TensorSpec([], tf.int32)

    def _to_components(self, iterator: _Iterator) -> tuple[Tensor, Tensor]:
        return private.iterator_resource(iterator), iterator.number

    def _from_components(self, components: tuple[Tensor, Tensor]) -> _Iterator:
        return _Iterator(*components, self._serialize()[0])
