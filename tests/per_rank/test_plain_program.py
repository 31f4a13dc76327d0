"""Apart from TensorFlow and Keras, a per-rank script is a plain MPI program."""

import pytest
from launch import run_source

SAY = "import os, matex_comm\nsay = lambda text: os.write(1, f'{text}\\n'.encode())\n"


@pytest.mark.parametrize("ranks", [0, 3])
def test_barrier_and_broadcast(ranks, tmp_path):
    source = """
import time
if matex_comm.rank() == 0:
    time.sleep(0.5)
    open("prepared", "w").close()
matex_comm.barrier()
say((os.path.exists("prepared"), matex_comm.broadcast({"from": matex_comm.local_rank()})))
"""
    done = run_source(SAY + source, tmp_path / "run", ranks)
    assert done.stdout == "(True, {'from': 0})\n" * max(ranks, 1)


def test_each_rank_acts_for_itself(tmp_path):
    source = """
import random
os.system("echo command >> commands")
with open("draws", "a") as file:
    file.write(f"{random.random()}\\n")
"""
    run_source(SAY + source, tmp_path / "run", 2, {"MATEX_BATCH": "local"})
    assert (tmp_path / "run" / "commands").read_text() == "command\n" * 2
    assert len(set((tmp_path / "run" / "draws").read_text().split())) == 2


@pytest.mark.parametrize(("output", "early"), [("rank0", 1), ("all", 2)])
def test_a_ranks_prints_appear_once_it_asks_for_its_rank(output, early, tmp_path):
    source = "say('early'); matex_comm.rank(); say('late')"
    done = run_source(SAY + source, tmp_path / "run", 2, {"MATEX_OUTPUT": output})
    assert sorted(done.stdout.split()) == ["early"] * early + ["late"] * 2
