"""Installs that a site's module makes, in a Python that does not have our hook of its own."""

import os
import sys
import venv
from pathlib import Path

import pytest
from launch import launcher, run

import matex_comm

ROOT = Path(matex_comm.__file__).parents[1]
TRAIN = """
print("the first line")
import sitecustomize, matex_comm
print(matex_comm.size(), getattr(sitecustomize, "NAME", None))
"""


@pytest.fixture
def target(tmp_path):
    """A folder as `pip install --target` leaves it, and a bare Python beside it."""
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "site").mkdir()
    folder = tmp_path / "target"
    (folder / "matex_comm").mkdir(parents=True)
    for part in (ROOT / "matex_comm").iterdir():
        (folder / "matex_comm" / part.name).symlink_to(part)
    (folder / "matex_comm.pth").write_text(
        (Path(__file__).parents[2] / "matex_comm.pth").read_text()
    )
    return folder


def launch(folder, *paths):
    libraries = [path for path in sys.path if path.endswith("-packages")]
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, *libraries])),
        "LD_LIBRARY_PATH": os.pathsep.join([f"{sys.prefix}/lib", os.getenv("LD_LIBRARY_PATH", "")]),
    }
    return run([*launcher(2), folder / "bare/bin/python", "train.py"], folder, env).stdout


def test_a_sitecustomize_that_adds_our_folder(target, tmp_path):
    adding = f"import site; site.addsitedir({str(target)!r}); NAME = 'theirs'"
    (tmp_path / "site" / "sitecustomize.py").write_text(adding)
    assert launch(tmp_path, tmp_path / "site") == "the first line\n2 theirs\n"


def test_our_folders_on_pythonpath_before_the_sites_sitecustomize(target, tmp_path):
    (tmp_path / "site" / "sitecustomize.py").write_text("NAME = 'theirs'")
    paths = target / "matex_comm" / "hook", target, tmp_path / "site"
    assert launch(tmp_path, *paths) == "the first line\n2 theirs\n"
