"""The choice between dividing a function and running it on rank 0, on a clock of the test's."""

import pytest

from matex_comm import _core
from matex_comm.tensorflow.calls import pacing


def decisions(seconds_of, calls, multiply_adds=1e6, share=1.0):
    """`seconds_of` gives a call's time, from whether it is divided and when it begins."""
    now, made = 0.0, []
    pace = pacing.Pace("A function", lambda: now)
    for _ in range(calls):
        made.append(pace.divides())
        _core.count_arithmetic(share * multiply_adds * made[-1], multiply_adds * made[-1])
        now += seconds_of(made[-1], now)
    return made


def test_a_function_that_is_quicker_alone_ends_up_alone():
    made = decisions(lambda divides, _: 0.01 if divides else 0.005, 3000)
    assert all(made[:1000])
    assert not any(made[1500:])


@pytest.mark.parametrize("alone", [0.0098, 0.02])
def test_any_other_is_tried_briefly_and_stays_divided(alone):
    made = decisions(lambda divides, _: 0.01 if divides else alone, 3000)
    assert 0 < made.count(False) < 40
    assert all(made[1500:])


def test_a_hopeless_trial_ends_after_two_calls():
    assert decisions(lambda divides, _: 0.01 if divides else 0.03, 3000).count(False) == 2


def test_pauses_bring_the_trial_no_nearer():
    assert all(decisions(lambda _, now: 30 if 0.095 < now % 30 < 0.105 else 0.01, 200))


def test_the_choice_is_made_again_later():
    made = decisions(lambda divides, now: 0.01 if divides or now > 20 else 0.005, 12000)
    assert not made[2000]
    assert all(made[-1000:])


@pytest.mark.parametrize(("seconds", "multiply_adds"), [(0.01, 1e9), (1.0, 1e6)])
def test_a_call_that_one_rank_could_not_match_or_hold_is_never_tried(seconds, multiply_adds):
    assert all(decisions(lambda *_: seconds, 3000, multiply_adds))


def test_a_function_that_is_hardly_divided_is_tried_soon_however_long_its_calls():
    made = decisions(lambda divides, _: 2.0 if divides else 1.0, 100, 1e12, share=0.1)
    assert made.count(True) < 50 and not any(made[-3:])


@pytest.mark.parametrize(
    ("narrow", "wide", "least", "most"),
    [(0.1, 0.05, 140, 200), (0.1, 0.099, 1, 30), (0.001, 0.0001, 0, 0)],
    ids=["quicker", "no quicker", "too short to try"],
)
def test_a_whole_function_takes_all_cores_where_that_is_quicker(narrow, wide, least, most):
    width, made = pacing.Width("A function"), []
    while width.seconds < 10:
        made.append(width.is_wide())
        width.seconds += wide if made[-1] else narrow
    assert least <= made.count(True) <= most


def test_work_done_alone_counts_as_undivided():
    before = _core.statistics()
    made = decisions(lambda divides, _: 0.01 if divides else 0.005, 3000)
    divided, whole = (
        _core.statistics()[k] - before[k] for k in ("divided_arithmetic", "arithmetic")
    )
    assert (divided, whole) == (1e6 * made.count(True), 1e6 * len(made))
