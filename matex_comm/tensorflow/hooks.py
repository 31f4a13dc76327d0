"""All that we patch in TensorFlow and Keras. Each name is wrapped once.

A row is (owner, name, wrapper), and calls of `owner.name(...)` go to `wrapper(original, ...)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.runtime import patching, world
from matex_comm.tensorflow import consistency, context, devices, fitting, ops, private, strategies
from matex_comm.tensorflow.calls import functions, pairs
from matex_comm.tensorflow.context import state
from matex_comm.tensorflow.eager import tracing, wide
from matex_comm.tensorflow.gradients import ordering
from matex_comm.tensorflow.graphs import claims, streams
from matex_comm.tensorflow.inputs import (
    cycles,
    image_loaders,
    iterators,
    keras_loops,
    lineage,
    old_checkpoints,
    user_python,
)
from matex_comm.tensorflow.local import batches, draws, tapes
from matex_comm.tensorflow.local import fit as local_fit
from matex_comm.tensorflow.local import sessions as local_sessions
from matex_comm.tensorflow.served import foresight, mirrors
from matex_comm.tensorflow.sessions import runs, unseen
from matex_comm.tensorflow.timing import recording, steps

Row = tuple[Any, str, Callable[..., Any]]


def _on_every_rank() -> list[Row]:
    return [
        (private.Context, "ensure_initialized", devices.before_first_op),
        (private.Session, "__init__", devices.new_session),
        (private.device_lib, "list_local_devices", devices.list_devices),
    ]


def _with_the_script() -> list[Row]:
    return [
        (private.Strategy, "__init__", strategies.after_init),
        (private.AtomicFunction, "call_flat", steps.of_function(functions.call_flat)),
        (private.Context, "call_function", functions.call_function),
        (private.FirstOrderFunctions, "forward", pairs.forward),
        (private.FirstOrderFunctions, "_wrap_backward_function", pairs.wrap_backward),
        (private.Session, "_do_run", steps.of_session(runs.do_run)),
        # What asks for a concrete function exports it or runs it in tf.data: no place for our ops.
        (private.Function, "get_concrete_function", context.run_solo),
        (private.SymbolicTensor, "set_shape", claims.set_shape),
        (private.ProfilerSession, "start", recording.make_way),
        (tf.data.Dataset, "interleave", cycles.interleave),
    ]


def _served() -> list[Row]:
    return [
        (private.pywrap, "TFE_Py_FastPathExecute", wide.of_ops(mirrors.fast_path)),
        (private.pywrap, "TFE_Py_Execute", mirrors.execute),
        (private.pywrap, "TFE_Py_ExecuteCancelable", mirrors.execute),
        (private.pywrap, "TFE_ContextClearCaches", streams.start_over),
        (private.SeveralWorkers, "_initialize_multi_worker", strategies.refuse_cluster),
        (tf.config, "experimental_connect_to_cluster", strategies.refuse_cluster),
        (tf.Graph, "_as_graph_def", runs.as_graph_def),
        (tf.Graph, "new_operations", unseen.new_operations),
        (private.SymbolicTensor, "consumers", unseen.readers_of),
        (tf.GradientTape, "gradient", steps.of_tape(_pass_on)),
        (private.func_graph, "func_graph_from_py_func", foresight.after_trace),
        # Inputs
        *((module, name, lineage.record) for module, name in private.dataset_ops()),
        (tf.data.Dataset, "__iter__", steps.of_dataset(iterators.iterate)),
        (*private.iterator_restore, old_checkpoints.restore),
    ]


def _per_rank() -> list[Row]:
    stateless = private.gen_stateless_random
    return [
        (private.Function, "__call__", consistency.after_function),
        (tf.data.Dataset, "__iter__", steps.of_dataset(_pass_on)),
        # Local batches
        (private.function_context, "make_function_context", context.trace_key),
        (tf.GradientTape, "gradient", steps.of_tape(tapes.gradient)),
        (tf.GradientTape, "jacobian", tapes.jacobian),
        (private.func_graph, "func_graph_from_py_func", ordering.wait_late),
        (tf.distribute.ReplicaContext, "all_reduce", ordering.over_one_replica),
        (private.Session, "run", local_sessions.run),
        (private.random_seed, "get_seed", draws.get_seed),
        (stateless, "stateless_random_uniform_v2", draws.skip_ahead),
        (stateless, "stateless_random_normal_v2", draws.skip_ahead),
    ]


def _keras(keras: private.Keras) -> list[Row]:
    def knowing(wrapper: Any) -> Any:
        return functools.partial(wrapper, keras)

    callbacks = keras.CallbackList
    rows: list[Row] = [
        (keras.Layer, "__call__", steps.of_layer(knowing(_call_layer))),
        (keras.Functional, "call", knowing(tracing.call_model)),
        (keras.Sequential, "call", knowing(tracing.call_model)),
        (*keras.new_layer, steps.new_layer),
    ]
    if world.current().served:
        return rows + _keras_inputs(keras)
    return [
        *rows,
        (callbacks, "on_train_batch_end", fitting.after_batch),
        (callbacks, "on_epoch_end", fitting.after_epoch),
        (callbacks, "on_epoch_begin", fitting.then_check),
        (callbacks, "on_train_end", fitting.then_check),
        (keras.Optimizer, "apply" if keras.is_3 else "apply_gradients", fitting.watch_optimizer),
        (keras.messages, "print_msg", fitting.print_once),
        # Local batches
        (keras.Model, "make_train_function", knowing(local_fit.make_train_function)),
        keras.around_epoch_logs(local_fit.logs_of_all_ranks),
    ]


def _keras_inputs(keras: private.Keras) -> list[Row]:
    rows: list[Row] = [(*keras.pool_maker, user_python.pool_maker)]
    if not keras.is_3:
        rows.append((*keras.iterable, keras_loops.keras_2_dataset))
        return [*rows, (*keras.loader_batches, image_loaders.keras_2_batches)]
    loops = keras_loops.FUNCTIONS.items()
    return [
        *rows,
        *((keras.Model, name, functools.partial(keras_loops.run, step)) for name, step in loops),
        (*keras.iterable, keras_loops.keras_3_iterable),
        *[(*keras.loader_batches, image_loaders.keras_3_batches)] * keras.has_loader_batches,
    ]


def install() -> None:
    job = world.current()
    ops.register()
    for row in _on_every_rank():
        patching.wrap(*row)
    if job.is_worker:
        return
    for row in _with_the_script() + (_served() if job.served else _per_rank()):
        patching.wrap(*row)
    # These are reached by other ways than as an attribute of one owner.
    dataset, gradients = tf.data.Dataset, private.graph_gradients
    private.for_loops[dataset] = functools.partial(iterators.for_loop, private.for_loops[dataset])
    if job.served:
        waiting = functools.partial(unseen.readers_of, private.control_outputs)
        tf.Operation._control_outputs = property(waiting)
    else:
        for function in (gradients.gradients, gradients.gradients_v2):
            patching.wrap_everywhere(function, tapes.graph_gradients, ("tensorflow",))


def install_keras(module: Any) -> None:
    for row in () if world.current().is_worker else _keras(private.Keras(module)):
        patching.wrap(*row)


def _pass_on(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _call_layer(
    keras: private.Keras, original: Any, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if world.current().local_batches:
        return batches.call_layer(keras, original, layer, *args, **kwargs)
    if tf.executing_eagerly():
        return tracing.call_layer(keras, original, layer, *args, **kwargs)
    if state.in_layer:
        return original(layer, *args, **kwargs)
    context.note_layer(layer)
    with context.setting(in_layer=True):
        return original(layer, *args, **kwargs)
