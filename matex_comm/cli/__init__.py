"""Train an unedited TensorFlow script across MPI ranks."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from matex_comm import __version__
from matex_comm.runtime.errors import MatexError

# Each is a module here with `add_arguments(parser)` and `main(args)`. Its docstring is its help.
COMMANDS = ("run", "doctor", "verify", "plan", "bench", "kernel")


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    parser = argparse.ArgumentParser(prog="matex", description=__doc__)
    parser.add_argument("--version", action="version", version=f"matex-comm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # `matex run` must not load what the other commands need into the script's process.
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(_main=module.main)
    args = parser.parse_args(words)
    try:
        return args._main(args)
    except MatexError as error:
        print(f"matex: {error}", file=sys.stderr)
        return 2
