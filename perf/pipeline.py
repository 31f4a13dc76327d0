"""Time an unedited `fit` whose JPEG decoding outweighs its model, and cost its input at scale."""

import argparse
import io
import json
import os
import shutil
import subprocess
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
_SCALE_SECONDS = 600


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


def race(directory: str, rounds: int) -> dict[str, Any]:
    """One core and two ranks train, in turns with two processes that each only decode a half."""
    with ExitStack() as stack:
        jobs = {}
        for contender in (ONE_CORE, MATEX, _DECODERS):
            job = Job(replace(contender, script="pipeline.py"), sys.executable)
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


def costs(directory: str, ranks: int) -> list[dict[str, Any]]:
    """Each rank is a host of its own, so that the kernel counts all that it receives."""
    perf = Path(__file__).parent
    environment = {
        **os.environ,
        "PYTHONPATH": str(perf),
        "_MATEX_HOSTS": ",".join(f"host{rank}" for rank in range(ranks)),
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "HYDRA_IFACE": "lo",
    }
    mpirun = shutil.which("mpirun", path=os.path.dirname(sys.executable)) or "mpirun"
    worker = [sys.executable, str(perf / "workers" / "pipeline.py"), directory]
    command = ["timeout", str(_SCALE_SECONDS), mpirun, "-n", str(ranks), *worker]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise JobError(f"{ranks} ranks failed\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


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
    if ranks := results["costs"]:
        wholes = {"cpu": results["whole_cpu"], "bytes": ranks[0]["whole_bytes"]}
        for key, whole in wholes.items():
            most = max(rank["fit"][key] - rank["in_memory"][key] for rank in ranks)
            share = f"{len(ranks) * most / whole:.2f}/{len(ranks)}"
            print(f"\nThe busiest rank's input {key}: {most:,.2f} of {whole:,.2f}, or {share}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=report.positive, default=1536)
    parser.add_argument("--rounds", type=report.positive, default=5, help="timed epochs")
    parser.add_argument("--ranks", type=int, default=8, help="for the costs; 0 skips them")
    parser.add_argument("--json", type=Path, default=Path("pipeline.json"))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="matex-perf-") as directory:
        write_images(Path(directory), options.images)
        results = {"command": sys.argv, **race(directory, options.rounds)}
        results["costs"] = costs(directory, options.ranks) if options.ranks else []
    options.json.write_text(json.dumps(results, indent=1))
    show(results)


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
