"""Chooses the mode: whether every rank runs the script, or rank 0 alone.

A use of `rank()` that this misses is an error when it is called. One that it wrongly sees would run
the script N times, so `tf.rank(x)` and a variable called `rank` must not count.
"""

import ast
import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence

from matex_comm.runtime import settings
from matex_comm.runtime.errors import MatexError
from matex_comm.startup import sniff

_PACKAGE = "matex_comm"
_PER_RANK = frozenset({"rank", "local_rank", "barrier", "broadcast"})


def is_per_rank(command: Sequence[str]) -> bool:
    try:
        chosen = settings.parse(os.environ)
    except MatexError:
        return False  # the session meets it again, and reports it
    if chosen.per_rank_by or chosen.mode == "served":
        return bool(chosen.per_rank_by)
    sources = sniff.own_sources(command)
    if "mpi4py" in sniff.packages(sources):
        return True
    texts = [source.text for source in sources]
    return any(_PACKAGE in text for text in texts) and uses_rank(texts)


def uses_rank(sources: Iterable[str]) -> bool:
    """Whether these files use a function that needs every rank to run them, under any name."""
    nodes: list[ast.AST] = []
    for source in sources:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gives them when it runs the file
            nodes += ast.walk(ast.parse(source))
    names, count = _Names(), -1
    while count < (count := len(names.package) + len(names.functions)):
        for node in nodes:
            names.learn(node)
    return any(map(names.is_use, nodes))


class _Names:
    """The names that stand for the package, and for its per-rank functions, in any of the files."""

    def __init__(self) -> None:
        self.package, self.functions = {_PACKAGE}, set[str]()

    def learn(self, node: ast.AST) -> None:
        match node:
            case ast.ImportFrom(module=module, names=aliases) if module == _PACKAGE:
                for alias in aliases:
                    if alias.name == "*":
                        self.functions |= _PER_RANK
                    elif alias.name in _PER_RANK:
                        self.functions.add(alias.asname or alias.name)
            case ast.alias(name=name, asname=str(asname)):
                for known in (self.package, self.functions):
                    if name in known:
                        known.add(asname)
            case ast.Assign(targets=targets, value=value) if self._is_package(value):
                self.package.update(filter(None, map(_last_name, targets)))

    def is_use(self, node: ast.AST) -> bool:
        match node:
            case ast.Attribute(value=value, attr=name) if self._is_package(value):
                return name in _PER_RANK
            case ast.Call(func=ast.Name(id="getattr"), args=[value, ast.Constant(name), *_]):
                return self._is_package(value) and name in _PER_RANK
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                return _last_name(node) in self.functions
        return False

    def _is_package(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=function, args=[ast.Constant(name), *_]):
                return name == _PACKAGE and _last_name(function) in ("__import__", "import_module")
        return _last_name(node) in self.package


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)
