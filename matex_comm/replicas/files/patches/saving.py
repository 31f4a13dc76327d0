"""Saves, loads and downloads: long calls, which all ranks know of."""

import contextlib
import os
import posix
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from matex_comm.runtime import patching, world

from .. import tensorflow_names as names
from ..routing import Router
from .binding import Call, Function, Patched, rebind

_KERAS = ("keras", "tf_keras", "tensorflow.keras", "__main__")


def install(router: Router) -> None:
    saves = dict.fromkeys(names.KERAS_SAVES, _save_file) | dict.fromkeys(names.KERAS_LOADS, load)
    for module in names.KERAS_SAVING:
        patching.when_imported(module, partial(_patch, router, saves))
    downloads: dict[str, Function] = {"get_file": _download, names.KERAS_FETCH: _fetch}
    for module in names.KERAS_DOWNLOADING:
        patching.when_imported(module, partial(_patch, router, downloads))


def _patch(router: Router, wrappers: dict[str, Function], module: Any) -> None:
    present = {name: wrapper for name, wrapper in wrappers.items() if hasattr(module, name)}
    rebind([Patched(module, n, partial(wrapper, router)) for n, wrapper in present.items()], _KERAS)


def _patience(router: Router) -> AbstractContextManager[Any]:
    return world.current().patience() if router.in_step else contextlib.nullcontext()


def load(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _patience(router):
        return original(*args, **kwargs)


def save(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _patience(router), router.saving():
        return original(*args, **kwargs)


def _save_file(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    path = Call(original, args, kwargs).argument(1, "filepath")
    with _patience(router), router.saving(), router.replacing(path):
        return original(*args, **kwargs)


def _fetch(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Keras takes any file in its cache for a whole one, so nobody may see a part."""
    with router.replacing(Call(original, args, kwargs).argument(1, "filename")):
        return original(*args, **kwargs)


def _in_one_turn(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _patience(router), router.turn(), router.setting(saving=True):
        return original(*args, **kwargs)


def _download(router: Router, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 downloads. A rank that cannot see the result downloads for itself."""
    if router.knows_rank or router.thread.in_turn or not router.in_step:
        return _in_one_turn(router, original, *args, **kwargs)  # the other ranks may not come here
    ranks, what = world.current(), "keras.utils.get_file"
    with ranks.patience():
        if router.overlay is None:
            router.catch_up()
            try:
                path = _in_one_turn(router, original, *args, **kwargs)
            except Exception:
                ranks.broadcast(None, what)
                raise
            shared = router.is_shared(router.absolute(path))
            ranks.broadcast((path, _identity(os.path.abspath(path))) if shared else None, what)
            return path
        with router.turn():
            pass
        news = ranks.broadcast(None, what)
        router.catch_up()
        if news and news[1] and news[1] == _identity(os.path.abspath(news[0])):
            return news[0]
        with router.setting(in_turn=True), router.watching_space():
            return original(*args, **kwargs)


def _identity(path: str) -> tuple[int, int] | None:
    """Equal on two hosts only if they see the same file. Keras 2 may name one that is not there."""
    for candidate in (path, os.path.dirname(path)):
        with contextlib.suppress(OSError):
            status = posix.stat(candidate)
            return status.st_ino, status.st_ctime_ns
    return None
