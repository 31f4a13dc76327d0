"""Arrays that cannot fit are refused before they are read."""

import gzip

import numpy as np
import pytest
from launch import run_source
from readers_files import samples, write_csv, write_hdf5, write_netcdf
from readers_threads import assert_rows, read, refusal

from matex_comm.readers import memory, shard
from matex_comm.readers.csv import rows

DATA, LABELS = samples(4000, (25,)), np.arange(4000, dtype=np.int32) % 2  # 400 kB
FORMATS = {"a.csv": "csv", "a.csv.gz": "csv", "a.h5": "hdf5", "a.nc": "pnetcdf"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Writes the files of a pretended /proc and /sys/fs/cgroup."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "groups")

    def write(free_kb, files=None):
        meminfo = f"MemAvailable: {free_kb} kB\nSwapFree: 0 kB\n"
        for name, text in {"proc/meminfo": meminfo, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_comes_first_and_its_remedies_work(host, tmp_path, monkeypatch, name):
    text = write_csv(tmp_path / "a.csv", DATA, LABELS).read_bytes()
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text, 1))
    write_hdf5("a.h5", {"x": DATA, "y": LABELS})
    write_netcdf("a.nc", {"x": DATA, "y": LABELS})
    host(250)
    with monkeypatch.context() as unread:
        unread.delattr(shard.Shard, "load")
        unread.delattr(rows, "parse")
        message = refusal(1, FORMATS[name], train_file=name)
    assert message.startswith(f"The arrays of {name} need at least")
    assert "stream=True" in message and "MATEX_BATCH=local" in message
    (streamed,) = read(1, FORMATS[name], 4000, train_file=name, stream=True)
    np.testing.assert_array_equal(streamed.next_train_batch()[0], DATA)
    sets = read(2, FORMATS[name], train_file=name, label_kind="values")
    assert_rows(sets, "training", DATA, LABELS)


def test_one_hot_labels_count(host):
    write_hdf5("a.h5", {"x": DATA, "y": np.arange(4000) % 500})
    host(5000)
    assert "need at least 8 MB, but the host's" in refusal(1, "hdf5", train_file="a.h5")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "groups/job/step/memory.max": "max\n",
            "groups/job/memory.max": "9000\n",
            "groups/job/memory.current": "5000\n",
            "groups/job/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/job\n4:memory:/unseen/by/a/container\n",
            "groups/memory/memory.limit_in_bytes": "9000\n",
            "groups/memory/memory.usage_in_bytes": "5000\n",
            "groups/memory/memory.stat": "total_active_file 1000\ntotal_inactive_file 2000\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_control_group_limits_but_its_cached_files_do_not(host, files):
    host(1000, files)
    assert memory.available() == (7000, "the job's memory limit (cgroup)")


def test_ulimit_in_a_served_job(tmp_path):
    write_hdf5(tmp_path / "a.h5", {"x": np.zeros((400, 250_000), "u1"), "y": LABELS[:400]})
    source = """
        import resource, h5py
        from matex_comm import DataSet

        used = int(open("/proc/self/status").read().split("VmSize:")[1].split()[0]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000, resource.RLIM_INFINITY))
        DataSet("hdf5", train_file="../a.h5")
    """
    result = run_source(source, tmp_path / "job", 2, check=False)
    assert result.returncode == 1
    assert "need at least 400 MB, but ulimit -v leaves" in result.stderr
