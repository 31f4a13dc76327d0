"""Every private name of TensorFlow and Keras that the file patches use.

A row is a module, a function or method in it, and the position and keyword of its path. Rows that
a release lacks are skipped, unless they are in `REQUIRED`.
"""

import sys
from typing import Any

from matex_comm.runtime.errors import MatexError

from .overlay import Use

PACKAGES = ("tensorflow", "keras", "tf_keras", "tensorboard")

_Change = tuple[str, str, tuple[tuple[int, str, Use], ...]]
_TF = "tensorflow.python."
_IO = _TF + "ops.gen_io_ops"
_DATA = _TF + "ops.gen_dataset_ops"
_MORE_DATA = _TF + "ops.gen_experimental_dataset_ops"
_LOOKUP = _TF + "ops.gen_lookup_ops"
_FINGERPRINT = _TF + "saved_model.fingerprinting_utils"
_CHECKPOINT = _TF + "checkpoint.checkpoint"
GFILE = _TF + "lib.io._pywrap_file_io"

# Modules that do only what their caller asks: a write through them is the caller's own.
PLAIN_IO = (
    *(_TF + name for name in ("lib.io.", "platform.gfile", "util.", "autograph.", "ops.io_ops")),
    _TF + "ops.script_ops",
    _IO,
)

# Calls that read a path. A prefix or a directory is looked for where its marker file is.
READS = (
    *((GFILE, name, 0, "filename", "") for name in ("FileExists", "Stat", "BufferedInputStream")),
    (GFILE, "IsDirectory", 0, "dirname", ""),
    (_TF + "lib.io.tf_record", "tf_record_iterator", 0, "path", ""),
    (_TF + "training.py_checkpoint_reader", "NewCheckpointReader", 0, "filepattern", ".index"),
    (_TF + "saved_model.load", "load_partial", 0, "export_dir", "/saved_model.pb"),
    (_TF + "saved_model.fingerprinting", "read_fingerprint", 0, "export_dir", "/fingerprint.pb"),
    (_FINGERPRINT, "write_fingerprint", 0, "export_dir", "/saved_model.pb"),
)
CHANGES: tuple[_Change, ...] = (
    (GFILE, "CreateDir", ((0, "dirname", Use.CREATE),)),
    (GFILE, "RecursivelyCreateDir", ((0, "dirname", Use.CREATE),)),
    (GFILE, "DeleteFile", ((0, "filename", Use.DELETE),)),
    (GFILE, "DeleteRecursively", ((0, "dirname", Use.DELETE),)),
    (GFILE, "RenameFile", ((0, "src", Use.MOVE_FROM), (1, "target", Use.MOVE_TO))),
    (_TF + "lib.io.tf_record", "TFRecordWriter.__init__", ((1, "path", Use.OVERWRITE),)),
    (_TF + "client._pywrap_events_writer", "EventsWriter", ((0, "prefix", Use.PREFIX),)),
    (_TF + "saved_model.pywrap_saved_model", "Save", ((0, "export_dir", Use.CREATE),)),
    (_TF + "profiler.profiler_v2", "start", ((0, "logdir", Use.CREATE),)),
)
GFILE_OPEN, GFILE_COPY = "WritableFile", "CopyFile"
GFILE_LIST, GFILE_GLOB = "GetChildren", "GetMatchingFiles"

# Ops, whose paths are tensors.
READ_OPS = (
    (_IO, "read_file", 0, "filename", ""),
    (_IO, "restore_v2", 0, "prefix", ".index"),
    *(
        (module, name + version, 0, "filenames", "")
        for module, name in (
            (_DATA, "tf_record_dataset"),
            (_DATA, "text_line_dataset"),
            (_DATA, "fixed_length_record_dataset"),
            (_MORE_DATA, "csv_dataset"),
        )
        for version in ("", "_v2")
    ),
    (_MORE_DATA, "load_dataset", 0, "path", "/snapshot.metadata"),
    (_LOOKUP, "initialize_table_from_text_file_v2", 1, "filename", ""),
)
CHANGE_OPS: tuple[_Change, ...] = (
    (_IO, "write_file", ((0, "filename", Use.OVERWRITE),)),
    (_IO, "save_v2", ((0, "prefix", Use.PREFIX),)),
    (
        _IO,
        "merge_v2_checkpoints",
        ((0, "checkpoint_prefixes", Use.PREFIX), (1, "destination_prefix", Use.PREFIX)),
    ),
    (_TF + "ops.gen_summary_ops", "create_summary_file_writer", ((1, "logdir", Use.CREATE),)),
    (_MORE_DATA, "dataset_to_tf_record", ((1, "filename", Use.OVERWRITE),)),
    *(
        (_MORE_DATA, name, ((1, "path", Use.TREE),))
        for name in ("save_dataset", "save_dataset_v2", "snapshot_dataset_v2")
    ),
)
CACHE_OPS = ((_DATA, "cache_dataset"), (_DATA, "cache_dataset_v2"))
PRINT_OP = (_TF + "ops.gen_logging_ops", "print_v2")
GLOB_OP = (_IO, "matching_files")

# Long calls. A save takes one turn, and never counts as the script's own write.
SAVES = (
    (_CHECKPOINT, "Checkpoint.save"),
    (_CHECKPOINT, "Checkpoint.write"),
    (_TF + "checkpoint.checkpoint_management", "CheckpointManager.save"),
    (_TF + "saved_model.save", "save_and_return_nodes"),
)
LOADS = ((_CHECKPOINT, "Checkpoint.read"), (_TF + "saved_model.load", "load"))

# Keras 3 and Keras 2, which is `keras` up to TensorFlow 2.15 and `tf_keras` since.
KERAS_SAVING = ("keras.src.saving.saving_api", "tf_keras.src.saving.saving_api")
KERAS_SAVES = ("save_model", "save_weights")  # (model, filepath, ...)
KERAS_LOADS = ("load_model", "load_weights")
KERAS_DOWNLOADING = (
    "keras.src.utils.file_utils",
    "keras.src.utils.data_utils",
    "tf_keras.src.utils.data_utils",
)
KERAS_FETCH = "urlretrieve"  # (url, filename, ...)

REQUIRED = {GFILE, _IO, _CHECKPOINT}


def find(module: str, name: str) -> tuple[Any, str] | None:
    """The module or class that holds a row's function, and the function's name there."""
    owner = sys.modules.get(module)
    *classes, attribute = name.split(".")
    for class_name in classes:
        owner = getattr(owner, class_name, None)
    if owner is not None and hasattr(owner, attribute):
        return owner, attribute
    if module in REQUIRED:
        version = getattr(sys.modules["tensorflow"], "__version__", "?")
        raise MatexError(
            f"TensorFlow {version} has no {module}.{name}, so its files cannot be written once. "
            "Install a TensorFlow from 2.15 to 2.22, or set MATEX_FILES=all."
        )
    return None


def is_exporting() -> bool:
    """Whether the graph under construction goes into a SavedModel, which cannot hold Python."""
    return bool(sys.modules[_TF + "saved_model.save_context"].in_save_context())
