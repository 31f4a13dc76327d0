"""How a rank ends: together with the others, or by ending the whole job with one message.

A served script's exceptions and status are its own. Whatever they are, the workers leave in order.
"""

import atexit
import ctypes
import dis
import faulthandler
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from matex_comm.runtime import launcher, log, patching, reports, settings, signals
from matex_comm.runtime.connection import Connection, load_mpi
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.failure.sentinel import Sentinel
from matex_comm.runtime.failure.watchdog import Watchdog, grace_seconds

_EXIT_SECONDS, _LEAST_EXIT_SECONDS = 6, 10
_STEP_SECONDS = 3  # for which `os._exit` waits for a step to end
_FINALIZE_OPTION = "MPI4PY_RC_FINALIZE"


def _finalize(pid: int) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if os.getpid() == pid and mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


# mpi4py would finalize MPI in a forked child too, which breaks the rank's link to its launcher.
# It reads this option as it loads MPI, which comes after the import of this module.
if os.environ.get(launcher.OWNER) == str(os.getpid()):
    os.environ[_FINALIZE_OPTION] = "0"
    atexit.register(_finalize, os.getpid())


class Ending:
    def __init__(self, connection: Connection, sentinel: Sentinel, watchdog: Watchdog) -> None:
        self._connection, self._sentinel, self._watchdog = connection, sentinel, watchdog
        self._world, self._pid = connection.world, os.getpid()
        self._is_served_script = self._world.served and self._world.rank == 0
        self._script: FrameType | None = None  # the outermost frame, once `sys.exit` is called
        self._over = False
        self._leaving = threading.RLock()  # never released: a second thread waits for the exit
        # Whether the step that another thread may be in ends within so many seconds.
        self.is_free: Callable[[float], bool] = lambda _: True
        self.first_steps: list[Callable[[], None]] = []  # run before the ranks meet for the end
        self.steps: list[Callable[[], None]] = []  # run by all ranks at a clean end
        os.environ.pop(_FINALIZE_OPTION, None)  # it has been read, and is not for children
        signals.set_up(self._world.is_worker)
        faulthandler.enable(2, all_threads=not self._world.is_worker)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # the launcher may kill us at any time
        atexit.register(self._at_exit)  # registered before the script's own, so run after them
        if not self._is_served_script:
            patching.wrap(sys, "excepthook", self._on_exception)
            patching.wrap(sys, "exit", self._on_exit)
        # To a launcher, a rank that exits without finalizing MPI has failed, even with status 0.
        patching.wrap(os, "_exit", self._on_hard_exit)

    def _is_ours(self) -> bool:
        return os.getpid() == self._pid and not self._over

    def _on_exception(
        self, original: Any, kind: type, error: BaseException, trace: TracebackType | None
    ) -> None:
        if not self._is_ours():
            return original(kind, error, trace)
        self._over = True
        if self._watchdog.yield_to_lower_ranks():
            if self._world.rank:  # its exit would kill the rank that is still at its exit handlers
                time.sleep(grace_seconds() + _EXIT_SECONDS)
        elif isinstance(error, MatexError):
            own = [f for f in traceback.extract_tb(trace) if not reports.is_library(f.filename)]
            where = "".join(traceback.format_list(own[-1:]))
            self._watchdog.take_last_word(f"{self._world.name()}: {error}\n{where}")
        else:
            lines = "".join(traceback.format_exception(kind, error, trace))
            self._watchdog.take_last_word(f"{self._world.name()} failed, so the job ends.\n{lines}")
        # Python now flushes files and runs exit handlers, as it would alone; then MPI aborts.
        atexit.unregister(_finalize)
        load_mpi()._set_abort_status(130 if isinstance(error, KeyboardInterrupt) else 1)
        _exit_within(grace_seconds())

    def _on_exit(self, original: Any, status: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._watchdog.status = _describe(status)
            *_, (self._script, _) = traceback.walk_stack(sys._getframe())
        original(status)

    def _on_hard_exit(self, original: Any, status: int) -> None:
        if self._is_ours() and self._leaving.acquire(timeout=_EXIT_SECONDS):
            if not self.is_free(_STEP_SECONDS):
                self._watchdog.abort(status)
            self._watchdog.status, self._script = _describe(status), None
            self._farewell()
            _finalize(self._pid)
            # MPICH takes its leave of the launcher in an exit handler of C's. Without that, the
            # launcher would kill the other ranks. This call keeps the GIL, so no more Python runs.
            ctypes.PyDLL(None).exit(status)
        original(status)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._leaving.acquire()
        if not self._over:
            if not self.is_free(grace_seconds()):
                self._watchdog.end_job(
                    "The script has ended, but a daemon thread is stuck inside a step, so the "
                    "workers cannot leave in order. End that thread's call before the script ends."
                )
            self._farewell()
        elif self._watchdog.ending.is_set():
            self._watchdog.stop()
            self._sentinel.quit()
            _exit_within(_EXIT_SECONDS)  # TensorFlow may wait for ever for a thread
            sys.stderr.flush()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI would add a line of its own

    def _farewell(self) -> None:
        if self._script and _has_returned(self._script):
            self._watchdog.status = ""  # the script caught its SystemExit
        if self._world.is_worker:  # the script has ended, and no longer watches it
            self._limit_the_exit()
        try:
            for step in self.first_steps:
                step()
            statuses = self._world.allgather(self._watchdog.status, reports.THE_END)
            for step in self.steps:
                step()
            if not self._world.served:
                self._report_statuses([status or "status 0" for status in statuses])
            self._world.numbers(0, reports.THE_END)
        except BaseException:
            self._watchdog.end_job(
                f"{self._world.name()} failed at its end.\n{traceback.format_exc()}"
            )
        if not self._world.served:
            self._limit_the_exit()
        self._over = True
        self._sentinel.dismiss()
        self._watchdog.leave()
        self._connection.close()
        if self._is_served_script:
            _finalize(self._pid)  # the workers need not wait for what the script has left to do

    def _limit_the_exit(self) -> None:
        if limit := settings.current().stall_abort:
            self._sentinel.kill_after(max(limit, _LEAST_EXIT_SECONDS))

    def _report_statuses(self, statuses: list[str]) -> None:
        odd = next((r for r, status in enumerate(statuses) if status != statuses[0]), None)
        if odd is not None and self._world.rank == 0:
            log.error(
                f"{self._world.name(odd)} exited with {statuses[odd]}, "
                f"and rank 0 with {statuses[0]}."
            )


def _exit_within(seconds: float) -> None:
    """This timer needs neither the GIL nor a signal, whose name the launcher would report."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)


def _describe(status: object) -> str:
    if isinstance(status, int | None):
        return f"status {status:d}" if status else ""
    return f"status 1 ({status})"


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
