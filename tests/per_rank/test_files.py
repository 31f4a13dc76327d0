"""Files are written once, and every rank sees what the serial script sees."""

import ast
import functools
import http.server
import json
import os
import sys
import tarfile
import threading
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
from launch import launcher, run, run_source

PROGRAMS = Path(__file__).parent / "programs"


def cases(program):
    body = ast.parse((PROGRAMS / program).read_text()).body
    return [node.name for node in body if isinstance(node, ast.FunctionDef) and node.decorator_list]


PLAIN, TENSORFLOW = "files_plain.py", "files_tensorflow.py"
ALL_CASES = [(program, name) for program in (PLAIN, TENSORFLOW) for name in cases(program)]


class Outcome(NamedTuple):
    folder: Path
    before: dict
    reports: list
    downloads: int


def contents(folder):
    """Each path below a folder, with the text of those that hold no times or random names."""
    found = {}
    for root, folders, names in os.walk(folder):
        for path in (Path(root, name) for name in folders + names):
            name = str(path.relative_to(folder))
            if "tfevents" in name:
                name = name.partition("tfevents")[0]
                found[name] = found.get(name, 0) + 1
            elif not name.partition("saved/")[2][:1].isdigit():
                plain = path.suffix in ("", ".txt") and path.is_file() and path.name != "checkpoint"
                found[name] = path.read_text() if plain else None
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A loopback server with one archive. It keeps a list of the requests."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "inside.txt").write_text("inside")
    with tarfile.open(folder / "data.tgz", "w:gz") as archive:
        archive.add(folder / "inside.txt", "inside.txt")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            self.server.requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, server):
    """Runs a program once in each way: "serial", "alone" (see files_cases.py) or "ranks"."""

    failed = set()

    @functools.cache
    def launch(program, way):
        assert (program, way) not in failed, "this launch has failed in an earlier test"
        failed.add((program, way))
        top = tmp_path_factory.mktemp(way)
        folder, reports = top / "work", top / "reports"
        reports.mkdir()
        for name in cases(program):
            (folder / name / "tree/deep").mkdir(parents=True)
            (folder / name / "alias").symlink_to("tree")
            for path in ("old.txt", "tree/a.txt", "tree/deep/b.txt"):
                (folder / name / path).write_text(f"{path}\n")
        before = contents(folder)
        server.requests.clear()
        ranks = {PLAIN: 3, TENSORFLOW: 2}[program] if way == "ranks" else 0
        command = [*launcher(ranks), sys.executable, PROGRAMS / program, reports, way]
        url = f"http://127.0.0.1:{server.server_port}/data.tgz"
        run(command, folder, {"ARCHIVE_URL": url, "no_proxy": "127.0.0.1"})
        seen = [json.loads(path.read_text()) for path in reports.iterdir()]
        assert len(seen) == max(ranks, 1)
        failed.remove((program, way))
        return Outcome(folder, before, seen, len(server.requests))

    return launch


@pytest.mark.parametrize("way", ["alone", "ranks"])
@pytest.mark.parametrize(("program", "name"), ALL_CASES)
def test_every_rank_sees_what_the_serial_script_sees(outcome, program, name, way):
    expected = outcome(program, "serial").reports[0][name]
    if name == "listing_order":  # the order is that of the real folder, where that can be seen
        real = os.listdir(outcome(program, way).folder / name / "tree")
        assert way == "alone" or sorted(real) == sorted(expected)
        expected = sorted(expected) if way == "alone" else real
    for report in outcome(program, way).reports:
        assert report[name] == expected


@pytest.mark.parametrize(("program", "name"), ALL_CASES)
def test_ranks_leave_the_serial_files(outcome, program, name):
    serial, ranks = (contents(outcome(program, way).folder / name) for way in ("serial", "ranks"))
    if name in ("keras_files", "keras_2_files"):  # the logged losses differ in their last digits
        for found in (serial, ranks):
            found["old.txt"] = found["old.txt"].count("\n")
    assert ranks == serial


@pytest.mark.parametrize("program", [PLAIN, TENSORFLOW])
def test_another_rank_changes_nothing_real(outcome, program):
    alone = outcome(program, "alone")
    assert contents(alone.folder) == alone.before


def test_a_download_happens_once(outcome):
    assert outcome(TENSORFLOW, "ranks").downloads == 1


def test_a_broken_save_leaves_the_previous_file_whole(outcome):
    with zipfile.ZipFile(outcome(TENSORFLOW, "ranks").folder / "failed_save/last.keras") as saved:
        assert b"Dense" in saved.read("config.json")
        assert "model.weights.h5" in saved.namelist()


def test_a_script_that_knows_its_rank_loses_nothing(outcome):
    folder = outcome(TENSORFLOW, "ranks").folder / "ranks"
    states = [f"state{n}.{end}" for n in ("", 0, 1) for end in ("index", "data-00000-of-00001")]
    own = ["own{}.keras", "final{}.keras", "parts/{}.csv", "parts/{}.tfrecord"]
    assert set(contents(folder)) == {
        *("config", "log", "once.csv", "common.keras", "parts", *states),
        *(name.format(rank) for name in own for rank in (0, 1)),
    }
    assert sorted((folder / "log").read_text().splitlines()) == ["rank 0", "rank 1"]
    assert (folder / "parts/1.csv").read_text() == "1"
    assert len((folder / "once.csv").read_text().splitlines()) == 2
    common, first, second = ((folder / name).read_bytes() for name in states[1::2])
    assert common == first != second


COUNT_TURNS = """
    import contextlib, os, pathlib, shutil, sys, tempfile, threading
    from matex_comm.replicas import files

    turns = []
    scratch = pathlib.Path("../scratch{rank}").resolve()
    scratch.mkdir()
    files.install({rank}, scratch, lambda: contextlib.nullcontext(turns.append(1)))

    def count(function):
        turns.clear()
        function()
        print(len(turns), end=" ")

    def in_temporary_folder():
        with tempfile.TemporaryDirectory() as folder:
            open(folder + "/file", "w").close()

    def in_thread():
        thread = threading.Thread(target=os.mkdir, args=["threaded"])
        thread.start()
        thread.join()

    count(lambda: os.makedirs("a/b/c"))
    count(lambda: open("a/file", "w").close())
    count(lambda: open("a/file").close())
    count(lambda: shutil.rmtree("a"))
    count(lambda: open(os.devnull, "w").close())
    count(in_temporary_folder)
    count(in_thread)
    assert "tensorflow" not in sys.modules and "h5py" not in sys.modules
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_each_change_takes_one_turn(tmp_path, rank):
    result = run_source(COUNT_TURNS.format(rank=rank), tmp_path / "work", 0)
    assert result.stdout == "1 1 0 1 0 0 0 "


def test_a_walk_of_the_scratch_directory_stays_inside_it(tmp_path):
    """Removing the directory walks it by descriptor, and must not come out at the real root."""
    source = """
        import contextlib, itertools, os, pathlib
        from matex_comm.replicas import files

        os.mkdir("scratch")
        os.symlink("scratch", "link")
        files.install(1, pathlib.Path("scratch"), contextlib.nullcontext)
        os.makedirs("made/inner")
        for top in ("scratch", "link/upper", "link/upper" + os.getcwd()):
            walked = [(r, sorted(inner)) for r, inner, *_ in itertools.islice(os.fwalk(top), 99)]
            with files.untouched():
                assert sorted(walked) == sorted((r, sorted(inner)) for r, inner, _ in os.walk(top))
    """
    run_source(source, tmp_path / "work", 0)


def test_a_full_scratch_disk_names_the_remedy(tmp_path):
    source = """
        import contextlib, os, pathlib, tempfile
        from matex_comm.replicas import files

        files.install(1, pathlib.Path(tempfile.mkdtemp(dir="..")), contextlib.nullcontext)
        with open("results.txt", "w") as stream:
            os.dup2(os.open("/dev/full", os.O_WRONLY), stream.fileno())
            stream.write("lost")
    """
    result = run_source(source, tmp_path / "work", 0, check=False)
    assert result.returncode != 0
    assert "MatexError: no space is left in" in result.stderr
    assert "TMPDIR" in result.stderr


DENIED = """
    import contextlib, os, pathlib, shutil, sys, tempfile
    from matex_comm.replicas import files

    if os.getuid() == 0:
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as top:
        os.chdir(top)
        os.makedirs("scratch")
        os.makedirs("locked/inner")
        pathlib.Path("locked/file").touch(0o444)
        os.chmod("locked", 0o555)
        if {overlay}:
            files.install(1, pathlib.Path("scratch"), contextlib.nullcontext)
        for function, *arguments in [
            (open, "locked/file", "a"),
            (open, "locked/new", "w"),
            (os.makedirs, "locked/a/b"),
            (os.remove, "locked/file"),
            (os.rename, "locked/file", "out"),
            (os.mkdir, "locked/inner"),
            (os.mkdir, "locked/inner/allowed"),
        ]:
            try:
                print(function(*arguments))
            except OSError as error:
                print(repr(error), error)
        print(os.access("locked", os.W_OK), sorted(os.listdir("locked")))
        with files.untouched():
            os.chmod("locked", 0o755)
            shutil.rmtree(top)
        os._exit(sys.stdout.flush() or 0)
"""


def test_permissions_hold_in_the_overlay(tmp_path):
    serial, private = (
        run_source(DENIED.format(overlay=overlay), tmp_path / "work", 0, {"TMPDIR": "/tmp"}).stdout
        for overlay in (False, True)
    )
    assert serial.count("PermissionError") == 5
    assert private == serial
