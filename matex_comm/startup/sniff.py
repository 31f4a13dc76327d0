"""Tells from a program's source, before it runs, whether it is a serial TensorFlow script.

Any line that runs before we engage runs on every rank. A program that this cannot place is engaged
when it imports TensorFlow instead.
"""

import collections
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from matex_comm.startup import FRAMEWORKS

OURS, RUNNER, MISSING = "ours", "runner", "missing"
PARALLEL = ("mpi4py", "horovod")
_RUNNERS = {"nbconvert", "nbclient", "papermill", "jupyter_client"}  # these start a kernel
_SHELLS = {"IPython", "ipykernel", "ipykernel_launcher"}  # these may be given any code later
# These run a script in their own process.
_HOSTS = _SHELLS | {"cProfile", "profile", "pdb", "coverage", "matex_comm"}
_OWN_FILES, _LIBRARY_FILES = 300, 1000  # the most that are read
_STATEMENT = r"(?:from[ \t]+([\w.]+)[ \t]+import[ \t]+(\([^)]*|[^\n;#]*)|import[ \t]+([^\n;#]*))"
_ANY_IMPORT = re.compile(r"(?:^|;)[ \t]*" + _STATEMENT, re.MULTILINE)
_CERTAIN_IMPORT = re.compile("^" + _STATEMENT, re.MULTILINE)
_DOCSTRING = re.compile(r"""("{3}|'{3}).*?\1""", re.DOTALL)
_BACKEND = re.compile(r"""^[^#\n]*KERAS_BACKEND["']\s*(?:\]\s*=|,)\s*["'](\w+)""", re.MULTILINE)


class Source(NamedTuple):
    path: str
    text: str
    imports: list[str]


def program(command: Sequence[str], rivals: Sequence[str] = PARALLEL) -> str | None:
    """OURS, RUNNER or MISSING; or why it is not ours, to follow "this program"; or None."""
    kind, value, _ = entry(command)
    tools, sources = _tools(command), own_sources(command)
    if "matex_comm" in tools:
        return None  # the `matex` command decides for itself
    if tools & _RUNNERS:
        return RUNNER
    if _is_missing(kind, value):
        return MISSING
    imported = tools | packages(sources)
    if "matex_comm" in imported:
        return OURS
    if rival := next((name for name in rivals if name in imported), None):
        return f"uses {rival} itself"
    if imported.isdisjoint(FRAMEWORKS):
        if tools & _SHELLS or (kind == "file" and value in ("", "-") and _has_sole_input()):
            return OURS
        if imported & _RUNNERS and not tools:
            return RUNNER
        imported = _imported_by_libraries(sources)
        if not imported.isdisjoint(rivals):
            return None
    backends = [backend for source in sources for backend in _BACKEND.findall(source.text)]
    if "keras" in imported and (backend := [*backends, _keras_backend()][0]) != "tensorflow":
        return f"runs Keras on {backend}"
    if imported.isdisjoint(FRAMEWORKS):
        # It may import TensorFlow all the same, for TensorBoard.
        return "uses torch itself" if "torch" in packages(sources) else None
    return OURS


def loaded(rivals: Sequence[str] = PARALLEL) -> str | None:
    """Why the program is not ours, going by what it has imported so far."""
    if rival := next((name for name in rivals if name in sys.modules), None):
        return f"uses {rival} itself"
    backend = _keras_backend()
    return None if backend == "tensorflow" else f"runs Keras on {backend}"


def entry(command: Sequence[str]) -> tuple[str, str, list[str]]:
    """What a Python command line runs, with its arguments: "c" code, an "m" module or a "file"."""
    words = iter(command[1:])
    for word in words:
        if word == "--":
            return "file", next(words, ""), list(words)
        if not word.startswith("-") or word == "-":
            return "file", word, list(words)
        if found := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)|--check-hash-based-pycs", word, re.S):
            value = found[2] or next(words, "")
            if found[1] in ("c", "m"):
                return found[1], value, list(words)
    return "file", "", []


def own_sources(command: Sequence[str]) -> list[Source]:
    """The program's own files, which under IPython or a profiler are those of its script."""
    return _own_sources(tuple(command))


@functools.cache
def _own_sources(command: tuple[str, ...]) -> list[Source]:
    kind, value, arguments = entry(command)
    tools = _tools(command)
    if tools & _RUNNERS:
        return []
    if tools & _HOSTS:
        kind, tools = "file", set()
        value = next((word for word in arguments if word.endswith((".py", ".ipy"))), "")
    if kind == "file" and os.path.isdir(value):
        value = os.path.join(value, "__main__.py")
    folder = os.path.dirname(os.path.realpath(value)) if kind == "file" else os.getcwd()

    def roots(name: str) -> list[str]:
        return [folder, *sys.path] if name.partition(".")[0] in tools else [folder]

    if kind == "c":
        first = [Source("", value, _imports(value, _ANY_IMPORT))]
    else:
        paths = _files(f"{value}.__main__", roots(value)) if kind == "m" else [value]
        first = list(map(_own_source, paths))
    return [*first, *_follow(first, roots, _own_source, _OWN_FILES)]


def _tools(command: Sequence[str]) -> set[str]:
    """The packages that a console script or `-m` runs."""
    kind, value, _ = entry(command)
    if kind == "file" and os.path.basename(os.path.dirname(os.path.realpath(value))) == "bin":
        names = packages([_own_source(value)]) - sys.stdlib_module_names
        return names if len(names) == 1 and names.isdisjoint(FRAMEWORKS) else set()
    return {value.partition(".")[0]} if kind == "m" else set()


def _is_missing(kind: str, value: str) -> bool:
    if kind == "m":
        from importlib.util import find_spec

        package = value.partition(".")[0]
        is_here = os.path.isdir(package) or os.path.isfile(package + ".py")
        return package.isidentifier() and not is_here and not find_spec(package)
    return kind == "file" and value not in ("", "-") and not os.path.exists(value)


def _has_sole_input() -> bool:
    """Launchers give standard input to rank 0 alone, except srun without --pty."""
    return "SLURM_STEP_ID" not in os.environ or "SLURM_PTY_PORT" in os.environ


def _imported_by_libraries(sources: list[Source]) -> set[str]:
    """The packages that these files' libraries import unconditionally, up to a framework."""
    skipped = {*sys.stdlib_module_names, *FRAMEWORKS, *PARALLEL, "numpy", "scipy", "torch"}

    def roots(name: str) -> list[str]:
        return [] if name.partition(".")[0] in skipped else sys.path

    def read(path: str) -> Source:
        return Source(path, "", _imports(_DOCSTRING.sub("", _read(path)), _CERTAIN_IMPORT))

    return packages(list(_follow(sources, roots, read, _LIBRARY_FILES)))


def _follow(
    first: list[Source],
    roots: Callable[[str], list[str]],
    read: Callable[[str], Source],
    limit: int,
) -> Iterator[Source]:
    """The files that these import, and so on, the nearest first."""
    waiting, seen = collections.deque(first), {source.path for source in first}
    files = functools.cache(_files)
    while waiting and len(seen) < limit:
        source = waiting.popleft()
        for name in source.imports:
            if dots := len(name) - len(name.lstrip(".")):
                where = [os.path.join(os.path.dirname(source.path), *[os.pardir] * (dots - 1))]
            else:
                where = roots(name)
            for path in files(name.lstrip("."), tuple(where)):
                if path not in seen:
                    seen.add(path)
                    waiting.append(read(path))
                    yield waiting[-1]


def _own_source(path: str) -> Source:
    text = _read(path)
    return Source(os.path.abspath(path), text, _imports(text, _ANY_IMPORT))


def packages(sources: list[Source]) -> set[str]:
    return {name.partition(".")[0] for source in sources for name in source.imports}


def _imports(text: str, pattern: re.Pattern[str]) -> list[str]:
    names = []
    for package, members, modules in pattern.findall(text):
        prefix = package if package.endswith(".") or not package else package + "."
        for item in (members or modules).strip("(").split(","):
            names += [prefix + word for word in item.split()[:1]]
    return names


def _files(name: str, roots: Sequence[str]) -> list[str]:
    """The files that importing a dotted name would run, as far as they exist."""
    for root in roots:
        found: list[str] = []
        stem = os.path.normpath(root)
        for part in name.split("."):
            stem = os.path.join(stem, part)
            found += filter(os.path.isfile, (stem + ".py", stem + "/__init__.py"))
            if not os.path.isdir(stem):
                break
        if found:
            return found
    return []


def _keras_backend() -> str:
    home = os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras")
    configured = re.search(r'"backend"\s*:\s*"(\w+)"', _read(os.path.join(home, "keras.json")))
    return os.environ.get("KERAS_BACKEND") or (configured[1] if configured else "tensorflow")


def _read(path: str) -> str:
    if not os.path.isfile(path):  # a pipe could be read only once
        return ""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
