"""Patches on TensorFlow's file functions and ops, which reach the file system from C++."""

import errno
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from matex_comm.runtime import patching

from .. import tensorflow_names as names
from ..listing import Lister
from ..overlay import Use
from ..routing import Router, Target
from . import saving
from .binding import Call, Function, Patched, rebind

_LOCAL = b"file://"

PATH_OP = "matex_path"


def install(router: Router, lister: Lister, tf: Any) -> None:
    functions = []
    for module, name, wrapper in _Wrappers(router, lister, tf).rows():
        if found := names.find(module, name):
            if isinstance(found[0], ModuleType):
                functions.append(Patched(*found, wrapper))
            else:
                patching.wrap(*found, wrapper)
    rebind(functions, ("tensorflow", "__main__"))


def _local(path: Any) -> Any:
    """A path without the scheme that TensorFlow allows on local ones."""
    if isinstance(path, str | bytes) and os.fsencode(path).startswith(_LOCAL):
        return path[len(_LOCAL) :]
    return path


class _Wrappers:
    def __init__(self, router: Router, lister: Lister, tf: Any) -> None:
        self.router, self.lister, self.tf = router, lister, tf
        self._kept: list[Any] = []

    def rows(self) -> Iterator[tuple[str, str, Function]]:
        for module, name, slots in names.CHANGES:
            yield module, name, partial(self.change, slots)
        for module, name, slots in names.CHANGE_OPS:
            yield module, name, partial(self.change_op, slots)
        for module, name in names.CACHE_OPS:
            yield module, name, self.cache_op
        for module, name in names.SAVES:
            yield module, name, partial(saving.save, self.router)
        for module, name in names.LOADS:
            yield module, name, partial(saving.load, self.router)
        yield *names.PRINT_OP, self.print_op
        yield names.GFILE, names.GFILE_OPEN, self.open
        yield names.GFILE, names.GFILE_COPY, self.copy
        if self.router.overlay:
            for module, name, index, keyword, marker in names.READS:
                yield module, name, partial(self.read, (index, keyword), marker)
            for module, name, index, keyword, marker in names.READ_OPS:
                yield module, name, partial(self.read_op, (index, keyword), marker)
            yield names.GFILE, names.GFILE_LIST, self.children
            yield names.GFILE, names.GFILE_GLOB, self.glob
            yield *names.GLOB_OP, self.glob_op

    def _locate(self, marker: str, path: Any, keep: bool = False) -> Any:
        """With `keep` or a marker, the copy stays, as TensorFlow may open it much later."""
        local, router = _local(path), self.router
        place = router.locate_by(local, marker) if marker else router.locate(local)
        if place is not local and router.overlay and (keep or marker):
            name = router.overlay.public(os.fsdecode(place))
            (router.overlay.pin if marker else router.overlay.lend)(name)
            place = router.locate_by(local, marker) if marker else router.locate(local)
        return path if place is local else place

    def _change(self, action: Function, *targets: Target) -> Any:
        try:
            return self.router.change(action, *(t._replace(path=_local(t.path)) for t in targets))
        except OSError as error:  # the overlay refused, where TensorFlow would have
            errors = self.tf.errors
            denied = error.errno in (errno.EACCES, errno.EROFS)
            kind = errors.PermissionDeniedError if denied else errors.FailedPreconditionError
            message = f"{os.fsdecode(targets[0].path)}; {error.strerror}"
            raise kind(None, None, message) from None

    # Functions

    def read(self, slot: Any, marker: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, slot)
        (path,) = call.paths
        return self.router.read(call, path, self._locate(marker, path))

    def change(self, slots: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, *(slot[:2] for slot in slots))
        return self._change(call, *(Target(p, slot[2]) for p, slot in zip(call.paths, slots)))

    def open(self, original: Function, path: bytes, mode: bytes) -> Any:
        use = Use.UPDATE if b"a" in mode else Use.OVERWRITE
        return self._change(lambda place: original(place, mode), Target(path, use))

    def copy(self, original: Function, source: bytes, target: bytes, overwrite: bool) -> None:
        def action(place: bytes) -> None:
            found = self._locate("", source)
            self.router.read(lambda found: original(found, place, overwrite), source, found)

        self._change(action, Target(target, Use.OVERWRITE))

    def children(self, original: Function, path: bytes) -> Any:
        found = self.lister.names(_local(path)) if os.path.isdir(_local(path)) else None
        return self.router.read(original, path, self._locate("", path)) if found is None else found

    def glob(self, original: Function, pattern: bytes) -> Any:
        found = self.lister.matches(os.fsdecode(pattern))
        return original(pattern) if found is None else found

    # Ops

    def _strings(self, value: Any) -> Any:
        return self.tf.convert_to_tensor(value, self.tf.string)

    def _flat(self, tensor: Any) -> list[bytes]:
        return list(self.tf.reshape(tensor, [-1]).numpy())

    def _at_run_time(self, function: Function, value: Any, same_shape: bool = True) -> Any:
        """In a graph: the strings that `function` makes of the list of those in `value`."""
        import numpy as np  # TensorFlow has imported it

        def run(paths: Any) -> Any:
            paths = np.asarray(paths, object)
            # Rank 0's graph has no such op, and so takes no turn.
            with self.router.setting(in_turn=True):
                places = np.array(function(paths.ravel().tolist()), object)
            return places.reshape(paths.shape) if same_shape else places

        tf, tensor = self.tf, self._strings(value)
        result = tf.numpy_function(run, [tensor], tf.string, stateful=False, name=PATH_OP)
        result.set_shape(tensor.shape if same_shape else [None])
        if not tf.inside_function():
            self._kept.append(result)  # a TF 1 Saver exports this graph, and may import it again
        return result

    def _may_rewrite_graph(self) -> bool:
        return self.router.overlay is not None and not names.is_exporting()

    def read_op(
        self, slot: Any, marker: str, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        def locate(paths: list[bytes]) -> list[bytes]:
            return [self._locate(marker, path, keep=True) for path in paths]

        call, overlay = Call(original, args, kwargs, slot), self.router.overlay
        (value,) = call.paths
        if not self.tf.executing_eagerly():
            # A graph that restores is often built before the first save.
            needed = overlay and (overlay.holds_files or marker == ".index")
            rewrite = needed and self._may_rewrite_graph()
            return call(self._at_run_time(locate, value) if rewrite else value)
        if not overlay or overlay.empty:
            return call(value)
        tensor = self._strings(value)
        paths = self._flat(tensor)
        places = locate(paths)
        if places == paths:
            return call(value)
        moved = self.tf.reshape(places, tensor.shape)
        return self.router.read(lambda _: call(moved), paths[0], places[0])

    def change_op(self, slots: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs, *(slot[:2] for slot in slots))
        uses = [slot[2] for slot in slots]
        if not self.tf.executing_eagerly():
            if not self._may_rewrite_graph():
                return call(*call.paths)
            stages = (partial(self._stage, use) for use in uses)
            return call(*map(self._at_run_time, stages, call.paths))
        tensors = [self._strings(value) for value in call.paths]
        groups = [self._flat(tensor) for tensor in tensors]

        def action(*places: bytes) -> Any:
            rest = iter(places)
            regrouped = ([next(rest) for _ in group] for group in groups)
            return call(*(self.tf.reshape(g, t.shape) for g, t in zip(regrouped, tensors)))

        targets = (Target(path, use) for group, use in zip(groups, uses) for path in group)
        return self._change(action, *targets)

    def _stage(self, use: Use, paths: list[bytes]) -> list[bytes]:
        with self.router.setting(saving=use is not Use.OVERWRITE):
            return [self._change(lambda place: place, Target(path, use)) for path in paths]

    def cache_op(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Read a cache that is complete, and write any other privately."""
        call = Call(original, args, kwargs, (1, "filename"))
        path = self.tf.get_static_value(call.paths[0])
        path = path.item() if hasattr(path, "item") else path
        if not self.router.is_shared(self.router.absolute(_local(path))):
            return original(*args, **kwargs)
        with self.router.turn():
            self._pin(path)
            if os.path.exists(os.fsdecode(_local(path)) + ".index"):
                return call(self._locate(".index", path))
            return self._change(call, Target(path, Use.PREFIX))

    def print_op(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The op opens its file anew each time that it runs."""
        call = Call(original, args, kwargs, (1, "output_stream"))
        (stream,) = call.paths
        if _local(stream) is stream or names.is_exporting():
            return original(*args, **kwargs)
        self._pin(stream)
        return self._change(lambda place: call(f"file://{place}"), Target(stream, Use.UPDATE))

    def _pin(self, path: Any) -> None:
        if (overlay := self.router.overlay) and (name := self.router.absolute(_local(path))):
            overlay.pin(overlay.resolve(name))

    def glob_op(self, original: Function, pattern: Any, name: str | None = None) -> Any:
        def match(patterns: list[bytes]) -> list[bytes]:
            found = (path for one in patterns for path in self.tf.io.gfile.glob(os.fsdecode(one)))
            return sorted(map(os.fsencode, found))

        overlay = self.router.overlay
        if overlay and overlay.holds_files:
            if self.tf.executing_eagerly():
                return self.tf.constant(match(self._flat(self._strings(pattern))), self.tf.string)
            if self._may_rewrite_graph():
                return self._at_run_time(match, pattern, same_shape=False)
        return original(pattern, name=name)
