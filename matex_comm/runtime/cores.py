"""Gives each rank its own share of the host's cores."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from matex_comm.runtime import launcher, log

_INTRA_OP, _OPEN_MP = "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"
_OPEN_BLAS = "OPENBLAS_NUM_THREADS"
_OWN_POOLS = "TF_OVERRIDE_GLOBAL_THREADPOOL"  # each device gets threads of its own
_OPEN_MPI_COMMANDS = ("mpirun", "mpiexec", "prterun", "orterun")  # as against its daemons
# Open MPI's options and parameters that choose cores, or name a file that may.
_CHOOSES_CORES = re.compile(
    r"bind|\bpe(=|-list)|cpu.(set|list)|cpus.per|slot.list|rank_?file|^--?(rf|app|tune|am)$", re.I
)
_narrow: tuple[set[int], dict[str, str]] = (set(), {})  # the cores and variables of `narrowed`


class Share(NamedTuple):
    cores: int
    used: int  # by TensorFlow: fewer, if the user has asked for fewer threads
    crowded: bool  # the rank has no core to itself
    serial: int  # the cores of this host that the script would have alone


def share_of(masks: list[list[int]], rank: int) -> list[int]:
    """The cores of one rank, given the cores that each rank of the host may use.

    Ranks with the same mask divide it. Empty when there are fewer cores than such ranks.
    """
    peers = [other for other, mask in enumerate(masks) if mask == masks[rank]]
    mask, place = masks[rank], peers.index(rank)
    if len(mask) < len(peers):
        return []
    return mask[len(mask) * place // len(peers) : len(mask) * (place + 1) // len(peers)]


def take_share(everyone: Any, host: Any, launch: launcher.Launch, runs_script: bool) -> Share:
    """Bind this process, and size its thread pools. All ranks call this together.

    A served script may use all of the job's cores on its host, as the workers sleep between steps.
    On its rank, only what starts inside `narrowed` keeps to the share.
    """
    global _narrow
    masks, serial = _masks(everyone, host, launch)
    share = share_of(masks, host.rank)
    count = max(len(share), 1)
    # TensorFlow alone takes no notice of OMP_NUM_THREADS, which schedulers set unasked.
    threads = _asked(_INTRA_OP) or count
    fits = share and max(threads, _asked(_OPEN_MP)) <= count
    cores = set(share if fits else masks[host.rank])
    # A `tf.py_function` keeps one of these, and needs another for a `tf.function` that it calls.
    between_ops = max(count, 2) if runs_script else count
    variables = {_INTRA_OP: str(threads), "TF_NUM_INTEROP_THREADS": str(between_ops)}
    # NumPy's BLAS may have sized its pool already, for the cores that the launcher gave.
    pools = ThreadpoolController().lib_controllers
    if runs_script:
        if fits and cores < set().union(*masks) and not _asked(_INTRA_OP):
            del variables[_INTRA_OP]  # it would hold for every device
            variables[_OWN_POOLS] = "1"
        _narrow, launched = (cores, variables), len(os.sched_getaffinity(0))
        _bind(set().union(*masks))
        is_asked = any(map(_asked, (_OPEN_MP, _OPEN_BLAS, "MKL_NUM_THREADS")))
        for pool in pools:
            if pool.num_threads == launched and not is_asked:
                pool.set_num_threads(len(os.sched_getaffinity(0)))
    else:
        _bind(cores)
        for name, value in {**variables, _OPEN_MP: str(threads)}.items():
            os.environ.setdefault(name, value)
        for pool in pools:
            pool.set_num_threads(min(pool.num_threads or 1, _asked(_OPEN_MP) or threads))
    return Share(count, min(count, threads), not share, serial)


@contextlib.contextmanager
def narrowed() -> Iterator[None]:
    """The thread pools that TensorFlow starts in here are sized and bound to this rank's share.

    It does something only for a served script, since any other rank is bound as a whole.
    """
    cores, variables = _narrow
    before, unset = os.sched_getaffinity(0), variables.keys() - os.environ.keys()
    try:
        os.environ.update({name: variables[name] for name in unset})
        if cores & before:  # the script may have chosen other cores for itself
            os.sched_setaffinity(0, cores & before)
        yield
    finally:
        if cores & before:
            os.sched_setaffinity(0, before)
        for name in unset:
            os.environ.pop(name, None)


def wider() -> int:
    """The threads of a device that is made outside `narrowed`; 0 unless those are more."""
    cores, variables = _narrow
    mine = os.sched_getaffinity(0)
    is_ours = _OWN_POOLS in variables and os.environ.keys().isdisjoint({_OWN_POOLS, _INTRA_OP})
    return len(mine) if is_ours and cores < mine else 0


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For an OpenBLAS that is loaded in here."""
    before, os.environ[_OPEN_BLAS] = os.environ.get(_OPEN_BLAS), "1"
    try:
        yield
    finally:
        del os.environ[_OPEN_BLAS]
        os.environ.update({} if before is None else {_OPEN_BLAS: before})


def _bind(cores: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # a thread may have ended since the listing
            os.sched_setaffinity(int(thread), cores)


def wake_without_preempting() -> None:
    """For this thread and those that it starts from now on.

    An iterator of tf.data that ends wakes its tuning thread before it marks itself as ended. If
    that thread takes the core at once, it goes back to sleep for up to as long as the epoch took,
    and the script waits for it.
    """
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_default_binding(command: list[str], environment: dict[str, str]) -> bool:
    """Whether a process is Open MPI's mpirun, started with no word on which cores to bind to."""
    parameters = [f"{n}={v}" for n, v in environment.items() if re.match(r"(OMPI|PRTE)_MCA_", n)]
    ours = bool(command) and os.path.basename(command[0]).startswith(_OPEN_MPI_COMMANDS)
    return ours and not any(map(_CHOOSES_CORES.search, command[1:] + parameters))


def _masks(everyone: Any, host: Any, launch: launcher.Launch) -> tuple[list[list[int]], int]:
    """The cores that each rank of the host may use, and how many the job has there.

    Open MPI's default of one core for each rank does not stand.
    """
    mine, offered, default = os.sched_getaffinity(0), set(), False
    if pid := launcher.starter():
        with contextlib.suppress(OSError):
            offered = os.sched_getaffinity(pid)
        if launch.launcher == launcher.OPEN_MPI:
            default = is_default_binding(launcher.command_of(pid), launcher.environment_of(pid))
    default = any(everyone.allgather(default))  # only one host can see mpirun
    masks, offers = zip(*host.allgather((mine, offered)))
    bound, job = set().union(*masks), set.intersection(*offers)
    if default and len(job) > len(bound):
        masks = (job,) * host.size
    elif job > bound:
        log.notice(
            f"The ranks of this host are bound to {len(bound)} of the job's {len(job)} cores, and "
            "the rest are idle. To use them all, launch with --bind-to none."
        )
    order = sorted(bound | job, key=_place)
    return [[cpu for cpu in order if cpu in mask] for mask in masks], len(order)


def _asked(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _place(cpu: int) -> tuple[int, ...]:
    """Sorts the hardware threads of a core, and the cores of a socket, together."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return (*(int((topology / n).read_text()) for n in ("physical_package_id", "core_id")), cpu)
    except (OSError, ValueError):
        return (0, 0, cpu)
