"""Run a script as python does, and as a rank if a launcher started it.

    mpirun -n 4 matex run train.py --epochs 3
    mpirun -n 4 matex run -m package.train

Use it where Python does not read the start-up hook (pip install --target, PYTHONPATH, python -S),
or where the hook stands aside for a script that is serial after all.
"""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from matex_comm import startup
from matex_comm.runtime.errors import MatexError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "matex run [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise MatexError("Nothing to run. Say `matex run train.py` or `matex run -m package`.")
    startup.engage([sys.executable, "-m" if args.module else "--", *words], restart=True)
    if not args.module and not os.path.exists(words[0]):  # a worker needs no script
        raise MatexError(f"Cannot open {os.path.abspath(words[0])!r}: there is no such file.")

    sys.argv = list(words)
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(__builtins__=builtins)
    try:
        if args.module:
            _run_module(words[0], os.getcwd())
        elif pkgutil.get_importer(words[0]):  # a folder or a zip file
            _run_module("__main__", os.path.abspath(words[0]))
        else:
            _run_file(os.path.abspath(words[0]), script)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _run_module(name: str, folder: str) -> None:
    _search_first(folder)
    # What `python -m` itself calls. The public `run_module` takes __main__ away again afterwards,
    # from under the script's threads and exit handlers.
    runpy._run_module_as_main(name, name != "__main__")  # type: ignore[attr-defined]


def _run_file(path: str, script: types.ModuleType) -> None:
    _search_first(os.path.dirname(os.path.realpath(path)))
    vars(script).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(script))


def _search_first(folder: str) -> None:
    """Put the script's folder where Python has put that of the `matex` command, if it has."""
    replaced = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    sys.path[: int(replaced)] = [folder]
