"""The plans that ranks with GPUs would make, for Keras's `fit` with its defaults."""

import json
import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
from launch import run

PROGRAM = Path(__file__).parent / "programs" / "gpu_plans.py"
ROOT = Path(__file__).parents[2]
WORKLOADS = runpy.run_path(str(ROOT / "perf/harness/workloads.py"))["WORKLOADS"]
EXAMPLES = [path.stem for path in ROOT.glob("examples/*.py") if "model.fit(" in path.read_text()]
SCRIPTS = [
    *(f"benchmark {name}" for name in WORKLOADS if not name.endswith(("_full", "_50m"))),
    *(f"example {name}" for name in sorted(EXAMPLES)),
]
# These have one input that every rank needs whole, or that the planner does not cut.
ONE_WHOLE_INPUT = {
    "benchmark transformer": "the token ids, by which each rank updates its table",
    "benchmark transformer_adam": "the same",
    "benchmark language": "the same",
    "benchmark sequence": "the signal, which is padded before it is cut",
    "example feature_space": "the labels, which the AUC also adds up",
}
ON_THE_CPU = {"MatexSum", "MatexGather", "MatexMove", "MatexStart", "MatexWait"}

pytestmark = pytest.mark.skipif(metadata.version("keras") < "3", reason="Keras 2 never compiles")


@pytest.fixture(scope="module")
def plans(request, tmp_path_factory):
    ours = (item for item in request.session.items if item.module is request.module)
    names = sorted({item.callspec.params["script"] for item in ours})
    folder = tmp_path_factory.mktemp("gpu_plans")
    run([sys.executable, PROGRAM, "plans", *names], folder, timeout=1800)
    return json.loads((folder / "plans").read_text())


@pytest.fixture
def plan(plans, script):
    assert "error" not in plans[script], plans[script]["error"]
    return plans[script]


@pytest.mark.parametrize(
    "script",
    ["plain_convolutions", *(pytest.param(name, marks=pytest.mark.slow) for name in SCRIPTS)],
)
def test_a_step_is_one_program_that_gets_only_its_ranks_rows(plan, script):
    assert (plan["programs"], plan["compiled apart"]) == (1, 0)
    assert plan["sent"] and not {*ON_THE_CPU, "MatexOnGpu"} & {*plan["outside"]}
    assert plan["outside"]["MatexDeal"]
    assert len(plan["wholes"]) <= (script in ONE_WHOLE_INPUT), plan["wholes"]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["benchmark mlp"])
def test_backprop_waits_for_the_start_of_each_bucket(plan):
    assert plan["held back"]


@pytest.mark.parametrize("script", ["rotations", "recurrent float32", "recurrent mixed_float16"])
def test_a_step_that_keras_does_not_compile_sums_on_the_gpu(plan):
    assert plan["programs"] == 0 and plan["wholes"] == []
    assert plan["outside"]["MatexOnGpu"] and not ON_THE_CPU & {*plan["outside"]}


@pytest.mark.parametrize("script", ["recurrent float32", "recurrent mixed_float16"])
def test_cudnns_layers_run_once_on_a_ranks_rows_and_send_only_gradients(plan):
    assert plan["outside"]["CudnnRNNV3"] == 3 and plan["reserves fit"] == [True] * 3
    assert sorted(plan["sent"]) == [[], [4], [8, 4], [1008], [1664], [1664]]


@pytest.mark.parametrize("script", ["embedding"])
def test_an_embedding_under_adam_sends_its_rows_and_not_its_table(plan):
    assert [640, 64] in plan["sent"] and [30000, 64] not in plan["sent"]
