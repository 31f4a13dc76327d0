"""The verdict on a run that waits for the script's Python."""

from matex_comm.forecast import verdict
from matex_comm.forecast.costs import Cost, Kind, Place
from matex_comm.runtime.world import World


def test_it_names_the_arguments_that_let_python_be_divided():
    costs = [Cost(Kind.INPUT, Place("input", "train.py:9"), 0.1)]
    notice = verdict.notice(costs, World(size=2, sharers=2, served=True), 0.1)
    assert "rank 0 loads all the input of train.py:9" in notice
    assert "use_multiprocessing=True" in notice and "stateful=False" in notice
