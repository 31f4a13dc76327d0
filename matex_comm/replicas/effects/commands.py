"""Rank 0 runs the script's commands.

On another rank a `Popen` is a real one too, of a shell that stands in for the command: its pipes
carry the command's output, and it exits when and as the command does.
"""

import contextlib
import inspect
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

from matex_comm.replicas.files.mirror import Mirror
from matex_comm.replicas.files.patches.binding import Function, Patched, rebind
from matex_comm.runtime import patching, reports
from matex_comm.runtime.streams import Streams

from .once import Once

_WHAT, _DEED = "a command", "runs a command"
_STAND_IN = 'read s || exit 1; ulimit -c 0; [ "$s" -lt 0 ] && kill "$s" $$; exit "$s"'
_STREAMS = ("stdin", "stdout", "stderr")
_PIPE_OPTIONS = ("bufsize", "text", "universal_newlines", "encoding", "errors")
_GROUP_OPTIONS = ("start_new_session", "process_group")
_GO_BETWEENS = re.compile(r"(subprocess|os|matex_comm|contextlib|tensorflow\.python\.autograph)\b")
# These ask about their own host, or draw into temporary files.
_PRIVATE = re.compile(
    r"(platform|ctypes|uuid|numpy\.testing|psutil|cpuinfo|(joblib\.externals\.)?loky\.backend"
    r"|pydot\w*|PIL|matplotlib(?!\.animation))\b"
)
_WORDS = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'";|&<>()=`]+)""")
_RUN = "_matex_run"


@dataclass
class _Run:
    mirror: Mirror
    files: list[Any]  # the script's own, which the command reads or writes through a descriptor
    over: bool = False


def install(once: Once, streams: Streams) -> None:
    signature = inspect.signature(subprocess.Popen.__init__)
    patching.wrap(subprocess.Popen, "__init__", partial(_start, once, streams, signature))
    for name in ("poll", "wait", "communicate"):
        patching.wrap(subprocess.Popen, name, partial(_await, once))
    wrappers = {"system": _system, "popen": _popen}
    wrappers |= dict.fromkeys(["spawnv", "spawnve", "spawnvp", "spawnvpe"], _spawn)
    wrappers |= dict.fromkeys(["posix_spawn", "posix_spawnp"], _unshared)
    rebind(Patched(os, name, partial(wrapper, once)) for name, wrapper in wrappers.items())


def _meet(once: Once, blocks: bool) -> bool:
    """Whether rank 0 runs the caller's command for all."""
    if not once.applies:
        return False
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    for depth, frame in enumerate(frames):
        module = str(frame.f_globals.get("__name__"))
        if _GO_BETWEENS.match(module):
            blocks |= module == "subprocess" and frame.f_code.co_name in ("run", "call")
        elif not reports.is_library(frame.f_code.co_filename) or module == "__main__":
            break
        elif _PRIVATE.match(module) or _is_importing(frames[depth:]):
            return False
        elif not blocks:  # a helper, which its library may reach by a port or a process id
            once.warn(f"{module} starts a program")
            return False
        else:
            break
    return once.meet(_DEED)


def _is_importing(frames: list[Any]) -> bool:
    """Whether the innermost module that is being run is a library."""
    top = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    imported = top is not None and top.f_globals.get("__name__") != "__main__"
    return bool(top and imported and reports.is_library(top.f_code.co_filename))


def _names(command: Any, cwd: Any = None, env: Any = None) -> list[str]:
    """Every word that may be a path, in the same order on all ranks."""
    single = isinstance(command, str | bytes | os.PathLike)
    parts = [os.fsdecode(part) for part in ([command] if single else command)]
    parts += [os.fsdecode(v) for k, v in sorted((env or {}).items()) if os.environ.get(str(k)) != v]
    words = [w for part in parts for w in (part, *map("".join, _WORDS.findall(part)))]
    base = os.fsdecode(cwd or ".")
    paths = (os.path.expanduser(os.path.expandvars(w)) for w in words if len(w) < 4096)
    return [base, *(os.path.join(base, path) for path in paths if "\0" not in path)]


def _system(once: Once, original: Function, command: Any) -> int:
    if not _meet(once, blocks=True):
        return original(command)
    return once.with_files(partial(original, command), _WHAT, _names(command))


def _spawn(once: Once, original: Function, mode: int, file: Any, args: Any, *env: Any) -> int:
    call = partial(original, mode, file, args, *env)
    if mode != os.P_WAIT:
        return _unshared(once, call)
    return once.with_files(call, _WHAT, _names(args)) if _meet(once, blocks=True) else call()


def _unshared(once: Once, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "subprocess" not in callers:
        once.warn("a program is started without `subprocess`")
    return original(*args, **kwargs)


def _popen(once: Once, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Scripts seldom close this pipe, and take its end for that of the command."""
    pipe = original(*args, **kwargs)

    def to_the_end(read: Function, size: Any = -1) -> Any:
        data = read(size)
        if size in (-1, None):
            pipe._proc.wait()
        return data

    if hasattr(pipe._proc, _RUN) and pipe._proc.stdout:
        pipe.read, pipe.readlines = (partial(to_the_end, f) for f in (pipe.read, pipe.readlines))
    return pipe


def _start(
    once: Once, streams: Streams, signature: Any, original: Function, /, *args: Any, **kwargs: Any
) -> None:
    options = signature.bind(*args, **kwargs).arguments
    process = options.pop("self")
    if not _meet(once, blocks=False):
        if once.router.overlay and not once.router.thread.untouched:
            once.router.overlay.sole_writer = False
        return original(*args, **kwargs)
    if not isinstance(options["args"], str | bytes | os.PathLike | list | tuple):
        options["args"] = list(options["args"])
    with once.world.patience():
        mirror = Mirror(once.router, _names(*map(options.get, ("args", "cwd", "env"))))
    once.share(partial(original, process, **options), _WHAT)
    if once.world.rank:
        with once.router.setting(untouched=True):
            streams.connect(None, _stand_in(original, process, options))
    else:
        reading, writing = os.pipe()
        streams.connect(reading, None)
        threading.Thread(target=_tell_status, args=[process, writing], daemon=True).start()
    for pipe in filter(None, (process.stdout, process.stderr)):
        streams.share(pipe.fileno())
    setattr(process, _RUN, _Run(mirror, [options.get(name) for name in _STREAMS]))
    return None


def _stand_in(initialize: Function, process: Any, options: dict[str, Any]) -> int:
    """Start the shell, and return the descriptor on which it awaits its status."""
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    own = {name: options[name] for name in _PIPE_OPTIONS + _GROUP_OPTIONS if name in options}
    own |= {name: pipe if options.get(name) == pipe else null for name in _STREAMS}
    if options.get("preexec_fn"):  # most often `setsid`, without which `killpg` hits this rank
        own["start_new_session"] = True
    initialize(process, ["/bin/sh", "-c", _STAND_IN], **own | {"stdin": pipe})
    process.args, status = options["args"], os.dup(process.stdin.fileno())
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), process.stdin.fileno(), inheritable=False)
    if options.get("stdin") != pipe:
        process.stdin.close()
        process.stdin = None
    return status


def _tell_status(process: Any, descriptor: int) -> None:
    try:
        ended: Any = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    except ChildProcessError:  # the script was quicker, and is about to note the status
        deadline = time.monotonic() + 1
        while process.returncode is None and time.monotonic() < deadline:
            time.sleep(0.001)
        status = process.returncode or 0
    with contextlib.suppress(OSError):
        os.write(descriptor, b"%d\n" % status)
    os.close(descriptor)


def _await(once: Once, original: Function, process: Any, /, *args: Any, **kwargs: Any) -> Any:
    """All ranks learn at the same call that the command is over, and then have its files."""
    run = getattr(process, _RUN, None)
    if run is None or run.over or not once.meet():
        return original(process, *args, **kwargs)
    results = []

    def on_rank_0() -> tuple[int | None, list[int | None]]:
        results.append(original(process, *args, **kwargs))
        return process.returncode, [_seek(file, 0, os.SEEK_CUR) for file in run.files]

    if original.__name__ != "poll":
        run.mirror.catch_up()
    status, offsets = once.share(on_rank_0, _WHAT)
    if status is None:
        return None
    run.over = True
    with once.world.patience():
        run.mirror.update()
    if once.world.rank == 0:
        return results[0]
    for file, offset in zip(run.files, offsets):
        if offset is not None:
            _seek(file, offset, os.SEEK_SET)
    output = original(process) if original.__name__ == "communicate" else None
    process.wait()
    process.returncode = status
    return output or status


def _seek(file: Any, offset: int, whence: int) -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor = file if isinstance(file, int) else file.fileno()
        return os.lseek(descriptor, offset, whence) if descriptor > 2 else None
    return None
