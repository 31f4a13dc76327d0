"""The commands in the manual run, its links lead somewhere, and its messages are the real ones."""

import ast
import re
import sys
from pathlib import Path

import nbformat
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
    for line in sorted({line for line in lines if not line.startswith(("pip ", "make ", "tox "))}):
        has_own_tests = re.search(r"matex (doctor|verify)|ipynb|ipython", line)
        yield pytest.param(line, marks=[pytest.mark.slow] if has_own_tests else [])


@pytest.mark.parametrize("command", list(commands()))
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
        spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells, metadata = [nbformat.v4.new_code_cell(WITHOUT_KERAS)], {"kernelspec": spec}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
        nbformat.write(notebook, tmp_path / "train.ipynb")
        homes = dict.fromkeys(("JUPYTER_DATA_DIR", "IPYTHONDIR"), str(tmp_path))
        run(["sh", "-c", command], tmp_path, homes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def documented_messages():
    """The first column of the troubleshooting page. In it, `...` and `N` stand for any text."""
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`[^|]*)\|", page, re.MULTILINE)
    return [message for cell in cells for message in re.findall(r"`([^`]+)`", cell)]


def has(text, message):
    parts = (re.escape(part.strip()) for part in re.split(r"\.\.\.|\bN\b", message))
    return re.search(".*".join(parts), text, re.DOTALL)


def text_of(node):
    """The fixed parts of an expression's strings."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return (
        "\0"
        if isinstance(node, ast.FormattedValue)
        else "".join(map(text_of, ast.iter_child_nodes(node)))
    )


def expected_texts(node):
    """A test's strings, but for its docstrings and for what it expects not to find."""
    if isinstance(node, ast.Constant | ast.JoinedStr):
        yield text_of(node)
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn):
        return
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from expected_texts(child)


def test_a_test_expects_each_documented_message():
    tests = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("tests/**/cases_*.py")]
    texts = {text for path in tests for text in expected_texts(ast.parse(path.read_text()))}
    messages = documented_messages()
    assert len(messages) > 50
    assert [message for message in messages if not any(has(t, message) for t in texts)] == []


def test_each_notice_is_documented():
    """Those whose text stands in the call."""
    speakers, messages = (
        ("notice", "error", "end_job", "take_last_word", "_say"),
        documented_messages(),
    )
    notices = {
        f"{path.relative_to(ROOT)}:{node.lineno}": text_of(node.args[-1])
        for path in ROOT.glob("matex_comm/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and node.args
        and ast.unparse(node.func).rpartition(".")[2] in speakers
    }
    worded = {place: text for place, text in notices.items() if len(text.split()) > 6}
    assert len(worded) > 20
    assert [
        place for place, text in worded.items() if not any(has(text, m) for m in messages)
    ] == []
