"""The MATEX_* variables: how they parse, how a bad one stops a job, and their table in the docs."""

import re
import sys
from pathlib import Path

import pytest
from launch import launcher, run, run_source

from matex_comm.runtime import settings
from matex_comm.runtime.errors import MatexError

SCRIPT = "import matex_comm; print('ran')"


def test_the_table_in_the_docs_matches_the_code():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert re.findall(r"^\| `MATEX_.*", page, re.MULTILINE) == [
        f"| `{name}` | {about['default']} | {about['takes']} | {about['sets']} |"
        for name, about in settings.definitions().items()
    ]


def test_the_defaults_shown_are_the_defaults():
    shown = {name: about["default"] for name, about in settings.definitions().items()}
    assert settings.parse({k: v for k, v in shown.items() if v != "unset"}) == settings.Settings()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("fusion_bytes", "4M", 4 << 20),
        ("fusion_bytes", "16 KiB", 16 << 10),
        ("fusion_bytes", "0", 0),
        ("overlap", " Off ", False),
        ("overlap", "", True),
        ("compression", "BF16", "bf16"),
        ("stall_warn", "0.5", 0.5),
    ],
)
def test_values(name, text, value):
    assert getattr(settings.parse({f"MATEX_{name.upper()}": text}), name) == value


@pytest.mark.parametrize(
    "pair", ["FUSION_BYTES=-1", "OVERLAP=2", "BATCH=big", "STALL_WARN=nan", "STALL_ABORT=-3"]
)
def test_a_bad_value_is_named_with_what_it_takes(pair):
    name, text = f"MATEX_{pair}".split("=")
    with pytest.raises(MatexError, match=f"{name}='{text}'") as caught:
        settings.parse({name: text})
    assert settings.definitions()[name]["takes"] in str(caught.value)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MATEX_OVERLAY", "OVERLAP"),
        ("MATEX_FUSION_THRESHOLD", "FUSION_BYTES"),
        ("matex_log", "LOG"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(name, meant):
    with pytest.raises(MatexError, match=f"Did you mean MATEX_{meant}"):
        settings.parse({name: "1"})


@pytest.mark.parametrize("name", ["MATEX_HOME", "MATEX_MODEL"])
def test_a_sites_own_variable_is_left_alone(name):
    assert settings.parse({name: "/opt/matex"}) == settings.Settings()


@pytest.mark.parametrize(("name", "value"), [("MATEX_BATCH", "local"), ("MATEX_FILES", "all")])
def test_served_mode_refuses_a_setting_of_the_other(name, value):
    with pytest.raises(MatexError, match=f"{name}={value} needs every rank to run the script"):
        settings.parse({name: value, "MATEX_MODE": "served"})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MATEX_OVERLAP", "is not valid: it takes 0 or 1"),
        ("MATEX_OVERLAY", "is not a setting. Did you mean"),
    ],
)
def test_a_job_stops_before_the_script_and_says_why(name, message, tmp_path):
    done = run_source(SCRIPT, tmp_path / "run", 2, {name: "maybe"}, check=False)
    assert done.returncode and "ran" not in done.stdout.split()
    assert message in done.stderr and "Traceback" not in done.stderr


def test_ranks_with_different_settings_are_refused(tmp_path):
    python = [sys.executable, "-c", SCRIPT]
    command = [*launcher(1), *python, ":", "-n", "1", "env", "MATEX_OVERLAP=0", *python]
    done = run(command, tmp_path, check=False)
    assert done.returncode and "The ranks disagree on MATEX_OVERLAP" in done.stderr
