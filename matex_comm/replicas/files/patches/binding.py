"""Puts wrappers in place of functions, under every name that modules have given them."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from matex_comm.runtime import patching

Function = Callable[..., Any]
# These keep the originals: for the import system, and for the overlay itself.
_LEFT_ALONE = {"posix", "_io", "_sqlite3", "_frozen_importlib", "_frozen_importlib_external"}


class Patched:
    """A wrapper that, like a built-in function, does not turn into a method in a class body."""

    autograph_info__ = None

    def __init__(self, owner: ModuleType, name: str, wrapper: Function) -> None:
        self.original = getattr(owner, name)
        functools.update_wrapper(self, self.original, updated=())
        self.__module__, self._name, self._wrapper = owner.__name__, name, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return repr(self.original)


def rebind(patches: Iterable[Patched], packages: tuple[str, ...] = ("",)) -> None:
    """Apply many patches in one pass over the modules whose names start with one of `packages`."""
    by_original = {id(patch.original): patch for patch in patches}
    for module_name, module in list(sys.modules.items()):
        wanted = module_name.startswith(packages) and module_name not in _LEFT_ALONE
        if wanted and issubclass(type(module), ModuleType):
            # Plain attribute access would wake a lazy module.
            names = ModuleType.__getattribute__(module, "__dict__")
            if not by_original.keys().isdisjoint(map(id, list(names.values()))):
                for name, value in list(names.items()):
                    if id(value) in by_original:
                        patching.replace(module, name, by_original[id(value)])


class Call:
    """A call whose path arguments, given by position or by name, can be swapped."""

    __slots__ = ("args", "function", "kwargs", "slots")

    def __init__(
        self,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *slots: tuple[int, str],
    ) -> None:
        self.function, self.args, self.kwargs, self.slots = function, args, kwargs, slots

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    @property
    def paths(self) -> list[Any]:
        return [self.argument(*slot) for slot in self.slots]

    def __call__(self, *places: Any) -> Any:
        args, kwargs = list(self.args), dict(self.kwargs)
        for (index, name), place in zip(self.slots, places):
            if index < len(args):
                args[index] = place
            elif name in kwargs:
                kwargs[name] = place
        return self.function(*args, **kwargs)
