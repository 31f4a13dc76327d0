"""Writes small data files in every format. The first value of row i is i, modulo 100."""

import gzip
import pickle
import struct

import numpy as np


def samples(rows, shape, dtype=np.float32):
    data = np.random.default_rng(0).integers(0, 100, (rows, *shape))
    data.reshape(rows, -1)[:, 0] = np.arange(rows) % 100
    return data.astype(dtype)


def write_csv(path, data, labels):
    path.write_text("".join(f"{y},{','.join(map(str, x))}\n" for x, y in zip(data, labels)))
    return path


def write_mnist(folder, rows=(60, 11), pack=False):
    folder.mkdir()
    written = []
    for prefix, count in zip(("train", "t10k"), rows):
        data, labels = samples(count, (28, 28), np.uint8), np.arange(count, dtype=np.uint8) % 7
        for name, array in (f"{prefix}-images-idx3", data), (f"{prefix}-labels-idx1", labels):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            raw = header + array.tobytes()
            path = folder / f"{name}-ubyte{'.gz' if pack else ''}"
            path.write_bytes(gzip.compress(raw) if pack else raw)
        written.append((data[..., None], labels))
    return written


def write_cifar(folder, classes, protocol=None):
    """The binary edition, or with a pickle `protocol` the Python one."""
    folder.mkdir(parents=True)
    data, labels = samples(42, (3072,), np.uint8), np.arange(42) * 7 % classes
    parts = {"train": slice(35), "test": slice(35, 42)}
    if classes == 10:
        parts = {f"data_batch_{i + 1}": slice(7 * i, 7 * i + 7) for i in range(5)}
        parts["test_batch"] = slice(35, 42)
    for name, part in parts.items():
        if protocol is None:
            coarse = [np.full(len(labels[part]), 3)] * (classes == 100)
            table = np.column_stack([*coarse, labels[part], data[part]])
            (folder / f"{name}.bin").write_bytes(table.astype(np.uint8).tobytes())
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            batch = {b"data": data[part], key: labels[part].tolist(), b"batch_label": b"x"}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return (data[:35], labels[:35]), (data[35:], labels[35:])


def write_netcdf(path, variables, version="NETCDF3_64BIT_DATA", **options):
    import netCDF4

    with netCDF4.Dataset(path, "w", format=version) as file:
        file.title = "unaligned"
        file.createDimension("sample", None)
        for name, array in variables.items():
            inner = [file.createDimension(f"{name}{i}", n) for i, n in enumerate(array.shape[1:])]
            file.createVariable(name, array.dtype, ["sample", *inner], **options)[:] = array
    return path


def write_hdf5(path, datasets, **options):
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in datasets.items():
            file.create_dataset(name, data=array, **options)
    return path
