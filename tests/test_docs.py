"""The commands in the manual run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest
from launch import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_KERAS = """
import keras, numpy as np
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((96, 3)), np.ones(96), batch_size=8)
"""
WITHOUT_KERAS = "import matex_comm; assert matex_comm.size() > 1"  # starts ten times sooner


def commands():
    """All but those that install the project or run these tests."""
    blocks = (re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES)
    lines = (line.split("  #")[0].strip() for b in blocks for line in "".join(b).splitlines())
    return sorted({line for line in lines if not line.startswith(("pip ", "make ", "tox "))})


@pytest.mark.parametrize("command", commands())
def test_a_command_runs(command, tmp_path):
    (tmp_path / "package").mkdir()
    for script in ("train.py", "package/train.py"):
        (tmp_path / script).write_text(WITH_KERAS if "verify" in command else WITHOUT_KERAS)
    if re.search(r"\b(perf|tests|examples)/|matex (bench|plan)", command):
        # These take minutes, so check only that their files and options exist.
        words = command.split()
        files = [word for word in words if re.fullmatch(r"\w+/\w+\.(py|sh)", word)]
        assert all((ROOT / file).exists() for file in files)
        if flags := [word for word in words if word.startswith("--")]:
            tool = words[words.index("matex") :][:2] if "matex" in words else None
            usage = run([*(tool or [sys.executable, files[0]]), "--help"], ROOT).stdout
            assert all(flag in usage for flag in flags)
    else:
        run(["sh", "-c", command], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
