"""Every MATEX_* variable: its name, what it takes and its default, in one place."""

import difflib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from matex_comm.runtime.errors import MatexError

PREFIX = "MATEX_"
_SWITCH = {"1": True, "true": True, "on": True, "yes": True}
_SWITCH |= {"0": False, "false": False, "off": False, "no": False}


def _size(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    found = re.fullmatch(r"(\d+)\s*(?:([kmg])i?)?b?", text.lower())
    if not found:
        raise ValueError(text)
    return int(found[1]) * 1024 ** " kmg".index(found[2] or " ")


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _setting(default: Any, shown: str, takes: str, parse: Callable[[str], Any], sets: str) -> Any:
    return field(
        default=default, metadata={"default": shown, "takes": takes, "parse": parse, "sets": sets}
    )


def _switch(sets: str) -> Any:
    return _setting(True, "1", "0 or 1", lambda text: _SWITCH[text.lower()], sets)


def _choice(*words: str, sets: str) -> Any:
    takes = ", ".join(words[:-1]) + " or " + words[-1]
    return _setting(words[0], words[0], takes, lambda text: words[words.index(text.lower())], sets)


@dataclass(frozen=True)
class Settings:
    enable: bool = _switch("0 turns everything off")
    mode: str = _choice(
        "auto", "served", "per-rank", sets="whether rank 0 alone runs the script, or every rank"
    )
    batch: str = _choice(
        "auto", "global", "local", sets="whether ranks divide one batch or each feed their own"
    )
    fusion_bytes: int | None = _setting(
        None, "auto", "auto or a size such as 4194304 or 4M", _size, "the size of a bucket"
    )
    overlap: bool = _switch("whether sums travel while a rank computes")
    compression: str = _choice(
        "none", "fp16", "bf16", sets="the type of float32 gradients between hosts"
    )
    divide: str = _choice(
        "auto", "always", sets="whether a function that is quicker on rank 0 alone runs there"
    )
    kernels: str = _choice(
        "auto", "stock", sets="whether ops are fused and given their fastest kernels"
    )
    shared_memory: bool = _switch("whether the ranks of a host sum through shared memory")
    timeline: str | None = _setting(None, "unset", "a file name", str, "where to write a trace")
    log: str = _choice("notice", "error", "info", sets="how much we say")
    output: str = _choice("rank0", "all", sets="whose prints appear")
    files: str = _choice("rank0", "all", sets="whose files are kept")
    stall_warn: float = _setting(
        60.0, "60", "seconds, or 0 for never", _seconds, "the wait that brings a stall report"
    )
    stall_abort: float = _setting(
        1800.0, "1800", "seconds, or 0 for never", _seconds, "the wait that ends the job"
    )

    @property
    def per_rank_by(self) -> str | None:
        """The setting that has every rank run the script, if any does."""
        asking = {"mode": "per-rank", "batch": "local", "files": "all"}
        given = (f"{PREFIX}{k.upper()}={v}" for k, v in asking.items() if getattr(self, k) == v)
        return next(given, None)


def definitions() -> dict[str, Mapping[str, Any]]:
    """By variable name: its `default`, what it `takes`, and what it `sets`."""
    return {PREFIX + setting.name.upper(): setting.metadata for setting in fields(Settings)}


def parse(environment: Mapping[str, str]) -> Settings:
    known, values = definitions(), {}
    for name, text in environment.items():
        if not name.upper().startswith(PREFIX) or not text.strip():
            continue
        if name not in known:
            _refuse_if_misspelt(name, list(known))
            continue
        try:
            values[name.removeprefix(PREFIX).lower()] = known[name]["parse"](text.strip())
        except (KeyError, ValueError):
            raise MatexError(
                f"{name}={text!r} is not valid: it takes {known[name]['takes']}."
            ) from None
    chosen = Settings(**values)
    if chosen.mode == "served" and chosen.per_rank_by:
        raise MatexError(
            f"{chosen.per_rank_by} needs every rank to run the script, which MATEX_MODE=served "
            "forbids. Unset one of them."
        )
    return chosen


def _refuse_if_misspelt(name: str, known: list[str]) -> None:
    """Names unlike ours are left alone: a site may well have a MATEX_HOME."""
    stem, stems = name[len(PREFIX) :].upper(), [each.removeprefix(PREFIX) for each in known]
    stems.remove("MODE")  # a script may well have a MATEX_MODEL or a MATEX_NODE
    close = difflib.get_close_matches(stem, stems, 1, cutoff=0.7)
    close += ["MODE"] * (stem == "MODE")
    close += [each for each in stems if each.partition("_")[0] == stem.partition("_")[0]]
    if close:
        raise MatexError(f"{name} is not a setting. Did you mean {PREFIX}{close[0]}?")


@functools.cache
def current() -> Settings:
    return parse(os.environ)
