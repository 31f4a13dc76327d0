"""Restores the iterators that were saved while every rank ran the script.

A checkpoint names each stage of its pipeline, so we build one with the stages that such an iterator
had, and run it on rank 0:

    the order, on groups of rows ─► flat_map ─► prefetch ─► map ─► flat_map ─► later stages

Its buffer holds each group's inputs, from which the last `flat_map` computes the elements.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import patching
from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import chains, lineage, splits
from matex_comm.tensorflow.inputs.lineage import Stage

Dataset = Any  # of flat tuples
Work = Callable[[Dataset], Dataset]
_Data, _variant = tf.data.Dataset, tf.data.experimental.to_variant
_ORDERS = ("shuffle", "repeat", "take", "skip", "shard")
_BATCHES = ("batch", "parallel_batch", "padded_batch")
_OF_THREADS = ("num_parallel_calls", "deterministic", "use_unbounded_threadpool")
_ROWS_A_GROUP = 16


def restore(original: Any, iterator: Any, state: Any) -> Any:
    try:
        return original(iterator, state)
    except tf.errors.NotFoundError as error:
        try:
            dataset = private.dataset_of(iterator)
            old = _rebuilt(lineage.known(_variant(dataset)).kept.get("serial", dataset))
            original(private.Iterator(old), state)
        except Exception:
            raise error from None
    tf.raw_ops.MakeIterator(dataset=_variant(old), iterator=private.iterator_resource(iterator))
    return original(iterator, state)


def _rebuilt(dataset: Any) -> Dataset:
    stages = [lineage.known(_variant(dataset))]
    while "input_dataset" in stages[0].arguments:
        stages.insert(0, lineage.known(stages[0].source))
    old = None
    while stages:
        if stages[0].kind in chains.MAPS and splits.is_costly(stages[0].ops):
            old = _exchanged(stages)
            continue
        stage = stages.pop(0)
        if old is not None and stage.kind == "cache" and (length := _input_length(stage)) > 0:
            old = old.apply(tf.data.experimental.assert_cardinality(length))
        if old is not None and stage.kind != "prefetch":
            old = _apply(stage, old)
    return old.with_options(lineage.as_written())  # type: ignore[union-attr]


def _input_length(stage: Stage) -> int:
    return int(tf.raw_ops.DatasetCardinality(input_dataset=stage.source))


def _exchanged(stages: list[Stage]) -> Dataset:
    """Takes the stages that were divided off the list, which begins with a costly map."""
    source = stages[0].source
    stream = _flat(source, stages[0].input_types, lineage.known(source).arguments["output_shapes"])
    kinds = (stage.kind for stage in lineage.stages(source) if stage and "batch" in stage.kind)
    is_batched, is_even = next(kinds, "unbatch") != "unbatch", True
    work: list[Work] = []
    while stages:
        kind, arguments = stages[0].kind, stages[0].arguments
        apply = functools.partial(_apply, stages[0])
        if kind in (*chains.MAPS, "filter", "unbatch", "ignore_errors"):
            work.append(apply)
            is_even &= kind in chains.MAPS
            stream = stream.ignore_errors() if kind == "ignore_errors" else stream
        elif kind in _BATCHES and is_even:
            size, drops = arguments["batch_size"], arguments.get("drop_remainder", False)
            stream, work = _grouped(stream, [*work, apply], size, drops)
            is_batched = True
        elif kind == "options" or (kind in _ORDERS and is_even):
            stream = _apply(stages[0], stream, stream.element_spec)
        elif kind != "prefetch":
            break
        del stages[0]
    is_direct = is_batched and is_even
    if not is_batched:
        stream, work = _grouped(stream, work, _ROWS_A_GROUP, False)
    return _exchange(stream, work, is_direct)


def _exchange(stream: Dataset, work: list[Work], is_direct: bool) -> Dataset:
    given, spec = stream.element_spec, _through(stream, work).element_spec
    stream = _packed(stream, uniform=False)
    packed = [tf.string if _is_packed(each, not is_direct) else each.dtype for each in spec]

    @patching.as_written
    def buffered(inputs: Any, turn: Any) -> Dataset:
        blanks = tuple(tf.zeros([0], dtype) for dtype in packed)
        task = _Data.from_tensors((inputs, turn, tf.zeros([0], tf.uint8), True, blanks))
        loose = tf.nest.map_structure(lambda s: tf.TensorSpec(None, s.dtype), task.element_spec)
        return _flat_like(_Data.zip((task,)), (inputs_spec, *loose[1:]))

    @patching.as_written
    def deliver(is_missing: Any, inputs: Any, values: Any) -> Dataset:
        rows = (_Data.from_tensors if is_direct else _Data.from_tensor_slices)(values)
        received = _unpacked(rows, spec, not is_direct)
        computed = _through(_unpacked(_Data.from_tensors(inputs), given, False), work)
        return received.take(is_missing - 1).concatenate(computed.take(-is_missing))

    inputs_spec, missing = stream.element_spec, tf.constant(1, tf.int64)
    turns = _Data.from_tensor_slices(tf.zeros([1], tf.int64)).repeat()
    buffer = _Data.zip((stream, turns)).flat_map(buffered).prefetch(1)
    met = buffer.map(patching.as_written(lambda inputs, *rest: (missing, inputs, rest[-1])))
    return met.flat_map(deliver)


def _grouped(stream: Dataset, work: list[Work], size: Any, drops: Any) -> tuple[Dataset, Any]:
    spec = stream.element_spec

    @patching.as_written
    def group(*rows: Any) -> Dataset:
        return _through(_unpacked(_Data.from_tensor_slices(rows), spec, True), work)

    return _packed(stream, True).batch(size, drops), [lambda groups: groups.flat_map(group)]


def _through(dataset: Dataset, work: list[Work]) -> Dataset:
    return functools.reduce(lambda rows, step: step(rows), work, dataset)


def _apply(stage: Stage, dataset: Dataset, spec: Any = None) -> Dataset:
    """The stage on other rows, with no threads of its own. `spec` is for one that keeps it."""
    arguments = stage.arguments | {"input_dataset": _variant(dataset)}
    types = arguments.get("output_types") or [each.dtype for each in dataset.element_spec]
    if spec:
        types, arguments["output_shapes"] = [s.dtype for s in spec], [s.shape for s in spec]
        arguments["output_types"] = types
    op = stage.op
    if name := {"parallel_map": "map_dataset", "parallel_batch": "batch_dataset_v2"}.get(
        stage.kind
    ):
        op = getattr(private.gen_dataset, name)
        arguments = {key: value for key, value in arguments.items() if key not in _OF_THREADS}
    return _flat(op(**arguments), types, arguments["output_shapes"])


def _flat(variant: Any, types: Any, shapes: Any) -> Dataset:
    return tf.data.experimental.from_variant(variant, tuple(map(tf.TensorSpec, shapes, types)))


def _flat_like(dataset: Dataset, spec: Any) -> Dataset:
    return tf.data.experimental.from_variant(_variant(dataset), spec)


def _is_packed(spec: tf.TensorSpec, uniform: bool) -> bool:
    """As a string, if it is a variant, or if rows of several shapes must go into one batch."""
    return spec.dtype == tf.variant or (uniform and not spec.shape.is_fully_defined())


def _coded(dataset: Dataset, spec: Any, uniform: bool, code: Any) -> Dataset:
    @patching.as_written
    def convert(*tensors: Any) -> tuple[Any, ...]:
        return tuple(
            code(t, s.dtype) if _is_packed(s, uniform) else t for t, s in zip(tensors, spec)
        )

    return dataset.map(convert) if any(_is_packed(each, uniform) for each in spec) else dataset


def _packed(dataset: Dataset, uniform: bool) -> Dataset:
    return _coded(dataset, dataset.element_spec, uniform, lambda t, _: tf.io.serialize_tensor(t))


def _unpacked(dataset: Dataset, spec: Any, uniform: bool) -> Dataset:
    return _flat_like(_coded(dataset, spec, uniform, tf.io.parse_tensor), spec)
