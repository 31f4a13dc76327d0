"""Patches on other packages, applied after their import."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Send calls of `owner.name(...)` to `wrapper(original, ...)`."""
    setattr(owner, name, _wrapped(getattr(owner, name), wrapper))


def wrap_everywhere(original: Function, wrapper: Function, packages: tuple[str, ...]) -> None:
    """Like `wrap`, for a function that modules of these packages have imported by name."""
    patched = _wrapped(original, wrapper)
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in packages and isinstance(module, ModuleType):
            for name, value in list(vars(module).items()):
                if value is original:
                    setattr(module, name, patched)


def _wrapped(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return as_written(patched)


def as_written(function: Function) -> Function:
    """AutoGraph calls a function with this mark as it is, and rewrites any other."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` once the module has been imported, which may be now."""
    wrapt.register_post_import_hook(callback, name)


def before_import(name: str, callback: Callable[[], None]) -> None:
    """Call `callback()` as the module's import begins, or now if it has begun."""

    class Finder:
        def find_spec(self, wanted: str, path: object = None, target: object = None) -> None:
            if wanted == name and waiting:
                waiting.pop()()

    waiting = [callback]
    callback() if name in sys.modules else sys.meta_path.insert(0, Finder())
