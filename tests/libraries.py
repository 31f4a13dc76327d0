"""The examples, and others' libraries, give at 2 ranks what they give alone. Nothing is edited.

`tox -e libraries-mpich,libraries-openmpi` installs those libraries and runs this.
"""

import re
import sys
from pathlib import Path

import pytest
from launch import launcher, run

EXAMPLES = Path(__file__).parent.parent / "examples"
TF_2 = {"DDE_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "1"}
TF_1 = {**TF_2, "DDE_BACKEND": "tensorflow.compat.v1"}
PROGRAMS = {
    "DeepXDE on TF 2": ("libraries/burgers.py --epochs 2", TF_2),
    "DeepXDE on TF 1": ("libraries/burgers.py --epochs 2", TF_1),
    "KerasTuner": ("libraries/tuner.py --trials 2", {}),
    "Recommenders": ("libraries/recommender.py --epochs 2", {}),
    "diffusion": ("diffusion.py --epochs 2", {}),
    "GAN": ("gan.py --epochs 1", {}),
    "graph network": ("graph_network.py --epochs 1", {}),
    "FeatureSpace": ("feature_space.py --epochs 1", {}),
    "volume": ("volume.py --epochs 1 --side 24", {}),
    "field": ("field.py --epochs 1 --latitudes 46", {}),
    "sequence": ("sequence.py --epochs 1 --length 512", {}),
}
NUMBER = r"-?\d+\.\d+"


def outcome(name, folder, ranks):
    (command, env), folder = PROGRAMS[name], folder / str(ranks)
    script, *options = command.split()
    folder.mkdir()
    env = {**env, "MATEX_LOG": "info"}
    result = run([*launcher(ranks), sys.executable, EXAMPLES / script, *options], folder, env, 600)
    lines = re.findall(r"^(?:epoch|trial|result).*", result.stdout, re.MULTILINE)
    files = sorted(path.relative_to(folder) for path in folder.rglob("*"))
    return "\n".join(lines), files, result.stderr


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_as_serial(name, tmp_path):
    (want, own_files, _), (got, files, said) = (outcome(name, tmp_path, n) for n in (0, 2))
    print(want, got, sep="\n\n")
    assert "result" in want and re.sub(NUMBER, "#", got) == re.sub(NUMBER, "#", want)
    ours, theirs = ([float(n) for n in re.findall(NUMBER, text)] for text in (got, want))
    assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-6)
    assert files == own_files
    assert said.count("matex: 2 ranks on 1 host") == 1
    assert int(re.search(r"(\d+)% of the arithmetic was divided", said)[1]) >= 95
    assert "runs whole" not in said, said
