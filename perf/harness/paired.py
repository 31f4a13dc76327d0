"""The ratio of two contenders' times, from turns that they take in pairs.

The interval covers the machine's changes of speed. It does not cover the luck of one start of a
process, such as where its heap lies, so repeat a run whose result is near the limit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import mstats

LIMIT = 1.03
FEWEST = 8  # pairs
_TRIMMED = (0.2, 0.2)  # Other work on the machine spoils a few pairs altogether.


class Ratio(NamedTuple):
    middle: float
    low: float  # of the 95% interval
    high: float
    is_clear: bool  # The 99% interval lies on one side: stricter, as we look after every pair.

    def __str__(self) -> str:
        return f"{self.middle:.3f} ({self.low:.3f} to {self.high:.3f})"

    @property
    def verdict(self) -> str:
        return "no" if self.high < LIMIT else "yes" if self.low > LIMIT else "unclear"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    logs = np.log(np.divide(ours, theirs))
    usual, strict = (np.exp(mstats.trimmed_mean_ci(logs, _TRIMMED, alpha=a)) for a in (0.05, 0.01))
    middle = np.exp(mstats.trimmed_mean(logs, _TRIMMED))
    return Ratio(middle, *usual, not strict[0] <= LIMIT <= strict[1])
