"""Each case of `programs/cases_*.py` gives on several ranks what it gives alone."""

import ast
import functools
import importlib.util
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from launch import finish, launcher, start

PROGRAMS = Path(__file__).parent / "programs"
# Ranks, and the environment that the serial run shares.
SETUPS = {
    "3 ranks": (3, {}),
    "2 hosts, Keras 2": (2, {"_MATEX_HOSTS": "a,b", "TF_USE_LEGACY_KERAS": "1"}),
    "3 ranks, 2 hosts": (3, {"_MATEX_HOSTS": "a,a,b"}),
}


def cases():
    for setup, program in itertools.product(SETUPS, sorted(PROGRAMS.glob("cases_*.py"))):
        if program.stem == "cases_shards":
            if setup == "3 ranks":  # only a job on several hosts has shards
                continue
            is_quick = setup == "3 ranks, 2 hosts"
        elif setup == "3 ranks, 2 hosts" and program.stem != "cases_updates":
            continue
        else:
            is_quick = setup == "3 ranks" or program.stem == "cases_training"
        marks = [] if is_quick else [pytest.mark.slow]
        for node in ast.parse(program.read_text()).body:
            if any("case" in ast.unparse(d) for d in getattr(node, "decorator_list", [])):
                yield pytest.param(
                    setup, program, node.name, id=f"{setup}-{node.name}", marks=marks
                )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def both(program, setup):
        ranks, env = SETUPS[setup]
        if not importlib.util.find_spec("tf_keras"):  # TensorFlow 2.15's own Keras is Keras 2
            env = {name: value for name, value in env.items() if "KERAS" not in name}
        # A rank with a core of its own would get one inter-op thread. The reference does, as with
        # more, Keras 2's RNN dropout can differ between two serial runs.
        threads = {0: {"TF_NUM_INTEROP_THREADS": "1"}, ranks: {"TF_NUM_INTEROP_THREADS": "4"}}
        folders = {count: tmp_path_factory.mktemp(program.stem) for count in (0, ranks)}
        jobs = [
            start(
                [*launcher(count), sys.executable, program, "outcomes"],
                folder,
                env | threads[count],
            )
            for count, folder in folders.items()
        ]
        with ThreadPoolExecutor() as pool:
            ends = [pool.submit(finish, job, timeout=900) for job in jobs]
        failure = next(filter(None, (end.exception() for end in ends)), None)
        return failure or [pickle.loads((f / "outcomes").read_bytes()) for f in folders.values()]

    return both


def assert_same(got, want):
    assert want["error"] is None, want["error"]
    assert got["error"] is None, got["error"]
    assert len(got["values"]) == len(want["values"]) > 0
    for place, (ours, theirs) in enumerate(zip(got["values"], want["values"])):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
            room = want["rtol"] * max(np.abs(theirs).max(initial=0), 0.1)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"value {place}"
            np.testing.assert_allclose(ours, theirs, 0, room, err_msg=f"value {place}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"value {place}")
    assert got["identical"], "the ranks' results are not bit for bit the same"
    share = got["divided_arithmetic"] / max(got["arithmetic"], 1)
    if want["divided"] is not None:
        assert share >= want["divided"] if want["divided"] else share == 0, f"{share:.0%} divided"
    if want["says"] is not None:
        assert len(got["notices"]) == len(want["says"]), got["notices"]
        assert all(phrase in " ".join(got["notices"]) for phrase in want["says"]), got["notices"]


@pytest.mark.parametrize(("setup", "program", "name"), list(cases()))
def test_same_as_serial(outcomes, setup, program, name):
    results = outcomes(program, setup)
    if isinstance(results, AssertionError):
        raise results
    serial, parallel = results
    if name not in serial:
        pytest.skip("needs the other generation of Keras")
    assert_same(parallel[name], serial[name])
