"""DataSet in per-rank mode under a real mpirun, and as a tf.data.Dataset."""

import json

import numpy as np
import pytest
from launch import run_source
from readers_files import samples, write_cifar, write_csv, write_hdf5, write_mnist, write_netcdf
from readers_threads import read

DATA, LABELS = samples(31, (2,)), np.repeat(np.int32([0, 1, 2]), [20, 10, 1])
LOCAL = {"MATEX_BATCH": "local"}
GLOBAL = {"MATEX_BATCH": "global", "MATEX_FILES": "all"}
PRELUDE = """
import json
from matex_comm import DataSet
from matex_comm.runtime import world
from matex_comm.runtime.errors import MatexError

def report(found):
    everyone = world.current().allgather(found, "reporting")
    if world.current().rank == 0:
        print(json.dumps(everyone))
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    write_csv(folder / "a.csv", DATA, LABELS)
    return folder


def reports(source, folder, ranks, env=LOCAL, said_once=()):
    result = run_source(PRELUDE + source, folder, ranks, env, timeout=60)
    assert [result.stderr.count(text) for text in said_once] == [1] * len(said_once)
    return json.loads(result.stdout.splitlines()[-1])


def test_every_row_of_every_format_goes_to_one_rank(folder):
    write_netcdf(folder / "a.nc", {"x": DATA, "y": LABELS})
    write_hdf5(folder / "a.h5", {"x": DATA, "y": LABELS})
    (_, digits), _ = write_mnist(folder / "MNIST_data", pack=True)
    (_, objects), _ = write_cifar(folder / "CIFAR_data", 10, 2)
    source = """
found = {}
files = {"csv": "a.csv", "pnetcdf": "a.nc", "hdf5": "a.h5", "mnist": None, "cifar10": None}
for name, file in files.items():
    d = DataSet(name, 5, train_file=file)
    ids = d.training_data.reshape(len(d.training_data), -1)[:, 0]
    found[name] = ids.tolist(), d.training_labels.tolist(), d.steps()
report(found)
"""
    said = [
        "matex: The labels are label_column=0 of a.csv, with 3 classes.\n",
        "matex: The labels are label_variable='y' of a.nc, as stored, not as classes.\n",
        "matex: The labels are label_variable='y' of a.h5, with 3 classes.\n",
    ]
    found = reports(source, folder, 3, said_once=said)
    for name, labels, sizes, steps in [
        ("csv", np.eye(3)[LABELS], [11, 10, 10], 3),
        ("pnetcdf", LABELS, [11, 10, 10], 3),
        ("hdf5", np.eye(3)[LABELS], [11, 10, 10], 3),
        ("mnist", np.eye(10)[digits[:50]], [17, 17, 16], 4),
        ("cifar10", np.eye(10)[objects], [12, 12, 11], 3),
    ]:
        ids, got, counts = zip(*(rank[name] for rank in found))
        assert list(map(len, ids)) == sizes and counts == (steps,) * 3
        np.testing.assert_array_equal(np.concatenate(ids), np.arange(sum(sizes)))
        np.testing.assert_array_equal(np.concatenate(got), labels)


def test_global_batches_give_every_rank_all_rows(folder):
    write_netcdf(
        folder / "a.nc",
        {"x": np.float32([[1, -9], [2, 3], [-9, 4]]), "y": LABELS[:3]},
        fill_value=-9,
    )
    source = """
DataSet('pnetcdf', train_file='a.nc')
d = DataSet('csv', train_file='a.csv')
report([d.training_data.tolist(), d._seed()])
"""
    found = reports(source, folder, 2, GLOBAL, ["x has 2 missing cell(s)"])
    assert found == [[DATA.tolist(), found[0][1]]] * 2


def test_a_fault_in_one_share_stops_all_ranks_with_one_message(folder):
    with open(folder / "a.csv", "a") as file:
        file.write("1,2")
    source = PRELUDE + "DataSet('csv', train_file='a.csv')\nprint('went on')"
    result = run_source(source, folder, 3, LOCAL, timeout=60, check=False)
    assert result.returncode != 0 and "went on" not in result.stdout
    assert result.stderr.count("a.csv, line 32: '1,2' has 2 column(s)") == 1


def test_ranks_that_see_other_files_stop(folder):
    write_csv(folder / "b.csv", DATA[:9], LABELS[:9])
    source = """
messages = []
for other in "b.csv", "absent.csv":
    try:
        DataSet("csv", train_file=other if world.current().rank else "a.csv")
    except MatexError as error:
        messages.append(str(error))
report(messages)
"""
    for differing, absent in reports(source, folder, 2):
        assert "Ranks differ" in differing
        assert "absent.csv cannot be opened" in absent and "rank 1" in absent


@pytest.mark.parametrize("stream", [False, True])
def test_tf_dataset(folder, stream):
    path = write_netcdf(folder / "a.nc", {"x": DATA, "y": LABELS})
    sets = read(3, "pnetcdf", 5, train_file=path, stream=stream, normalize=2)
    batches = [list(dataset.tf_dataset().as_numpy_iterator()) for dataset in sets]
    assert [[len(x) for x, _ in rank] for rank in batches] == [[5, 5, 1], [5, 4, 1], [5, 4, 1]]
    data, labels = zip(*(batch for rank in batches for batch in rank))
    np.testing.assert_array_equal(np.concatenate(data), DATA / 2)
    np.testing.assert_array_equal(np.concatenate(labels), LABELS)

    mixed = read(1, "csv", 8, train_file=folder / "a.csv", stream=stream)[0].tf_dataset(shuffle=20)
    assert len(mixed) == 4
    assert [spec.shape.as_list() for spec in mixed.element_spec] == [[None, 2], [None, 3]]
    orders = []
    for _ in range(2):
        data, labels = map(np.concatenate, zip(*mixed.as_numpy_iterator()))
        orders.append(data[:, 0].astype(int).tolist())
        assert sorted(orders[-1]) == list(range(31))
        np.testing.assert_array_equal(labels.argmax(1), LABELS[orders[-1]])
    assert orders[0] != orders[1]
