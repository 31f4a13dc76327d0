"""How far apart two values are, and how far rounding could move one."""

import math
from typing import Any

import numpy as np

from matex_comm.cli.verify.record import Difference

_NUDGE = 32  # in units of the last place: more than a sum's rounding, and far less than a fault


def difference(ours: Any, theirs: Any, starts: tuple[Any, Any] | None = None) -> Difference:
    """With `starts`, of the changes since those values: a step is small beside the weights."""
    if ours.shape != theirs.shape:
        return Difference(math.inf, f"has the shape {ours.shape}, but alone {theirs.shape}")
    if ours.dtype != theirs.dtype and not ours.dtype.kind == theirs.dtype.kind == "U":
        return Difference(math.inf, f"is {ours.dtype}, but alone {theirs.dtype}")
    if theirs.dtype.kind in "biuOSU":
        return Difference(float(np.mean(ours != theirs)) if theirs.size else 0.0)
    wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
    x, y = ours.astype(wide), theirs.astype(wide)
    finite = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        return Difference(math.inf, "has NaN or Inf in other places than alone")
    stored = _epsilon(theirs) * _norm(y, finite)  # the rounding of the value itself
    if starts and starts[1].shape == theirs.shape:
        finite &= np.isfinite(starts[1])
        with np.errstate(invalid="ignore"):
            x, y = x - starts[0], y - starts[1]
    with np.errstate(invalid="ignore"):
        apart = _norm(x - y, finite) - stored
    return Difference(apart / max(_norm(x, finite), _norm(y, finite)) if apart > 0 else 0.0)


def nudged(value: Any, sign: int, seed: int) -> Any:
    """Each element moved a little, up or down. The other sign moves each the other way."""
    if not sign or value.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        return value
    directions = 2 * np.random.default_rng(seed).integers(2, size=value.shape, dtype=np.int8) - 1
    return np.asarray(value * (1 + directions * (sign * nudge_of(value.dtype))), value.dtype)


def nudge_of(dtype: Any) -> float:
    return _NUDGE * float(np.finfo(dtype).eps)


def _epsilon(value: Any) -> float:
    return 2**-7 if value.dtype.name == "bfloat16" else float(np.finfo(value.dtype).eps)


def _norm(value: Any, where: Any) -> float:
    return float(np.linalg.norm(value.ravel() if where.all() else value[where]))
