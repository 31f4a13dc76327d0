"""What a served job costs, read from outside: copies of an array, idle time and rank 0's bytes."""

import argparse
import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import report
from harness.contenders import MATEX
from harness.jobs import Job, JobError
from harness.links import LINKS, Network

_HOLDER = replace(MATEX, script="holder.py", stop_when_idle=False)
_SETTLE_SECONDS = 1
_DEALT_BYTES = 1 << 27


def _epoch(job: Job) -> None:
    if not job.ask("epoch")[0]["divided"]:
        raise JobError("The ranks did not divide the step, so the figures would mean nothing.")


def _warm_up(job: Job) -> None:
    job.check_engaged(job.ask("hold", size=0))
    for _ in range(4):
        _epoch(job)


def copies(job: Job, size: int) -> float:
    """The growth of all processes' memory, in sizes of an array that they have trained on."""
    first = job.ask("hold", size=0)[0]["bytes"]
    before = sum(rank.pss for rank in job.usage())
    held = job.ask("hold", size=first + size)[0]["bytes"] - first
    _epoch(job)
    return (sum(rank.pss for rank in job.usage()) - before) / held


def idle_share(job: Job, seconds: float) -> float:
    """Of a core, for the busiest worker while the script waits."""
    time.sleep(_SETTLE_SECONDS)
    before, began = job.usage(), time.monotonic()
    time.sleep(seconds)
    spent = [now.cpu_seconds - was.cpu_seconds for was, now in zip(before, job.usage())]
    return max(spent[1:]) / (time.monotonic() - began)


def sent_per_byte(ranks: int) -> float:
    """All that rank 0's TCP sockets send in an epoch, over the array's size."""
    hosts = {"_MATEX_HOSTS": ",".join(f"host{rank}" for rank in range(ranks))}
    crowd, over_tcp = replace(_HOLDER, ranks=ranks, crowded=True), LINKS["10gbit"].environment
    with Network() as network, Job(crowd, sys.executable, network.prefix, over_tcp | hosts) as job:
        _warm_up(job)
        held = job.ask("hold", size=_DEALT_BYTES)[0]["bytes"]
        before = _bytes_sent(network, job.ranks[0].pid)
        _epoch(job)
        return (_bytes_sent(network, job.ranks[0].pid) - before) / held


def _bytes_sent(network: Network, pid: int) -> int:
    """Those that were acknowledged, so that what the kernel sends again counts once."""
    command = [*network.prefix, "ss", "--tcp", "--info", "--processes", "--oneline"]
    sockets = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    return sum(map(int, re.findall(rf"pid={pid},.* bytes_acked:(\d+)", sockets)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=report.positive, default=1000, help="of the array")
    parser.add_argument("--idle", type=report.positive, default=10, help="seconds to watch")
    parser.add_argument("--hosts", type=report.positive, default=8, help="of one rank each")
    parser.add_argument("--json", type=Path, default=Path("served.json"))
    options = parser.parse_args()
    if options.hosts < 2 or options.megabytes < 100:
        parser.error("--hosts must be at least 2, and --megabytes at least 100")
    with Job(_HOLDER, sys.executable) as job:
        _warm_up(job)
        held, idle = copies(job, options.megabytes * 10**6), idle_share(job, options.idle)
    sent = sent_per_byte(options.hosts)
    results = {"command": sys.argv, "copies": held, "idle": idle, "sent": sent}
    options.json.write_text(json.dumps(results, indent=1))
    rows = [
        [f"Copies of an array of {options.megabytes:,} MB, at 2 ranks", f"{held:.2f}"],
        ["An idle worker's share of a core", f"{idle:.2%}"],
        [f"Bytes that rank 0 sends for each of a batch, on {options.hosts} hosts", f"{sent:.3f}"],
    ]
    print(report.markdown(["Figure", "Measured"], rows))


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
