"""Time the examples, unedited: two ranks against one core, and against two threads.

Each script prints a line for each epoch. The contenders take turns: one runs to its next line while
the others are stopped. Run it with the Python of `tox -e libraries-mpich`.
"""

import argparse
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import report

_EXAMPLES = Path(__file__).parent.parent / "examples"
_LEGACY = {"TF_USE_LEGACY_KERAS": "1"}
_BURGERS = "libraries/burgers.py --epochs"
PROGRAMS: dict[str, tuple[str, dict[str, str]]] = {
    "deepxde_tf2": (_BURGERS, {**_LEGACY, "DDE_BACKEND": "tensorflow"}),
    "deepxde_tf1": (_BURGERS, {**_LEGACY, "DDE_BACKEND": "tensorflow.compat.v1"}),
    "tuner": ("libraries/tuner.py --trials", {}),
    "recommender": ("libraries/recommender.py --epochs", {}),
    "diffusion": ("diffusion.py --epochs", {}),
    "gan": ("gan.py --epochs", {}),
    "graph_network": ("graph_network.py --epochs", {}),
    "feature_space": ("feature_space.py --epochs", {}),
    "volume": ("volume.py --epochs", {}),
    "field": ("field.py --epochs", {}),
    "sequence": ("sequence.py --epochs", {}),
}
_CORES = {"one_core": 1, "two_threads": 2, "two_ranks": 2}
_PATIENCE = 600  # seconds


class Script:
    """One contender's run of one program."""

    def __init__(self, program: str, contender: str, epochs: int, folder: Path) -> None:
        command, environment = PROGRAMS[program]
        script, option = command.split()
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: _CORES[contender]]))
        mpirun = shutil.which("mpirun", path=os.path.dirname(sys.executable)) or "mpirun"
        # The ranks' scheduling policy shortens the end of an epoch, so their rivals get it too.
        launcher = [mpirun, "-n", "2"] if contender == "two_ranks" else ["chrt", "--batch", "0"]
        python = [sys.executable, "-u", str(_EXAMPLES / script), option, str(epochs)]
        folder.mkdir()
        self._log = folder / "log"
        with open(self._log, "w") as log:
            self._process = psutil.Popen(
                ["taskset", "-c", cores, *launcher, *python],
                cwd=folder,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "MATEX_LOG": "info", **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._family = [self._process]

    def warm_up(self) -> None:
        """The first epoch imports and traces."""
        self._await_line()
        self._family += self._process.children(recursive=True)
        self._signal(signal.SIGSTOP)

    def epoch(self) -> float:
        began = time.perf_counter()
        self._signal(signal.SIGCONT)
        self._await_line()
        seconds = time.perf_counter() - began
        self._signal(signal.SIGSTOP)
        return seconds

    def share(self) -> int:
        """Let it end. Returns the percentage of the arithmetic that it has divided."""
        self._signal(signal.SIGCONT)
        self._process.communicate(timeout=_PATIENCE)
        found = re.search(r"(\d+)% of the arithmetic was divided", self._log.read_text())
        if self._process.returncode or not found:
            raise self._failure("did not end as a job of ours")
        return int(found[1])

    def close(self) -> None:
        self._signal(signal.SIGKILL)

    def _await_line(self) -> None:
        while select.select([self._process.stdout], [], [], _PATIENCE)[0]:
            if not (line := self._process.stdout.readline()):
                break
            if line.startswith((b"epoch", b"trial")):
                return
        raise self._failure("printed no further epoch")

    def _signal(self, number: int) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _failure(self, symptom: str) -> SystemExit:
        return SystemExit(f"{self._process.args} {symptom}\n{self._log.read_text()[-4000:]}")


def measure(program: str, rounds: int) -> dict:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="matex-perf-")))
        scripts = {}
        for contender in _CORES:
            scripts[contender] = Script(program, contender, 1 + rounds, folder / contender)
            stack.callback(scripts[contender].close)
            scripts[contender].warm_up()
        seconds: report.Heat = {contender: [] for contender in scripts}
        for _ in range(rounds):
            for contender, script in scripts.items():
                seconds[contender].append(script.epoch())
        return {"seconds": seconds, "divided": scripts["two_ranks"].share()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=report.positive, default=5, help="timed epochs")
    parser.add_argument("--json", type=Path, default=Path("examples.json"))
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores.")
    results = {}
    for program in options.only:
        results[program] = measure(program, options.rounds)
        options.json.write_text(json.dumps({"rounds": options.rounds, "programs": results}))
    rows = (
        [
            program,
            f"{found['divided']}%",
            report.with_spread(found["seconds"]["one_core"]),
            *(
                report.with_spread(report.speedups(found["seconds"], "two_ranks", rival))
                for rival in ("one_core", "two_threads")
            ),
        ]
        for program, found in results.items()
    )
    heads = ["Program", "Divided", "Epoch on one core, s", "Over one core", "Over two threads"]
    print(report.markdown(heads, rows))


if __name__ == "__main__":
    main()
