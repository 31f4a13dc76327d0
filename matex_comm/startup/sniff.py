"""Tells from a program's source, before it runs, whether it is a serial TensorFlow script.

Engaging before the first line matters for what a script prints, writes and draws at random before
it imports TensorFlow. A program that this cannot place is engaged at that import instead.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence

OURS = "ours"
_FILE_LIMIT = 300
_IMPORT = re.compile(
    r"(?:^|;)[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import[ \t]+(\([^)]*|[^\n;#]*)"
    r"|import[ \t]+([^\n;#]*))",
    re.MULTILINE,
)
_STRATEGY = re.compile(r"^[^#\n]*(?:Mirrored|ParameterServer|TPU|CentralStorage)Strategy\(", re.M)
_BACKEND = re.compile(r"""^[^#\n]*KERAS_BACKEND["']\s*(?:\]\s*=|,)\s*["'](\w+)""", re.MULTILINE)
PARALLEL = ("mpi4py", "horovod")


def program(command: Sequence[str], rivals: Sequence[str] = PARALLEL) -> str | None:
    """OURS; or why the program is not, to follow "this program"; or None when it is unclear."""
    imported: set[str] = set()
    strategy, backend = False, None
    for source, names in _sources(command):
        imported.update(name.partition(".")[0] for name in names)
        strategy = strategy or bool(_STRATEGY.search(source))
        backend = backend or next(iter(_BACKEND.findall(source)), None)
    if "matex_comm" in imported:
        return OURS
    if rival := next((name for name in rivals if name in imported), None):
        return f"uses {rival} itself"
    if strategy:
        return "uses tf.distribute"
    if "keras" in imported and (backend := backend or _keras_backend()) != "tensorflow":
        return f"runs Keras on {backend}"
    return OURS if imported & {"tensorflow", "keras", "tf_keras"} else None


def loaded(rivals: Sequence[str] = PARALLEL) -> str | None:
    """Why the program is not ours, going by what it has imported so far."""
    if rival := next((name for name in rivals if name in sys.modules), None):
        return f"uses {rival} itself"
    backend = _keras_backend()
    return None if backend == "tensorflow" else f"runs Keras on {backend}"


def _keras_backend() -> str:
    home = os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras")
    configured = re.search(r'"backend"\s*:\s*"(\w+)"', _read(os.path.join(home, "keras.json")))
    return os.environ.get("KERAS_BACKEND") or (configured[1] if configured else "tensorflow")


def entry(command: Sequence[str]) -> tuple[str, str]:
    """What a Python command line runs: ("c", code), ("m", module) or ("file", path)."""
    words = iter(command[1:])
    for word in words:
        if word == "--":
            return "file", next(words, "")
        if not word.startswith("-") or word == "-":
            return "file", word
        if found := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)|--check-hash-based-pycs", word, re.S):
            value = found[2] or next(words, "")
            if found[1] in ("c", "m"):
                return found[1], value
    return "file", ""


def _sources(command: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """The program's own files, each with the names that it imports. Libraries are not read."""
    kind, value = entry(command)
    folder = os.path.dirname(os.path.realpath(value)) if kind == "file" else os.getcwd()
    installed: set[str] = set()  # packages in sys.path that are the program itself
    if kind == "m":
        installed = {value.partition(".")[0]}
        waiting = _files(f"{value}.__main__", [folder, *sys.path])
    else:
        waiting = [value if kind == "file" else ""]
    seen = set(waiting)
    while waiting and len(seen) < _FILE_LIMIT:
        path = waiting.pop()
        source = _read(path) if path or kind != "c" else value
        names = list(_imports(source))
        if path == value and os.path.basename(folder) == "bin":  # a console script
            installed = {n.partition(".")[0] for n in names} - set(sys.stdlib_module_names)
        if "matex_comm" in installed:
            return  # the `matex` command decides for itself
        yield source, names
        for name in names:
            if dots := len(name) - len(name.lstrip(".")):
                roots = [os.path.join(os.path.dirname(path), *[os.pardir] * (dots - 1))]
            else:
                roots = [folder, *sys.path] if name.partition(".")[0] in installed else [folder]
            found = [file for file in _files(name.lstrip("."), roots) if file not in seen]
            seen.update(found)
            waiting += found


def _imports(source: str) -> Iterator[str]:
    for package, members, modules in _IMPORT.findall(source):
        prefix = package if package.endswith(".") or not package else package + "."
        for item in (members or modules).strip("(").split(","):
            yield from (prefix + word for word in item.split()[:1])


def _files(name: str, roots: list[str]) -> list[str]:
    """The files that importing a dotted name would run, as far as they exist."""
    parts = name.split(".")
    for root in roots:
        stems = [os.path.normpath(os.path.join(root, *parts[: n + 1])) for n in range(len(parts))]
        paths = [stem + end for stem in stems for end in (".py", "/__init__.py")]
        if found := list(filter(os.path.isfile, paths)):
            return found
    return []


def _read(path: str) -> str:
    if not os.path.isfile(path):  # a pipe could be read only once
        return ""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
