"""The binary formats give the rows that were written, and refuse files that are not whole."""

import gzip
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
from readers_files import samples, write_cifar, write_hdf5, write_mnist, write_netcdf
from readers_threads import assert_rows, read, refusal

from matex_comm.readers import source

FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
LABELS = np.arange(23, dtype=np.int32) % 4


@pytest.fixture(autouse=True)
def small_blocks_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(source, "BLOCK_BYTES", 100)
    monkeypatch.chdir(tmp_path)


def cheap_refusal(*arguments, **options):
    tracemalloc.start()
    try:
        message = refusal(2, *arguments, **options)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    return message


def edit(path, change):
    Path(path).write_bytes(change(Path(path).read_bytes()))


@pytest.mark.parametrize("pack", [False, True])
def test_mnist(pack):
    (data, labels), test = write_mnist(Path("MNIST_data"), pack=pack)
    sets = read(3, "MNIST", normalize=255.0)
    assert_rows(sets, "training", data[:50] / 255, np.eye(10)[labels[:50]])
    assert_rows(sets, "validation", data[50:] / 255, np.eye(10)[labels[50:]])
    assert_rows(sets, "testing", test[0] / 255, np.eye(10)[test[1]])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda raw: raw[:-1], "claims shape (60, 28, 28), 47,040 bytes, and it holds 47,039"),
        (lambda raw: gzip.compress(raw[:4] + b"\x7f" + raw[5:]), "claims shape (2130706492, 28"),
        (lambda raw: gzip.compress(raw)[:-99], "truncated or damaged gzip"),
        (lambda raw: b"<html>Not found</html>", "no IDX header"),
        (lambda raw: raw[:7] + b"\x3b" + raw[8:-784], "holds 59 images, but"),
    ],
)
def test_damaged_mnist(change, expected):
    write_mnist(Path("MNIST_data"))
    edit("MNIST_data/train-images-idx3-ubyte", change)
    message = cheap_refusal("mnist")
    assert "train-images-idx3-ubyte" in message and expected in message


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 1 << 21)
    (dataset,) = read(1, "mnist", data_directory=FASHION)
    assert dataset.training_data.shape == (50000, 28, 28, 1)
    assert dataset.validation_data.shape == dataset.testing_data.shape == (10000, 28, 28, 1)
    assert dataset.training_labels[:5].argmax(1).tolist() == [9, 0, 0, 3, 0]
    assert (dataset.testing_labels.sum(0) == 1000).all()


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.filterwarnings("ignore:Class 3 has no training rows")
def test_cifar(classes, protocol, archived):
    edition = "binary" if protocol is None else "python"
    short = "bin" if protocol is None else "py"
    folder = Path("CIFAR_data", f"cifar-10-batches-{short}")
    if classes == 100:
        folder = Path("CIFAR_data", f"cifar-100-{edition}")
    (data, labels), test = write_cifar(folder, classes, protocol)
    if archived:
        with tarfile.open(f"CIFAR_data/cifar-{classes}-{edition}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        shutil.rmtree(folder)
    sets = read(3, f"cifar{classes}", valid_pct=0.2)
    assert_rows(sets, "training", data[:28], np.eye(classes)[labels[:28]])
    assert_rows(sets, "validation", data[28:], np.eye(classes)[labels[28:]])
    assert_rows(sets, "testing", test[0], np.eye(classes)[test[1]])


def test_cifar_pickled_by_python_2():
    """The published files hold their bytes as Python 2 strings, which Python 3 cannot write."""
    write_cifar(Path("CIFAR_data"), 100, 2)
    data = samples(2, (3072,), np.uint8) + 150
    Path("CIFAR_data/test").write_bytes(
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\n"
        b"q\x04K\x00\x85U\x01b\x87Rq\x05(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K"
        b"\x01\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", data.size)
        + data.tobytes()
        + b"tbU\x0bfine_labelsq\x08]q\t(K\x05Kceu."
    )
    assert_rows(read(2, "cifar100"), "testing", data, np.eye(100)[[5, 99]])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (pickle.dumps({"data": MakesAFolder()}), "mkdir, which is refused"),
        (pickle.dumps({"data": np.array([None]), "labels": [1]}), "its type is |O8"),
        (pickle.dumps({"data": np.zeros((1, 3072), "u1"), "labels": [10]}), "label 10 is outside"),
        (pickle.dumps({"data": np.zeros((2, 3072), "u1"), "labels": [1]}), "shape (2, 3072)"),
        (pickle.dumps({"data": np.zeros((1, 3072), "u1")})[:-99], "not a whole pickle"),
        (pickle.dumps([1]), "no entry 'data'"),
        (b"\x80\x02B\xff\xff\xff\x7fabc.", "not a whole pickle"),
        (b"\x80\x02]r\x00\x00\x00\x01.", "claims 16,777,216 objects"),
    ],
    ids=range(8),
)
def test_bad_cifar_pickles(raw, expected):
    write_cifar(Path("CIFAR_data"), 10, 4)
    Path("CIFAR_data/data_batch_2").write_bytes(raw)
    message = cheap_refusal("cifar10")
    assert "data_batch_2" in message and expected in message
    assert not os.path.exists("ran")


def test_incomplete_cifar():
    write_cifar(Path("CIFAR_data"), 10)
    edit("CIFAR_data/data_batch_4.bin", lambda raw: raw[:-1])
    assert "data_batch_4.bin is truncated" in refusal(2, "cifar10")
    os.remove("CIFAR_data/data_batch_4.bin")
    assert "lacks data_batch_4.bin" in refusal(2, "cifar10")


@pytest.mark.parametrize("version", [*CLASSIC, "NETCDF4"])
@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
def test_netcdf(version, dtype):
    data = samples(23, (3, 5), dtype) - np.array(127, dtype)  # -127 is a byte's fill value
    write_netcdf("a.nc", {"y": LABELS, "x": data}, version)
    sets = read(3, "PNetCDF", train_file="a.nc", normalize=2, test_pct=0.2)
    assert_rows(sets, "training", data[:19] / 2, LABELS[:19])
    assert_rows(sets, "testing", data[19:] / 2, LABELS[19:])
    assert sets[0].training_labels.dtype == np.int32


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("unused", [1, 50])
def test_netcdf_names_and_attributes(version, unused):
    data = samples(23, (4,), "i1")
    variables = {"x": data, "z": -data, "y": LABELS, "u": samples(23, (unused,), "i1")}
    write_netcdf("a.nc", variables, version, zlib=True)
    with netCDF4.Dataset("a.nc", "a") as file:
        file["x"].setncatts({"scale_factor": 0.5, "add_offset": 1.0})
        file["z"].setncatts({"_Unsigned": "true"})
    assert "Pass data_variable" in refusal(2, "pnetcdf", train_file="a.nc")
    assert "int8 z(23, 4)" in refusal(2, "pnetcdf", train_file="a.nc", data_variable="w")
    for name, expected in ("x", data / 2 + 1), ("z", (-data).view("u1")):
        sets = read(2, "pnetcdf", train_file="a.nc", data_variable=name)
        assert_rows(sets, "training", expected, LABELS)


@pytest.mark.parametrize("version", [*CLASSIC, "NETCDF4"])
@pytest.mark.parametrize("keep", [-1, 60, 3])
def test_truncated_netcdf(version, keep):
    write_netcdf("a.nc", {"x": samples(23, (5,), "i1"), "y": LABELS}, version)
    edit("a.nc", lambda raw: raw[:keep])
    assert refusal(2, "pnetcdf", train_file="a.nc").startswith("a.nc is truncated")


def test_netcdf_that_claims_too_much():
    write_netcdf("a.nc", {"x": samples(23, (5,)), "y": LABELS})
    edit("a.nc", lambda raw: raw[:4] + struct.pack(">Q", 10**9) + raw[12:])
    assert "claims 1,000,000,000 records" in cheap_refusal("pnetcdf", train_file="a.nc")
    write_netcdf("b.nc", {"x": samples(23, (5,)), "y": LABELS}, "NETCDF4")
    with netCDF4.Dataset("b.nc", "a") as file:
        file["y"][23] = 1
    assert "record 23: x holds netCDF's fill" in refusal(2, "pnetcdf", train_file="b.nc")
    with netCDF4.Dataset("b.nc", "a") as file:
        file["y"][10**9] = 1
    assert "claims shape (1000000001, 5)" in cheap_refusal("pnetcdf", train_file="b.nc")


@pytest.mark.skipif(
    not (shutil.which("ncmpigen") and shutil.which("mpirun.openmpi")),
    reason="needs Debian's pnetcdf-bin and openmpi-bin",
)
def test_cdf5_written_by_pnetcdf():
    Path("a.cdl").write_text(
        "netcdf a { dimensions: n = UNLIMITED ; w = 3 ; variables: byte x(n, w) ; int y(n) ;\n"
        "data: x = 1, 2, 3, 4, 5, 6, 7, 8, 9 ; y = 2, 0, 1 ; }\n"
    )
    subprocess.run(["ncmpigen", "-v", "5", "-o", "a.nc", "a.cdl"], check=True, timeout=60)
    assert Path("a.nc").read_bytes().startswith(b"CDF\x05")
    sets = read(2, "pnetcdf", train_file="a.nc")
    assert_rows(sets, "training", np.arange(1, 10).reshape(3, 3), [2, 0, 1])


def test_hdf5_classes_are_mixed_alike_at_any_rank_count():
    sizes = {"c1": 30, "c2": 10, "c10": 20}
    arrays = {name: samples(n, (2,)) + 100 * i for i, (name, n) in enumerate(sizes.items())}
    write_hdf5("a.h5", arrays, compression="gzip", chunks=(3, 2))
    write_hdf5("b.h5", {"c10": arrays["c10"]})
    (serial,) = read(1, "hdf5", train_file="a.h5")
    data, labels = serial.training_data, serial.training_labels
    for label, name in enumerate(sizes):
        np.testing.assert_array_equal(data[labels[:, label] == 1], arrays[name])
    for ranks in 5, 7:
        sets = read(ranks, "hdf5", train_file="a.h5", test_file="b.h5")
        assert_rows(sets, "training", data, labels)
        assert_rows(sets, "testing", arrays["c10"], np.eye(3)[[2] * 20])
    for dataset in read(5, "hdf5", train_file="a.h5"):
        assert dataset.training_labels.sum(0).tolist() == [6, 2, 4]


def test_hdf5_data_and_labels():
    data, labels = samples(23, (2, 2)), np.sort(LABELS)
    write_hdf5("a.h5", {"x": data, "y": labels, "more/target": labels / 2})
    assert_rows(read(4, "hdf5", train_file="a.h5"), "training", data, np.eye(4)[labels])
    sets = read(4, "hdf5", train_file="a.h5", data_variable="x", label_variable="more/target")
    assert_rows(sets, "training", data, labels / 2)
    message = refusal(2, "hdf5", train_file="a.h5", data_variable="x", label_variable="z")
    assert "called 'z'" in message and "y(23,)" in message
    write_hdf5("b.h5", {"x": data[:, 0, 0], "y": labels})
    assert_rows(read(2, "hdf5", train_file="b.h5"), "training", np.arange(23), np.eye(4)[labels])


@pytest.mark.parametrize("chunks", [None, (10, 4)])
def test_hdf5_that_claims_too_much(chunks):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("cats", (10**10, 4), "f4", chunks=chunks)
    assert "cats claims shape (10000000000, 4)" in cheap_refusal("hdf5", train_file="a.h5")
    edit("a.h5", lambda raw: raw[:-1])
    assert "a.h5 is truncated" in refusal(2, "hdf5", train_file="a.h5")


@pytest.mark.parametrize(("name", "module"), [("hdf5", "h5py"), ("pnetcdf", "netCDF4")])
def test_a_missing_library_names_the_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert "matex-comm[readers]" in refusal(2, name, train_file="a")
