"""Starts MPI, finds which ranks share a host, and hands the communicators to the core."""

import dataclasses
import glob
import os
import secrets
import socket
import threading
import time
import warnings
from typing import Any

from matex_comm import __version__, _core
from matex_comm.runtime import cores, launcher, log, settings, world
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.failure import shared_memory
from matex_comm.runtime.launcher import Launch

# For tests and benchmarks: a comma-separated host name for each rank.
PRETEND_HOSTS = "_MATEX_HOSTS"
MATCH_THE_LAUNCHER = (
    "Use the mpirun that came with the MPI library, or srun with the --mpi=pmi2 or --mpi=pmix that "
    "it speaks. For separate runs, set MATEX_ENABLE=0."
)
# What libibverbs and libfabric's EFA and Slingshot providers ask of a program that may fork, as
# data loaders do. UCX takes the same care by default.
_FORK_SAFETY = ("RDMAV_FORK_SAFE", "FI_EFA_FORK_SAFE", "CXI_FORK_SAFE", "CXI_FORK_SAFE_HP")
_FORK_SAFETY_DECLINED = ("FI_FORK_UNSAFE", "FI_EFA_USE_HUGE_PAGE")
_GPU_FILES = "/dev/nvidia[0-9]*"
_SEGMENT_BYTES, _SEGMENTS_IN_FLIGHT = 1 << 20, 4
_FEW_THREADS = 8  # more would wait for each other in one arena of glibc's
_ALLOCATOR_SETTINGS = ("MALLOC_", "GLIBC_TUNABLES")
_COMPRESSION = {"none": 0, "fp16": _core.TYPES["float16"], "bf16": _core.TYPES["bfloat16"]}


@dataclasses.dataclass
class Connection:
    world: world.World
    control: Any  # a communicator for the watchdog's messages
    host: Any  # the ranks of this host
    cores: int  # that TensorFlow uses
    crowded: bool  # this rank has no core to itself
    transport: str
    progress: threading.Thread | None

    def __post_init__(self) -> None:
        is_tuned = any(name.startswith(_ALLOCATOR_SETTINGS) for name in os.environ)
        self._keeps_memory = self.cores <= _FEW_THREADS and not is_tuned
        self.keep_freed_memory()

    def keep_freed_memory(self) -> None:
        """To be called again and again, as TensorFlow undoes it for a generator's dataset."""
        if self._keeps_memory:
            _core.keep_freed_memory()

    def close(self) -> None:
        if self.progress:
            _core.stop_progress()
            self.progress.join()


def load_mpi() -> Any:
    """mpi4py's MPI module. Loading it does not start MPI: `start_mpi` does."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        causes = "; ".join(str(error).splitlines())
        raise MatexError(
            f"No MPI library could be loaded ({causes}). Load your cluster's MPI module, or "
            "install one with the extra [mpich] or [openmpi]."
        ) from None
    return MPI


def library_name() -> str:
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def start_mpi(launch: Launch) -> None:
    """Start MPI unless it runs already, and check that it sees the job that the launcher made."""
    if launch.launcher == launcher.TORCHRUN and launch.size != 1:
        raise MatexError(
            f"torchrun started this process as one of {launch.size or 'several'}, but it does not "
            "connect them by MPI. Each process would train alone. Launch with mpirun or srun. For "
            "separate runs, or a program that joins its processes itself, set MATEX_ENABLE=0."
        )
    _ask_for_fork_safety()
    mpi = load_mpi()
    if not mpi.Is_initialized():
        _check_protocol(mpi, launch)
        shared_memory.check_room(launch)
        with launcher.starting_mpi(), warnings.catch_warnings():
            # mpi4py's own guess at a mismatch, once for each rank
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            mpi.Init_thread(mpi.THREAD_MULTIPLE)
        for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
            communicator.Set_errhandler(mpi.ERRORS_RETURN)
    size = mpi.COMM_WORLD.size
    if size != (launch.size or size) or mpi.COMM_WORLD.rank != launch.rank:
        raise MatexError(
            f"This process is rank {launch.rank} of {launch.size or 'several'} to "
            f"{launch.launcher}, but rank {mpi.COMM_WORLD.rank} of {size} to the MPI library that "
            f"Python loaded, {library_name()}. Each process would train alone. {MATCH_THE_LAUNCHER}"
        )
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise MatexError(
            f"{library_name()} gives thread level {mpi.Query_thread()}, and we need "
            "MPI_THREAD_MULTIPLE. Do not ask mpi4py for less; with Cray MPICH set "
            "MPICH_MAX_THREAD_SAFETY=multiple, and with MVAPICH set MV2_ENABLE_AFFINITY=0."
        )


def _ask_for_fork_safety() -> None:
    """The network's libraries read these as MPI starts. A value that the user has set stands."""
    answers = (os.environ.get(name, "").lower() for name in _FORK_SAFETY_DECLINED)
    if not any(answer in ("1", "on", "true", "yes") for answer in answers):
        for name in _FORK_SAFETY:
            os.environ.setdefault(name, "1")


def _check_protocol(mpi: Any, launch: Launch) -> None:
    """A library that cannot talk to the launcher may abort inside MPI_Init, so speak before it."""
    open_mpi = mpi.get_vendor()[0] == "Open MPI"
    speaks_pmix = open_mpi or "pmix" in mpi.Get_library_version().lower()
    pair = f"{launch.launcher} started this process, but Python loaded {library_name()}"
    if launch.launcher == launcher.OPEN_MPI and not speaks_pmix:
        raise MatexError(f"{pair}, which cannot work with it. {MATCH_THE_LAUNCHER}")
    # Whether these pairs work depends on how the site built its library.
    if (launch.launcher == launcher.PMIX and not speaks_pmix) or (
        open_mpi and launch.launcher in (launcher.PMI, launcher.PMI_PORT, launcher.SRUN)
    ):
        log.notice(f"{pair}. If MPI now fails to start, they do not match. {MATCH_THE_LAUNCHER}")


def connect(launch: Launch, per_rank: bool = True) -> Connection:
    """Rank 0's `per_rank` holds for all."""
    start_mpi(launch)
    mpi, chosen = load_mpi(), settings.current()
    everyone = mpi.COMM_WORLD.Dup()
    host = everyone.Split_type(mpi.COMM_TYPE_SHARED, key=everyone.rank)
    served = not everyone.bcast(per_rank)
    share = cores.take_share(everyone, host, launch, runs_script=served and everyone.rank == 0)
    hosts = everyone.allgather(socket.gethostname())
    if pretend := os.environ.get(PRETEND_HOSTS):
        hosts = pretend.split(",")
    # Containers and namespaces on one kernel can pass for one host with MPI.
    host = host.Split(hosts.index(hosts[everyone.rank]), everyone.rank)

    arena = _open_arena(host) if host.size > 1 else None
    if not everyone.allreduce(chosen.shared_memory, mpi.LAND):
        arena = None
    group = host if arena is not None else mpi.COMM_SELF
    firsts = everyone.allgather(group.bcast(everyone.rank))
    numbers = {first: number for number, first in enumerate(sorted(set(firsts)))}
    places = everyone.allgather({"host": numbers[firsts[everyone.rank]], "local_rank": group.rank})
    groups = len(numbers)
    carriers = everyone.Split(group.rank, places[everyone.rank]["host"])
    layout = {
        "rank": everyone.rank,
        "size": everyone.size,
        "local_rank": group.rank,
        "local_size": group.size,
        "hosts": groups,
        "carriers": everyone.allreduce(group.size, mpi.MIN),
        "arena": -1 if arena is None else arena,
        "crowded": share.crowded,
    }
    _core.connect(mpi, everyone, carriers, layout, places)
    _core.tune(_SEGMENT_BYTES, _SEGMENTS_IN_FLIGHT, _COMPRESSION[chosen.compression])

    ranks = world.World(everyone.rank, everyone.size, host.rank, hosts)
    gpus = tuple(path for path in sorted(glob.glob(_GPU_FILES)) if os.access(path, os.R_OK))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    ranks.views = everyone.allgather(world.View(hosts[everyone.rank], listed, gpus))
    ranks.served, ranks.local_batches = served, chosen.batch == "local" and not served
    facts = {settings.PREFIX + k.upper(): v for k, v in dataclasses.asdict(chosen).items()}
    ranks.require_same(
        {"the version of matex-comm": __version__, **facts},
        "the start",
        "Give all ranks the same environment (with Open MPI: mpirun -x NAME).",
    )
    latency, per_mebibyte = everyone.bcast(_time_link(mpi, everyone)) if groups > 1 else (0, 0)
    ranks.byte_seconds = max(per_mebibyte - latency, 0) / (1 << 20)
    ranks.cores, ranks.crowded = everyone.allgather(share.used), share.crowded
    ranks.threads, ranks.sharers = max(ranks.cores), layout["carriers"]
    ranks.any_crowded = any(everyone.allgather(share.crowded))
    ranks.serial_cores = everyone.bcast(share.serial)
    if chosen.fusion_bytes is not None:
        ranks.fusion_bytes = chosen.fusion_bytes
    elif groups > 1:  # the smallest that spends under 5% of its time on latency
        sizes = (n for n in (1, 2, 4, 8, 16) if n * per_mebibyte >= 20 * latency)
        ranks.fusion_bytes = next(sizes, 32) << 20
    if chosen.compression != "none" and groups == 1:
        log.notice("MATEX_COMPRESSION has no effect here: all ranks share one host's memory.")

    # On one host there is no network to wait for, so a thread helps only if it has a core.
    progress = None
    if chosen.overlap and (groups > 1 or share.cores > 1):
        # Each test takes time from compute, so a slow link or a shared core gets fewer.
        pause_us = 2000 if share.crowded else round(min(max(1e6 * per_mebibyte / 8, 200), 2000))
        progress = threading.Thread(
            target=_core.make_progress, args=[pause_us], name="matex-progress", daemon=True
        )
        progress.start()
    cores.wake_without_preempting()  # only now, as the progress thread must preempt
    ways = ["shared memory"] * (groups < everyone.size) + [library_name()] * (groups > 1)
    transport = " and ".join(ways)
    return Connection(ranks, everyone, host, share.used, share.crowded, transport, progress)


def share_file(host: Any, size: int, flags: int = 0) -> int | None:
    """A nameless file in memory, open on all ranks of the host; None if any cannot reach it.

    It has no path, so it cannot be left behind, and the size of /dev/shm does not limit it.
    """
    name, descriptor, path = f"matex-{secrets.token_hex(8)}", None, None
    if host.rank == 0:
        try:
            descriptor = os.memfd_create(name)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        except (OSError, AttributeError):
            pass
    name, path = host.bcast((name, path))
    try:  # in another process namespace the path means another file, so check its name
        opened = os.open(path, os.O_RDWR | flags) if path and name in os.readlink(path) else None
    except OSError:
        opened = None
    everywhere = all(host.allgather(opened is not None))
    for unused in (descriptor, None if everywhere else opened):
        if unused is not None:
            os.close(unused)
    return opened if everywhere else None


def _open_arena(host: Any) -> int | None:
    arena = share_file(host, _core.ARENA_BYTES)
    if arena is None:
        log.notice(
            "The ranks of this host cannot share memory (separate containers, or ulimit -f), so "
            "they sum through MPI, which is slower."
        )
    return arena


def _time_link(mpi: Any, everyone: Any) -> tuple[float, float]:
    """The seconds of an allreduce of next to nothing, and of 1 MiB."""

    def seconds(size: int) -> float:
        data, times = bytearray(size), []
        for _ in range(3):
            begin = time.perf_counter()
            everyone.Allreduce(mpi.IN_PLACE, [data, mpi.FLOAT])
            times.append(time.perf_counter() - begin)
        return min(times)

    return seconds(4), seconds(1 << 20)
