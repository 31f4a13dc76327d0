"""Install a Jupyter kernel that is rank 0 of a job, with the other ranks as its workers.

    matex kernel -n 4
    matex kernel -n 16 --launcher 'srun --mpi=pmi2' --name cluster

The launcher has to start rank 0 on the host of the Jupyter server. The kernel keeps the MATEX_*
settings that are in force now. `jupyter kernelspec remove NAME` removes it.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from matex_comm.runtime import settings
from matex_comm.runtime.errors import MatexError
from matex_comm.startup import notebooks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", dest="ranks", type=int, required=True, help="the number of ranks")
    parser.add_argument("--launcher", default="mpirun", help="the command that takes -n")
    parser.add_argument("--name", help="the kernel's name; by default matex-N")
    parser.add_argument("--prefix", help="install into this environment, and not for the user")


def main(args: argparse.Namespace) -> int:
    name = args.name or f"matex-{args.ranks}"
    if args.ranks < 1:
        raise MatexError(f"-n {args.ranks} is no number of ranks. Give 1 or more.")
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise MatexError(f"Jupyter refuses the name {name!r}. Use letters, digits, '.' and '-'.")
    if setting := settings.current().per_rank_by:
        raise MatexError(f"{setting} needs a script on every rank, and a kernel is one. Unset it.")
    if not importlib.util.find_spec("ipykernel"):
        raise MatexError("This Python has no ipykernel. Run `pip install ipykernel`.")
    from jupyter_client.kernelspec import KernelSpecManager

    kernel = [sys.executable, "-m", notebooks.KERNEL, "-f", "{connection_file}"]
    # In the command, since Open MPI passes no variables on to other hosts.
    kept = [f"{key}={value}" for key, value in os.environ.items() if key in settings.definitions()]
    kernel[:0] = ["env", *kept, "MATEX_MODE=served"]
    spec = {
        "argv": [*_launcher(args.launcher), "-n", str(args.ranks), *kernel],
        "display_name": f"Python 3 ({name})",
        "language": "python",
        "interrupt_mode": "message",  # a signal would go to the launcher, and end the job
        "env": {notebooks.OWN_KERNEL: "1"},
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, name)  # unlike its parent, readable by others once it is copied
        folder.mkdir()
        (folder / "kernel.json").write_text(json.dumps(spec, indent=1))
        try:
            place = KernelSpecManager().install_kernel_spec(
                str(folder), name, user=not args.prefix, prefix=args.prefix
            )
        except OSError as error:
            raise MatexError(f"Cannot install the kernel: {error}. Choose a --prefix.") from None
    print(f"Installed the kernel {name} in {place}")
    return 0


def _launcher(text: str) -> list[str]:
    """With its full path, as the Jupyter server may run in another environment."""
    try:
        program, *options = shlex.split(text)
    except ValueError:
        raise MatexError(f"--launcher {text!r} is no command. Give one such as mpirun.") from None
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if not (found := shutil.which(program, path=path)):
        raise MatexError(
            f"There is no {program!r} on PATH. Load your MPI module, or use --launcher."
        )
    return [os.path.abspath(found), *options]
