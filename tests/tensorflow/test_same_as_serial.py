"""Each case of `programs/cases_*.py` gives on several ranks what it gives alone."""

from pathlib import Path

import cases
import pytest
from cases import FOUR_RANKS, KERAS_2, ONE_HOST, PER_RANK, TWO_HOSTS, TWO_RANKS

PROGRAMS = Path(__file__).parent / "programs"
USUAL = [ONE_HOST], [KERAS_2]
# For a program: the setups of the quick run, and the slow ones.
SETUPS = {
    "cases_training": ([ONE_HOST, KERAS_2], []),
    "cases_updates": ([ONE_HOST], [TWO_HOSTS, KERAS_2]),
    "cases_shards": ([TWO_HOSTS], [KERAS_2]),  # on one host few variables are in shards
    "cases_samples": ([FOUR_RANKS], []),
    "cases_serving": ([TWO_HOSTS], [ONE_HOST, KERAS_2]),
    "cases_sequences": ([ONE_HOST, TWO_HOSTS], [KERAS_2]),
    "cases_per_rank": ([PER_RANK], []),
    "cases_speed": ([ONE_HOST, FOUR_RANKS], [KERAS_2]),
    "cases_whole": ([TWO_RANKS], []),
}
CASES = [
    case
    for program in sorted(PROGRAMS.glob("cases_*.py"))
    for case in cases.of(program, *SETUPS.get(program.stem, USUAL))
]


@pytest.mark.parametrize(("setup", "program", "name"), CASES)
def test_same_as_serial(same_as_serial, setup, program, name):
    same_as_serial(setup, program, name)
