"""Patches on libraries that open files from C: HDF5, netCDF, SQLite, PyArrow, OpenCV and NumPy."""

import builtins
import inspect
import os
import sys
import urllib.parse
from functools import partial
from typing import Any

from matex_comm.runtime import patching

from ..overlay import Use
from ..routing import Router, Target
from .binding import Call, Function, Patched, rebind

# By module: a function or a class, the position and keyword of its path, and its mode, or where
# that is among the arguments.
_PLAIN = {
    "cv2": (("imread", 0, "filename", "r"), ("imwrite", 0, "filename", "w")),
    "pyarrow": (
        ("OSFile", 0, "path", (1, "mode", "r")),
        ("input_stream", 0, "source", "r"),
        ("memory_map", 0, "path", (1, "mode", "r")),
        ("output_stream", 0, "source", "w"),
    ),
    "pyarrow.csv": (("read_csv", 0, "input_file", "r"), ("write_csv", 1, "output_file", "w")),
    "pyarrow.dataset": (("dataset", 0, "source", "r"),),
    "pyarrow.feather": (("read_table", 0, "source", "r"), ("write_feather", 1, "dest", "w")),
    "pyarrow.parquet": (
        ("ParquetDataset", 1, "path_or_paths", "r"),
        ("ParquetFile", 1, "source", "r"),
        ("ParquetWriter", 1, "where", "w"),
    ),
    "tables": (("open_file", 0, "filename", (1, "mode", "r")),),
}
_SQLITE_COMPANIONS = ("-wal", "-journal", "-shm")


def install(router: Router) -> None:
    for name, patch in {
        "numpy": _patch_numpy,
        "h5py": _patch_h5py,
        "netCDF4": _patch_netcdf,
        "sqlite3": _patch_sqlite,
    }.items():
        patching.when_imported(name, partial(patch, router))
    for name, rows in _PLAIN.items():
        patching.when_imported(name, partial(_patch_plain, router, rows))


def _patch_plain(router: Router, rows: Any, module: Any) -> None:
    def call_at(slot: Any, mode: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, slot)
        (path,) = call.paths
        system = kwargs.get("filesystem")
        if system is not None and type(system).__name__ != "LocalFileSystem":
            return original(*args, **kwargs)
        mode = call.argument(*mode) if isinstance(mode, tuple) else mode
        if mode in ("r", "rb"):
            many = isinstance(path, list)
            return call(list(map(router.locate_tree, path)) if many else router.locate_tree(path))
        return _open_in_mode(router, call, path, mode)

    functions = []
    for name, index, keyword, mode in rows:
        wrapper = partial(call_at, (index, keyword), mode)
        owner = getattr(module, name, None)
        if inspect.isclass(owner) and inspect.isfunction(owner.__init__):
            patching.wrap(owner, "__init__", wrapper)
        elif inspect.isclass(owner):
            _wrap_native_type(module, name, wrapper)
        elif owner:
            functions.append(Patched(module, name, wrapper))
    rebind(functions, (module.__name__.partition(".")[0], "__main__"))


def _open_in_mode(router: Router, action: Function, path: Any, mode: Any) -> Any:
    if mode in ("r", "rs"):
        return router.read(action, path, router.locate(path))
    use = Use.OVERWRITE if str(mode).startswith(("w", "x")) else Use.UPDATE
    return router.change(action, Target(path, use))


def _patch_numpy(router: Router, numpy: Any) -> None:
    def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with router.watching_space():
            return original(*args, **kwargs)

    # `loadtxt` and `savetxt` use a table of openers, which NumPy fills when it is imported.
    table = getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None)
    if openers := getattr(table, "_file_openers", None):
        patching.replace(table, "_file_openers", {**openers, None: builtins.open})
    if router.overlay:
        patching.wrap(numpy, "save", save)


def _patch_h5py(router: Router, h5py: Any) -> None:
    def open_file(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, (1, "name"))
        in_memory = not kwargs.get("backing_store", True)
        mode = "r" if in_memory else call.argument(2, "mode") or "r"
        _open_in_mode(router, call, call.paths[0], mode)
        overlay, name = router.overlay, router.absolute(call.paths[0])
        if overlay and name and mode == "r" and overlay.holds_files:
            folder, base = os.path.split(overlay.resolve(name))
            if overlay.touches(folder) and _names_other_files(h5py, args[0]):
                args[0].close()  # HDF5 looks for them beside the name that it was given
                place = os.path.join(overlay.view(folder), base)
                views[place] = name
                call(place)

    views: dict[str, str] = {}
    patching.wrap(h5py.File, "__init__", open_file)
    if overlay := router.overlay:
        place = h5py.File.filename.fget
        public = property(lambda file: views.get(place(file)) or overlay.public(place(file)))
        patching.replace(h5py.File, "filename", public)


def _names_other_files(h5py: Any, file: Any) -> bool:
    """Whether an HDF5 file has a virtual dataset or an external link."""

    def visit(name: bytes, link: Any) -> bool | None:
        if link.type == h5py.h5l.TYPE_HARD:
            return getattr(file[name], "is_virtual", False) or None
        return link.type == h5py.h5l.TYPE_EXTERNAL or None

    return bool(file.id.links.visit(visit, info=True))


def _patch_netcdf(router: Router, netcdf: Any) -> None:
    def open_file(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, (0, "filename"))
        if kwargs.get("memory") is not None:
            return original(*args, **kwargs)
        in_memory = kwargs.get("diskless") and not kwargs.get("persist")
        mode = "r" if in_memory else call.argument(1, "mode", "r")
        return _open_in_mode(router, call, call.paths[0], mode)

    _wrap_native_type(netcdf, "Dataset", open_file)


def _wrap_native_type(module: Any, name: str, wrapper: Function) -> None:
    """Stand in for a C type, whose methods cannot be replaced."""
    real = getattr(module, name)

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is stand_in:
                return wrapper(real, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return type.__instancecheck__(real if cls is stand_in else cls, value)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(real if cls is stand_in else cls, other)

    def initialize_subclass(self: Any, *args: Any, **kwargs: Any) -> None:
        wrapper(partial(real.__init__, self), *args, **kwargs)

    members = {"__module__": module.__name__, "__doc__": real.__doc__}
    stand_in = StandIn(name, (real,), {"__init__": initialize_subclass, **members})
    for holder in (module, sys.modules["__main__"]):
        if vars(holder).get(name) is real:
            patching.replace(holder, name, stand_in)


def _patch_sqlite(router: Router, sqlite3: Any) -> None:
    def connect(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, (0, "database"))
        (database,) = call.paths
        action: Function = call
        mode = "a"
        if kwargs.get("uri") and str(database).startswith("file:"):
            uri = urllib.parse.urlsplit(database)
            access = dict(urllib.parse.parse_qsl(uri.query)).get("mode")
            database = ":memory:" if access == "memory" else urllib.parse.unquote(uri.path)
            mode = "r" if access == "ro" else "a"

            def action(place: Any) -> Any:
                return call(f"file:{urllib.parse.quote(os.fspath(place))}?{uri.query}")

        if database in (":memory:", b":memory:"):
            return original(*args, **kwargs)
        overlay, name = router.overlay, router.absolute(database)
        if mode == "r" or not router.is_shared(name) or router.is_direct():
            return _open_in_mode(router, action, database, mode)
        with router.turn(name):
            # Rows that a killed program has committed are in the files beside the database.
            if overlay and name and overlay.find(path := overlay.resolve(name)) == path:
                for companion in (path + ending for ending in _SQLITE_COMPANIONS):
                    overlay.prepare(companion, Use.UPDATE, [])
                    overlay.hide(companion)
            return _open_in_mode(router, action, database, mode)

    rebind([Patched(sqlite3, "connect", connect)], ("sqlite3", "__main__"))
