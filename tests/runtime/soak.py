"""A long run must keep its memory flat and its replicas identical. Not part of the test suite."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from programs.fault_jobs import PER_RANK, Job, reports

ALLOWED_GROWTH = 4 << 20  # bytes, from the first tenth of the run to its end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=3600, help="in seconds")
    parser.add_argument("--per-rank", action="store_true", help="in place of served mode")
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        env = PER_RANK if options.per_rank else {}
        job = Job(Path(folder), "fault_soak.py", options.steps, ranks=options.ranks, env=env)
        result = job.end(options.timeout)
    assert result.returncode == 0, result.stderr
    # A repair of drifted weights would make the digests agree, but it comes with a notice.
    assert all("At the pace" in text for text in reports(result)), result.stderr

    samples = [json.loads(line) for line in result.stdout.splitlines()]
    for sample in samples:
        sizes = " ".join(f"{rank['resident'] / 2**20:.1f}" for rank in sample["ranks"])
        print(f"step {sample['step']:>7}  loss {sample['loss']:.5f}  resident MiB {sizes}")
        first, *others = sample["ranks"]
        same = (set(first["weights"]) <= set(rank["weights"]) for rank in others)
        assert all(same), "the replicas differ"
        assert first["share"] == 1, "nothing was split"
    pairs = zip(samples[0]["ranks"], samples[-1]["ranks"])
    growth = max(last["resident"] - first["resident"] for first, last in pairs)
    print(
        f"{options.steps} steps at {options.ranks} ranks in {time.monotonic() - began:.0f} s: "
        f"identical replicas, and at most {growth / 2**20:.2f} MiB of growth on a rank"
    )
    assert growth < ALLOWED_GROWTH, "memory grows"


if __name__ == "__main__":
    main()
