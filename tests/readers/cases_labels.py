"""Small files with the labels that scientists have, and what `DataSet` must make of each."""

from dataclasses import dataclass, field
from pathlib import Path

import h5py
import netCDF4
import numpy as np
from readers_files import write_hdf5, write_netcdf

ROWS = 48
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(10, 800, (ROWS, 2)) / 8
NAMES = ["setosa", "sibérica", "virginica"]
# The class that sorts first lies in the last rank's rows alone.
Y = np.r_[np.tile([2, 1], 20), [0] * 8]
WORDS, ONE_HOT = np.array(NAMES, object)[Y], np.eye(3)[Y]
REALS = np.r_[np.arange(40), RANDOM.integers(1, 10**7, 8) / 8 + 1 / 64]  # whole at first
COUNTS = RANDOM.integers(0, 5000, ROWS, np.int32)
AGES, SICK = RANDOM.integers(30, 84, ROWS), np.arange(ROWS) % 2
GAPS = np.isin(np.arange(ROWS), [0, 17, 18, 47])
FIELD = RANDOM.integers(0, 99, (ROWS, 2, 3)).astype("f4")
FORMATS = {".csv": "csv", ".h5": "hdf5", ".nc": "pnetcdf"}
LAST, VALUES = {"label_column": -1}, {"label_kind": "values"}
NO_LABEL = "has 4 row(s) with no label, the first in "


@dataclass
class Case:
    write: object  # a function of the path
    options: dict = field(default_factory=dict)
    data: object = None
    labels: object = None  # None for a file that is refused
    class_names: list | None = None
    said: tuple = ()  # in the notices, or in the error


def csv(*columns, header=None):
    rows = zip(*(np.asarray(column, object) for column in columns))
    lines = [header] * bool(header) + [",".join(map(str, row)) for row in rows]
    return lambda path: Path(path).write_text("\n".join(lines) + "\n", "utf-8")


def hdf5(**arrays):
    return lambda path: write_hdf5(path, arrays)


def netcdf(version="NETCDF3_CLASSIC", fill_value=None, **arrays):
    return lambda path: write_netcdf(path, arrays, version, fill_value=fill_value)


def netcdf_strings(words):
    def write(path):
        with netCDF4.Dataset(write_netcdf(path, {"x": X}, "NETCDF4"), "a") as file:
            file.createVariable("species", str, "sample")[:] = words

    return write


def climate(version, labelled=True, attributes=True):
    def write(path):
        with netCDF4.Dataset(path, "w", format=version) as file:
            for name, size in {"time": None, "bnds": 2, "y": 2, "x": 3}.items():
                file.createDimension(name, size)
            time = file.createVariable("time", "f8", "time")
            time[:] = np.arange(ROWS)
            file.createVariable("time_bnds", "f8", ("time", "bnds"))[:] = X
            tas = file.createVariable("tas", "f4", ("time", "y", "x"))
            tas[:] = FIELD
            if attributes:
                time.bounds, tas.coordinates = "time_bnds", "height year"
                file.createVariable("height", "f4", ("time", "y", "x"))[:] = FIELD + 1
                file.createVariable("year", "i4", "time")[:] = COUNTS
            if labelled:
                file.createVariable("regime", "i4", "time")[:] = Y

    return write


def gaps(values, marker):
    values = values.copy()
    values[GAPS] = marker
    return values


def encoded(words):
    return np.char.encode(words.astype(str), "utf-8")


def characters(words):
    return encoded(words).view("S1").reshape(ROWS, -1)


IDS = [f"St. {i}" for i in range(ROWS)]
PEOPLE = csv(IDS, *X.T, WORDS, header="name,a,b,kind")
SERIES = netcdf(fill_value=-99, x=gaps(X[:, 0], -99), y=gaps(REALS, -99))
SERIES_ROWS = X[~GAPS, 0], REALS[~GAPS], None, (NO_LABEL + "record 0. They are left out.",)
NAMED = {"data_variable": "x", "label_variable": "y"}
WIDE = np.tile(X, 300).astype("f4")
CLASSES = X, ONE_HOT, NAMES, ("with 3 classes ('setosa', 'sibérica', 'virginica').",)
SOME_CLASSES = X[~GAPS], ONE_HOT[~GAPS], NAMES, (NO_LABEL,)
STRINGS = h5py.string_dtype()

CASES = {
    "words last.csv": Case(csv(*X.T, WORDS), LAST, *CLASSES),
    "words first.csv": Case(csv(WORDS, *X.T), {}, *CLASSES),
    "words by name.csv": Case(
        csv(X[:, 0], WORDS, X[:, 1], header="a,kind,b"), {"label_column": "kind"}, *CLASSES
    ),
    "words not named.csv": Case(csv(*X.T, WORDS), said=("holds text such as", "label_column=2")),
    "words.h5": Case(hdf5(x=X, species=WORDS.astype(STRINGS)), {}, *CLASSES),
    "words of fixed length.h5": Case(hdf5(x=X, label=encoded(WORDS), ids=IDS), {}, *CLASSES),
    "words.nc": Case(netcdf_strings(WORDS), {}, *CLASSES),
    "words as characters.nc": Case(netcdf(x=X, species=characters(WORDS)), {}, *CLASSES),
    "words as values.csv": Case(csv(*X.T, WORDS), LAST | VALUES, said=("which is no number",)),
    "real last.csv": Case(csv(*X.T, REALS), LAST, X, REALS, said=("as stored",)),
    "real first.csv": Case(csv(REALS, *X.T, header="target,a,b"), {}, X, REALS),
    "real before inputs.csv": Case(csv(REALS, *X.T, header="energy,x1,x2"), {}, X, REALS),
    "real anywhere.csv": Case(csv(*X.T, REALS), said=("holds real values", "label_column=2")),
    "real with a word.csv": Case(
        csv(*X.T, [*REALS[:-1], "<0.5"]), LAST, said=("line 48: the label is '<0.5', but at",)
    ),
    "real with units.csv": Case(
        csv(*X.T, [f"{y} kg" for y in REALS]), LAST, said=("identifiers or numbers with a unit",)
    ),
    "real.h5": Case(hdf5(x=X, y=REALS), {}, X, REALS),
    "real.nc": Case(netcdf(x=X, y=REALS), {}, X, REALS),
    "counts.csv": Case(csv(*X.T, COUNTS), LAST | VALUES, X, COUNTS),
    "counts.h5": Case(hdf5(x=X, y=COUNTS), VALUES, X, COUNTS),
    "counts.nc": Case(netcdf(x=X, y=COUNTS), {}, X, COUNTS),
    "counts unexplained.h5": Case(hdf5(x=X, y=COUNTS), said=("label_kind='values'",)),
    "ages unexplained.csv": Case(csv(*X.T, AGES), LAST, said=("may not be class numbers",)),
    "classes.nc": Case(
        netcdf(x=X, y=Y.astype("i4")), {"label_kind": "classes"}, X, ONE_HOT, [0, 1, 2]
    ),
    "classes as floats.h5": Case(
        hdf5(x=X, y=Y[:, None] * 1.0), {"label_kind": "classes"}, X, ONE_HOT, [0, 1, 2]
    ),
    "classes with codes.csv": Case(
        csv(*X.T, Y * 50 - 7), LAST | {"label_kind": "classes"}, X, ONE_HOT, [-7, 43, 93]
    ),
    "classes of any spelling.csv": Case(
        csv(*X.T, np.array(["1", "2a", "NA"])[Y]),
        LAST | {"label_kind": "names"},
        X,
        ONE_HOT,
        ["1", "2a", "NA"],
    ),
    "ages first.csv": Case(
        csv(AGES, X[:, 0], SICK),
        said=("the first column has", "the last, label_column=2, seems to hold 2 classes"),
    ),
    "ages first, as data.csv": Case(
        csv(AGES, X[:, 0], SICK), LAST, np.c_[AGES, X[:, 0]], np.eye(2)[SICK], [0, 1]
    ),
    "ages first, as values.csv": Case(
        csv(AGES, X[:, 0], SICK), {"label_column": 0} | VALUES, np.c_[X[:, 0], SICK], AGES
    ),
    "names.csv": Case(PEOPLE, LAST, said=("0 ('name')", "data_columns=['a', 'b']")),
    "names left out.csv": Case(PEOPLE, LAST | {"data_columns": ["a", "b"]}, *CLASSES),
    "names left out by number.csv": Case(
        csv(Y, *X.T, IDS),
        {"label_column": 0, "data_columns": [2, 1]},
        X[:, ::-1],
        ONE_HOT,
        [0, 1, 2],
    ),
    "names first.csv": Case(csv(IDS, *X.T, Y), said=("as identifiers do", "label_column=3")),
    "names.h5": Case(hdf5(x=X, y=Y, ids=IDS), {}, X, ONE_HOT, [0, 1, 2]),
    "names.nc": Case(netcdf(x=X, y=COUNTS, ids=characters(np.array(IDS))), {}, X, COUNTS),
    "no label in a series.nc": Case(SERIES, NAMED, *SERIES_ROWS),
    "no label, with fill_value.nc": Case(SERIES, NAMED | {"fill_value": 0}, *SERIES_ROWS),
    "no label, never written.nc": Case(
        netcdf(
            x=gaps(WIDE, netCDF4.default_fillvals["f4"]).repeat(2, axis=1),
            y=gaps(COUNTS, netCDF4.default_fillvals["i4"]),
        ),
        {},
        WIDE[~GAPS].repeat(2, axis=1),
        COUNTS[~GAPS],
        said=(NO_LABEL,),
    ),
    "no label among words.nc": Case(netcdf_strings(gaps(WORDS, "")), {}, *SOME_CLASSES),
    "no label among words.h5": Case(hdf5(x=X, y=encoded(gaps(WORDS, ""))), {}, *SOME_CLASSES),
    "no label among words.csv": Case(csv(*X.T, gaps(WORDS, "")), LAST, *SOME_CLASSES),
    "no label.h5": Case(
        hdf5(x=gaps(X, np.nan), y=gaps(REALS, np.nan)), {}, X[~GAPS], *SERIES_ROWS[1:]
    ),
    "no label.csv": Case(
        csv(*gaps(X.astype(object), "NA").T, gaps(REALS.astype(object), "NA"), header="a,b,c"),
        LAST,
        X[~GAPS],
        REALS[~GAPS],
        said=(NO_LABEL + "line 2",),
    ),
    "no label at all.h5": Case(hdf5(x=X, y=REALS * np.nan), said=("no rows that have a label",)),
    "climate.nc": Case(climate("NETCDF3_CLASSIC"), {}, FIELD, Y),
    "climate, cut down.nc": Case(climate("NETCDF4", attributes=False), {}, FIELD, Y),
    "climate.h5": Case(climate("NETCDF4"), {}, FIELD, ONE_HOT, [0, 1, 2]),
    "climate without labels.nc": Case(
        climate("NETCDF3_CLASSIC", labelled=False),
        said=("has 0 variables that could be the label, beside the data 'tas'",),
    ),
}
