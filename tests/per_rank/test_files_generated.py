"""Random work on files that ends in a failure: the disk, and all that ranks read, are as alone.

For more seeds: `python tests/test_files_generated.py FIRST LAST`.
"""

import sys
import tempfile
from pathlib import Path

import pytest
from launch import launcher, run
from programs.files_generated import disk, populate

PROGRAM = Path(__file__).parent / "programs/files_generated.py"
SEQUENCES = 3
FAILURES = [
    "exception on all",
    "segfault on the last",
    "SIGKILL on all",
    "exception on the last",
    "none",
    "os._exit on the last",
    "SIGABRT on all",
]


def in_folders(top, folders, command):
    """A command for one rank in each of these working directories, or alone if there is one."""
    parts = [w for name in folders for w in (":", "-n", 1, "-wdir", top / name, *command)]
    return [launcher(1)[0], *parts[1:]] if len(folders) > 1 else command


def outcome(top, seed, folders):
    """The status, what each rank saw, and each folder's content. `folders` has one a rank."""
    (top / "reports").mkdir(parents=True)
    for folder in set(folders):
        for sequence in range(SEQUENCES):
            populate(top / folder / str(sequence))
    failure = FAILURES[seed % len(FAILURES)]
    command = [sys.executable, PROGRAM, top / "reports", seed, SEQUENCES, failure]
    command = in_folders(top, folders, command)
    result = run(command, top / folders[0], timeout=120, check=False)
    assert (result.returncode == 0) == (failure == "none"), result.stderr
    seen = [(top / f"reports/{rank}").read_text().splitlines() for rank in range(len(folders))]
    return seen, [disk(top / folder) for folder in folders]


@pytest.mark.parametrize(("seed", "folders"), list(enumerate(["aa", "ab", "aab", "aa"])))
def test_same_as_serial(tmp_path, seed, folders):
    [expected], [serial] = outcome(tmp_path / "serial", seed, "a")
    seen, disks = outcome(tmp_path / "ranks", seed, folders)
    assert len(expected) > 25 * (SEQUENCES - 1)
    for rank, lines in enumerate(seen):
        for line, wanted in zip(lines, expected):
            assert line == wanted, f"rank {rank}:\n{line}\n{wanted}"
        assert len(lines) == len(expected)
    assert disks[0] == serial
    for sequence in range(SEQUENCES):
        populate(tmp_path / "untouched" / str(sequence))
    for folder, found in zip(folders, disks):
        assert folder == "a" or found == disk(tmp_path / "untouched")


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        folders = ["aa", "ab", "aab"][seed % 3]
        with tempfile.TemporaryDirectory() as top:
            try:
                test_same_as_serial(Path(top), seed, folders)
                print(seed, folders, "same", flush=True)
            except AssertionError as error:
                print(seed, folders, "DIFFERS", error, flush=True)
