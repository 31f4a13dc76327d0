"""Deals a dataset's elements out: each rank computes every Nth in advance, and sends it round."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from matex_comm import _core
from matex_comm.runtime import log, world
from matex_comm.runtime.errors import MatexError
from matex_comm.tensorflow import context, ops, private, transport

Dataset = Any
_PLAN, _DEAL = "_matex_plan", "_matex_deal"
_WHAT = "the next batch of a dataset"
_deals: "weakref.WeakValueDictionary[int, _Deal]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass(frozen=True)
class Plan:
    stream: Dataset  # cheap, and the same on all ranks
    serial: Callable[[Any], Any]  # from an element of the stream to one of the dataset
    own: Callable[[Any], Any]  # the same, with this rank's own random numbers
    draws: bool = False


def plan_of(dataset: Any) -> Plan | None:
    return getattr(dataset, _PLAN, None)


def with_plan(dataset: Dataset, plan: Plan | None) -> Dataset:
    if plan:
        setattr(dataset, _PLAN, plan)
    return dataset


def element(parts: tuple[Any, ...], dataset: Dataset) -> Any:
    """Undo the unpacking with which `map` calls its function."""
    return parts if type(dataset.element_spec) is tuple else parts[0]


def with_shapes(value: Any, spec: Any) -> Any:
    def shaped(spec: Any, leaf: Any) -> Any:
        return tf.ensure_shape(leaf, spec.shape) if isinstance(spec, tf.TensorSpec) else leaf

    return tf.nest.map_structure(shaped, spec, value, check_types=False)


def warn_of_draws(plan: Plan) -> None:
    if plan.draws:
        log.notice(
            "An input pipeline with random stages is divided: its draws have the serial run's "
            "distribution, but not its values. Random Keras layers keep the values too."
        )


def for_loop(original: Any, dataset: Dataset, *rest: Any) -> Any:
    """AutoGraph would put the loop's body in tf.data, out of step with the other ranks."""
    if context.can_divide() or (world.current().local_batches and not context.is_solo()):
        return private.for_loops[private.Iterator](iter(dataset), *rest)
    return original(dataset, *rest)


def iterate(original: Any, dataset: Dataset) -> Any:
    plan = plan_of(dataset)
    kinds = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec
    if not (plan and context.can_divide()):
        return original(dataset)
    specs = tf.nest.flatten([dataset.element_spec, plan.stream.element_spec])
    if not all(isinstance(spec, kinds) for spec in specs):
        return original(dataset)
    if not hasattr(dataset, _DEAL):
        with tf.init_scope(), context.setting(solo=True):
            setattr(dataset, _DEAL, _Deal(plan, dataset.element_spec))
    deal = getattr(dataset, _DEAL)
    return _Iterator(original(deal.hands), deal)


class _Deal:
    """`hands` has an element for each of the dataset's, but only the owner's is filled in."""

    def __init__(self, plan: Plan, spec: Any) -> None:
        warn_of_draws(plan)
        _core.sleep_in_waits()  # while it waits for another's element, it computes its own
        self.plan, self.spec, self.number = plan, spec, next(_numbers)
        self._parts = tf.nest.flatten(spec, expand_composites=True)
        _deals[self.number] = self
        options = tf.data.Options()
        options.deterministic = True
        hands = plan.stream.enumerate().map(self._hand).prefetch(2 * world.current().size)
        self.hands = hands.with_options(options)

    def _hand(self, index: Any, raw: Any) -> Any:
        def leave() -> list[Any]:
            types = [tf.uint8 if part.dtype == tf.string else part.dtype for part in self._parts]
            return [tf.zeros([0], dtype) for each in types for dtype in (each, tf.int64)]

        owner = index % world.current().size
        pieces = tf.cond(owner == world.current().rank, lambda: _pieces(self.plan.own(raw)), leave)
        parts = tf.nest.flatten(raw, expand_composites=True)
        digest = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
        return owner, raw, digest, tuple(pieces)

    def play(self, hand: Any) -> Any:
        owner, raw, digest, pieces = hand
        if not context.can_communicate():  # another thread has taken the iterator over
            return with_shapes(self.plan.serial(raw), self.spec)

        def from_rank_0() -> Any:
            """The ranks have read different elements, so the owner's is not the one."""
            ops.agree([digest], _WHAT)  # counts as a repair, which the user hears of
            mine = pieces if world.current().rank else _pieces(self.plan.serial(raw))
            return tf.zeros_like(owner), list(mine)

        root, pieces = tf.cond(
            ops.same([digest], _WHAT), lambda: (owner, list(pieces)), from_rank_0
        )
        sent = ops.agree(pieces, _WHAT, root)
        parts = [
            transport.from_plain(tf.reshape(values, shape), part)
            for values, shape, part in zip(sent[::2], sent[1::2], self._parts)
        ]
        return tf.nest.pack_sequence_as(self.spec, parts, expand_composites=True)


def _pieces(element: Any) -> list[Any]:
    """Values and a shape for each tensor, as vectors whose lengths the graph must not assume."""
    plain = [transport.to_plain(part) for part in tf.nest.flatten(element, expand_composites=True)]
    pieces = [piece for p in plain for piece in (tf.reshape(p, [-1]), tf.shape(p, tf.int64))]
    return [tf.raw_ops.PlaceholderWithDefault(input=piece, shape=[None]) for piece in pieces]


class _Iterator(private.Iterator):  # type: ignore[misc, name-defined]
    """Stays what it is when it is passed to a tf.function, by way of its own spec."""

    def __init__(self, hands: Any, deal: _Deal) -> None:
        super().__init__(components=[private.iterator_resource(hands)], element_spec=deal.spec)
        self._hands, self._deal = hands, deal

    def _next_internal(self) -> Any:
        return self._deal.play(self._hands.get_next())

    def get_next_as_optional(self) -> Any:
        hand, optional = self._hands.get_next_as_optional(), tf.experimental.Optional
        return tf.cond(
            hand.has_value(),
            lambda: _optional_of(self._deal.play(hand.get_value()), self._deal.spec),
            lambda: optional.empty(self._deal.spec),
        )

    @property
    def _type_spec(self) -> Any:
        return _IteratorSpec(self._deal.number)

    def _serialize_to_tensors(self, *_: Any) -> None:
        raise MatexError(
            "This iterator cannot be checkpointed, as the ranks share its work. Make it inside "
            "`with matex_comm.alone():`, so that each rank does all of it."
        )

    _restore_from_tensors = _serialize_to_tensors


def _optional_of(value: Any, spec: Any) -> Any:
    optional = tf.experimental.Optional.from_value(value)
    private.set_optional_spec(optional, spec)
    return optional


class _IteratorSpec(tf.data.IteratorSpec):  # type: ignore[misc]
    def __init__(self, number: int) -> None:
        self._number = number
        super().__init__(_deals[number].spec)

    def _serialize(self) -> tuple[int]:
        return (self._number,)

    def _from_components(self, components: Any) -> _Iterator:
        deal = _deals[self._number]
        hands = private.Iterator(components=components, element_spec=deal.hands.element_spec)
        return _Iterator(hands, deal)
