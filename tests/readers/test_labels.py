"""The labels of a CSV file are the column that was meant, or a message says how to name it."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from readers_threads import assert_rows, read, read_aloud, refusal

RANDOM = np.random.default_rng(0)
Y = np.arange(150) % 3
WHOLE, DECIMALS = RANDOM.integers(0, 9, (150, 4)), RANDOM.random((150, 4)).round(5) + 0.000001


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(header, *columns, name="a.csv"):
        np.savetxt(name, np.column_stack(columns), "%.7g", ",", header=header, comments="")
        return {"data_name": "csv", "train_file": name}

    return save


def test_the_digits_of_scikit_learn():
    path = Path(find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz"
    table = np.loadtxt(path, delimiter=",")
    message = refusal(2, "csv", train_file=path)
    assert "is 0 in every row, while the last, label_column=64, seems to hold 10 classes" in message
    assert "If the labels are in another column, pass label_column" in message
    sets, said = read_aloud(2, "csv", train_file=path, label_column=-1)
    assert_rows(sets, "training", table[:, :64], np.eye(10)[table[:, 64].astype(int)])
    assert said == f"The labels are label_column=64 of {path}, with 10 classes."


@pytest.mark.parametrize(
    "header", ["x1,x2,y", "age,size,y", "0,1,target", "# x1,x2,y", "Survey\nx1,x2,y\ncm,cm,-"]
)
def test_a_header_that_puts_the_label_last(save, header):
    file = save(header, WHOLE[:, :2], Y)
    name = "target" if "target" in header else "y"
    assert f"Pass label_column={name!r} if that holds the labels" in refusal(2, **file)
    for column in name.upper(), 2, -1:
        sets, said = read_aloud(2, **file, label_column=column)
        assert_rows(sets, "training", WHOLE[:, :2], np.eye(3)[Y])
        assert said == f"The labels are label_column=2 ({name!r}) of a.csv, with 3 classes."
    assert_rows(
        read(1, **file, label_column=0), "training", np.c_[WHOLE[:, 1], Y], np.eye(9)[WHOLE[:, 0]]
    )


def test_a_middle_column_is_found_in_each_file_and_streamed(save):
    file = save("a,b,kind,c", DECIMALS[:, :2], Y, DECIMALS[:, 2])
    save("kind,a,b,c", Y, DECIMALS[:, :3], name="b.csv")
    assert "pass label_column" in refusal(1, **file)
    options = {"test_file": "b.csv", "label_column": "kind", "stream": True}
    (dataset,), said = read_aloud(1, **file, **options, train_batch_size=150, test_batch_size=150)
    for data, labels in dataset.next_train_batch(), dataset.next_test_batch():
        np.testing.assert_allclose(data, DECIMALS[:, :3], rtol=1e-6)
        np.testing.assert_array_equal(labels, np.eye(3)[Y])
    assert "=2 ('kind') of a.csv; label_column=0 ('kind') of b.csv, with 3 classes" in said


@pytest.mark.parametrize(
    ("first", "values", "cause"),
    [
        ("Id", np.arange(1, 151), "the first column, 'Id', has 150 different values in 150 rows"),
        ("PatientID", np.arange(150) % 100, "has 100 different values in 150 rows"),
        ("specimen", np.arange(150)[::-1], "has 150 different values in 150 rows"),
        ("Unnamed: 0", np.arange(150), "is called 'Unnamed: 0', as when pandas"),
        ("", np.arange(150), "has no name, as when pandas"),
    ],
)
def test_identifiers_are_not_classes(save, first, values, cause):
    file = save(f"{first},a,kind", values, DECIMALS[:, 0], Y)
    for options in {}, {"skip_rows": 1}:
        message = refusal(3, **file, **options)
        assert (options or cause in message) and "pass label_column" in message
    sets, said = read_aloud(3, **file, label_column="kind")
    assert_rows(sets, "training", np.c_[values, DECIMALS[:, 0]], np.eye(3)[Y])
    assert ("seems to number the rows, and is part of the data" in said) == (first != "specimen")


@pytest.mark.parametrize(
    ("header", "labels", "data"),
    [
        ("id,a,b", Y, DECIMALS[:, :2]),
        ("digit,x,y", Y, WHOLE[:, :2]),
        ("label,a,b", np.arange(150), DECIMALS[:, :2]),
        ("label,a,b", 0 * Y, WHOLE[:, :2]),
        ("", 0 * Y, DECIMALS),
        ("", Y, np.r_[[[0, 0]], DECIMALS[1:, :2]]),
        ("", Y, np.r_[[[0, 1]], DECIMALS[1:, :2]]),
        ("", Y, np.r_[[[5, 7]], WHOLE[1:, :2] / 2 + 3]),
        ("", Y, np.r_[[[1, 2]], WHOLE[1:, :2] % 3]),
    ],
)
def test_a_credible_first_column_and_first_row_are_believed(save, header, labels, data):
    sets = read(2, **save(header, labels, data))
    assert_rows(sets, "training", data, np.eye(labels.max() + 1)[labels])


def test_files_must_agree_on_the_order_of_their_columns(save):
    file = save("kind,a,b", Y, WHOLE[:, :2])
    save("kind,b,a", Y, WHOLE[:, :2], name="b.csv")
    message = refusal(2, **file, test_file="b.csv")
    assert "b.csv has the column 'b' where a.csv has 'a'" in message
    assert "their columns in the same order" in message


def test_training_on_one_class_of_two(save):
    file = save("", 0 * Y, WHOLE)
    save("", Y % 2, WHOLE, name="b.csv")
    assert_rows(read(2, **file, test_file="b.csv"), "training", WHOLE, np.eye(2)[0 * Y])


@pytest.mark.parametrize(
    ("header", "data"),
    [
        ("0,1,2,3,4", WHOLE),
        ("0,1,2,3,4", WHOLE[:3]),
        ("1,2,3,4,5", WHOLE),
        ("0,1,2", WHOLE[:, :2] + 3),
        ("0,1", DECIMALS[:, :1]),
        ("Survey\n0,1,2,3,4", WHOLE),
        ("0,400,410", DECIMALS[:, :2]),
        ("0,400,410", DECIMALS[:3, :2]),
        ("0,400,410", (DECIMALS[:, :2] * 100).round() * 8 + 0.25),
        ("0,410.5,400.5", DECIMALS[:, :2]),
        ("0,2019,2020", WHOLE[:, :2]),
    ],
)
def test_a_header_of_numbers_is_not_read_as_a_row(save, header, data):
    labels, line = Y[: len(data)], header.count("\n") + 1
    file = save(header, labels, data)
    assert f"it may name the columns or be a row. Pass skip_rows={line} for a header" in refusal(
        2, **file
    )
    assert_rows(read(2, **file, skip_rows=line), "training", data, np.eye(3)[labels])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"label_column": 3}, "has 3 columns, so there is no label_column=3"),
        ({"label_column": -4}, "no label_column=-4"),
        ({"label_column": "2"}, "has no column called '2'. Its header has 'kind', 'a', 'a'"),
        ({"label_column": "a"}, "line 1: 2 columns are called 'a'"),
        ({"label_column": 1.0}, "label_column=1.0 is not a column"),
        ({"label_column": 2, "label_kind": "classes"}, "which is no class"),
        ({"label_kind": "regression"}, "label_kind='regression' is unknown"),
        ({"data_columns": "a"}, "data_columns='a' is not a list of columns"),
        ({"data_columns": []}, "data_columns=[] is not a list of columns"),
        ({"data_columns": [1.5]}, "data_columns[0]=1.5 is not a column"),
        ({"data_columns": [1, 3]}, "so there is no 3 for data_columns"),
        ({"data_columns": ["b"]}, "has no column called 'b'"),
        ({"data_columns": [0, 1]}, "data_columns includes column 0, which is taken for the labels"),
        ({"data_columns": [1]}, "data_columns leaves out other columns than column 0"),
        ({"data_columns": [1], "data_name": "hdf5"}, "applies to 'csv' files"),
        ({"label_column": 0, "data_name": "hdf5"}, "label_column=0 applies to 'csv' files"),
        ({"fill_value": 0}, "fill_value=0 applies to 'pnetcdf' files"),
        ({"fill_value": "0", "data_name": "pnetcdf"}, "fill_value='0' is not a number"),
        ({"data_variable": {"test": "x"}}, "splits that have a file: 'train'"),
    ],
)
def test_bad_choices(save, options, expected):
    assert expected in refusal(2, **save("kind,a,a", Y, DECIMALS[:, :2]) | options)
