"""Every private name of TensorFlow and Keras that we rely on, checked at the start."""

import functools
import importlib
import inspect
import operator
import re
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.runtime.errors import MatexError

TESTED = "TensorFlow 2.15 to 2.22, with Keras 2.15, tf-keras or Keras 3"
Tensor = Any  # eager or symbolic


def _find(module: str, *attributes: str) -> Any:
    """The module, once it is clear that it has these attributes."""
    try:
        found = importlib.import_module(module)
        for attribute in attributes:
            operator.attrgetter(attribute)(found)
    except (ImportError, AttributeError) as error:
        raise MatexError(
            f"TensorFlow {tf.__version__} or its Keras lacks something that we rely on in {module} "
            f"({error}). We support {TESTED}. Install one of those, or set MATEX_ENABLE=0."
        ) from None
    return found


def _python(module: str, *attributes: str) -> Any:
    return _find("tensorflow.python." + module, *attributes)


_eager = _python("eager.context", "context", "Context.call_function")
_backprop = _python("eager.backprop", "_gradient_function", "record_gradient")
_op_library = _python("framework.op_def_library", "_apply_op_helper")
_control_flow_util = _python("ops.control_flow_util", "GraphOrParentsInXlaContext")
_save_context = _python("saved_model.save_context", "in_save_context")
_structure = _python("data.util.structure", "get_flat_tensor_specs", "from_compatible_tensor_list")
gen_dataset = _python("ops.gen_dataset_ops", "parallel_map_dataset_v2", "options_dataset")
_gen_more_datasets = _python("ops.gen_experimental_dataset_ops", "ignore_errors_dataset")
python_functions = _python("ops.script_ops", "_py_funcs._funcs", "_py_funcs.insert")._py_funcs
python_by_token = python_functions._funcs  # it holds them weakly
_script_ops = _python("ops.script_ops", "_py_funcs.insert")
_op_definitions = _python("framework.op_def_registry", "get")
_gradients = _python("ops.gradients_util", "PossibleTapeGradientTypes")
_backprop_util = _python("eager.backprop_util", "IsTrainable")
_variables = _python(
    "ops.resource_variable_ops",
    *("ResourceVariable", "variable_accessed", "_variable_handle_from_shape_and_dtype"),
)
determinism = _python("framework.config", "is_op_determinism_enabled", "disable_op_determinism")
ONEDNN_LABEL = "MklNameChangeOp"  # that picks the kernels of its ops
uses_onednn = _python("util._pywrap_util_port", "IsMklEnabled").IsMklEnabled
_forwardprop = _python("eager.forwardprop_util", "pack_tangents")
_c_api = _python(
    "client.pywrap_tf_session",
    "TF_GraphImportGraphDefWithResults",
    "TF_ImportGraphDefOptionsAddReturnOperation",
    "TF_ImportGraphDefOptionsAddInputMapping",
    "TF_ImportGraphDefOptionsRemapControlDependency",
    "TF_OperationName",
)
_c_api_util = _python("framework.c_api_util", "ScopedTFImportGraphDefOptions", "tf_buffer")
_functions = _python(
    "eager.polymorphic_function.concrete_function",
    "_FirstOrderTapeGradientFunctions._wrap_backward_function",
    "ConcreteFunction._call_flat",
)

pywrap = _python(
    "pywrap_tfe",
    "TFE_ContextClearCaches",
    "TFE_Py_Execute",
    "TFE_Py_ExecuteCancelable",
    "TFE_Py_FastPathExecute",
    "TFE_Py_RegisterGradientFunction",
    "TFE_SetLogicalCpuDevices",
)
_execute = pywrap.TFE_Py_Execute  # as it is before we wrap it
record = _python("eager.record", "stop_recording", "should_record_backprop", "record_operation")
random_seed = _python("framework.random_seed", "get_seed")
gen_stateless_random = _python(
    "ops.gen_stateless_random_ops_v2", "stateless_random_uniform_v2", "stateless_random_normal_v2"
)
gen_summary = _python("ops.gen_summary_ops", "create_summary_file_writer")
graph_gradients = _python("ops.gradients_impl", "gradients", "gradients_v2")
function_context = _python("eager.polymorphic_function.function_context", "make_function_context")
_autograph = _python("autograph.operators.control_flow", "for_loop_registry._registry")
for_loops = _autograph.for_loop_registry._registry  # AutoGraph's handler for each type of iterable
Context = _eager.Context
Function = _python("eager.polymorphic_function.polymorphic_function", "Function").Function
func_graph = _python("framework.func_graph", "func_graph_from_py_func")
AtomicFunction = _python(
    "eager.polymorphic_function.atomic_function", "AtomicFunction.call_flat"
).AtomicFunction
ConcreteFunction = _functions.ConcreteFunction
FirstOrderFunctions = _functions._FirstOrderTapeGradientFunctions
FunctionDef = _find("tensorflow.core.framework.function_pb2", "FunctionDef").FunctionDef
_TensorProto = _find("tensorflow.core.framework.tensor_pb2", "TensorProto").TensorProto
REFERENCE_SHIFT = 100  # from a type's number to that of a TF 1 reference to it
Iterator = _python("data.ops.iterator_ops", "OwnedIterator._restore_from_tensors").OwnedIterator
iterator_restore = Iterator, "_restore_from_tensors"
ResourceVariable = _variables.ResourceVariable
BaseVariable = _python("ops.resource_variable_ops", "BaseResourceVariable").BaseResourceVariable
_graphs = _python(
    "framework.ops",
    "EagerTensor._num_elements",
    "EagerTensor._numpy",
    "EagerTensor._summarize_value",
    "SymbolicTensor",
    "Graph.new_operations",
    "Operation._control_outputs",
)
EagerTensor = _graphs.EagerTensor
count_of = EagerTensor._num_elements
SymbolicTensor, control_outputs = _graphs.SymbolicTensor, _graphs.Operation._control_outputs.__get__
name_of = _c_api.TF_OperationName  # of an op that has no Python object
device_lib = _python("client.device_lib", "list_local_devices")
Session = _python("client.session", "BaseSession._do_run").BaseSession
Strategy = _python("distribute.distribute_lib", "StrategyBase").StrategyBase
SeveralWorkers = _python(
    "distribute.collective_all_reduce_strategy",
    "CollectiveAllReduceExtended._initialize_multi_worker",
).CollectiveAllReduceExtended
ProfilerSession = _python(
    "profiler.internal._pywrap_profiler", "ProfilerSession.start", "ProfilerSession.stop"
).ProfilerSession
Trace = _find("tensorflow.tsl.profiler.protobuf.trace_events_pb2", "Trace").Trace  # from its `stop`
FRAMEWORK_LIBRARY = str(Path(tf.sysconfig.get_lib()) / "libtensorflow_framework.so.2")
XLA_LIBRARY = str(Path(tf.sysconfig.get_lib()) / "libtensorflow_cc.so.2")


def run_op(name: str, inputs: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """What TensorFlow's generated wrappers do. Returns the outputs eagerly, and else the op."""
    if tf.executing_eagerly():
        flat = [item for pair in attributes.items() for item in pair]
        try:
            return pywrap.TFE_Py_FastPathExecute(
                _eager.context(), name, None, *inputs.values(), *flat
            )
        except Exception as error:
            raise _as_op_error(error) from None
    defaults = {a.name: None for a in op_definition(name).attr if a.HasField("default_value")}
    _, _, op, outputs = _op_library._apply_op_helper(name, **inputs, **(defaults | attributes))
    if outputs:
        recorded = tuple(item for key in attributes for item in (key, op.get_attr(key)))
        _backprop.record_gradient(name, op.inputs, recorded, outputs)
    return op


class VariableKind(NamedTuple):
    dtype: Any
    shape: tuple[int | None, ...] | None  # as declared
    device_type: str


_VARIABLE = re.compile(
    r'type="tensorflow::Var", dtype and shapes : '
    r'"\[ DType enum: (\d+), Shape: (\[.*\]|<unknown>) \]"\)>'
)


def describe_resource(handle: Tensor) -> tuple[str, VariableKind | None]:
    """A text that all handles of one resource share, and what variable it is, if it is one."""
    text = handle._summarize_value() if handle.shape.rank == 0 else ""
    if not (found := _VARIABLE.search(text)):
        return text, None
    sizes = tuple(int(n) if n.isdecimal() else None for n in re.findall(r"\d+|\?", found[2]))
    shape = sizes if found[2].startswith("[") else None
    return text, VariableKind(tf.as_dtype(int(found[1])), shape, device_type_of(handle))


def device_type_of(tensor: Tensor) -> str:
    return tensor.device.split(":")[-2]


def new_variable(kind: VariableKind) -> Tensor:
    """The handle of a variable that has no value yet, and lives as long as the handle."""
    with tf.device(kind.device_type):
        return _variables._variable_handle_from_shape_and_dtype(
            tf.TensorShape(kind.shape), kind.dtype, None, "matex", graph_mode=False
        )


def _unwatched(op: str, inputs: list[Tensor], attrs: Any, outputs: int) -> list[Tensor]:
    """Run an op on a variable at once, unseen by tapes, traces and our own hooks."""
    try:
        return _execute(_eager.context()._handle, inputs[0].device, op, inputs, attrs, outputs)
    except Exception as error:
        raise _as_op_error(error) from None


def _as_op_error(error: Exception) -> Exception:
    if not (hasattr(error, "code") and hasattr(error, "message")):
        return error
    return op_error(error.code, error.message)


def op_error(code: int, message: str) -> Exception:
    return tf.compat.v1.errors.exception_type_from_error_code(code)(None, None, message)


def register_callback(function: Any) -> str:
    """The token by which a PyFunc calls it, for as long as it lives."""
    return _script_ops._py_funcs.insert(function)


def read_variable(handle: Tensor, dtype: Any) -> Tensor:
    return _unwatched("ReadVariableOp", [handle], ("dtype", dtype.as_datatype_enum), 1)[0]


def read_variables(handles: list[Tensor], dtypes: Any) -> list[Tensor]:
    attrs = ("N", len(handles), "dtypes", [dtype.as_datatype_enum for dtype in dtypes])
    return _unwatched("_ReadVariablesOp", handles, attrs, len(handles))


def assign_variable(handle: Tensor, value: Any, dtype: Any) -> None:
    tensor = value if type(value) is EagerTensor else adopt_array(value, dtype)
    _unwatched("AssignVariableOp", [handle, tensor], ("dtype", dtype.as_datatype_enum), 0)


def is_initialized(handle: Tensor) -> bool:
    return bool(_unwatched("VarIsInitializedOp", [handle], None, 1)[0])


def adopt_array(array: Any, dtype: Any) -> Tensor:
    """A tensor on the array's own memory, if that is aligned. Nobody may write to it after."""
    _eager.context().ensure_initialized()
    return EagerTensor(array, "/device:CPU:0", dtype.as_datatype_enum)


def is_running(context: Any) -> bool:
    return context._initialized


def add_cpu_device(context: Any) -> None:
    """A second one, which Python's list of devices does not get."""
    pywrap.TFE_SetLogicalCpuDevices(context._handle, 2, "")


def device_scope() -> str:
    """That of the `tf.device` around an eager call; empty if there is none."""
    return _eager.context().device_name


def is_asynchronous() -> bool:
    return _eager.context().executor.is_async()


def view_of(tensor: Any) -> Any:
    """An array on an eager tensor's own memory."""
    return tensor._numpy()


def set_gradient_callback(callback: Any) -> None:
    """Have eager backprop call `callback(differentiate, op_name, *rest)` for each op; or stop."""
    original = _backprop._gradient_function
    hooked = (lambda *args: callback(original, *args)) if callback else original
    pywrap.TFE_Py_RegisterGradientFunction(hooked)


def with_autograph(function: Any) -> Any:
    """The function as AutoGraph would have converted it, had its caller been converted."""
    if tf.executing_eagerly():
        return function
    tools = tf.__internal__.autograph
    return tools.tf_convert(function, tools.control_status_ctx(), convert_by_default=False)


def graph() -> Any:
    return tf.compat.v1.get_default_graph()


def ancestors(roots: list[Any]) -> set[Any]:
    """These ops, and all that they depend on."""
    seen, waiting = set(roots), list(roots)
    while waiting:
        op = waiting.pop()
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
        seen |= fresh
        waiting += fresh
    return seen


def op_number(op: Any) -> int:
    """Ops of a graph are numbered in the order of their creation."""
    return op._id


def serial_number(eager_tensor: Any) -> int | None:
    """Unlike `id`, never used again."""
    return getattr(eager_tensor, "_id", None)


def op_count() -> int:
    return graph().version


def is_stateful(op: Any) -> bool:
    return op._is_stateful


def run_after(op: Any, earlier: Any) -> None:
    op._add_control_input(earlier)


@functools.cache
def op_definition(op: str) -> Any:
    return _op_definitions.get(op)


def signature_of(function_name: str) -> Any:
    return _eager.context().get_function_def(function_name).signature


def definition_of(function: Any) -> Any:
    return function.cached_definition


def trace_of(function: Any) -> Any:
    """The graph that the function was made from. TF 1's `Defun` has none."""
    return getattr(function, "graph", None)


def functions_in(graph: Any) -> list[Any]:
    return list(graph._functions.values())


def functions_within(function: Any) -> list[Any]:
    trace = trace_of(function)
    return [*getattr(function, "children", ()), *(functions_in(trace) if trace else ())]


def called_by(function: Any, name: str) -> Any:
    """The function that its op of this name calls, if that is a call."""
    nodes = (node for node in definition_of(function).node_def if node.name == name)
    names = [node.attr["f"].func.name for node in nodes if "f" in node.attr]
    within = functions_within(function)
    return next((each for each in within if definition_of(each).signature.name in names), None)


def variables_of(trace: Any) -> list[Any]:
    """Those that still live: a function may outlast its model."""
    return [
        variable for reference in trace._weak_variables if (variable := reference()) is not None
    ]


def atomic(concrete_function: Any) -> Any:
    return concrete_function._inference_function


def pair_of(tape_functions: Any) -> tuple[Any, Any, int]:
    """The forward graph and backward function, and how many outputs the script gets."""
    return (
        tape_functions._forward_graph,
        tape_functions._backward,
        tape_functions._num_inference_outputs,
    )


def call_concrete(function: Any, args: list[Any], captures: list[Any]) -> Any:
    return function._call_flat(args, captures)


def register(definitions: list[Any]) -> None:
    for definition in definitions:
        _eager.context().add_function_def(definition)


def unregister(names: list[str]) -> None:
    for name in reversed(names):
        _eager.context().remove_function(name)


def call_registered(name: str, args: list[Any], outputs: int) -> list[Any]:
    return list(_eager.context().call_function(name.encode(), args, outputs) or ())


def import_unseen(
    graph: Any, graph_def: Any, inputs: dict[str, Any], wanted: list[str]
) -> dict[str, "Unseen"]:
    """Add ops to a graph for its sessions alone, and return the `wanted` ones. Python's list of
    its ops, from whose length the script's later ops take their seeds, stays as it is."""
    scoped = _c_api_util.ScopedTFImportGraphDefOptions()
    for name, source in inputs.items():
        if isinstance(source, tf.Operation):
            _c_api.TF_ImportGraphDefOptionsRemapControlDependency(
                scoped.options, name, source._c_op
            )
        else:
            _c_api.TF_ImportGraphDefOptionsAddInputMapping(
                scoped.options, name, 0, source._as_tf_output()
            )
    for name in wanted:
        _c_api.TF_ImportGraphDefOptionsAddReturnOperation(scoped.options, name)
    with (
        graph._mutation_lock(),
        _c_api_util.tf_buffer(graph_def.SerializeToString()) as buffer,
        graph._c_graph.get() as c_graph,
    ):
        results = _c_api.TF_GraphImportGraphDefWithResults(c_graph, buffer, scoped.options)
    found = _c_api.TF_ImportGraphDefResultsReturnOperations(results)
    _c_api.TF_DeleteImportGraphDefResults(results)
    return dict(zip(wanted, map(Unseen, found)))


class Unseen:
    """Such an op, or one of its outputs, as `Session._do_run` takes them."""

    def __init__(self, c_op: Any, index: int = 0) -> None:
        self._c_op, self._index = c_op, index

    def output(self, index: int) -> "Unseen":
        return Unseen(self._c_op, index)

    def _as_tf_output(self) -> Any:
        return _c_api_util.tf_output(self._c_op, self._index)


def in_forward_mode(tensors: list[Any]) -> bool:
    return bool(_forwardprop.pack_tangents(tensors).tangents)


def allows_more_than_a_gradient(tensors: list[Any]) -> bool:
    """Whether several tapes, a persistent one or a forward accumulator watch any of these."""
    kind = _gradients.PossibleTapeGradientTypes(tensors)
    return kind == _gradients.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER or in_forward_mode(tensors)


def access(variables: list[Any]) -> list[Any]:
    """Let the tapes know that these are about to be read."""
    for variable in variables:
        _variables.variable_accessed(variable)
    return variables


def is_trainable(dtype: Any) -> bool:
    return _backprop_util.IsTrainable(dtype)


def age(variable: Any) -> int:
    """Variables are numbered in the order of their creation, though not alike on all ranks."""
    handle = variable.handle if isinstance(variable, _variables.BaseResourceVariable) else variable
    is_eager = isinstance(handle, tf.Tensor) and not tf.is_symbolic_tensor(handle)
    return handle._id if is_eager else op_number(handle.op)


def in_xla() -> bool:
    return not tf.executing_eagerly() and _control_flow_util.GraphOrParentsInXlaContext(graph())


def is_saving() -> bool:
    return _save_context.in_save_context()


def is_default_strategy(strategy: Any) -> bool:
    return type(strategy).__name__.startswith("_Default")


def dataset_ops() -> list[tuple[Any, str]]:
    """The generated functions that make datasets, as modules and names."""
    return [
        (module, name)
        for module in (gen_dataset, _gen_more_datasets)
        for name in vars(module)
        if re.fullmatch(r"(?!deserialize|register|save)[a-z_]+_dataset(_v\d)?", name)
        and not re.match("reduce|experimental|finalize|optimize", name)
    ]


def serialized(options: Any) -> bytes:
    return options._to_proto().SerializeToString()


def definition_named(name: str | bytes) -> Any:
    return _eager.context().get_function_def(tf.compat.as_str(name))


def without_passes(state: bytes) -> bytes:
    """A shuffle iterator's serialized state, changed to say that it is at its end and that its
    generator has given no seeds."""
    stages = re.findall(rb"Iterator::[\w:]+(?:@@\w+)+", state)
    tensor = _TensorProto(dtype=tf.variant.as_datatype_enum)
    tensor.tensor_shape.dim.add(size=len(stages))
    for keys in stages:
        values = [int(key.startswith(b"end_of")) for key in keys.split(b"@@")[1:]]
        scalars = [tf.make_tensor_proto(value, tf.int64) for value in values]
        tensor.variant_val.add(type_name="tensorflow::Iterator", metadata=keys, tensors=scalars)
    return tensor.SerializeToString()


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def iterator_resource(iterator: Any) -> Any:
    return iterator._iterator_resource


def flat_specs(element_spec: Any) -> list[Any]:
    """Of the tensors that tf.data passes for an element. A ragged or sparse one is a variant."""
    return _structure.get_flat_tensor_specs(element_spec)


def element_from(element_spec: Any, flat: Any) -> Any:
    return _structure.from_compatible_tensor_list(element_spec, list(flat))


class Keras:
    """One imported Keras, of either generation."""

    def __init__(self, module: Any) -> None:
        self.module, self.name = module, module.__name__
        self.is_3 = hasattr(module, "ops")
        self.Layer, self.Model = module.layers.Layer, module.Model
        self.Sequential, self.CallbackList = module.Sequential, module.callbacks.CallbackList
        self.messages = self._source("utils.io_utils", "print_msg")
        if self.is_3:
            self.Functional = self._source("models.functional", "Functional").Functional
            self.KerasTensor = module.KerasTensor
            self.Optimizer = module.optimizers.Optimizer
            loaders = self._source(
                "trainers.data_adapters.py_dataset_adapter",
                "PyDatasetAdapter._standardize_batch",
                "OrderedEnqueuer._get_executor_init",
            )
            self.loader_batches = loaders.PyDatasetAdapter, "_finite_generator"
            self.has_loader_batches = hasattr(*self.loader_batches)  # from Keras 3.6
            trainer = self._source("backend.tensorflow.trainer", "TFEpochIterator._get_iterator")
            self.iterable = trainer.TFEpochIterator, "_get_iterator"
            self._global = self._source("backend.common.global_state", "get_global_attribute")
            self._epoch_logs = "_get_metrics_result_or_logs"
            if not hasattr(self.Model, self._epoch_logs):  # before Keras 3.3
                self._epoch_logs = "get_metrics_result"
            # Every new layer calls this. Keras inspects `Layer.__init__`, which so must stay.
            self.new_layer = self._source("backend.tensorflow.layer", "TFLayer").TFLayer, "__init__"
        else:
            self.Functional = self._source("engine.functional", "Functional").Functional
            self.KerasTensor = self._source("engine.keras_tensor", "KerasTensor").KerasTensor
            self.Optimizer = self._source("optimizers.optimizer", "Optimizer").Optimizer
            adapters = self._source(
                "engine.data_adapter",
                "KerasSequenceAdapter._handle_multiprocessing",
                "DatasetAdapter.get_dataset",
            )
            self.loader_batches = adapters.KerasSequenceAdapter, "_handle_multiprocessing"
            self.iterable = adapters.DatasetAdapter, "get_dataset"
            loaders = self._source("utils.data_utils", "OrderedEnqueuer._get_executor_init")
            self._epoch_logs = "_validate_and_get_metrics_result"
            self.new_layer = self.Layer, "_init_set_name"
            _find(self.name, "layers.Layer._init_set_name")
        self.pool_maker = loaders.OrderedEnqueuer, "_get_executor_init"
        _find(self.name, f"Model.{self._epoch_logs}", "layers.Layer._flatten_layers")
        # Before Keras 3.7, `train_step` is looked up only when it is traced.
        self.binds_step_at_once = hasattr(self.Model, "_make_function")

    def around_epoch_logs(self, wrapper: Any) -> tuple[Any, str, Any]:
        """A row for the method that gives the logs after an epoch's last step, from that step's."""

        def unless_in_a_step(original: Any, model: Any) -> Any:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(2)))
            caller = next(code.co_name for code in callers if code.co_name != self._epoch_logs)
            if caller not in ("fit", "evaluate"):
                return original(model)
            return wrapper(lambda model, _: original(model), model, None)

        is_private = self._epoch_logs.startswith("_")
        return self.Model, self._epoch_logs, wrapper if is_private else unless_in_a_step

    def checkpoint_save(self) -> tuple[Any, str]:
        """The method in which `ModelCheckpoint` decides whether to save, and saves."""
        callbacks = _find(self.name, "callbacks.ModelCheckpoint._save_model").callbacks
        return callbacks.ModelCheckpoint, "_save_model"

    def backup_changes(self) -> list[tuple[Any, str, str]]:
        """The methods in which `BackupAndRestore` changes files, and their folder's attribute."""
        if self.is_3:
            callbacks = _find(self.name, "callbacks.BackupAndRestore._save_model").callbacks
            names = ("_save_model", "on_train_end")
            return [(callbacks.BackupAndRestore, name, "backup_dir") for name in names]
        state = self._source(
            "distribute.worker_training_state", "WorkerTrainingState.delete_backup"
        )
        return [(state.WorkerTrainingState, "delete_backup", "write_checkpoint_manager.directory")]

    def _source(self, module: str, *attributes: str) -> Any:
        return _find(f"{self.name}.src.{module}", *attributes)

    def is_pretending(self) -> bool:
        """Whether Keras is only finding shapes, or running with variables swapped for values."""
        if not self.is_3:
            return False
        scopes = map(self._global.get_global_attribute, ("stateless_scope", "symbolic_scope"))
        return any(scope is not None for scope in scopes)

    def calls_in(self, layer: Any) -> list[tuple[Any, Any]]:
        """Each call in a Functional or Sequential model: what is called, and its arguments."""
        model = getattr(layer, "_functional", None) or layer
        if isinstance(model, self.Sequential) and not getattr(model, "_nodes_by_depth", None):
            return [(each, ()) for each in model.layers]
        nodes = (n for each in getattr(model, "_nodes_by_depth", {}).values() for n in each)
        calls = [node for node in nodes if not node.is_input]
        if self.is_3:
            return [(n.operation, (n.arguments.args, n.arguments.kwargs)) for n in calls]
        return [(n.layer, (n.call_args, n.call_kwargs)) for n in calls]

    def surroundings(self) -> dict[str, Any]:
        """What a layer takes from the calls around it, such as `training`."""
        if not self.is_3:
            backend = self._source("backend", "global_learning_phase_is_set")
            outer = self._source("engine.base_layer_utils", "call_context").call_context()
            phase = backend.global_learning_phase_is_set() and backend.learning_phase()
            return {"training": outer.training, "phase": phase}
        outer, casts = map(
            self._global.get_global_attribute, ("current_call_ctx", "autocast_scope")
        )
        values = {**vars(outer)} if outer else {}
        return values | {"entry_layer": None, "autocast": casts and casts.dtype}

    def leave_behind(self, surroundings: dict[str, Any]) -> None:
        """In Keras 3, what one layer is passed can hold for those that are called after it."""
        if self.is_3 and (outer := self._global.get_global_attribute("current_call_ctx")):
            for name in surroundings.keys() - {"entry_layer", "autocast"}:
                setattr(outer, name, surroundings[name])


def records_of(manager: Any) -> dict[str, Any]:
    """The attributes in which a `CheckpointManager` keeps track of its saves."""
    names = ("_latest_checkpoint", "_maybe_delete", "_last_preserved_timestamp")
    return {n: v for n, v in vars(manager).items() if n in (*names, "_last_checkpoint_step")}


def layers_in(layer: Any) -> list[Any]:
    """The layer and all those within it."""
    return list(layer._flatten_layers()) if hasattr(layer, "_flatten_layers") else [layer]


def backing_variable(variable: Any) -> Any:
    """Without the cast that either Keras adds under mixed precision."""
    if isinstance(variable, tf.Variable):
        return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable
    return getattr(variable, "_value", None)


def is_rematerialized(layer: Any) -> bool:
    return bool(getattr(layer, "_remat_mode", None))


def settings_of(layer: Any) -> list[Any]:
    """Its attributes, but for Keras's notes of past calls."""
    notes = ("_called", "_losses", "_loss_ids", "_inbound_nodes", "_outbound_nodes")
    return [value for name, value in vars(layer).items() if name not in notes]


def set_jit_compile(model: Any, value: object) -> None:
    """Without the checks and the side effects of the public setter."""
    object.__setattr__(model, "_jit_compile", value)


def has_batches(adapter: Any) -> bool:
    return hasattr(adapter, "_finite_generator")


def batches_of(py_dataset_adapter: Any) -> Any:
    """As Keras itself gives them."""
    return inspect.unwrap(type(py_dataset_adapter)._finite_generator)(py_dataset_adapter)


def standard_batch(adapter: Any, batch: Any) -> Any:
    return adapter._standardize_batch(batch)


def is_image_loader(loader: Any) -> bool:
    """Whether it and its `ImageDataGenerator` are Keras's own, with no method replaced."""
    return all(
        re.fullmatch(r"(tf_)?keras\.src\.(legacy\.)?preprocessing\.image", type(each).__module__)
        and not any(callable(getattr(type(each), name, None)) for name in vars(each))
        for each in (loader, getattr(loader, "image_data_generator", None))
    )


def image_rows(loader: Any, index: int) -> Any:
    """What `loader[index]` does before it loads: it seeds, counts and picks the rows."""
    picks = {"_get_batches_of_transformed_samples": lambda _, rows: rows}
    picker: Any = object.__new__(type("Picker", (type(loader),), picks))
    picker.__dict__ = vars(loader)
    return picker[index]


def image_batch(kind: Any, loader: Any, rows: Any) -> Any:
    return kind._get_batches_of_transformed_samples(loader, rows)


def is_of_keras(function: Any, package: str) -> bool:
    """Whether this very code, and no wrapper with its name, lies in that package of a Keras."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(re.match(rf"(tf_)?keras\.src\.{package}\.", module))


def traced_by(function: Any) -> Any:
    """The Python function of a `tf.function`, without AutoGraph's mark; or else the same."""
    if not isinstance(function, Function):
        return function
    inner = function.python_function
    return getattr(inner, "__wrapped__", inner) if hasattr(inner, "autograph_info__") else inner


# Attributes that Keras hangs on tensors.
MASK, LOGITS = "_keras_mask", "_keras_logits"
