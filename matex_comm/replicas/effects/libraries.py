"""Native writers that choose their own file names, and libraries whose files we cannot follow."""

import os
from functools import partial
from typing import Any

from matex_comm.replicas.files.patches.binding import Call, Function, Patched, rebind

from .once import Once

_UNFOLLOWED = ("duckdb", "lmdb", "osgeo", "polars", "rasterio", "tensorstore")


def _patch_arrow(once: Once, module: Any) -> None:
    def write(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, (1, "base_dir"))
        (folder,) = call.paths
        if not once.meet("writes a PyArrow dataset"):
            return original(*args, **kwargs)
        if kwargs.get("file_visitor"):
            # It collects what was written, for each rank's script to use.
            visit, seen = kwargs["file_visitor"], []
            kwargs["file_visitor"] = lambda f: seen.append((f.path, f.metadata, f.size))
            names = [os.fspath(folder)]
            for file in once.with_files(lambda: call(folder) or seen, "write_dataset", names):
                visit(module.WrittenFile(*file))
            return None
        return once.with_files(partial(call, folder), "write_dataset", [os.fspath(folder)])

    rebind([Patched(module, "write_dataset", write)], ("pyarrow", "__main__"))


def _warn(once: Once, module: Any) -> None:
    once.warn(f"{module.__name__} opens files in native code, and every rank writes what it writes")


PATCHES = {"pyarrow.dataset": _patch_arrow, **dict.fromkeys(_UNFOLLOWED, _warn)}
