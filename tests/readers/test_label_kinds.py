"""Each file of `cases_labels` gives the same rows alone, served and in shards, under real MPI."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from cases_labels import CASES, FORMATS
from launch import run_source

MODES = {"alone": (0, {}), "served": (3, {}), "per rank": (3, {"MATEX_BATCH": "local"})}
SOURCE = """
import pickle
from matex_comm import DataSet
from matex_comm.readers import workers
from matex_comm.readers.csv import index
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError

index.PIECE_BYTES, workers.JOB_BYTES = 128, 128  # so that all ranks get a part of a small file
found = {}
for name, options in pickle.load(open("cases", "rb")).items():
    try:
        d = DataSet(train_file=name, **options)
        found[name] = d.training_data, d.training_labels, d.class_names
    except MatexError as error:
        found[name] = str(error)
ranks = world.current()
everyone = [found] if ranks.served else ranks.allgather(found, "reporting")
if ranks.rank == 0:
    with open("found", "wb") as file:
        pickle.dump(everyone, file)
"""


@pytest.fixture(scope="module", params=MODES)
def job(request, tmp_path_factory):
    """What each rank that ran the script found, and the notices."""
    folder, options = tmp_path_factory.mktemp("job"), {}
    for name, case in CASES.items():
        case.write(folder / name)
        options[name] = {"data_name": FORMATS[Path(name).suffix], **case.options}
    (folder / "cases").write_bytes(pickle.dumps(options))
    said = run_source(SOURCE, folder, *MODES[request.param]).stderr
    ranks = pickle.loads((folder / "found").read_bytes())
    assert len(ranks) == (3 if request.param == "per rank" else 1)
    return ranks, said.splitlines()


@pytest.mark.parametrize("name", CASES)
def test_labels(job, name):
    case, results = CASES[name], [rank[name] for rank in job[0]]
    if case.labels is None:
        (said,) = set(results)
    else:
        assert not isinstance(results[0], str), results[0]
        data, labels, names = zip(*results)
        np.testing.assert_array_equal(np.concatenate(data), np.float32(case.data), strict=True)
        np.testing.assert_array_equal(np.concatenate(labels), case.labels)
        assert list(names) == [case.class_names] * len(results)
        said = "\n".join(line for line in job[1] if f" {name}" in line)
    assert [text for text in case.said if text not in said] == []
