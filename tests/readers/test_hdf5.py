"""Which arrays of an HDF5 file are read, and arrays whose rows lie in other files."""

import os

import h5py
import numpy as np
import pytest
from readers_files import samples, write_hdf5
from readers_threads import assert_rows, read, read_aloud, refusal

FILE = {"data_name": "hdf5", "train_file": "a.h5"}
VIRTUAL = {"data_name": "hdf5", "train_file": "set/a.h5"}
X, Y = samples(12, (3,)) + 1, np.arange(12) % 3


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    os.mkdir("set")


def write_virtual(path, sources, rows=12, sliced=False):
    layout = h5py.VirtualLayout((rows, 3), "f4")
    for i, name in enumerate(sources):
        part = h5py.VirtualSource(name, "x", (12 // len(sources), 3))
        size = part.shape[0]
        layout[i * size : (i + 1) * size] = part[:size, :3] if sliced else part
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = np.arange(rows) % 3


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (os.remove, "is missing: there is no such file"),
        (lambda path: write_hdf5(path, {"z": X[6:]}), "is missing: the file has no such array"),
        (lambda path: write_hdf5(path, {"x": X[8:]}), "has shape (4, 3), which is too small"),
        (lambda path: os.truncate(path, 100), "cannot be read"),
    ],
)
def test_a_virtual_dataset_needs_its_sources(damage, expected, sliced):
    write_hdf5("set/one.h5", {"x": X[:6]})
    write_hdf5("set/two.h5", {"x": X[6:]})
    write_virtual("set/a.h5", ["one.h5", "two.h5"], sliced=sliced)
    assert_rows(read(2, **VIRTUAL), "training", X, np.eye(3)[Y])
    damage("set/two.h5")
    assert f"its source x in two.h5 {expected}" in refusal(2, **VIRTUAL)


def test_sources_of_sources_and_moved_folders():
    write_hdf5("set/one.h5", {"x": X})
    write_virtual("set/inner.h5", [os.path.abspath("old/one.h5")])
    write_virtual("set/a.h5", ["inner.h5"])
    assert_rows(read(2, **VIRTUAL), "training", X, np.eye(3)[Y])
    os.remove("set/one.h5")
    assert "old/one.h5 is missing" in refusal(2, **VIRTUAL)


def test_a_source_in_the_same_file_and_an_unlimited_mapping():
    write_hdf5("a.h5", {"raw/x": X}, maxshape=(None, 3))
    layout = h5py.VirtualLayout((12, 3), "f4", maxshape=(None, 3))
    part = h5py.VirtualSource(".", "raw/x", (12, 3), maxshape=(None, 3))
    layout[: h5py.h5s.UNLIMITED] = part[: h5py.h5s.UNLIMITED]
    with h5py.File("a.h5", "a") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = Y
    assert_rows(read(2, **FILE), "training", X, np.eye(3)[Y])


def test_rows_without_a_source_and_a_class_behind_a_broken_link():
    write_hdf5("set/one.h5", {"x": X})
    write_virtual("set/a.h5", ["one.h5"], rows=14)
    assert "is a virtual dataset, and row 12 has no source" in refusal(2, **VIRTUAL)
    write_hdf5("a.h5", {"cats": X, "dogs": X, "owls": X})
    with h5py.File("a.h5", "a") as file:
        file["eels"] = h5py.ExternalLink("eels.h5", "x")
    assert "eels is a link to x in eels.h5, which is missing" in refusal(2, **FILE)


@pytest.mark.parametrize(
    ("data", "labels"),
    [("data", "targets"), ("X", "Y"), ("trainImages", "trainMasks"), ("spectra", "labels")],
)
def test_data_and_targets_of_equal_shape(data, labels):
    write_hdf5("a.h5", {data: X, labels: X / 2})
    sets, said = read_aloud(2, **FILE)
    assert_rows(sets, "training", X, X / 2)
    assert said == f"The labels are label_variable={labels!r} of a.h5, as stored, not as classes."


@pytest.mark.parametrize(
    "names",
    [("clean", "noisy"), ("mask", "no_mask"), ("other_images", "target_images"), ("x", "y", "z")],
)
def test_other_names_are_classes_with_a_remedy_that_works(names):
    write_hdf5("a.h5", {name: X + 100 * i for i, name in enumerate(names)})
    (dataset,), said = read_aloud(1, **FILE)
    for i in range(len(names)):
        rows = dataset.training_labels[:, i] == 1
        np.testing.assert_array_equal(dataset.training_data[rows], X + 100 * i)
    assert f"datasets of a.h5, with {len(names)} classes {names}" in said
    assert dataset.class_names == list(names)
    assert "pass data_variable and label_variable" in said
    sets = read(2, **FILE, data_variable=names[1], label_variable=names[0])
    assert_rows(sets, "training", X + 100, X)


@pytest.mark.parametrize("test_file", ["a.h5", "b.h5"])
def test_each_split_has_names_of_its_own(test_file):
    train, test = {"train_x": X[:8], "train_y": Y[:8]}, {"test_x": X[8:], "test_y": Y[8:]}
    write_hdf5("a.h5", train | test if test_file == "a.h5" else train)
    write_hdf5("b.h5", test)
    sets, said = read_aloud(2, **FILE, test_file=test_file)
    assert_rows(sets, "training", X[:8], np.eye(3)[Y[:8]])
    assert_rows(sets, "testing", X[8:], np.eye(3)[Y[8:]])
    assert f"'train_y' of a.h5; label_variable='test_y' of {test_file}, with 3 classes" in said


def test_names_can_be_given_for_each_split():
    write_hdf5("a.h5", {"train_x": X, "train_y": Y, "test_x": -X, "test_y": Y[::-1]})
    assert "2 pairs of data and labels" in refusal(2, **FILE, validation_file="a.h5")
    write_hdf5("b.h5", {"p": X + 1, "q": Y, "weights": Y})
    files = FILE | {"test_file": "b.h5"}
    message = refusal(2, **files, data_variable="train_x", label_variable="train_y")
    assert "b.h5 has no array of numbers called 'train_x'" in message and "a dict" in message
    names = {"data_variable": {"test": "train_x"}, "label_variable": {"test": "train_y"}}
    message = refusal(2, **FILE | {"train_file": "b.h5", "test_file": "a.h5"}, **names)
    assert "b.h5 does not tell which arrays are data and labels" in message
    data, labels = {"train": "train_x", "test": "p"}, {"train": "train_y", "test": "q"}
    sets = read(2, **files, data_variable=data, label_variable=labels)
    assert_rows(sets, "training", X, np.eye(3)[Y])
    assert_rows(sets, "testing", X + 1, np.eye(3)[Y])
