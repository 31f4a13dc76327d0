"""Splits, batches, step counts and arguments."""

import itertools

import numpy as np
import pytest
from readers_files import samples, write_csv
from readers_threads import assert_rows, read, refusal

from matex_comm.readers.batches import batch_sizes, count_steps
from matex_comm.readers.csv import index
from matex_comm.runtime.errors import MatexError
from matex_comm.runtime.world import rows_of

DATA, LABELS = samples(100, (2,)), np.arange(100) % 3


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "PIECE_BYTES", 64)
    return write_csv(tmp_path / "rows.csv", DATA, LABELS)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_splits_do_not_depend_on_the_rank_count(path, ranks):
    sets = read(ranks, "csv", train_file=path, valid_pct=0.29, test_pct=0.1, normalize=[2, 4])
    parts = {"training": slice(61), "testing": slice(61, 71), "validation": slice(71, 100)}
    for prefix, part in parts.items():
        assert_rows(sets, prefix, DATA[part] / [2, 4], np.eye(3)[LABELS[part]])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [1, 7, 25, 60])
def test_batches_are_full_and_wrap_around(path, stream, size):
    sets = read(2, "csv", size, size, train_file=path, valid_pct=0.3, test_pct=0.2, stream=stream)
    last = sets[1]
    assert (last.training_data is None) == stream
    for method, rows in [
        (last.next_train_batch, range(25, 50)),
        (last.next_test_batch, range(60, 70)),
        (last.next_validation_batch, range(85, 100)),
    ]:
        order = itertools.cycle(rows)
        for _ in range(30):
            batch, expected = method(), list(itertools.islice(order, size))
            assert isinstance(batch, list)
            np.testing.assert_array_equal(batch[0], DATA[expected])
            np.testing.assert_array_equal(batch[1], np.eye(3)[LABELS[expected]])


def test_batches_follow_arrays_that_the_script_replaces(path):
    (dataset,) = read(1, "csv", 4, train_file=path)
    dataset.next_train_batch()[0][:] = -1
    dataset.training_data = dataset.training_data.reshape(100, 2, 1)
    np.testing.assert_array_equal(dataset.next_train_batch()[0], DATA[4:8, :, None])
    assert dataset.training_data.min() == 0


def test_every_rank_covers_its_rows_in_the_same_number_of_steps():
    for ranks, batch, extra in itertools.product(range(1, 6), range(1, 7), range(40)):
        rows = ranks + extra
        steps = count_steps(rows, ranks, batch)
        for rank in range(ranks):
            mine = len(range(rows)[rows_of(rank, rows, ranks)])
            sizes = list(batch_sizes(mine, batch, steps))
            assert (len(sizes), sum(sizes)) == (steps, mine)
            assert 1 <= min(sizes) <= max(sizes) <= max(batch, 2)


def test_a_loop_length_that_differs_between_ranks_is_pointed_out(path):
    with pytest.warns(UserWarning, match=r"33 or 34 rows.*steps\(\)"):
        read(3, "csv", 17, train_file=path)[0].next_train_batch()


def test_a_class_that_is_held_out_whole_is_pointed_out(tmp_path):
    path = write_csv(tmp_path / "sorted.csv", DATA, np.sort(LABELS))
    with pytest.warns(UserWarning, match="Class 2 has no training rows"):
        read(2, "csv", train_file=path, valid_pct=0.4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"data_name": "tsv"}, "data_name='tsv' is unknown"),
        ({"data_name": "mnist"}, "Pass data_directory"),
        ({"data_name": "mnist", "train_file": None}, "downloads nothing"),
        ({"train_file": None}, "no file to read"),
        ({"train_file": "absent.csv"}, "absent.csv cannot be opened"),
        ({"train_file": ["a.csv"]}, "is not a path"),
        ({"valid_pct": 20}, "For 20%, pass 0.2"),
        ({"valid_pct": 0.5, "test_pct": 0.5}, "no rows to train on"),
        ({"valid_pct": 0.02}, "2 validation rows for 3 rank(s)"),
        ({"test_pct": 0.1, "test_file": "rows.csv"}, "already supplies them"),
        ({"test_file": "wide.csv"}, "wide.csv has samples of shape (3,)"),
        ({"normalize": 0}, "normalize=0 cannot divide"),
        ({"train_batch_size": 0}, "train_batch_size=0"),
        ({"delim": "ab"}, "delim='ab'"),
        ({"delim": ";"}, "separated by ';'"),
    ],
)
def test_bad_arguments(path, monkeypatch, options, expected):
    monkeypatch.chdir(path.parent)
    write_csv(path.with_name("wide.csv"), samples(5, (3,)), [1] * 5)
    assert expected in refusal(3, **{"data_name": "csv", "train_file": path, **options})


def test_batches_need_a_size_and_rows(path):
    (dataset,) = read(1, "csv", train_file=path)
    with pytest.raises(MatexError, match="train_batch_size=None"):
        dataset.next_train_batch()
    with pytest.raises(MatexError, match="no test rows"):
        dataset.next_test_batch()
