"""A rank's scratch directory, and a shell that outlives the rank to tidy up and report a death."""

import contextlib
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from matex_comm.runtime import log
from matex_comm.runtime.connection import Connection, share_file
from matex_comm.runtime.errors import MatexError

# Its input ends when the rank does. The launcher then kills the other ranks, so only the first
# name in the host's roll of ends, which is its standard output, is news. A number on its input is
# the seconds that the rank has left to exit: only a signal from outside ends a stopped process.
_SCRIPT = """
trap '' HUP INT PIPE TERM
scratch=$1 name=$2 told=
exec 3>&1
is_first() {
    printf '%s\\n' "$name"
    read -r first < /proc/self/fd/3
    [ "$first" = "$name" ]
}
while read -r word; do
    told=1
    case $word in
        reported) is_first ;;
        [0-9]*) {
            sleep "$word" || exit
            is_first && printf 'matex: %s %s\\n' "$name" "$4" >&2
            kill -KILL "$PPID"
        } & ;;
    esac
done
if [ -z "$told" ] && is_first; then
    printf 'matex: %s %s\\n%s\\n' "$name" "$3" "$(tail -n 40 -- "$scratch/stderr" 2> /dev/null)" >&2
fi
chmod -R u+rwx -- "$scratch" 2> /dev/null
rm -rf -- "$scratch"
kill -KILL 0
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


class Sentinel:
    def __init__(self, connection: Connection) -> None:
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="matex-"))
        except OSError as error:
            raise MatexError(
                f"{connection.world.name()} cannot make a scratch directory: {error}. Set TMPDIR "
                "to a folder with room."
            ) from None
        self.stderr = self.scratch / "stderr"  # where a muted rank's standard error goes
        self._captured = os.open(self.stderr, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        roll = share_file(connection.host, 0, os.O_APPEND)
        if roll is None:
            roll = os.open(self.scratch / "deaths", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        listening, self._pipe = os.pipe()
        words = [str(self.scratch), connection.world.name(), _DEATH, _OVERSTAY]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "matex", *words],
            stdin=listening,
            stdout=roll,
            stderr=log.descriptor(),
            cwd="/",
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            start_new_session=True,  # its last line kills its whole process group
        )
        os.close(listening)
        os.close(roll)
        os.register_at_fork(after_in_child=self._let_go)

    def hush(self) -> None:
        """The job's end has been reported, so no death on this host is news."""
        self._say("reported")

    def expect_exit(self, seconds: float) -> None:
        """The rank is about to exit, and is killed if it takes longer than this; 0 is never."""
        self._say(str(math.ceil(seconds)) if seconds else "leaving")

    def dismiss(self) -> None:
        self._say("leaving")
        self._let_go()
        self._shell.wait()

    def remove_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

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
