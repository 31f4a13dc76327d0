"""File work without TensorFlow. Each folder starts with old.txt, tree/, and a link to tree/."""

import bz2
import glob
import gzip
import logging
import multiprocessing
import os
import pickle
import runpy
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from os import listdir
from pathlib import Path

import numpy as np
from files_cases import attempt, case, engage, run


def everything(top="."):
    return sorted(
        (os.path.join(root, name), attempt(Path(root, name).read_text) if name in names else None)
        for root, folders, names in os.walk(top)
        for name in folders + names
    )


@case
def modes():
    with open("old.txt", "a") as log:
        log.write("more")
    with open("tree/a.txt", "r+") as patch:
        patch.write("A")
    with open(b"new.txt", "xb", buffering=0) as new:
        new.write(b"new")
    Path("tree/deep/b.txt").write_text("replaced")
    os.truncate("new.txt", 2)
    with open(Path("new.txt")) as stream:
        return log.name, new.name, stream.name, stream.read(), everything()


@case
def errors():
    os.mkdir("made")
    Path("made/file").touch()
    os.remove("tree/a.txt")
    paths = [
        "old.txt",
        "tree",
        "made",
        "made/file",
        "none",
        "none/x",
        "old.txt/x",
        "tree/a.txt",
        "",
    ]
    seen = [attempt(lambda p: os.stat(p) and None, path) for path in [*paths, "made/file/"]]
    seen += [attempt(lambda p: Path(p).read_text(), path) for path in paths]
    seen += [attempt(lambda p: sorted(listdir(p)), path) for path in paths]
    seen += [attempt(os.rmdir, path) for path in paths]
    seen += [attempt(os.mkdir, path) for path in paths[:4] + paths[5:7]]
    seen += [attempt(open, path, "x") for path in paths[:4] + paths[5:7]]
    seen += [attempt(open, path, "r+") for path in ("none", "tree", b"tree/a.txt")]
    seen += [attempt(os.remove, path) for path in ("tree", "made", "none", "tree/a.txt")]
    pairs = [("none", "old.txt"), ("old.txt", "none/x"), ("made", "tree"), ("tree", "old.txt")]
    seen += [attempt(os.rename, *pair) for pair in [*pairs, ("old.txt", "made")]]
    return seen, attempt(open, "old.txt", "wq"), attempt(open, None, "w"), everything()


@case
def renames():
    os.rename("tree", "moved")
    seen = [everything(), os.path.exists("alias")]
    os.makedirs("tree/deep")
    Path("draft").write_text("draft")
    os.replace("draft", "old.txt")
    os.rename("old.txt", "old.txt")
    shutil.move("moved/a.txt", "tree")
    Path("moved").rename("tree/deep")
    return seen, everything()


@case
def trees():
    shutil.copytree("tree", "copy")
    shutil.copy2("old.txt", "copy/deep")
    shutil.rmtree("tree")
    seen = everything()
    os.mkdir("tree")
    shutil.rmtree("copy/deep")
    os.makedirs("x/y/z")
    os.removedirs("x/y/z")
    return seen, everything(), attempt(shutil.rmtree, "none"), attempt(os.makedirs, "copy")


@case
def listings():
    Path("tree/c.txt").touch()
    Path("tree/a.txt").unlink()
    Path("tree/new").mkdir()
    with os.scandir("tree") as entries:
        kinds = sorted((e.name, e.path, e.is_dir(), e.is_file(), e.is_symlink()) for e in entries)
    found = [glob.glob("**/*.txt", recursive=True), Path().glob("tree/*"), Path("tree").rglob("*")]
    found += [os.listdir(b"tree"), os.listdir(), Path("alias").iterdir()]
    return kinds, [sorted(map(str, paths)) for paths in found]


@case
def links():
    Path("alias/through.txt").write_text("through")
    os.mkdir("run")
    os.symlink("run", "latest")
    os.symlink(os.path.abspath("old.txt"), "run/absolute")
    with open("latest/absolute", "a") as stream:
        stream.write("!")
    os.link("tree/a.txt", "hard")
    Path("hard").write_text("both")
    os.symlink("loop", "loop")
    os.remove("alias")
    facts = os.readlink("latest"), os.path.realpath("latest/absolute"), os.path.islink("latest")
    return facts, Path("latest/../old.txt").read_text(), os.path.exists("loop"), everything()


@case
def metadata():
    os.chmod("old.txt", 0o750)
    os.utime("old.txt", (1, 2))
    os.chmod("tree", 0o755)
    status = os.stat("old.txt")
    return status.st_mode, status.st_mtime, os.access("old.txt", os.X_OK), everything()


@case
def working_directory():
    os.makedirs("made/inner")
    os.chdir("made/inner")
    Path("here").write_text(Path("../../old.txt").read_text())
    seen = os.getcwd(), str(Path.cwd()), os.path.abspath("here"), os.listdir()
    os.chdir("../..")
    return seen, everything()


@case
def descriptors():
    os.mkdir("made")
    for folder in ("tree", "made"):
        fd = os.open(folder, os.O_RDONLY)
        os.close(os.open("empty", os.O_CREAT | os.O_WRONLY, dir_fd=fd))
        os.rename("empty", "renamed", src_dir_fd=fd, dst_dir_fd=fd)
        names = sorted(os.listdir(fd))
        os.close(fd)
    with open(os.devnull, "w") as null, open(os.dup(null.fileno()), "w") as again:
        again.write("nothing")
    return names, sorted(root for root, *_ in os.fwalk(".")), everything()


@case
def temporaries():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "generated.py").write_text("VALUE = 7")
        sys.path.insert(0, folder)
        value = __import__("generated").VALUE, runpy.run_path(f"{folder}/generated.py")["VALUE"]
    os.mkdir("made")
    with tempfile.NamedTemporaryFile(dir="made"), tempfile.TemporaryFile(dir="made"):
        count = len(os.listdir("made"))
    for where in (".", None):
        with tempfile.NamedTemporaryFile("w", dir=where, delete=False) as draft:
            draft.write("whole")
        shutil.move(draft.name, f"made/from_{where}")
    return value, count, os.path.exists(folder), everything()


@case
def archives():
    for module in (gzip, bz2):
        with module.open(f"text.{module.__name__}", "wt") as stream:
            stream.write("packed")
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("text.bz2")
    with tarfile.open("all.tgz", "w:gz") as archive:
        archive.add("tree")
    shutil.unpack_archive("all.zip", "out")
    shutil.unpack_archive("all.tgz", "out")
    with bz2.open("out/text.bz2") as stream:
        return stream.read(), everything("out/tree")


@case
def logs_and_databases():
    handler = logging.FileHandler("old.txt")
    handler.emit(logging.makeLogRecord({"msg": "logged"}))
    handler.close()
    for value in (1, 2):
        database = sqlite3.connect("runs.db")
        database.execute("create table if not exists runs (loss)")
        database.execute("insert into runs values (?)", (value,))
        database.commit()
        database.close()
    reader = sqlite3.connect("file:runs.db?mode=ro", uri=True)
    return Path("old.txt").read_text(), reader.execute("select * from runs").fetchall()


@case
def arrays():
    np.save("a.npy", np.arange(4))
    np.load("a.npy", mmap_mode="r+")[0] = 9
    np.savetxt("a.txt", [1.5, 2.5])
    np.savez("a.npz", x=[3])
    np.arange(3.0).tofile("a.bin")
    read = np.load("a.npy"), np.loadtxt("a.txt"), np.load("a.npz")["x"], np.fromfile("a.bin")
    return [array.tolist() for array in read]


@case
def tables_and_plots():
    import pandas as pd
    from matplotlib import image

    os.mkdir("out")
    for mode in "wa":
        pd.DataFrame({"x": [1, 2]}).to_csv("out/t.csv", mode=mode, header=mode == "w", index=False)
    image.imsave("out/p.png", np.eye(3))
    return pd.read_csv("out/t.csv")["x"].tolist(), image.imread("out/p.png").shape


@case
def hdf5_and_netcdf():
    import h5py
    import netCDF4

    for name in "xy":
        with h5py.File(Path("a.h5"), "a") as store:
            store[name] = [1]
    for name, mode in ("xw", "ya"):
        with netCDF4.Dataset("a.nc", mode) as data:
            data.createDimension(name, 2)
    with h5py.File("a.h5") as store, netCDF4.Dataset("a.nc") as data:
        seen = list(store), os.path.abspath(store.filename), list(data.dimensions)
        missing = attempt(netCDF4.Dataset, "none.nc"), "scratch" in attempt(h5py.File, "a.h5", "x")
        return seen, isinstance(data, netCDF4.Dataset), missing


def write_part(number):
    Path(f"parts/{number}").write_text(str(number))


@case
def threads_and_children():
    os.mkdir("parts")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_part, range(4)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(write_part, [4, 5])
        pool.map(os.remove, ["parts/0"])
    return everything(), pickle.loads(pickle.dumps(open)) is open


@case
def slow_rank():
    """Rank 0 must not run ahead and make what the others are about to look for."""
    seen = []
    for _ in range(3):
        time.sleep(0.05 * (os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"))
        seen.append((os.path.exists("flag"), Path("old.txt").read_text()))
        Path("flag").touch()
        with open("old.txt", "a") as stream:
            stream.write("+")
        os.remove("flag")
    return seen


@case
def listing_order():
    for number in range(12):
        Path(f"tree/{number * 7919}").touch()
    return sorted(os.listdir("tree")) if "alone" in sys.argv else os.listdir("tree")


if __name__ == "__main__":
    engage()
    run()
