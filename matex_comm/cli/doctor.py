"""Check this installation, and give the remedy for each problem.

Run it alone, and then under the launcher that you train with:

    mpirun -n 2 matex doctor

The exit status is 1 if there is a problem. A note does not stop a job from working.
"""

import argparse
import ctypes
import json
import os
import platform
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from matex_comm import __version__
from matex_comm.runtime import connection, launcher, log, network, settings, world
from matex_comm.runtime.errors import MatexError

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
_MEBIBYTE = 1 << 20
_ASK_HOOK = """
import importlib.util, sys
is_hooked = "matex_comm.startup" in sys.modules
print("hooked" if is_hooked else bool(importlib.util.find_spec("matex_comm")))
"""
_ASK_TENSORFLOW = """
import json, tensorflow as tf
from matex_comm.tensorflow import private
import keras
private.Keras(keras)
gpus = [gpu.name for gpu in tf.config.list_physical_devices("GPU")]
print(json.dumps([tf.__version__, keras.__version__, keras.backend.backend(), gpus]))
"""


class Finding(NamedTuple):
    level: str
    topic: str
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-tensorflow", action="store_true", help="skip TensorFlow and GPUs, which take longest"
    )
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="the wait for MPI to start"
    )


def main(args: argparse.Namespace) -> int:
    launch = launcher.detect()
    first = not launch or launch.rank == 0
    mine = [*_versions(), _hook(), *_wrapper(), *_settings(), *_limits()]
    if not args.no_tensorflow:
        mine += _tensorflow()
    if first:
        _show(mine)

    # An MPI that does not match its launcher may crash or hang, so a child process starts it.
    started, tell_started = os.pipe()
    if (child := os.fork()) == 0:
        try:  # by the ordinary way out, because MPICH leaves its launcher in a C exit handler
            return _examine_ranks(launch, mine, tell_started)
        except Exception:
            traceback.print_exc()
            os._exit(1)
    os.close(tell_started)
    answered = bool(select.select([started], [], [], args.timeout)[0])
    if answered and os.read(started, 1):
        return int(os.waitpid(child, 0)[1] != 0)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    time.sleep(0 if first else 2)  # the launcher ends all ranks with the first, so let rank 0 speak
    how = "crashed" if answered else f"did not answer in {args.timeout:g} s"
    remedy = connection.MATCH_THE_LAUNCHER if launch else "Try it under its own mpirun."
    _show([Finding(PROBLEM, "launcher", f"MPI {how} as it started. {remedy}")])
    return 1


def _show(findings: Iterable[Finding]) -> None:
    for level, topic, text in findings:
        print(f"{level:8}{topic:12}{text}", flush=True)


def _versions() -> Iterator[Finding]:
    others = ", ".join(f"{name} {metadata.version(name)}" for name in ("mpi4py", "numpy"))
    yield Finding(OK, "versions", f"matex-comm {__version__}, {others}")
    yield Finding(OK, "Python", f"{platform.python_version()} at {sys.executable}")


def _python(
    code: str, python: str = sys.executable, /, **variables: str
) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "MATEX_ENABLE": "0", **variables}
    command = [python, "-c", code]
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def _hook() -> Finding:
    """A module may give PYTHONPATH to a `python` that is not the one behind this command."""
    for python in filter(None, dict.fromkeys([sys.executable, shutil.which("python")])):
        answer = _python(_ASK_HOOK, python, PMI_RANK="0").stdout.splitlines()[-1:]
        if answer != ["hooked"] and (python == sys.executable or answer == ["True"]):
            return Finding(
                PROBLEM,
                "hook",
                f"{python} does not read matex_comm.pth, so each rank of `python train.py` would "
                "train alone. Install into that Python's environment; or, where the package is on "
                f"PYTHONPATH, put {Path(__file__).parents[1] / 'hook'} first there; or launch "
                "`matex run train.py`.",
            )
    return Finding(OK, "hook", "active: `mpirun python train.py` trains one model")


def _wrapper() -> Iterator[Finding]:
    if launch := launcher.wasted():
        yield Finding(
            PROBLEM,
            "wrapper",
            f"{launch.launcher} started another Python program, which holds the rank, so each "
            "process would train alone. Have that program exec its command.",
        )


def _settings() -> Iterator[Finding]:
    try:
        chosen = settings.parse(os.environ)
    except MatexError as error:
        yield Finding(PROBLEM, "settings", str(error))
        return
    if not chosen.enable:
        yield Finding(NOTE, "settings", "MATEX_ENABLE turns everything off. Unset it to train.")
    for name, about in settings.definitions().items():
        value = os.environ.get(name, "").strip() or f"{about['default']} (default)"
        yield Finding(OK, "setting", f"{name}={value}")


def _limits() -> Iterator[Finding]:
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if memlock == resource.RLIM_INFINITY:
        yield Finding(OK, "memlock", "unlimited")
    else:
        yield Finding(
            NOTE,
            "memlock",
            f"{memlock / _MEBIBYTE:g} MiB. Buffers past that are not page-locked, and InfiniBand "
            "needs more: set `ulimit -l unlimited`.",
        )
    size = shutil.disk_usage("/dev/shm").total // _MEBIBYTE if os.path.isdir("/dev/shm") else 0
    if size >= 256:
        yield Finding(OK, "/dev/shm", f"{size} MiB")
    else:
        yield Finding(
            NOTE,
            "/dev/shm",
            f"{size} MiB. Gradients do not use it, but MPI itself does: if MPI dies of a bus "
            "error, enlarge it (docker run --shm-size=1g).",
        )


def _tensorflow() -> Iterator[Finding]:
    answer = _python(_ASK_TENSORFLOW)
    if answer.returncode:
        cause = (answer.stderr.strip() or f"exit status {answer.returncode}").splitlines()[-1]
        if "MatexError" not in cause:
            cause = f"It does not load ({cause}). Install tensorflow or tensorflow-cpu, from 2.15."
        yield Finding(PROBLEM, "TensorFlow", cause.split("MatexError: ")[-1])
        return
    version, keras, backend, gpus = json.loads(answer.stdout.splitlines()[-1])
    yield Finding(OK, "TensorFlow", f"{version}, with Keras {keras}")
    if backend != "tensorflow":
        text = f"It runs on {backend}, so we stand aside. Set KERAS_BACKEND=tensorflow."
        yield Finding(PROBLEM, "Keras", text)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    within = "" if visible is None else f" within CUDA_VISIBLE_DEVICES={visible}"
    yield Finding(OK, "GPUs", f"{len(gpus)}{within}" + "; a rank takes one, in turn" * bool(gpus))


def _examine_ranks(launch: launcher.Launch | None, mine: list[Finding], tell_started: int) -> int:
    """All that needs MPI. Rank 0 shows what it finds, and what the others found besides."""
    launch = launch or launcher.Launch("no launcher", 0, 1)
    log.open_for(launch.rank if _settings_parse(mine) else -1)  # a notice would read the settings
    show = _show if launch.rank == 0 else lambda _: None
    try:
        try:
            mpi = connection.load_mpi()
            show([Finding(OK, "MPI", f"{connection.library_name()} at {_library_path()}")])
            connection.start_mpi(launch)
        finally:
            os.write(tell_started, b"!")
        everyone = mpi.COMM_WORLD
        show([Finding(OK, "launcher", f"{launch.launcher}; MPI counts {everyone.size}")])
        show([Finding(OK, "threads", "MPI_THREAD_MULTIPLE")])
        by_rank = everyone.allgather(mine)
        for rank, findings in enumerate(by_rank):
            show(f._replace(text=f"rank {rank}: {f.text}") for f in findings if f not in mine)
        found = [finding for findings in by_rank for finding in findings]
        if _settings_parse(found):
            link = connection.connect(launch, per_rank=True)
            loads = sum(f.topic == "GPUs" for f in found) == everyone.size
            results = [*_link(link), *(_try_xla(link) if loads and everyone.size > 1 else ())]
            show(results := results + _try_allreduce(link))
            found += results
    except MatexError as error:
        time.sleep(2 if launch.rank else 0)
        _show([Finding(PROBLEM, "MPI", str(error))])
        return 1
    mpi.Finalize()
    return int(any(finding.level == PROBLEM for finding in found))


def _settings_parse(findings: list[Finding]) -> bool:
    return not any(f.level == PROBLEM and f.topic == "settings" for f in findings)


def _library_path() -> str:
    """The library that serves the calls: one in LD_PRELOAD comes before mpi4py's own."""
    scopes = (ctypes.CDLL(None), ctypes.CDLL(connection.load_mpi().__file__))
    function = next((scope.PMPI_Init for scope in scopes if hasattr(scope, "PMPI_Init")), None)
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the file's name
    if function is None or not scopes[0].dladdr(function, found):
        return "no path"
    return os.path.realpath(os.fsdecode(found[0] or b""))


def _link(link: connection.Connection) -> Iterator[Finding]:
    if speed := network.measure(link):
        shortfall = speed.shortfall()
        yield Finding(NOTE if shortfall else OK, "link", shortfall or str(speed))


def _try_xla(link: connection.Connection) -> Iterator[Finding]:
    """Takes this rank's GPU, if there is one, and runs each collective inside a program there."""
    import tensorflow as tf

    from matex_comm.tensorflow import devices, ops, xla

    world.make_current(link.world)
    ops.register()
    devices.place(tf.config.get_visible_devices("GPU"))
    if transport := xla.transport():
        level = NOTE if transport == xla.STAGED else OK
        yield Finding(level, "XLA", f"a compiled step is one program, and sums through {transport}")
    else:
        yield Finding(
            NOTE, "XLA", "a compiled step is many programs. Use TensorFlow 2.19 or later."
        )
    if xla.has_gpu_op():
        yield Finding(OK, "NCCL", "it also serves a step that is not compiled")


def _try_allreduce(link: connection.Connection) -> list[Finding]:
    import numpy as np

    from matex_comm.runtime.arrays import Reduction

    ranks = link.world
    numbers, seconds = np.full(_MEBIBYTE, ranks.rank + 1, np.float32), []
    for _ in range(5):
        begin = time.perf_counter()
        total = Reduction([numbers]).wait()[0]
        seconds.append(time.perf_counter() - begin)
    right = bool((total == ranks.size * (ranks.size + 1) // 2).all())
    link.close()
    places: list[Any] = link.control.allgather((sorted(os.sched_getaffinity(0)), link.crowded))
    findings = []
    for rank, (cores, crowded) in enumerate(places):
        text = f"{ranks.name(rank)} has {','.join(map(str, cores))}"
        text += ", but not to itself. Start fewer ranks, or ask for more cores." * crowded
        findings.append(Finding(NOTE if crowded else OK, "cores", text))
    if all(link.control.allgather(right)):
        text = f"4 MiB in {min(seconds) * 1e3:.1f} ms, through {link.transport or 'one process'}"
        return [*findings, Finding(OK, "allreduce", text)]
    text = "The sum is wrong. Try MATEX_SHARED_MEMORY=0 or another MPI, and report it."
    return [*findings, Finding(PROBLEM, "allreduce", text)]
