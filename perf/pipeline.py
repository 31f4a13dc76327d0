"""Time an unedited `fit` whose JPEG decoding outweighs its model: two ranks against one core."""

import argparse
import io
import json
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import report
from harness.contenders import MATEX, ONE_CORE
from harness.jobs import Job, JobError
from PIL import Image

_DISTINCT = 61  # A prime, so that pictures and labels do not repeat together.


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=report.positive, default=1536)
    parser.add_argument("--rounds", type=report.positive, default=5, help="timed epochs")
    parser.add_argument("--json", type=Path, default=Path("pipeline.json"))
    options = parser.parse_args()

    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="matex-perf-"))
        write_images(Path(directory), options.images)
        jobs = {}
        for contender in (ONE_CORE, MATEX):
            job = Job(replace(contender, script="pipeline.py"), sys.executable)
            jobs[contender.name] = stack.enter_context(job)
            job.check_engaged(job.ask("build", directory=directory))
            job.ask("epoch", timed=True)  # Traces the step, and fills the page cache.
        seconds: report.Heat = {name: [] for name in jobs}
        losses, reading = {}, []
        for _ in range(options.rounds):
            for name, job in jobs.items():
                replies = job.ask("epoch", timed=True)
                seconds[name].append(max(reply["seconds"] for reply in replies))
                losses[name] = replies[0]["loss"]
            reading.append(jobs["one_core"].ask("read", timed=True)[0]["seconds"])

    results = {"command": sys.argv, "seconds": seconds, "losses": losses, "reading": reading}
    options.json.write_text(json.dumps(results, indent=1))
    rows = (
        [
            name,
            report.with_spread(seconds[name]),
            report.with_spread(report.speedups(seconds, name, "one_core")),
            f"{losses[name]:.5f}",
        ]
        for name in seconds
    )
    print(report.markdown(["Contender", "Seconds an epoch", "Speed-up", "Last loss"], rows))
    share = median(reading) / median(seconds["one_core"])
    print(f"\nThe input alone takes {share:.0%} of a serial epoch.")


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
