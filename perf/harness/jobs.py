"""Start a contender's ranks, each on its own core, and command them through `channel.py`."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from harness.channel import Message
from harness.contenders import Contender
from harness.usage import Usage, find_ranks, of_family

_PERF = Path(__file__).parent.parent
_LIFETIME_SECONDS = 7200
_REPLY_SECONDS = 600
_WAKE_SECONDS = 0.02
_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")  # We size ours.


class JobError(RuntimeError):
    """A contender crashed, hung, or did not do the work that its name claims."""


class Job:
    """The processes of one contender. They are stopped between commands, as MPI spins when idle."""

    def __init__(
        self,
        contender: Contender,
        python: str,
        prefix: Sequence[str] = (),
        environment: dict[str, str] | None = None,
    ) -> None:
        self.contender = contender
        commands = _commands(contender, python)
        self._directory = Path(tempfile.mkdtemp(prefix="matex-perf-"))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._directory / "socket"))
        self._listener.listen()
        self._connections: list[socket.socket] = []
        self.ranks: list[psutil.Process] = []  # in order, once connected
        variables = {
            **os.environ,
            "PYTHONPATH": str(_PERF),
            "PERF_SOCKET": str(self._directory / "socket"),
            "MATEX_ENABLE": str(int(contender.matex)),
            **dict.fromkeys(() if contender.matex else _THREADS, str(contender.cores_per_rank)),
            "TF_CPP_MIN_LOG_LEVEL": "2",
            **({} if "PERF_GPU" in (environment or {}) else {"CUDA_VISIBLE_DEVICES": ""}),
            "HYDRA_IFACE": "lo",
            "no_proxy": "127.0.0.1",
            **(environment or {}),
            **contender.environment,
        }
        with open(self._directory / "log", "ab") as log:
            self._processes = [
                subprocess.Popen(
                    [*prefix, "timeout", "--kill-after=10", str(_LIFETIME_SECONDS), *command],
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                for command in commands
            ]

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def connect(self) -> None:
        """Wait until every rank that runs the script has imported what it needs."""
        scripts = self.contender.ranks
        while len(self._connections) < scripts:
            self._wait_for(self._listener)
            connection, _ = self._listener.accept()
            self._connections.append(connection)
            if self._receive(connection)["served"]:
                scripts = 1
        self.ranks = find_ranks(process.pid for process in self._processes)
        if len(self.ranks) != self.contender.ranks:
            raise self._failure(f"has {len(self.ranks)} ranks, not {self.contender.ranks}")
        self._rest()

    def ask(self, command: str, timed: bool = False, **arguments: Any) -> list[Message]:
        """Each script's reply. A `timed` command is given the moment at which all ranks start."""
        if not self._connections:
            self.connect()
        self._signal(signal.SIGCONT)
        if timed:
            arguments["start"] = time.monotonic() + _WAKE_SECONDS
        try:
            for connection in self._connections:
                connection.sendall(json.dumps({"do": command, **arguments}).encode() + b"\n")
            replies = [self._receive(connection) for connection in self._connections]
        except ConnectionError as error:
            raise self._failure("hung up") from error
        self._rest()
        return replies

    def usage(self) -> list[Usage]:
        """Each rank's, whether it runs the script or not."""
        return [of_family(rank) for rank in self.ranks]

    def check_engaged(self, replies: list[Message]) -> None:
        if self.contender.matex and not all(reply["matex"] for reply in replies):
            raise self._failure("ran without matex-comm: is it installed, with its start-up hook?")

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        for connection in (self._listener, *self._connections):
            connection.close()
        for process in self._processes:
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                self._signal(signal.SIGKILL)
                process.terminate()
                process.wait()
        shutil.rmtree(self._directory)

    def _rest(self) -> None:
        if self.contender.stop_when_idle:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for rank in self.ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    def _receive(self, connection: socket.socket) -> Message:
        line = b""
        while not line.endswith(b"\n"):
            self._wait_for(connection)
            if not (part := connection.recv(1 << 16)):
                raise self._failure("hung up")
            line += part
        return json.loads(line)

    def _wait_for(self, source: socket.socket) -> None:
        deadline = time.monotonic() + _REPLY_SECONDS
        while not select.select([source], [], [], 1)[0]:
            if any(process.poll() is not None for process in self._processes):
                raise self._failure("exited")
            if time.monotonic() > deadline:
                raise self._failure(f"gave no reply in {_REPLY_SECONDS} s")

    def _failure(self, symptom: str) -> JobError:
        time.sleep(1)  # A rank's socket closes before its traceback is written.
        log = (self._directory / "log").read_text(errors="replace")
        return JobError(f"{self.contender.name} {symptom}\n{log[-4000:]}".strip())


def _commands(contender: Contender, python: str) -> list[list[str]]:
    """One command for each process, or one `mpirun` for all. Ranks are pinned from birth."""
    cores, each = sorted(os.sched_getaffinity(0)), contender.cores_per_rank
    if contender.crowded:
        cores *= contender.ranks
    if len(cores) < contender.ranks * each:
        raise SystemExit(f"{contender.name} needs {contender.ranks * each} cores, not {len(cores)}")
    script = str(_PERF / "workers" / contender.script)
    ranks = []
    for rank in range(contender.ranks):
        mine = ",".join(map(str, cores[rank * each : (rank + 1) * each]))
        ranks.append(["env", f"PERF_RANK={rank}", "taskset", "-c", mine, python, script])
    if not contender.mpi:
        return ranks
    mpirun = shutil.which("mpirun", path=os.path.dirname(python)) or "mpirun"
    return [[mpirun, *[word for rank in ranks for word in (":", "-n", "1", *rank)][1:]]]
