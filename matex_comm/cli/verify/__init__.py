"""Run a script's first steps alone and in parallel, and compare all that they compute.

    matex verify -n 4 --steps 20 --plot losses.png train.py --its-own-option

It covers fit, evaluate, predict, your own loops and TF 1 sessions. Each step starts from the serial
run's weights. Where the runs differ, further serial runs show whether rounding explains it.

All runs are seeded alike. They can read your files, and write only to scratch directories.
The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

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
    add("--timeout", type=float, default=3600, help="seconds for each run (default: 3600)")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


def main(args: argparse.Namespace) -> int:
    launcher = [*_check(args), "-n", str(args.ranks)]
    with tempfile.TemporaryDirectory(prefix="matex-verify-") as path:
        folder = Folder(path)
        [alone] = _run(args, folder, SERIAL)
        if not alone.steps:
            raise MatexError(
                f"{args.script} took no step that ranks could divide: it must use Keras, a "
                "tf.GradientTape, a tf.function or a session, from its main thread."
            )
        ranks, controls = _run(args, folder, PARALLEL, launcher), list[Record]()
        verdict = judge(alone, ranks, controls, args.tolerance)
        for control in CONTROLS:
            if verdict.faults and not ranks[0].local_batches:
                controls += _run(args, folder, control)
                verdict = judge(alone, ranks, controls, args.tolerance)
    print(*report.lines(alone, ranks[0], verdict, args.ranks), sep="\n")
    if args.plot:
        report.plot(alone, ranks[0], args.ranks, args.plot)
    if verdict.faults and ranks[0].local_batches:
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
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if not (found := shutil.which(name, path=search)):
        raise MatexError(f"There is no {name!r} on PATH. Load your MPI module, or use --launcher.")
    return [found, *options]


def _run(
    args: argparse.Namespace, folder: Folder, name: str, launcher: list[str] | None = None
) -> list[Record]:
    """Each rank's record."""
    # All runs have one working directory by name, as a script may compute with its paths.
    work = folder.path / "work"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    for entry in Path.cwd().iterdir():
        (work / entry.name).symlink_to(entry)
    command = [*(launcher or ()), sys.executable, "-m", __name__, str(folder.path), name]
    command += [str(args.steps), os.path.abspath(args.script), *args.arguments]
    ours = {
        "PYTHONHASHSEED": "1",
        "MPLBACKEND": "Agg",  # a window would wait to be closed
        "MATEX_FILES": "all",
        "MATEX_ENABLE": str(int(bool(launcher))),
    }
    # Not a pipe, which a worker that outlives the script would hold open.
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        with subprocess.Popen(
            command, cwd=work, env={**os.environ, **ours}, stdout=subprocess.DEVNULL, stderr=said
        ) as process:
            try:
                process.wait(args.timeout)
            except subprocess.TimeoutExpired:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
                raise MatexError(
                    f"No end to the {name} run after {args.timeout:g} s. Raise --timeout."
                ) from None
        said.seek(0)
        errors = said.read()
    if process.returncode:
        raise MatexError(f"Status {process.returncode} from the {name} run:\n{errors[-4000:]}")
    try:
        records = [folder.load(name, rank) for rank in range(args.ranks if launcher else 1)]
    except FileNotFoundError:
        raise MatexError(
            f"The {name} run left no record. The script must not end by os._exit, the launcher "
            f"must start one job, and all its hosts must share TMPDIR.\n{errors[-4000:]}"
        ) from None
    for line in errors.splitlines() if name not in CONTROLS else ():
        if line.startswith("matex: "):
            print(line)
    return records
