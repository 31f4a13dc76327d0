"""Run a script's first steps alone and in parallel, and compare all that they compute.

    matex verify -n 4 --steps 20 --plot losses.png train.py --its-own-option

It covers fit, evaluate, predict, your own loops and TF 1 sessions. Each step starts from the serial
run's weights. Where the runs differ, further serial runs show whether rounding explains it.

All runs are seeded alike. They can read your files, and what they write is thrown away.
The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared.
"""

import argparse
import importlib.util
import math
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from matex_comm.cli import sandbox
from matex_comm.cli.verify import report
from matex_comm.cli.verify.record import CONTROLS, PARALLEL, SERIAL, Folder, Record
from matex_comm.cli.verify.verdict import judge
from matex_comm.runtime.errors import MatexError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=int, default=2, help="ranks of the parallel run (default: 2)")
    add("--steps", type=int, default=10, help="to compare at each line (default: 10)")
    add("--tolerance", type=float, default=1e-3, help="relative difference allowed (default: 1e-3)")
    add("--plot", metavar="FILE", help="draw both loss curves; needs matplotlib")
    add("--launcher", default="mpirun", help="the command that -n N follows (default: mpirun)")
    sandbox.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    launcher = [*_check(args), "-n", str(args.ranks)]
    with sandbox.opened(args.allow_writes) as box:
        alone = _run(args, box, SERIAL)
        if not alone.steps:
            raise MatexError(
                f"{args.script} took no step that ranks could divide: it must use Keras, a "
                "tf.GradientTape, a tf.function or a session, from its main thread."
            )
        parallel, controls = _run(args, box, PARALLEL, launcher), list[Record]()
        verdict = judge(alone, parallel, controls, args.tolerance)
        for control in CONTROLS:
            if verdict.faults and not parallel.local_batches:
                controls.append(_run(args, box, control))
                verdict = judge(alone, parallel, controls, args.tolerance)
    print(*report.lines(alone, parallel, verdict, args.ranks), sep="\n")
    if args.plot:
        report.plot(alone, parallel, args.ranks, args.plot)
    if verdict.faults and parallel.local_batches:
        raise MatexError(
            "Each rank feeds its own batch, so the steps are not the serial run's. To compare "
            "them, set MATEX_BATCH=global."
        )
    if verdict.faults:
        print(*report.partings(verdict), *report.doubts(verdict), sep="\n")
        return 1
    if verdict.unsteady:
        raise MatexError("\n".join(report.doubts(verdict)))
    print(f"The runs agree, to {args.tolerance:g}.")
    return 0


def _check(args: argparse.Namespace) -> list[str]:
    if not os.path.isfile(args.script):
        raise MatexError(f"Cannot open {args.script!r}: there is no such file.")
    if args.ranks < 2 or args.steps < 1:
        raise MatexError(
            f"-n {args.ranks} --steps {args.steps}: at least 2 ranks and 1 step, please."
        )
    if not 0 <= args.tolerance < math.inf:
        raise MatexError(f"--tolerance {args.tolerance}: it takes a fraction, such as 0.001.")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise MatexError("--plot needs matplotlib. Install it, or the extra [plot].")
    if args.plot and not Path(args.plot).parent.is_dir():
        raise MatexError(f"--plot {args.plot}: its folder does not exist. Make it first.")
    name, *options = shlex.split(args.launcher) or [""]
    if not (found := sandbox.find_program(name)):
        raise MatexError(f"There is no {name!r} on PATH. Load your MPI module, or use --launcher.")
    return [found, *options]


def _run(
    args: argparse.Namespace, box: sandbox.Sandbox, name: str, launcher: Sequence[str] = ()
) -> Record:
    command = [sys.executable, "-m", __name__, str(box.scratch), name, str(args.steps)]
    command += [os.path.abspath(args.script), *args.arguments]
    variables = {"MATEX_ENABLE": str(int(bool(launcher)))}
    status, errors = box.run(launcher, command, variables, args.timeout)
    if status:
        raise MatexError(f"Status {status} from the {name} run:\n{errors[-4000:]}")
    try:
        record = Folder(box.scratch).get(name)
    except FileNotFoundError:
        raise MatexError(
            f"The {name} run left no record. The script must not end by os._exit, the launcher "
            f"must start one job, and all its hosts must share TMPDIR.\n{errors[-4000:]}"
        ) from None
    for line in errors.splitlines() if name not in CONTROLS else ():
        if line.startswith("matex: "):
            print(line)
    return record
