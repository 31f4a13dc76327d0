"""Which launcher started this process, and as which rank, found without starting MPI.

A launcher's variables reach all its descendants, so those of several launchers may be present. A
launch is known by its marks: the values of its variables. It is ours if no earlier process has
taken its marks, and if no other launcher set its own nearer to us in the line of ancestors.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

OWNER = "_MATEX_OWNER"  # the first Python process of a launch, which holds the rank
_TAKEN = "_MATEX_TAKEN"  # the marks of earlier owners, a line break, and those of this owner
_STARTED = "_MATEX_STARTED"  # the owner, once it has started MPI
OPEN_MPI = "Open MPI's mpirun"
PMI = "a PMI launcher (MPICH's mpirun, or srun --mpi=pmi2)"
PMI_PORT = "a PMI launcher (MPICH's mpirun -pmi-port)"
PMIX = "a PMIx launcher"
PALS = "Cray's PALS"
SRUN = "srun"
TORCHRUN = "torchrun"
_TASKS = "SLURM_STEP_NUM_TASKS"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here


class _Kind(NamedTuple):
    name: str
    rank: str
    size: str
    proof: str  # only the launcher sets this, while a wrapper may well copy a rank and a size
    others: tuple[str, ...] = ()

    @property
    def variables(self) -> set[str]:
        """Those that are its own. Slurm's count of tasks is only lent to PMIx and PALS."""
        lent = {_TASKS} if self.name != SRUN else set()
        return {self.rank, self.size, self.proof, *self.others} - lent - {""}


# One launcher may show as several of these, and the earlier says more about the protocol.
# matex_comm.pth names a variable of each.
_KINDS = (
    _Kind(OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_FILE_LOCATION"),
    _Kind(PMI, "PMI_RANK", "PMI_SIZE", "PMI_FD"),
    _Kind(PMI_PORT, "PMI_ID", "", "PMI_PORT"),
    _Kind(PMIX, "PMIX_RANK", _TASKS, "PMIX_NAMESPACE"),
    _Kind(PALS, "PALS_RANKID", _TASKS, "PALS_APID"),
    _Kind(SRUN, "SLURM_PROCID", _TASKS, "SLURM_STEP_ID", ("SLURM_JOB_ID", "SLURM_TASK_PID")),
    _Kind(TORCHRUN, "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
)
_PLAIN_NAMES = (PMI_PORT, SRUN, TORCHRUN)  # their rank's variable alone shows no launch
# All that tell a process which of the launch it is, in the job or on its host.
RANK_VARIABLES = frozenset(kind.rank for kind in _KINDS if kind.name != TORCHRUN) | {
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_NODE_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
    "SLURM_NODEID",
}


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int | None  # some launchers tell only MPI


class _Survey(NamedTuple):
    launch: Launch | None = None
    held: Launch | None = None  # a launch that belongs to an earlier Python process
    starter: int | None = None  # the launcher's process on this host
    outer: tuple[_Kind, ...] = ()  # present, but left over from another launch


def detect(environment: Mapping[str, str] | None = None) -> Launch | None:
    """The innermost launch. The shell of a batch script, of salloc or of srun --pty has none."""
    return (_ours() if environment is None else _survey(environment)).launch


def claim() -> Launch | None:
    """The launch, if this process is one of several ranks and not the child of one."""
    launch = detect()
    return launch if launch and launch.size != 1 and _owner() == os.getpid() else None


def wasted() -> Launch | None:
    """The launch of several ranks, if an ancestor holds it without being a rank."""
    launch = _ours().launch or _ours().held
    idle = os.environ.get(_STARTED) != os.environ.get(OWNER)
    return launch if launch and launch.size != 1 and idle and not claim() else None


def hand_over(environment: Mapping[str, str]) -> tuple[dict[str, str], list[int]]:
    """The variables and the descriptors with which a child takes this process's rank."""
    theirs = {**environment, _TAKEN: os.environ[_TAKEN].partition("\n")[0]}
    theirs.pop(OWNER, None)
    return theirs, [int(os.environ["PMI_FD"])] if _socket(os.environ) else []


def starter() -> int | None:
    """The process of the launcher, or of its daemon, that started this rank."""
    return _ours().starter


@contextlib.contextmanager
def starting_mpi() -> Iterator[None]:
    """Keeps MPI from calling an outer launcher, and children from taking its doings for a new one.

    `os.environ` is a copy of what C sees, so the script can still read the outer variables.
    """
    import ctypes

    for kind in _ours().outer:
        for name in kind.variables if kind.name not in (SRUN, TORCHRUN) else ():
            os.unsetenv(name)
    yield
    if claim():
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        now = {n: os.fsdecode(v) for k in _KINDS for n in k.variables if (v := getenv(n.encode()))}
        os.environ[_TAKEN] += " " + " ".join(_all_marks(now, os.getpid()))
        os.environ[_STARTED] = os.environ[OWNER]


def command_of(pid: int) -> list[str]:
    """A process's command line; empty if it cannot be seen."""
    return _read(pid, "cmdline").split("\0")[:-1]


def environment_of(pid: int) -> dict[str, str]:
    """The variables that a process started with; none if it cannot be seen."""
    return dict(pair.partition("=")[::2] for pair in _read(pid, "environ").split("\0") if pair)


@functools.cache
def _ours() -> _Survey:
    return _survey(os.environ)


@functools.cache
def _owner() -> int:
    """Take the launch. A forked child inherits the answer, and so is not the owner."""
    marks = " ".join(_all_marks(os.environ, os.getpid()))
    os.environ[_TAKEN] = " ".join(_taken_by_owners(os.environ)) + "\n" + marks
    os.environ[OWNER] = str(os.getpid())
    return os.getpid()


def _survey(environment: Mapping[str, str]) -> _Survey:
    pid = os.getpid()
    present = [kind for kind in _KINDS if _launch(kind, environment)]
    marks = {kind: _marks(kind, environment, pid) for kind in present}
    by_shells = _taken_by_shells(environment) if present else set()
    taken = by_shells | _taken_by_owners(environment)
    kinds = [kind for kind in present if marks[kind] - taken]
    if taken and not _proven(kinds, environment):
        held = [kind for kind in present if marks[kind] - by_shells]
        return _Survey(None, _innermost(held, environment).launch, None, tuple(present))
    return _innermost(kinds, environment)


def _nearest(kinds: list[_Kind], environment: Mapping[str, str]) -> tuple[list[_Kind], int, int]:
    """The kinds that were set last, the process that first had them, and its parent (or 0)."""
    marks = {kind: _marks(kind, environment, os.getpid()) for kind in kinds}
    child = os.getpid()
    for parent in _ancestors():
        theirs = environment_of(parent)
        new = [kind for kind in kinds if marks[kind] - _marks(kind, theirs, parent)]
        if _proven(new, environment):
            # MPICH's daemon may be a Slurm task, and lays its caller's variables over that task's.
            added = [kind for kind in new if not _launch(kind, theirs)]
            by_mpich = _proven([k for k in added if k.name in (PMI, PMI_PORT)], environment)
            return added if by_mpich else new, child, parent
        child = parent
    return kinds, os.getpid(), 0


def _innermost(candidates: list[_Kind], environment: Mapping[str, str]) -> _Survey:
    if not candidates:
        return _Survey()
    kinds, child, parent = _nearest(candidates, environment)

    def prefer(test: Callable[[_Kind], object]) -> None:
        kinds[:] = list(filter(test, kinds)) or kinds

    # A launcher that sends the caller's variables to a daemon makes old and new appear together.
    prefer(lambda kind: kind.name != PMI or "PMI_FD" not in environment or _socket(environment))
    step = next((_launch(kind, environment) for kind in kinds if kind.name == SRUN), None)
    if step and environment.get("SLURM_TASK_PID") == str(child):
        parent = 0  # slurmstepd, which serves the whole host
        prefer(lambda kind: _agree(_launch(kind, environment), step))
        if _socket(environment):  # a step speaks one protocol
            prefer(lambda kind: kind.name in (PMI, SRUN))

    outer = tuple(kind for kind in _KINDS if kind not in kinds and _launch(kind, environment))
    hidden = {name for kind in outer for name in kind.variables}
    inner = {name: value for name, value in environment.items() if name not in hidden}
    launches = [launch for kind in kinds if (launch := _launch(kind, inner))]
    # In doubt take the launch of several, which MPI then confirms or refuses.
    chosen = min(launches, key=lambda launch: launch.rank == 0 and (launch.size or 1) == 1)
    return _Survey(chosen, None, parent or None, outer)


def _launch(kind: _Kind, environment: Mapping[str, str]) -> Launch | None:
    rank, size = environment.get(kind.rank, ""), environment.get(kind.size, "")
    if not rank.isdecimal() or (kind.name in _PLAIN_NAMES and kind.proof not in environment):
        return None
    step = environment.get("SLURM_STEP_ID", "")
    if kind.name == SRUN and not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
        return None
    return Launch(kind.name, int(rank), int(size) if size.isdecimal() else None)


def _proven(kinds: list[_Kind], environment: Mapping[str, str]) -> bool:
    return any(kind.proof in environment for kind in kinds)


def _agree(launch: Launch | None, step: Launch) -> bool:
    return launch is not None and launch.rank == step.rank and launch.size in (None, step.size)


def _marks(kind: _Kind, environment: Mapping[str, str], pid: int) -> set[str]:
    marks = {f"{n}={environment[n]}" for n in kind.variables if n in environment}
    if kind.name == PMI:  # two such launches may differ in nothing but the socket
        marks.add(_socket(environment, pid))
    return {"_".join(mark.split()) for mark in marks if mark}


def _all_marks(environment: Mapping[str, str], pid: int) -> set[str]:
    return {mark for kind in _KINDS for mark in _marks(kind, environment, pid)}


def _socket(environment: Mapping[str, str], pid: int | str = "self") -> str:
    """The name of the socket to a PMI launcher; empty if the process does not have it."""
    name = _descriptor(pid, environment.get("PMI_FD", ""))
    return name if name.startswith("socket:") else ""


def _taken_by_owners(environment: Mapping[str, str]) -> set[str]:
    earlier, _, latest = environment.get(_TAKEN, "").partition("\n")
    again = environment.get(OWNER) == str(os.getpid())  # the owner itself, after an exec
    return {*earlier.split(), *([] if again else latest.split())}


def _taken_by_shells(environment: Mapping[str, str]) -> set[str]:
    """The marks of a Slurm task that runs its commands once, whatever its variables say.

    That is a batch script, and the shell of srun --pty: the other tasks have no input, and end.
    """
    if not (number := environment.get("SLURM_TASK_PID", "")).isdecimal():
        return set()
    task, line = int(number), []
    for pid in () if task == os.getpid() else _ancestors():
        if pid == task:
            break
        line.append(pid)
    for pid in [task, *line]:
        command = command_of(pid)
        batch = pid == task and any(word.endswith("/slurm_script") for word in command)
        if batch or ("SLURM_PTY_PORT" in environment and _is_prompt(pid, command)):
            return _all_marks(environment_of(pid), pid)
    # A PID namespace hides the shell. Only a command typed at it has the terminal for its input.
    visible = [os.getpid(), *_ancestors()]
    is_hidden = "SLURM_PTY_PORT" in environment and task not in visible
    if is_hidden and _descriptor(visible[-1], "0").startswith("/dev/pts"):
        return _all_marks(environment_of(visible[-1]), visible[-1])
    return set()


def _is_prompt(pid: int, command: list[str]) -> bool:
    """Whether this is a shell that takes its commands from a terminal."""
    if not (command and command[0].endswith("sh") and _descriptor(pid, "0").startswith("/dev/pts")):
        return False
    pairs = itertools.pairwise(command)
    return all(word.startswith("-") or before.endswith("file") for before, word in pairs)


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid:
        yield pid
        fields = _read(pid, "stat").rpartition(")")[2].split()
        pid = int(fields[1]) if fields else 0


def _descriptor(pid: int | str, number: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{number}")
    except OSError:
        return ""


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
