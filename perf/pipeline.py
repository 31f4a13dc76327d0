"""Time an unedited `fit` whose JPEG decoding outweighs its model, and cost its input at scale."""

import argparse
import io
import json
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import report
from harness.contenders import CONTENDERS, MATEX, ONE_CORE
from harness.jobs import Job, JobError
from PIL import Image

_DISTINCT = 61  # A prime, so that pictures and labels do not repeat together.
_DECODERS = replace(CONTENDERS["ceiling"], name="decoders")
_RELEASED = CONTENDERS["released"]
_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def write_images(directory: Path, count: int) -> None:
    """1024 by 768, with coarse shapes and fine grain, to compress about as a photograph does."""
    random = np.random.default_rng(0)
    encoded = []
    for _ in range(min(count, _DISTINCT)):
        coarse = Image.fromarray(random.integers(16, 240, (24, 32, 3), dtype=np.uint8))
        grain = random.integers(12, size=(768, 1024, 1), dtype=np.uint8)
        pixels = np.asarray(coarse.resize((1024, 768), Image.Resampling.BILINEAR)) + grain
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
        encoded.append(buffer.getvalue())
    for index in range(count):
        (directory / f"{index:06}.jpg").write_bytes(encoded[index % len(encoded)])


def race(directory: str, rounds: int, against: str | None) -> dict[str, Any]:
    """One core and two ranks train, in turns with two processes that each only decode a half."""
    with ExitStack() as stack:
        jobs = {}
        for contender in (ONE_CORE, MATEX, *[_RELEASED] * bool(against), _DECODERS):
            python = against if against and contender.python else sys.executable
            job = Job(replace(contender, script="pipeline.py"), python)
            jobs[contender.name] = stack.enter_context(job)
            job.check_engaged(job.ask("build", directory=directory))
        decoders = jobs.pop(_DECODERS.name)
        for job in jobs.values():
            job.ask("epoch", timed=True)  # Traces the step, and fills the page cache.
        seconds: report.Heat = {name: [] for name in (*jobs, _DECODERS.name)}
        looks: dict[str, report.Heat] = {w: {n: [] for n in jobs} for w in ("first", "again")}
        losses = {}
        for _ in range(rounds):
            for name, job in jobs.items():
                replies = job.ask("epoch", timed=True)
                seconds[name].append(max(reply["seconds"] for reply in replies))
                losses[name] = replies[0]["loss"]
                replies = job.ask("look", timed=True)
                for which, heat in looks.items():
                    heat[name].append(max(reply[which] for reply in replies))
            replies = decoders.ask("read", timed=True, parts=_DECODERS.ranks)
            seconds[_DECODERS.name].append(max(reply["seconds"] for reply in replies))
            reading = sum(reply["cpu"] for reply in replies)
    return {"seconds": seconds, "losses": losses, "looks": looks, "whole_cpu": reading}


def costs(directory: str, ranks: int) -> dict[str, Any]:
    """Each rank is a host of its own, so that the kernel counts all that rank 0 sends."""
    hosts = {"_MATEX_HOSTS": ",".join(f"host{rank}" for rank in range(ranks))}
    contender = replace(MATEX, script="pipeline.py", ranks=ranks, crowded=True)
    with Job(contender, sys.executable, environment=hosts | _OVER_TCP) as job:
        job.check_engaged(job.ask("build", directory=directory))
        [found] = job.ask("load")
        for source in ("files", "memory"):
            job.ask("traffic", source=source)  # Traces the step, and sends its graph.
            before = job.usage()
            [found[source]] = job.ask("traffic", source=source)
            spent = zip(job.usage(), before)
            found[source]["cpu"] = [now.cpu_seconds - then.cpu_seconds for now, then in spent]
    return found


def show(results: dict[str, Any]) -> None:
    seconds, losses = results["seconds"], results["losses"]
    rows = (
        [
            name,
            report.with_spread(seconds[name]),
            report.with_spread(report.speedups(seconds, name, ONE_CORE.name)),
            report.with_spread(report.speedups(seconds, name, _DECODERS.name)),
            f"{losses[name]:.5f}" if name in losses else "",
        ]
        for name in seconds
    )
    print(report.markdown(["Contender", "Seconds", "Speed-up", "Of the decoders", "Loss"], rows))
    for which, heat in results["looks"].items():
        ours, alone = median(heat[MATEX.name]), median(heat[ONE_CORE.name])
        print(f"\nnext(iter(dataset)), {which}: {ours:.3f} s, and {alone:.3f} s on one core")
    if _RELEASED.name in seconds:
        ratios = report.speedups(seconds, MATEX.name, _RELEASED.name)
        print(f"\nSpeed-up over the other checkout: {report.with_spread(ratios)}")
    if found := results["costs"]:
        files, memory, whole = found["files"], found["memory"], results["whole_cpu"]
        most = max(ours - base for ours, base in zip(files["cpu"], memory["cpu"]))
        share = f"{len(files['cpu']) * most / whole:.2f}/{len(files['cpu'])}"
        print(f"\nThe busiest rank's input: {most:.2f} CPU seconds of {whole:.2f}, or {share}")
        print(
            f"\nRank 0 sends {files['sent']:,} bytes an epoch, and {memory['sent']:,} with the "
            f"batches in memory. They hold {found['whole_bytes']:,}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=report.positive, default=1536)
    parser.add_argument("--rounds", type=report.positive, default=5, help="timed epochs")
    parser.add_argument("--ranks", type=int, default=8, help="for the costs; 0 skips them")
    parser.add_argument("--json", type=Path, default=Path("pipeline.json"))
    parser.add_argument("--against", metavar="PYTHON", help="let its matex-comm take turns too")
    options = parser.parse_args()
    if options.against and not shutil.which(options.against):
        parser.error(f"--against {options.against} is no program: name a checkout's Python")

    with tempfile.TemporaryDirectory(prefix="matex-perf-") as directory:
        write_images(Path(directory), options.images)
        results = {"command": sys.argv, **race(directory, options.rounds, options.against)}
        results["costs"] = costs(directory, options.ranks) if options.ranks else {}
    options.json.write_text(json.dumps(results, indent=1))
    show(results)


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
