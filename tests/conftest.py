"""The fixture through which a test says "same as serial"."""

import functools
import importlib.util
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from launch import finish, launcher, start

# A shell starts a background job with Ctrl-C ignored, and the tests' scripts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _assert_same(got, want):
    assert want["error"] is None, want["error"]
    assert got["error"] is None, got["error"]
    assert len(got["values"]) == len(want["values"]) > 0
    for place, (ours, theirs) in enumerate(zip(got["values"], want["values"])):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
            room = want["rtol"] * max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 0.1)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"value {place}"
            np.testing.assert_allclose(ours, theirs, 0, room, err_msg=f"value {place}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"value {place}")
    assert not (want["same_bits"] and got["unlike"]), (
        "the ranks' copies are not bit for bit the same"
    )
    share = got["divided_arithmetic"] / max(got["arithmetic"], 1)
    if want["divided"] is not None:
        assert share >= want["divided"] if want["divided"] else share == 0, f"{share:.0%} divided"
    if want["says"] is not None:
        assert len(got["notices"]) == len(want["says"]), got["notices"]
        assert all(phrase in " ".join(got["notices"]) for phrase in want["says"]), got["notices"]


@pytest.fixture(scope="session")
def same_as_serial(request, tmp_path_factory):
    """For a test with the parameters `setup`, `program` and `name`, as `cases.of` gives them. All
    the chosen cases of a program run in one job, and once alone."""

    tmp_path_factory.getbasetemp()  # before two threads ask for it at once

    @functools.cache
    def outcomes(program, names, ranks, hosts, env):
        env = dict(env)
        has_both = importlib.util.find_spec("tf_keras")  # TensorFlow 2.15's own Keras is Keras 2
        # With several threads, Keras 2's RNN dropout can differ between two serial runs.
        threads = "4" if ranks or (has_both and "TF_USE_LEGACY_KERAS" not in env) else "1"
        env |= {"TF_NUM_INTEROP_THREADS": threads, "_MATEX_HOSTS": ",".join(hosts)}
        if not has_both:
            env.pop("TF_USE_LEGACY_KERAS", None)
        folder = tmp_path_factory.mktemp(program.stem)
        command = [*launcher(ranks), sys.executable, program, "outcomes", *names]
        try:
            finish(start(command, folder, env), timeout=900)
        except AssertionError as failure:
            return failure
        return pickle.loads((folder / "outcomes").read_bytes())

    def check(setup, program, name):
        chosen = (getattr(item, "callspec", None) for item in request.session.items)
        parameters = (each.params for each in chosen if each)
        names = tuple(
            each["name"]
            for each in parameters
            if (each.get("setup"), each.get("program")) == (setup, program)
        )
        jobs = [(0, "", setup.env), (len(setup.hosts), setup.hosts, setup.env)]
        with ThreadPoolExecutor() as pool:
            serial, parallel = pool.map(lambda job: outcomes(program, names, *job), jobs)
        for result in (serial, parallel):
            if isinstance(result, AssertionError):
                raise result
        if name not in serial:
            pytest.skip("needs the other generation of Keras")
        _assert_same(parallel[name], serial[name])

    return check
