"""In a served job a DataSet is what it is alone, and workers read their part if they can."""

import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from launch import launcher, run, run_source
from readers_files import samples, write_cifar, write_csv, write_hdf5, write_mnist, write_netcdf

DATA, LABELS = samples(200, (64,)), np.arange(200, dtype=np.int32) % 3
# The arguments, and whether workers help.
FILES = {
    "csv": ({"data_name": "csv", "train_file": "a.csv"}, True),
    "classic netCDF": ({"data_name": "pnetcdf", "train_file": "a.nc", "fill_value": -1}, True),
    "netCDF-4": ({"data_name": "pnetcdf", "train_file": "b.nc"}, True),
    "hdf5": ({"data_name": "hdf5", "train_file": "a.h5"}, True),
    "hdf5 classes": ({"data_name": "hdf5", "train_file": "b.h5"}, True),
    "hdf5 link": ({"data_name": "hdf5", "train_file": "link.h5"}, False),
    "mnist": ({"data_name": "mnist"}, True),
    "mnist gzipped": ({"data_name": "mnist", "data_directory": "packed"}, False),
    "cifar": ({"data_name": "cifar10"}, True),
    "bad csv": ({"data_name": "csv", "train_file": "bad.csv"}, None),
    "bad netCDF": ({"data_name": "pnetcdf", "train_file": "bad.nc"}, None),
}
SOURCE = """
import os, pickle, sys
from matex_comm import DataSet
from matex_comm.readers import workers
from matex_comm.readers.csv import index
from matex_comm.runtime.errors import MatexError
from matex_comm.serving import tasks

index.PIECE_BYTES, workers.JOB_BYTES = 1000, 2000  # so that all ranks get a part of a small file
options = pickle.load(open("options", "rb"))
os.chdir("data")  # the workers stay behind, among other files of the same names
found = {}
for name, arguments in options.items():
    for stream in False, True:
        before = tasks.statistics()["bytes_received"]
        try:
            d = DataSet(train_batch_size=16, test_batch_size=3, valid_pct=0.2, normalize=4,
                        stream=stream, **arguments)
            rows = [d.steps(), d.training_data, d.training_labels, d.validation_data]
            rows += [d.next_train_batch() for _ in range(d.steps() + 1)]
            rows += [d.next_validation_batch()]
        except MatexError as error:
            rows = str(error)
        found[name, stream] = rows, tasks.statistics()["bytes_received"] - before
with open(sys.argv[1], "wb") as file:
    pickle.dump(found, file)
"""


def write_all(folder, data):
    folder.mkdir(exist_ok=True)
    write_csv(folder / "a.csv", data, LABELS)
    write_netcdf(folder / "a.nc", {"x": data, "y": LABELS}, fill_value=77)
    write_netcdf(folder / "b.nc", {"x": data.astype("f8"), "y": LABELS}, "NETCDF4", zlib=True)
    write_hdf5(folder / "a.h5", {"x": data, "y": LABELS})
    write_hdf5(folder / "b.h5", {f"c{i}": data[i == LABELS] for i in range(3)})
    with h5py.File(write_hdf5(folder / "link.h5", {"y": LABELS}), "a") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    damaged = data.copy()
    damaged[[60, 67, 75]] = 9.969209968386869e36  # netCDF's default fill
    write_netcdf(folder / "bad.nc", {"x": damaged, "y": LABELS})
    write_csv(folder / "bad.csv", np.where(damaged > 1e36, np.nan, data), LABELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_all(folder, -DATA)
    write_all(folder / "data", DATA)
    write_mnist(folder / "data/MNIST_data")
    write_mnist(folder / "data/packed", pack=True)
    write_cifar(folder / "data/CIFAR_data", 10)
    (folder / "options").write_bytes(pickle.dumps({k: v[0] for k, v in FILES.items()}))
    (folder / "script.py").write_text(SOURCE)
    return folder


def outcome(folder, name, *starts):
    """What the script found, and its notices. Each of `starts` begins some of its processes."""
    script = [sys.executable, "script.py", folder / name]
    command = [word for start in starts for word in (":", *start, *script)][1:]
    said = run(command, folder).stderr.splitlines()
    notices = [line for line in said if "The labels" in line or "cell(s), the first" in line]
    return pickle.loads((folder / name).read_bytes()), notices


@pytest.fixture(scope="module")
def alone(folder):
    return outcome(folder, "alone", [])


@pytest.fixture(scope="module")
def served(folder):
    return outcome(folder, "served", launcher(3))


@pytest.fixture(scope="module")
def other_hosts(folder):
    """At the path of the data, rank 1 has other files and rank 2 has none."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    write_all(folder / "other", DATA + 1)
    (folder / "empty").mkdir()
    mount = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" data && exec "$@"']
    workers = (["-n", "1", *mount, name] for name in ("other", "empty"))
    return outcome(folder, "other_hosts", launcher(1), *workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_the_serial_rows_and_errors_come_from_divided_reading(alone, served, name, stream):
    (expected, _), (rows, received) = alone[0][name, stream], served[0][name, stream]
    np.testing.assert_equal(rows, expected)
    assert isinstance(rows, str) == (FILES[name][1] is None)
    if FILES[name][1] is not None:
        assert (received > DATA.nbytes / 3) == FILES[name][1]


def test_the_notices_count_what_workers_found(alone, served):
    assert served[1] == alone[1]
    assert any(f"x has {(DATA == 77).sum()} missing cell(s)" in line for line in served[1])


@pytest.mark.parametrize("name", FILES)
def test_workers_need_none_of_the_files(alone, other_hosts, name):
    for stream in False, True:
        np.testing.assert_equal(other_hosts[0][name, stream][0], alone[0][name, stream][0])


def test_a_large_array_is_held_once(tmp_path):
    write_hdf5(tmp_path / "a.h5", {"x": np.ones((3000, 25000), "f4"), "y": np.arange(3000) % 2})
    source = """
        import pathlib
        from matex_comm import DataSet
        from matex_comm.serving import tasks

        def peaks():
            status = pathlib.Path("/proc/self/status").read_text
            texts = status(), *(tasks.submit(rank, status).result() for rank in (1, 2))
            return [int(text.split("VmHWM:")[1].split()[0]) << 10 for text in texts]

        before = peaks()
        data = DataSet("hdf5", train_file="../a.h5").training_data
        grown = [(late - early) / data.nbytes for early, late in zip(before, peaks())]
        print(data.min(), tasks.statistics()["bytes_received"] / data.nbytes, *grown)
    """
    least, received, own, *others = map(
        float, run_source(source, tmp_path / "job", 3).stdout.split()
    )
    assert least == 1 and 0.6 < received < 0.7
    assert own < 1.3 and max(others) < 0.25


def test_training_and_prediction_cover_all_rows(tmp_path):
    write_netcdf(tmp_path / "a.nc", {"x": DATA, "y": LABELS})
    source = """
        import keras, numpy as np
        from matex_comm import DataSet
        from matex_comm.readers import workers

        workers.JOB_BYTES = 2000
        keras.utils.set_random_seed(0)
        options = {"train_file": "../a.nc", "label_kind": "classes", "normalize": 100}
        held, stream = (DataSet("pnetcdf", 32, stream=s, **options) for s in (False, True))
        model = keras.Sequential([keras.Input([64]), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "categorical_crossentropy")
        model.fit(stream.tf_dataset(shuffle=50), epochs=2, verbose=0)
        np.save("predicted", model.predict(held.training_data, verbose=0))
        unfinished = iter(stream.tf_dataset())
        next(unfinished)
    """
    predicted = []
    for ranks in 0, 2:
        run_source(source, tmp_path / f"job{ranks}", ranks)
        predicted.append(np.load(tmp_path / f"job{ranks}/predicted.npy"))
    assert predicted[0].shape == (200, 3)
    np.testing.assert_allclose(*predicted, atol=1e-5)
