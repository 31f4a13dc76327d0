"""The ways to run the cases of a program, and those cases as a test's parameters."""

import runpy
from typing import NamedTuple

import pytest


class Setup(NamedTuple):
    label: str
    hosts: str  # a letter for each rank
    env: tuple[tuple[str, str], ...] = ()  # the serial run has it too


ONE_HOST = Setup("3 ranks", "aaa")
TWO_RANKS = Setup("2 ranks", "aa")  # on two cores, each has its own
TWO_HOSTS = Setup("3 ranks, 2 hosts", "aab")
FOUR_RANKS = Setup("4 ranks, 2 hosts", "abab")
KERAS_2 = Setup("2 hosts, Keras 2", "ab", (("TF_USE_LEGACY_KERAS", "1"),))
PER_RANK = Setup("per rank", "aab", (("MATEX_MODE", "per-rank"),))


def of(program, quick=(), slow=()):
    """For `parametrize(("setup", "program", "name"), ...)`."""
    names = [name for name, each in runpy.run_path(str(program)).items() if is_case(each)]
    return [
        pytest.param(
            setup,
            program,
            name,
            id=f"{setup.label}-{program.stem[6:]}-{name}",
            marks=[pytest.mark.slow] * is_slow,
        )
        for is_slow, setups in enumerate((quick, slow))
        for setup in setups
        for name in names
    ]


def is_case(thing):
    return type(thing).__name__ == "function" and hasattr(thing, "expected")
