"""What acts on the world acts once and every rank sees its outcome, or the job says otherwise."""

import functools
import http.server
import json
import os
import re
import shutil
import sqlite3
import sys
import threading

import h5py
import pytest
from launch import launcher, run, run_source
from test_files import PROGRAMS, cases
from test_files_generated import in_folders

PROGRAM = "files_effects.py"
WAYS = {"serial": "a", "shared": "aa", "separate": "ab"}


class Tracker(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(self.path)
        if self.path != "/drop":
            self.send_response(403 if self.path == "/deny" else 201)
            self.send_header("X-Count", len(self.server.posts))
            self.end_headers()
            self.wfile.write(self.path.encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Tracker) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def populate(folder):
    for name in cases(PROGRAM):
        (folder / name / "tree").mkdir(parents=True)
        (folder / name / "old.txt").write_text("old")
    (folder / "large_files_are_not_copied/large0").write_bytes(bytes(6 << 20))
    with h5py.File(folder / "virtual_dataset/source.h5", "w") as source:
        source["x"] = [1, 2]
    database = sqlite3.connect(folder / "live.db")
    database.executescript("pragma journal_mode=wal; create table runs as select 7")
    for end in ("db", "db-wal"):
        shutil.copy(folder / f"live.{end}", folder / f"database_of_a_killed_program/killed.{end}")
    database.close()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, server):
    @functools.cache
    def launch(way):
        top, folders, server.posts = tmp_path_factory.mktemp(way), WAYS[way], []
        for name in ("reports", "scratch"):
            (top / name).mkdir()
        for folder in set(folders):
            populate(top / folder)
        (top / "input").write_text('name\n{"rate": 0.1}\n' + "row\n" * 5000)
        command = [sys.executable, PROGRAMS / PROGRAM, top / "reports", server.url, way]
        command = in_folders(top, folders, command)
        env = {"TMPDIR": str(top / "scratch"), "no_proxy": "127.0.0.1"}
        env |= {"MATEX_STALL_WARN": "2", "MATEX_LOG": "error"}
        env["PAUSE"] = "2.5" if way == "shared" else "0"
        result = run(["sh", "-c", '"$@" < ../input', "sh", *command], top / "a", env, 120, False)
        seen = [json.loads(path.read_text()) for path in (top / "reports").iterdir()]
        disk = {
            str(path.relative_to(top)): path.is_file() and path.stat().st_size
            for path in (top / "a").rglob("*")
        }
        return result, seen, disk, server.posts

    def checked(way):
        result, seen, *rest = launch(way)
        assert (result.returncode, len(seen)) == (0, len(WAYS[way])), result.stderr
        return result, seen, *rest

    return checked


@pytest.mark.parametrize("way", ["shared", "separate"])
@pytest.mark.parametrize("name", cases(PROGRAM))
def test_every_rank_sees_the_serial_outcome(outcome, name, way):
    [expected] = outcome("serial")[1]
    assert [seen[name] for seen in outcome(way)[1]] == [expected[name]] * 2


@pytest.mark.parametrize("way", ["shared", "separate"])
def test_the_world_ends_as_it_does_alone(outcome, way):
    result, _, disk, posts = outcome(way)
    assert disk == outcome("serial")[2]
    assert posts == ["/urllib", "/requests", "/deny", "/drop"]
    assert "runs a command" not in result.stderr
    assert "HTTP" not in result.stderr
    assert "at a command" not in result.stderr  # as a stall report would say


def test_what_cannot_happen_once_is_named_with_its_line(tmp_path, server):
    source = f"""\
        import http.client, os, socket, threading, matex_comm
        def in_thread():
            os.system("echo thread >> log")
        thread = threading.Thread(target=in_thread)
        thread.start(), thread.join()
        connection = http.client.HTTPConnection("127.0.0.1", {server.server_port})
        connection.request("POST", "/raw", b"loss"), connection.getresponse()
        socket.create_connection(("127.0.0.1", {server.server_port})).close()
        from matex_comm.runtime import world
        for rank in (0, 1):
            if world.current().rank == rank:
                os.system(f"echo only {{rank}} >> log")
            world.current().numbers(0, "a step")
        os.system(f"echo rank {{matex_comm.rank()}} >> log")
    """
    server.posts = []
    said = run_source(source, tmp_path / "work", 2, timeout=60).stderr
    assert "script.py:3: a thread or a worker process runs a command, so that happens 2" in said
    assert "so that happens 2 times, once a rank" in said
    assert "script.py:7: an HTTP POST goes to 127.0.0.1" in said
    assert f"script.py:8: every rank connects to 127.0.0.1:{server.server_port}" in said
    assert "script.py:12: rank 1 on" in said and "by itself, as rank 0 is not at this line" in said
    assert said.count("script.py:") == 4
    lines = sorted((tmp_path / "work/log").read_text().splitlines())
    assert lines == ["only 0", "only 1", "rank 0", "rank 1", "thread", "thread"]


def test_a_timeline_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    source, env = "import matex_comm; print('went on')", {"MATEX_TIMELINE": str(tmp_path)}
    result = run_source(source, tmp_path / "work", 2, env, timeout=60, check=False)
    assert f"MATEX_TIMELINE='{tmp_path}' cannot be written: Is a directory" in result.stderr
    assert (result.returncode != 0, "went on" in result.stdout) == (True, False)


def test_a_benchmark_too_large_for_the_memory_is_refused(tmp_path):
    mebibytes = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    command = [*launcher(2), "matex", "bench", "--largest", mebibytes]
    result = run(command, tmp_path, timeout=60, check=False)
    assert result.returncode != 0
    assert re.search(rf"--largest {mebibytes} needs \d+ MiB on each rank", result.stderr)
