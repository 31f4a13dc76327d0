"""Show where a script's step goes, and project its gain on more ranks. It needs no cluster.

    matex plan --link 25 --ranks-per-host 32 --plot plan.png train.py --its-own-option

The script runs a few steps in one process, as one of so many ranks would, and then as two real
ranks. It can read your files, and what it writes is thrown away.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import statistics
from dataclasses import replace
from pathlib import Path

from matex_comm.cli import sandbox
from matex_comm.cli.rehearser import Script
from matex_comm.forecast import plot
from matex_comm.forecast.model import Cluster, Link, Rehearsal
from matex_comm.forecast.report import Report
from matex_comm.runtime import settings
from matex_comm.runtime.errors import MatexError

_RANKS = [2**power for power in range(1, 9)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--link", default="10", help="Gbit/s between hosts, or matex bench's JSON (default: 10)")
    add("--latency", type=float, default=20, help="µs, where --link is a number (default: 20)")
    add("--cores", type=int, default=1, help="of each rank (default: 1)")
    add("--ranks-per-host", type=int, help="(default: as many as fit on this machine)")
    add("--ranks", default=",".join(map(str, _RANKS)), help="to project (default: 2,4,...,256)")
    add("--steps", type=int, default=5, help="to time for each number of ranks (default: 5)")
    add("--plot", metavar="FILE", help="draw both tables; needs matplotlib")
    sandbox.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not os.path.isfile(args.script):
        raise MatexError(f"Cannot open {args.script!r}: there is no such file.")
    cluster, more = _cluster(args), _ranks(args.ranks)
    if args.plot:
        _check_plot(args.plot)
    script = Script([args.script, *args.arguments], args.steps, args.timeout, args.allow_writes)
    # Two come first: the script sets its input up as a rank's, which it would not in a job of one.
    done = script.rehearse([(ranks, cluster) for ranks in (2, 1, *more)])
    cluster = script.calibrate(cluster, done[0])
    report = Report(sorted(map(_with_short_paths, done), key=lambda each: each.ranks), cluster)
    print(report.text())
    if args.plot:
        try:
            plot.draw(report, args.plot)
        except (OSError, ValueError) as error:
            raise MatexError(f"--plot {args.plot} cannot be written: {error}.") from None
    return 0


def _cluster(args: argparse.Namespace) -> Cluster:
    for name in ("cores", "ranks_per_host", "steps", "timeout"):
        if (value := getattr(args, name)) is not None and not value > 0:
            raise MatexError(
                f"--{name.replace('_', '-')} {value:g} is not valid: it must be over 0."
            )
    if args.cores > (here := len(os.sched_getaffinity(0))):
        raise MatexError(
            f"--cores {args.cores} cannot be timed here, where there are {here}. Ask for fewer, or "
            "run this on one of the cluster's nodes."
        )
    compressed = settings.current().compression != "none"
    return Cluster(
        _link(args), args.ranks_per_host or here // args.cores, args.cores, 1, compressed
    )


def _link(args: argparse.Namespace) -> Link:
    try:
        gigabits = float(args.link)
    except ValueError:
        return _measured_link(args.link)
    if not (0 < gigabits < math.inf and 0 <= args.latency < math.inf):
        raise MatexError(
            f"--link {args.link} --latency {args.latency:g} is not valid: give Gbit/s over 0, and "
            "µs from 0."
        )
    return Link(args.latency * 1e-6, gigabits * 1e9 / 8)


def _measured_link(path: str) -> Link:
    """Between two hosts, a sum sends each byte once each way."""
    try:
        times = {
            int(found[1]): contenders
            for name, contenders in json.loads(Path(path).read_bytes()).items()
            if (found := re.fullmatch(r"allreduce of (\d+) B", name))
        }
        latency = statistics.median(times[min(times)]["MPI"])
        return Link(latency, max(times) / statistics.median(times[max(times)]["ours"]))
    except OSError as error:
        cause = f"no number, nor a file that can be read ({error.strerror})"
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError):
        cause = "not a file that matex bench wrote"
    raise MatexError(
        f"--link {path} is {cause}. Give the Gbit/s, or the file from `matex bench --json FILE` "
        "run with one rank on each of two hosts."
    )


def _ranks(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 2 <= int(word) <= 65536 for word in words):
        raise MatexError(
            f"--ranks {text} is not valid: it takes numbers from 2 to 65536, as in 2,8."
        )
    return sorted(set(map(int, words)) - {2})


def _check_plot(path: str) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise MatexError("--plot needs matplotlib. Install it, or the extra [plot].")
    if not Path(path).parent.is_dir():
        raise MatexError(f"--plot {path}: its folder does not exist. Make it first.")


def _with_short_paths(rehearsal: Rehearsal) -> Rehearsal:
    here = os.path.join(os.getcwd(), "")
    costs = [
        cost._replace(place=cost.place._replace(line=cost.place.line.removeprefix(here)))
        for cost in rehearsal.costs
    ]
    return replace(rehearsal, costs=costs)
