"""A rank's scratch directory, and a shell that outlives the rank to tidy up and report a death."""

import contextlib
import fcntl
import math
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

from matex_comm.runtime import log
from matex_comm.runtime.connection import Connection, share_file
from matex_comm.runtime.errors import MatexError

# The shell's input ends when the rank does. It then adds the rank's name to its output, a list
# that the host's ranks share. The launcher kills the other ranks, so only the first line is news.
# A number on its input is the seconds that the rank has left to exit: only a signal from outside
# ends a stopped process. All this runs in the background, so that it is no child of the script's.
_SCRIPT = """
trap '' HUP INT PIPE TERM USR1 USR2
name=$1 death=$2 overstay=$3 scratch=$4 pause=$5 leaving=
exec 3>&1 4<&0
is_first() {
    printf '%s\\n' "$name"
    read -r first < /proc/self/fd/3
    [ "$first" = "$name" ]
}
{
    while read -r word; do
        case $word in
            leaving) leaving=1 ;;
            quit) kill -KILL 0 ;;
            *) {
                sleep "$word" || exit
                is_first && printf 'matex: %s %s\\n' "$name" "$overstay" >&2
                kill -KILL "$PPID"
            } & ;;
        esac
    done <&4
    [ -z "$leaving" ] && is_first || death=
    words=$(tail -n 60 -- "$scratch/stderr" 2> /dev/null)
    rm -rf -- "$scratch"
    [ "$death" ] && sleep "$pause" && printf 'matex: %s %s\\n%s\\n' "$name" "$death" "$words" >&2
    kill -KILL 0
} &
"""
_OVERSTAY = (
    "has not exited long after the end of its script, so the job ends. It, or a rank that it waits "
    "for in MPI_Finalize, is stopped or stuck."
)
_DEATH = (
    "was the first on its host to die without a word: a crash, a signal, or the kernel's "
    "out-of-memory killer. The launcher's report names the signal."
)
_STDERR_BYTES = 1 << 20
_QUIT_MILLISECONDS = 2000
_APPENDING = os.O_RDWR | os.O_CREAT | os.O_APPEND
_LOWEST_DESCRIPTOR = 10  # the shell uses those below


class Sentinel:
    def __init__(self, connection: Connection) -> None:
        name = connection.world.name()
        self.scratch = _make_scratch(name)
        self.stderr = self.scratch / "stderr"  # where a muted rank's standard error goes
        self._captured = os.open(self.stderr, _APPENDING, 0o600)
        shared = share_file(connection.host, 0, os.O_APPEND)
        self._deaths = shared or os.open(self.scratch / "deaths", _APPENDING, 0o600)
        listening, self._pipe = os.pipe()
        held = _links_to_launcher()
        pause = "1" if held else "0"
        subprocess.run(
            ["/bin/sh", "-c", _SCRIPT, "matex", name, _DEATH, _OVERSTAY, self.scratch, pause],
            stdin=listening,
            stdout=self._deaths,
            stderr=log.descriptor(),
            pass_fds=held,
            cwd="/",
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            start_new_session=True,  # its last line kills its whole process group
        )
        for descriptor in (listening, *held):
            os.close(descriptor)
        os.register_at_fork(after_in_child=self._let_go)

    def first_death(self) -> int | None:
        """The rank of this host that died first, if any has."""
        words = os.pread(self._deaths, 4096, 0).split()
        return int(words[1]) if words else None

    def hush(self) -> None:
        """The job's end has been reported, so no death on this host is news."""
        with contextlib.suppress(OSError):
            os.write(self._deaths, b"\n")

    def kill_after(self, seconds: float) -> None:
        self._say(str(math.ceil(seconds)))

    def dismiss(self) -> None:
        """The rank's exit is no death."""
        self._say("leaving")
        shutil.rmtree(self.scratch, ignore_errors=True)

    def quit(self) -> None:
        """Before an abort. MPICH's mpirun may kill no other rank if the shell outlives this one."""
        self.dismiss()
        self._say("quit")
        reader_gone = select.poll()
        reader_gone.register(self._pipe, select.POLLERR)
        reader_gone.poll(_QUIT_MILLISECONDS)

    def trim(self) -> None:
        if os.fstat(self._captured).st_size > _STDERR_BYTES:
            os.ftruncate(self._captured, 0)

    def last_line(self) -> str:
        tail = os.pread(self._captured, 400, max(os.fstat(self._captured).st_size - 400, 0))
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    def _say(self, word: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{word}\n".encode())

    def _let_go(self) -> None:
        if self._pipe >= 0:
            os.close(self._pipe)
            self._pipe = -1


def _links_to_launcher() -> list[int]:
    """Copies of the descriptors whose closing tells MPICH's mpirun that a rank has died.

    The shell keeps them open for a second, in which the other ranks write out their buffers.
    """
    try:
        links = (int(os.environ["PMI_FD"]), 1)
        return [fcntl.fcntl(link, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR) for link in links]
    except (KeyError, ValueError, OSError):
        return []


def _make_scratch(name: str) -> Path:
    chosen = tempfile.tempdir
    try:
        return Path(tempfile.mkdtemp(prefix="matex-"))
    except OSError as error:
        raise MatexError(
            f"{name} cannot make a scratch directory: {error}. Set TMPDIR to a folder with room."
        ) from None
    finally:
        tempfile.tempdir = chosen  # the script may yet set TMPDIR
