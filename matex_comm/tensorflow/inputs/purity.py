"""What a user's Python function reaches outside itself, read from its code."""

import ast
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from matex_comm.replicas import files
from matex_comm.runtime.reports import is_library

_UNSTEADY = re.compile(r"(?i)rand|rng|shuffle|choice|permutation|^(next|send|time|now|sample)$")
_MUTATING = re.compile(
    r"^(append|extend|insert|pop\w*|remove|clear|add|update|put|get_nowait|setdefault|sort|reverse"
    r"|read\w*|write\w*|seek|fill)$"
)
_WRITING = re.compile(
    r"(?i)^(im)?(save|write)|^dump$|^to_(csv|json|pickle|parquet|feather|hdf|excel|netcdf|sql)$"
    r"|^(tofile|mkdir|makedirs|touch|unlink|rename|rmtree|copy(2|file|tree)|symlink|extractall"
    r"|urlretrieve|shutil|subprocess|system|popen|sqlite3|logging|print)$"
)
_WRITE_MODE = re.compile(r"[wax][bt+]{0,2}|r[bt]?\+[bt]?")


def _reach(
    function: Any, owner: Any, values: list[tuple[str, Any]]
) -> Iterator[types.FunctionType]:
    """The function and the user's others that it calls. `values` gets all that they name."""
    waiting, seen = [function], set()
    while waiting:
        function = waiting.pop()
        function = getattr(function, "python_function", function)  # a tf.function's
        function = (
            getattr(function, "func", function)
            if isinstance(function, functools.partial)
            else function
        )
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        if is_library(function.__code__.co_filename) and len(seen) > 1:
            continue
        yield function
        found = []
        for name in _names(function.__code__):
            if owner is not None and name in vars(owner):
                found.append((name, vars(owner)[name]))
            elif owner is not None:
                member = inspect.getattr_static(type(owner), name, None)
                waiting.append(getattr(member, "fget", member))
            if name in function.__globals__:
                found.append((name, function.__globals__[name]))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if cell != types.CellType():
                found.append((name, cell.cell_contents))
        values += found
        waiting += [v for _, v in found if isinstance(v, types.FunctionType | types.MethodType)]


@functools.cache
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(dict.fromkeys(sum(nested, code.co_names)))


def impurity(function: Any) -> str | None:
    """Why the function's result may depend on earlier calls; None if nothing suggests that."""
    values: list[tuple[str, Any]] = []
    functions = list(_reach(function, getattr(inspect.unwrap(function), "__self__", None), values))
    if not functions:
        return "is not a plain Python function"
    for each in functions:
        if name := next(filter(_UNSTEADY.search, _names(each.__code__)), None):
            return f"uses `{name}`"
        if reason := _mutation(each):
            return reason
    for name, value in values:
        if _may_hold_state(value):
            return f"uses `{name}`, which may keep a state"
    return side_effect(function)


def side_effect(function: Any) -> str | None:
    """Why a call that only one rank makes may be missed; None if nothing suggests that."""
    owner = getattr(inspect.unwrap(function), "__self__", None)
    for each in _reach(function, owner, []):
        files.expect_no_writes(each.__code__)
        if name := next(filter(_WRITING.search, _names(each.__code__)), None):
            return f"uses `{name}`"
        opens = {"open", "File", "GFile", "memmap", "open_memmap"} & set(_names(each.__code__))
        if opens and any(
            isinstance(c, str) and _WRITE_MODE.fullmatch(c) for c in each.__code__.co_consts
        ):
            return "opens a file to write"
    return None


def _may_hold_state(value: object) -> bool:
    """Iterators, and objects whose code we cannot follow: augmenters, a user's own classes."""
    if inspect.isroutine(value) or inspect.ismodule(value):
        module = getattr(value, "__file__", None) if inspect.ismodule(value) else None
        return bool(module) and not is_library(str(module))
    kind = value if inspect.isclass(value) else type(value)
    own = any(
        isinstance(member, types.FunctionType) and not is_library(member.__code__.co_filename)
        for member in vars(kind).values()
    )
    opaque = not inspect.isclass(value) and callable(value) and type(value).__name__ != "ufunc"
    return (
        own or opaque or hasattr(type(value), "__next__") or bool(_UNSTEADY.search(kind.__module__))
    )


def _mutation(function: types.FunctionType) -> str | None:
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return "has no source to read"
    own = {*code.co_varnames, *code.co_cellvars} - set(code.co_varnames[: code.co_argcount])
    for definition in ast.walk(tree):
        if not isinstance(definition, ast.FunctionDef | ast.Lambda):
            continue
        decorators = getattr(definition, "decorator_list", [])
        if min(node.lineno for node in [definition, *decorators]) != code.co_firstlineno:
            continue
        for node in ast.walk(definition):
            if isinstance(node, ast.Global | ast.Nonlocal):
                return f"changes `{node.names[0]}`"
            if isinstance(node, ast.Attribute | ast.Subscript):
                stores = not isinstance(node.ctx, ast.Load)
                root = _root(node)
                if inspect.ismodule(function.__globals__.get(root or "")) and not stores:
                    continue
                if (stores or _MUTATING.match(getattr(node, "attr", ""))) and root not in {
                    *own,
                    None,
                }:
                    return f"changes `{ast.unparse(node.value)}`"
    return None


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
