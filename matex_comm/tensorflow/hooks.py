"""All that we patch in TensorFlow and Keras, files aside. Each name is wrapped once.

A row is (owner, name, wrapper), and calls of `owner.name(...)` go to `wrapper(original, ...)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import patching, world
from matex_comm.tensorflow import consistency, context, devices, fitting, ops, private, seeds
from matex_comm.tensorflow.calls import functions, pairs, sessions, shards, unseen
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.eager import batch_norm, draws, runs
from matex_comm.tensorflow.gradients import ordering
from matex_comm.tensorflow.inputs import iterators, loaders, pipelines, reseeding
from matex_comm.tensorflow.local import batches, tapes
from matex_comm.tensorflow.local import fit as local_fit
from matex_comm.tensorflow.local import sessions as local_sessions
from matex_comm.tensorflow.timing import recording, steps

Row = tuple[Any, str, Callable[..., Any]]


def _tensorflow(stand_down: Callable[[str], None]) -> list[Row]:
    dataset, stateless = tf.data.Dataset, private.gen_stateless_random
    sliced = dict.fromkeys(["random_uniform", "random_standard_normal"], draws.draw_and_slice)
    executes = ("TFE_Py_Execute", "TFE_Py_ExecuteCancelable", "TFE_Py_FastPathExecute")
    job = world.current()
    return [
        (private.Strategy, "__init__", functools.partial(_new_strategy, stand_down)),
        (private.Context, "ensure_initialized", devices.before_first_op),
        (private.Session, "__init__", devices.new_session),
        # Finished graphs
        (private.AtomicFunction, "call_flat", steps.of_function(functions.call_flat)),
        (private.Context, "call_function", functions.call_function),
        (private.FirstOrderFunctions, "forward", pairs.forward),
        (private.FirstOrderFunctions, "_wrap_backward_function", pairs.wrap_backward),
        (private.Session, "_do_run", steps.of_session(sessions.do_run)),
        (tf.Graph, "_as_graph_def", sessions.as_graph_def),
        (tf.Graph, "new_operations", unseen.new_operations),
        (private.SymbolicTensor, "consumers", unseen.readers_of),
        (private.Function, "__call__", consistency.after_function),
        # What asks for a concrete function exports it or runs it in tf.data: no place for our ops.
        (private.Function, "get_concrete_function", context.run_solo),
        (private.function_context, "make_function_context", context.trace_key),
        (private.ProfilerSession, "start", recording.make_way),
        # Variables in shards, which only a job on several hosts has
        *((private.pywrap, name, shards.execute) for name in executes if job.sharers < job.size),
        # Random numbers
        (private.random_seed, "get_seed", seeds.get_seed),
        (private.stateful_random, "non_deterministic_ints", seeds.shared_ints),
        (private.pywrap, "TFE_ContextClearCaches", seeds.forget_kernels),
        (private.DatasetFunction, "__init__", reseeding.trace),
        *(
            (private.gen_random, op, reseeding.anew(op, sliced.get(op)))
            for op in reseeding.STATELESS
        ),
        (stateless, "stateless_random_uniform_v2", draws.skip_ahead),
        (stateless, "stateless_random_normal_v2", draws.skip_ahead),
        # Local batches
        (tf.GradientTape, "gradient", steps.of_tape(tapes.gradient)),
        (tf.GradientTape, "jacobian", tapes.jacobian),
        (private.func_graph, "func_graph_from_py_func", ordering.wait_late),
        (tf.distribute.ReplicaContext, "all_reduce", ordering.over_one_replica),
        (private.Session, "run", local_sessions.run),
        # Inputs
        *((dataset, name, stage) for name, stage in pipelines.wrappers().items()),
        (dataset, "__iter__", steps.of_dataset(iterators.iterate)),
        (tf.train.Example, "SerializeToString", pipelines.in_one_order),
        (tf.train.SequenceExample, "SerializeToString", pipelines.in_one_order),
    ]


def _keras(keras: private.Keras) -> list[Row]:
    def knowing(wrapper: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        return functools.partial(wrapper, keras, *args)

    callbacks, normalization = keras.CallbackList, keras.module.layers.BatchNormalization
    rows: list[Row] = [
        (keras.Layer, "__call__", steps.of_layer(knowing(_call_layer))),
        (keras.Functional, "call", knowing(runs.call_model)),
        (keras.Sequential, "call", knowing(runs.call_model)),
        (normalization, "_moments", batch_norm.moments),
        (callbacks, "on_train_batch_end", fitting.after_batch),
        (callbacks, "on_epoch_end", fitting.after_epoch),
        (callbacks, "on_epoch_begin", fitting.then_check),
        (callbacks, "on_train_end", fitting.then_check),
        (keras.Optimizer, "apply" if keras.is_3 else "apply_gradients", fitting.watch_optimizer),
        (keras.messages, "print_msg", fitting.print_once),
        (*keras.new_layer, steps.new_layer),
        # Local batches
        (keras.Model, "make_train_function", knowing(local_fit.make_train_function)),
        (keras.Model, keras.epoch_logs, local_fit.logs_of_all_ranks),
    ]
    if keras.is_3:
        if hasattr(keras.Model, keras.STEP_MAKER):
            rows.append((keras.Model, keras.STEP_MAKER, iterators.keras_function))
        return [*rows, (keras.PyDatasetAdapter, "get_tf_dataset", loaders.py_dataset)]
    rows.append((keras.SequenceAdapter, "__init__", loaders.sequence))
    return [*rows, (normalization, "_fused_batch_norm", batch_norm.fused)]


def install(stand_down: Callable[[str], None]) -> None:
    ops.register()
    for row in _tensorflow(stand_down):
        patching.wrap(*row)
    # These are reached by other ways than as an attribute of one owner.
    for function in (private.graph_gradients.gradients, private.graph_gradients.gradients_v2):
        patching.wrap_everywhere(function, tapes.graph_gradients, ("tensorflow",))
    waiting = functools.partial(unseen.readers_of, private.control_outputs)
    patching.replace(tf.Operation, "_control_outputs", property(waiting))
    dataset = tf.data.Dataset
    patching.replace(dataset, "zip", staticmethod(functools.partial(pipelines.zipped, dataset.zip)))
    private.for_loops[dataset] = functools.partial(iterators.for_loop, private.for_loops[dataset])


def install_keras(module: Any) -> None:
    for row in _keras(private.Keras(module)):
        patching.wrap(*row)


def _new_strategy(stand_down: Any, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    if not private.is_default_strategy(strategy):
        stand_down("uses tf.distribute")
    original(strategy, *args, **kwargs)


def _call_layer(
    keras: private.Keras, original: Any, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if world.current().local_batches:
        return batches.call_layer(keras, original, layer, *args, **kwargs)
    if tf.executing_eagerly():
        return runs.call_layer(keras, original, layer, *args, **kwargs)
    if state.in_layer:
        return original(layer, *args, **kwargs)
    functions.note_layer(layer)
    with context.setting(in_layer=True):
        return original(layer, *args, **kwargs)
