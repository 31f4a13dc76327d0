"""Remembers the op that made each dataset, so that it can be applied again to other inputs.

The script's datasets stay the serial ones. A divided dataset is a copy that shares their caches
and their shuffles' seeds.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import definitions
from matex_comm.tensorflow.inputs.definitions import Definition, Function, Node

Variant = Any  # the eager tensor that is a dataset
_STAGE = "_matex_stage"
_INPUTS = (
    *("input_dataset", "another_dataset", "input_datasets"),
    *("selector_input_dataset", "data_input_datasets"),
)
_signature = functools.cache(inspect.signature)


@dataclass(eq=False)
class Stage:
    op: Callable[..., Variant]
    arguments: dict[str, Any]
    seeds: "Seeds | None" = None  # of a shuffle
    is_divided: bool = False
    kept: dict[Any, Any] = field(default_factory=dict)  # what we have made of it so far

    @functools.cached_property
    def kind(self) -> str:
        """Such as "map", "parallel_map" or "batch"."""
        return re.sub(r"_dataset(_v\d)?$", "", self.op.__name__)

    @property
    def inputs(self) -> list[Variant]:
        return tf.nest.flatten([self.arguments[key] for key in _INPUTS if key in self.arguments])

    @property
    def source(self) -> Variant:
        return self.arguments["input_dataset"]

    @property
    def definition(self) -> Definition:
        return private.definition_named(self.arguments["f"].name)

    @property
    def makes_datasets(self) -> bool:
        return "f" in self.arguments and ("flat_map" in self.kind or "interleave" in self.kind)

    @property
    def input_types(self) -> list[tf.DType]:
        """Of the elements that its function takes."""
        args = self.definition.signature.input_arg
        count = len(args) - len(self.arguments["other_arguments"])
        return [tf.as_dtype(arg.type) for arg in args[:count]]

    @functools.cached_property
    def ops(self) -> dict[str, Node]:
        """One node of each op in the stage's functions."""
        kinds = private.ConcreteFunction | Function
        names = [value.name for value in self.arguments.values() if isinstance(value, kinds)]
        nodes = (node for name in names for node in private.definition_named(name).node_def)
        return {node.op: node for node in definitions.nodes_within(nodes) if node.op != "Const"}

    def again(self, inputs: list[Variant], **changes: Any) -> Variant:
        old = [self.arguments[key] for key in _INPUTS if key in self.arguments]
        keys = (key for key in _INPUTS if key in self.arguments)
        new = dict(zip(keys, tf.nest.pack_sequence_as(old, inputs)))
        return run(Stage(self.op, self.arguments | new | changes, self.seeds))


def run(stage: Stage) -> Variant:
    variant = stage.op(**stage.arguments)
    setattr(variant, _STAGE, stage)
    return variant


def make(op: str, source: Variant, types: Any, shapes: Any = None, **arguments: Any) -> Variant:
    """A stage of ours."""
    shapes = shapes or [tf.TensorShape(None)] * len(types)
    arguments |= {"input_dataset": source, "output_types": types, "output_shapes": shapes}
    return run(Stage(inspect.unwrap(getattr(private.gen_dataset, op)), arguments))


def make_map(source: Variant, function: Function, types: Any, shapes: Any = None) -> Variant:
    """It runs in its reader's thread."""
    options = {"use_inter_op_parallelism": False, "preserve_cardinality": True}
    return make("map_dataset", source, types, shapes, f=function, other_arguments=[], **options)


def with_options(variant: Variant, types: Any, shapes: Any, options: Any) -> Variant:
    serialized = private.serialized(options)
    return make("options_dataset", variant, types, shapes, serialized_options=serialized)


def as_written() -> Any:
    """Options under which TensorFlow rewrites no stage, and adds none that runs ahead."""
    options = tf.data.Options()
    rewrites = options.experimental_optimization
    options.autotune.enabled = rewrites.apply_default_optimizations = False
    rewrites.map_parallelization = rewrites.inject_prefetch = False
    return options


def iterator(variant: Variant, types: list[tf.DType], options: Any = None) -> Any:
    """Of flat tuples. It is never divided."""
    variant = with_options(variant, types, None, options or as_written())
    spec = tuple(tf.TensorSpec(None, dtype) for dtype in types)
    return private.Iterator(tf.data.experimental.from_variant(variant, spec))


def record(original: Callable[..., Variant], *args: Any, **kwargs: Any) -> Variant:
    if not tf.executing_eagerly():
        return original(*args, **kwargs)
    stage = Stage(original, _signature(original).bind(*args, **kwargs).arguments)
    arguments = stage.arguments
    if stage.kind == "shuffle" and "seed_generator" in arguments:
        is_on = arguments.get("reshuffle_each_iteration") is not False
        stage.seeds = Seeds(arguments["seed"], arguments["seed2"], is_on)
        arguments["seed_generator"] = stage.seeds.generator
    elif "cache" in arguments:
        arguments["cache"] = tf.raw_ops.AnonymousMemoryCache().handle
    variant = run(stage)
    if not stage.inputs:  # a source is never made again, and its arrays are not ours to hold
        stage.arguments = {"output_shapes": arguments.get("output_shapes")}
    return variant


def stage_of(variant: Variant) -> Stage | None:
    return getattr(variant, _STAGE, None)


def known(variant: Variant) -> Stage:
    """For a dataset whose making we saw."""
    return getattr(variant, _STAGE)


def stages(variant: Variant) -> Iterator[Stage | None]:
    """From the last to the sources, with None for a dataset whose making we did not see."""
    yield (stage := stage_of(variant))
    for source in stage.inputs if stage else ():
        yield from stages(source)


def is_divided(variant: Variant) -> bool:
    return any(stage and stage.is_divided for stage in stages(variant))


class Seeds:
    """The generator from which each pass over a shuffle takes its order.

    Its count of passes can be read and set only through the checkpoint of an iterator.
    """

    def __init__(self, seed: Any, seed2: Any, reshuffles: bool) -> None:
        self.generator = _generator(seed, seed2, reshuffles)
        self._probe = _probe(self.generator) if _unused() else None
        if self.can_be_set:
            self.set(_unused())

    @property
    def can_be_set(self) -> bool:
        return self._probe is not None

    def get(self) -> bytes:
        return _state(self._probe)

    def set(self, state: bytes) -> None:
        _restore(self._probe, state)


def _generator(seed: Any, seed2: Any, reshuffles: bool) -> Any:
    return tf.raw_ops.AnonymousSeedGenerator(seed=seed, seed2=seed2, reshuffle=reshuffles).handle


def _probe(generator: Any) -> Any:
    """An iterator over a shuffle of nothing, which takes a pass from the generator."""
    raw, types = tf.raw_ops, {"output_types": [tf.int64], "output_shapes": [[]]}
    rows = raw.RangeDataset(start=0, stop=0, step=1, **types)
    rows = raw.ShuffleDatasetV3(
        input_dataset=rows, buffer_size=1, seed=1, seed2=1, seed_generator=generator, **types
    )
    return private.iterator_resource(iterator(rows, [tf.int64]))


def _state(probe: Any) -> bytes:
    return tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=probe)).numpy()


def _restore(probe: Any, state: bytes) -> None:
    serialized = tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=probe, serialized=serialized)


@functools.cache
def _unused() -> bytes:
    """The state that undoes a probe's own pass, or nothing if this TensorFlow does not take it."""
    generator = _generator(1, 1, True)
    probe = _probe(generator)
    first = _state(probe)
    with contextlib.suppress(Exception):
        _restore(probe, unused := private.without_passes(first))
        if _state(_probe(generator)) == first:
            return unused
    return b""
