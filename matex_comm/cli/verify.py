"""Run a script's first steps alone and in parallel, and compare the losses and weights.

    matex verify -n 4 --steps 20 --plot losses.png train.py --its-own-option

Both runs are seeded alike. They can read your files, and write only to scratch directories.
The exit status is 0 if they agree, 1 if they differ, and 2 if they could not be compared.
"""

import argparse
import importlib.util
import os
import pickle
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from matex_comm.cli.recorder import RECORD, Record
from matex_comm.runtime.errors import MatexError

_SMALLEST_SCALE = 0.1  # values near zero are compared as if they were this large


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=int, default=2, help="ranks of the parallel run (default: 2)")
    add("--steps", type=int, default=10, help="training steps to compare (default: 10)")
    add("--tolerance", type=float, default=1e-3, help="relative difference allowed (default: 1e-3)")
    add("--plot", metavar="FILE", help="draw both loss curves; needs matplotlib")
    add("--launcher", default="mpirun", help="the command that -n N follows (default: mpirun)")
    add("--timeout", type=float, default=3600, help="seconds for each run (default: 3600)")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


def main(args: argparse.Namespace) -> int:
    launcher = _check(args)
    alone = _record(args, [], "the serial run")
    parallel = _record(args, [*launcher, "-n", str(args.ranks)], "the parallel run")
    steps = min(len(alone.losses), len(parallel.losses))
    worst_loss = worst_weight = 0.0
    parting = None
    for step in range(steps):
        loss = _difference(alone.losses[step], parallel.losses[step])
        pairs = zip(alone.weights[step], parallel.weights[step])
        weights = [(_difference(a, b), name) for (name, a), (_, b) in pairs]
        weight, name = max(weights)
        worst_loss, worst_weight = max(worst_loss, loss), max(worst_weight, weight)
        if parting is None and max(loss, weight) > args.tolerance:
            parting = f"at step {step + 1}, in {name if weight > args.tolerance else 'the loss'}"
    if parting is None and len(alone.losses) != len(parallel.losses):
        parting = f"after step {steps}, where one of them ends"

    times = [statistics.median(r.seconds[2:] or r.seconds) for r in (alone, parallel)]
    print(f"Steps compared:               {steps}")
    print(f"Largest difference in loss:   {worst_loss:.1e}")
    print(f"Largest difference in weight: {worst_weight:.1e}")
    print(f"Work divided:                 {parallel.divided:.0%} of the arithmetic")
    print(
        f"Speed-up:                     {times[0] / times[1]:.2f} ({1e3 * times[0]:.1f} ms a step "
        f"alone on all cores, {1e3 * times[1]:.1f} ms at {args.ranks} ranks)"
    )
    print(f"The runs part {parting}." if parting else f"The runs agree, to {args.tolerance:g}.")
    if args.plot:
        _plot(alone, parallel, args.ranks, args.plot)
    return int(parting is not None)


def _check(args: argparse.Namespace) -> list[str]:
    if not os.path.isfile(args.script):
        raise MatexError(f"Cannot open {args.script!r}: there is no such file.")
    if args.ranks < 2 or args.steps < 1:
        raise MatexError(
            f"-n {args.ranks} --steps {args.steps}: at least 2 ranks and 1 step, please."
        )
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise MatexError("--plot needs matplotlib. Install it, or the extra [plot].")
    if args.plot and not Path(args.plot).parent.is_dir():
        raise MatexError(f"--plot {args.plot}: its folder does not exist. Make it first.")
    name, *options = shlex.split(args.launcher) or [""]
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if not (found := shutil.which(name, path=search)):
        raise MatexError(f"There is no {name!r} on PATH. Load your MPI module, or use --launcher.")
    return [found, *options]


def _record(args: argparse.Namespace, launcher: list[str], name: str) -> Record:
    with tempfile.TemporaryDirectory(prefix="matex-verify-") as folder:
        work = Path(folder, "work")
        work.mkdir()
        for entry in Path.cwd().iterdir():
            (work / entry.name).symlink_to(entry)
        command = [*launcher, sys.executable, "-m", "matex_comm.cli.recorder", folder]
        command += [str(args.steps), os.path.abspath(args.script), *args.arguments]
        ours = {
            "PYTHONHASHSEED": "1",
            "MATEX_FILES": "all",
            "MATEX_ENABLE": str(int(bool(launcher))),
        }
        with subprocess.Popen(
            command,
            cwd=work,
            env={**os.environ, **ours},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                errors = process.communicate(timeout=args.timeout)[1]
            except subprocess.TimeoutExpired:
                process.terminate()
                raise MatexError(
                    f"No end to {name} after {args.timeout:g} s. Raise --timeout."
                ) from None
        if process.returncode or not Path(folder, RECORD).exists():
            raise MatexError(f"Status {process.returncode} from {name}:\n{errors[-4000:]}")
        record = Record(**pickle.loads(Path(folder, RECORD).read_bytes()))
    print(
        *(line + "\n" for line in errors.splitlines() if line.startswith("matex: ")), sep="", end=""
    )
    if not record.losses:
        raise MatexError(f"No training step in {name}: the script must use fit or tf.GradientTape.")
    return record


def _difference(a: object, b: object) -> float:
    """The largest difference, relative to the largest value."""
    x, y = np.atleast_1d(np.asarray(a, complex)), np.atleast_1d(np.asarray(b, complex))
    if x.shape != y.shape or not np.array_equal(np.isfinite(x), np.isfinite(y)):
        return np.inf
    x, y = x[np.isfinite(x)], y[np.isfinite(y)]
    return float(np.abs(x - y).max(initial=0) / np.abs(x).max(initial=_SMALLEST_SCALE))


def _plot(alone: Record, parallel: Record, ranks: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for record, style in (
        (alone, {"label": "alone", "linewidth": 4, "color": "silver"}),
        (parallel, {"label": f"{ranks} ranks", "linewidth": 1.2, "color": "tab:blue"}),
    ):
        axes.plot(range(1, len(record.losses) + 1), record.losses, **style)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path)
