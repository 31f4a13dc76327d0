"""What sites have: modules that install into a Python without our hook, and networks."""

import os
import re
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


@pytest.fixture
def on_adapters(tmp_path):
    """Runs a command on two pretend hosts, whose adapters have these states and rates."""

    def launch_with(ports, *words):
        for name, (state, rate) in ports.items():
            (port := tmp_path / "adapters" / name / "ports" / "1").mkdir(parents=True)
            (port / "state").write_text(f"{state}\n")
            (port / "rate").write_text(f"{rate} Gb/sec (4X EDR)\n")
        (tmp_path / "on_adapters.py").write_text(ON_ADAPTERS)
        command = [*launcher(3), sys.executable, "on_adapters.py", *words]
        return run(command, tmp_path, {"_MATEX_HOSTS": "a,a,b"}, timeout=120)

    return launch_with


# With no import statement, the process becomes a rank only in the last line.
ON_ADAPTERS = """
import importlib, pathlib, sys
importlib.import_module("matex_comm.runtime.network").ADAPTERS = pathlib.Path("adapters")
sys.exit(importlib.import_module("matex_comm.cli").main()) if sys.argv[1:] else None
importlib.import_module("matex_comm").size()
"""
FAST = {"mlx5_0": ("4: ACTIVE", "0.001"), "mlx5_1": ("4: ACTIVE", "900000")}
SLOW = {"mlx5_0": ("4: ACTIVE", "0.001"), "mlx5_1": ("1: DOWN", "900000")}


@pytest.mark.parametrize("ports", [FAST, SLOW, {}], ids=["fast", "slow", "none"])
def test_the_first_line_gives_the_link_and_says_if_the_adapter_is_far_faster(on_adapters, ports):
    said = on_adapters(ports).stderr
    assert re.search(r"3 ranks on 2 hosts.*, at [\d.]+ Gbit/s between hosts", said)
    assert ("far below the 900000 Gbit/s of the adapter mlx5_1" in said) == (ports is FAST)


def test_doctor_says_if_the_adapter_is_far_faster_than_the_link(on_adapters):
    said = on_adapters(FAST, "doctor", "--no-tensorflow").stdout
    assert re.search(r"note +link +MPI moves .* --enable-mt", said)


def test_the_batch_script_asks_for_gpus_by_the_node():
    script = (Path(__file__).parents[2] / "examples" / "train.sbatch").read_text()
    assert "--gpus-per-node" in script and "--gpus-per-task=" not in script
