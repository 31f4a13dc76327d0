"""What each rank reads, holds and spends on a netCDF file and a CSV, at two sizes, in both modes.

    python perf/readers.py [--ranks 4] [--scale 1.0] [--folder DIR] [--out FILE]

It needs Linux, and about 2 GB of disk and of memory. The figures are CPU time, bytes and pages,
which other load on the machine hardly moves.
"""

import argparse
import itertools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import netCDF4
import numpy as np

MEGABYTES = {"pnetcdf": (200, 2000), "csv": (40, 400)}
CLASSES = 10


def write_netcdf(path: Path, size: float) -> int:
    block = np.random.default_rng(0).random((100, 32, 32, 3), np.float32)
    blocks = max(1, round(size / block.nbytes))
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_DATA") as file:
        file.set_fill_off()
        for name, length in zip("nhwc", (None, *block.shape[1:])):
            file.createDimension(name, length)
        data = file.createVariable("data", "f4", tuple("nhwc"))
        labels = file.createVariable("labels", "i4", ("n",))
        for start in range(0, 100 * blocks, 100):
            data[start : start + 100] = block
            labels[start : start + 100] = np.arange(100) % CLASSES
    return 100 * blocks


def write_csv(path: Path, size: float) -> int:
    rows = np.random.default_rng(0).normal(size=(1000, 100))
    lines = (f"{i % CLASSES},{','.join(f'{x:.5f}' for x in row)}\n" for i, row in enumerate(rows))
    block = "".join(lines).encode()
    blocks = max(1, round(size / len(block)))
    with open(path, "wb") as file:
        for _ in range(blocks):
            file.write(block)
    return len(rows) * blocks


def counters() -> list[dict[str, float]]:
    """Of every rank in a served job, and else of this one."""
    from matex_comm.runtime import world
    from matex_comm.serving import tasks

    ranks = world.current()
    calls = [
        Path("/proc/self/status").read_text,
        Path("/proc/self/io").read_text,
        time.process_time,
    ]
    answers = [[call() for call in calls]]
    for rank in range(1, ranks.size if ranks.served else 1):
        answers.append([tasks.submit(rank, call).result() for call in calls])
    return [
        {"cpu": cpu} | {k: int(n) for k, n in re.findall(r"(\w+):\s+(\d+)", status + io)}
        for status, io, cpu in answers
    ]


def measure(name: str, path: str, stream: bool) -> None:
    from matex_comm import DataSet
    from matex_comm.runtime import world

    ranks = world.current()
    allgather, waited = type(ranks).allgather, [0.0]

    def timed_allgather(*arguments: object) -> list:
        """A waiting MPI rank spins, and on shared cores that is not work of its own."""
        start = time.process_time()
        gathered = allgather(*arguments)
        waited[0] += time.process_time() - start
        return gathered

    if not ranks.served:
        ranks.allgather(None, "starting")
        type(ranks).allgather = timed_allgather
    before = counters()
    dataset = DataSet(name, 100, train_file=path, stream=stream)
    if stream:
        rows, held = sum(len(dataset.next_train_batch()[0]) for _ in range(dataset.steps())), 0
    else:
        rows = len(dataset.training_data)
        held = dataset.training_data.nbytes + dataset.training_labels.nbytes
    found = [
        {
            "rows": 0,
            "cpu_s": round(late["cpu"] - early["cpu"] - waited[0], 3),
            "read_bytes": late["rchar"] - early["rchar"],
            "held_bytes": 0,
            "peak_growth_bytes": 1024 * (late["VmHWM"] - early["VmRSS"]),
        }
        for early, late in zip(before, counters())
    ]
    found[0] |= {"rows": rows, "held_bytes": held}
    if not ranks.served:
        found = ranks.allgather(found[0], "reporting")
    if ranks.rank == 0:
        print(json.dumps(found))


def run(name: str, path: Path, ranks: int, mode: str, stream: bool) -> list[dict]:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpirun", path=search) or "mpirun", "-n", str(ranks)]
    command = [*launcher, sys.executable, __file__, "--measure", name, str(path)]
    command += ["--stream"] * stream
    env = os.environ | ({"MATEX_BATCH": "local"} if mode == "shards" else {})
    output = subprocess.check_output(command, env=env, text=True, timeout=600)
    return json.loads(output.splitlines()[-1])


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the file sizes")
    parser.add_argument("--repeats", type=int, default=3, help="the median run is reported")
    parser.add_argument("--folder", help="where the files are written, and then removed")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures of every rank")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--stream", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure, options.stream)
        return

    cases = []
    print("The largest figure of any rank:")
    print("format   file MB  ranks    mode  stream  read MB  of file  held MB  peak MB  CPU s")
    for name, write in ("pnetcdf", write_netcdf), ("csv", write_csv):
        for megabytes in MEGABYTES[name]:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                path = Path(folder, "rows")
                rows = write(path, megabytes * 1e6 * options.scale)
                size = path.stat().st_size
                divided = itertools.product([options.ranks], ("served", "shards"), (False, True))
                for ranks, mode, stream in (1, "alone", False), *divided:
                    runs = [run(name, path, ranks, mode, stream) for _ in range(options.repeats)]
                    runs.sort(key=lambda found: max(rank["cpu_s"] for rank in found))
                    found = runs[len(runs) // 2]
                    assert stream or sum(rank["rows"] for rank in found) == rows
                    case = {"format": name, "file_bytes": size, "mode": mode, "stream": stream}
                    cases.append(case | {"ranks": found})
                    most = {key: max(rank[key] for rank in found) for key in found[0]}
                    print(
                        f"{name:8} {size / 1e6:7.0f} {ranks:6} {mode:>7} {stream!s:>7} "
                        f"{most['read_bytes'] / 1e6:8.0f} {most['read_bytes'] / size:8.1%} "
                        f"{most['held_bytes'] / 1e6:8.0f} {most['peak_growth_bytes'] / 1e6:8.0f} "
                        f"{most['cpu_s']:6.2f}",
                        flush=True,
                    )
    if options.out:
        machine = {
            "processor": processor(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "numpy": np.__version__,
            "netCDF4": netCDF4.__version__,
        }
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps({"machine": machine, "cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    main()
