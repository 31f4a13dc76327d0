"""Missing cells, unwritten records and open record counts in netCDF files."""

from pathlib import Path

import netCDF4
import numpy as np
import pytest
from readers_files import samples, write_netcdf
from readers_threads import assert_rows, read, read_aloud, refusal

from matex_comm.readers import source

FILE = {"data_name": "pnetcdf", "train_file": "a.nc"}
LABELS = np.arange(23, dtype=np.int32) % 4
PACKED = {"scale_factor": 0.001, "add_offset": 20.0}
HOLES = [2, 2, 20], [0, 3, 1]
versions = pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])


@pytest.fixture(autouse=True)
def small_blocks_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(source, "BLOCK_BYTES", 100)
    monkeypatch.chdir(tmp_path)


def write(version, dtype, marker, fill=None, **attributes):
    """A file with `marker` in three cells. Returns the data as netCDF4 reads it."""
    stored = samples(23, (4,), dtype)
    stored[HOLES] = marker
    with netCDF4.Dataset("a.nc", "w", format=version) as file:
        file.createDimension("n", None)
        file.createDimension("w", 4)
        data = file.createVariable("x", dtype, ("n", "w"), fill_value=fill)
        data[:] = stored
        data.setncatts(attributes)
        file.createVariable("y", "i4", ("n",), fill_value=-1)[:] = LABELS
        return data[:]


@versions
@pytest.mark.parametrize(
    ("dtype", "marker", "attributes"),
    [
        ("i2", -32767, {"fill": -32767, **PACKED}),
        ("i2", -8, {"missing_value": np.int16([-9, -8]), **PACKED}),
        ("i2", 500, {"valid_range": np.int16([0, 100]), **PACKED}),
        ("f4", netCDF4.default_fillvals["f4"], {"fill": netCDF4.default_fillvals["f4"]}),
        ("f8", np.nan, {"fill": np.nan}),
    ],
)
def test_missing_cells_are_counted_and_kept_or_replaced(version, dtype, marker, attributes):
    expected = write(version, dtype, marker, **attributes)
    sets, said = read_aloud(3, **FILE)
    assert_rows(sets, "training", expected.filled(marker), LABELS)
    assert "a.nc: x has 3 missing cell(s), the first in record 2." in said
    sets, said = read_aloud(2, **FILE, fill_value=7.5, normalize=2, valid_pct=0.2)
    assert_rows(sets, "training", expected.filled(7.5)[:19] / 2, LABELS[:19])
    assert "3 missing cell(s)" in said and "replaced by fill_value=7.5" in said


@pytest.mark.parametrize("attributes", [{}, {"valid_range": np.float32([19, 21])}])
def test_a_packed_value_that_nothing_marks_is_a_value(attributes):
    write("NETCDF3_CLASSIC", "i2", -32767, **PACKED, **attributes)
    (dataset,), said = read_aloud(1, **FILE)
    np.testing.assert_allclose(dataset.training_data[HOLES], -12.767, rtol=1e-6)
    assert "missing" not in said


def test_an_undeclared_default_fill_needs_a_fill_value():
    expected = write("NETCDF3_CLASSIC", "f4", netCDF4.default_fillvals["f4"])
    assert "record 2: x holds netCDF's fill value" in refusal(2, **FILE)
    assert_rows(read(2, **FILE, fill_value=np.nan), "training", expected.filled(np.nan), LABELS)


def test_a_stream_tells_of_missing_cells_once(capfd):
    expected = write("NETCDF3_CLASSIC", "i2", -32767, -32767, **PACKED)
    _, last = read(2, **FILE, train_batch_size=11, stream=True)
    for _ in range(2):
        np.testing.assert_allclose(last.next_train_batch()[0], expected.filled()[12:], rtol=1e-6)
    assert (
        capfd.readouterr().err.count("1 missing cell(s) in one block, the first in record 20") == 1
    )


@versions
@pytest.mark.parametrize(("dtype", "fill"), [("f4", -999), ("f4", np.nan), ("i2", None)])
def test_an_unwritten_record_is_named(version, dtype, fill):
    data, file = write(version, dtype, 1, fill), FILE | {"data_variable": "x"}
    with netCDF4.Dataset("a.nc", "a") as stored:
        stored["y"][23] = 1
    assert "record 23: x holds netCDF's fill value throughout" in refusal(2, **file)
    sets = read(2, **file, fill_value=0)
    assert_rows(sets, "training", np.r_[data, [[0] * 4]], np.r_[LABELS, 1])
    with netCDF4.Dataset("a.nc", "a") as stored:
        stored["y"][25] = 1
    sets, said = read_aloud(2, **file, fill_value=0)
    assert_rows(sets, "training", np.r_[data, [[0] * 4] * 2], np.r_[LABELS, 1, 1])
    assert "a.nc has 1 row(s) with no label, the first in record 24" in said


def test_a_missing_cell_of_a_label_is_named_and_never_replaced():
    data, labels = samples(5, (2,)), np.float32([[1, 2], [3, -9], [-9, -9], [4, 5], [6, 7]])
    write_netcdf("a.nc", {"x": data, "y": labels}, fill_value=-9)
    sets, said = read_aloud(2, **FILE, data_variable="x", label_variable="y", fill_value=0)
    assert_rows(sets, "training", data[[0, 1, 3, 4]], labels[[0, 1, 3, 4]])
    assert "y has 1 missing cell(s), the first in record 1" in said


@pytest.mark.parametrize("stream", [False, True])
def test_splits_and_shards_count_only_the_rows_that_have_a_label(stream):
    data, labels = samples(40, (3,)), np.arange(40, dtype=np.int32)
    labels[[0, 1, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 25, 33, 39]] = -9
    write_netcdf("a.nc", {"x": data, "y": labels}, fill_value=-9)
    kept = labels[labels >= 0]
    for ranks in 1, 4, 5:
        sets = read(
            ranks, "pnetcdf", 20 // ranks, 1, train_file="a.nc", valid_pct=0.2, stream=stream
        )
        got = [np.concatenate(part) for part in zip(*(d.next_train_batch() for d in sets))]
        assert got[0][:, 0].tolist() == got[1].tolist() == kept[:20].tolist()
        assert sets[0].next_validation_batch()[1].tolist() == [kept[20]]


@pytest.mark.parametrize("unused", [1, 50])
@pytest.mark.parametrize(
    ("version", "width"),
    [("NETCDF3_CLASSIC", 4), ("NETCDF3_64BIT_OFFSET", 4), ("NETCDF3_64BIT_DATA", 8)],
)
def test_a_streaming_record_count(version, width, unused):
    data = samples(23, (3,), "i1")
    write_netcdf("a.nc", {"u": samples(23, (unused,)), "x": data, "y": LABELS}, version)
    raw = Path("a.nc").read_bytes()
    raw = raw[:4] + b"\xff" * width + raw[4 + width :]
    Path("a.nc").write_bytes(raw)
    assert_rows(read(3, **FILE, data_variable="x"), "training", data, LABELS)
    assert Path("a.nc").read_bytes() == raw
    Path("a.nc").write_bytes(raw[:-2])
    assert "a.nc is truncated" in refusal(2, **FILE, data_variable="x")
