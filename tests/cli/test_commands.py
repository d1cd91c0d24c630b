import json
import os
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file

from moe_backends.backends.reference import ReferenceMoE
from moe_backends.cli.bench import DEFAULT_MODELS
from moe_backends.cli.subject import Subject
from moe_backends.models.files import bundled_models
from tests.cli.calling import error_of, invoke, report

SHAPE = "8,2,256,128,bf16"
alone = pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="compares times, so it needs the GPU to itself"
)
GPU_SHAPE = "16,2,1024,512,bf16"

pytestmark = pytest.mark.usefixtures("no_override")


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose name rich would take for markup and an emoji."""
    folder = tmp_path / "[bold]:smile:"
    folder.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 32}
    config = sizes | {"num_local_experts": 4, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    for layer, gain in enumerate([1.0, torch.nan]):
        prefix = f"model.layers.{layer}.block_sparse_moe"
        tensors[f"{prefix}.input_linear.weight"] = torch.randn(4, 64, 64) * gain
        tensors[f"{prefix}.output_linear.weight"] = torch.randn(4, 64, 32)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_run_with_no_arguments_and_no_gpu(no_gpu):
    result = invoke("run")
    assert result.exit_code == 0
    assert "No GPU" in result.stderr
    assert "granite-3.1-1b" in result.stdout
    assert result.stdout.count("reference") == 3


def test_run_reads_the_real_weights_of_the_layer_asked_for(no_gpu, folder):
    first = invoke("run", folder, "--tp", 2)
    assert first.exit_code == 0
    assert f"{folder}:tp2: top 2 of 4 experts, 64 x 16, bfloat16, real weights" in first.stdout

    of_nans = invoke("run", folder, "--layer", 1, "--json")
    assert of_nans.exit_code == 1
    assert json.loads(of_nans.stdout)["layers"][0]["results"][0]["error"] is None


def test_run_takes_only_the_shape_if_asked(no_gpu, folder):
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors" in invoke("run", folder).stderr
    for arguments in [folder, "--random-weights"], [folder / "config.json"]:
        assert report("run", *arguments)["layers"][0]["weights"] == "random"


def test_a_fallback_is_one_warning_and_is_named_in_the_result(no_gpu):
    result = invoke("run", SHAPE, "--backend", "Deep-Gemm", "--tokens", 3)
    assert result.exit_code == 0
    assert result.stderr.count("warning: deepgemm cannot run") == 1
    assert "deepgemm: reference" in result.stdout


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_wrong_backend_fails(no_gpu, install, command):
    class OnePercentOff(ReferenceMoE):
        name = "off"

        def run(self, call):
            super().run(call)
            call.out.mul_(1.01)

    install(OnePercentOff)
    result = invoke(command, SHAPE, "--tokens", 300)
    assert result.exit_code == 1
    assert f"error: off on {SHAPE} at 300 tokens has an error of 0.01" in result.stderr


def test_bench_covers_every_layer_backend_and_token_count(no_gpu):
    models = ["8,2,256,128,fp8_block:tp2", "4, 1, 64, 32, FP16"]
    options = ["--backend", "auto,reference", "--tokens", "1,5", "--tokens", "5,9", "--skew", 1]
    fp8, fp16 = report("bench", *models, *options)["layers"]
    assert (fp8["config"]["scale_block"], fp16["config"]["dtype"]) == (64, "float16")
    for layer in fp8, fp16:
        cells = [(result["tokens"], result["requested"]) for result in layer["results"]]
        assert cells == [(n, name) for n in (1, 5, 9) for name in ("auto", "reference")]
        assert all(0 < result["error"] < result["error_limit"] for result in layer["results"])


def test_the_default_layers_are_bundled():
    for model in DEFAULT_MODELS:
        assert Subject.parse(model, 1).files.name in bundled_models()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "[/red]"], "[/red] is not a folder"),
        (["run", "--backend", "cutlas"], "choose from auto, cutlass"),
        (["run", "--tokens", "0"], "--tokens is '0'"),
        (["run", "--tokens", "1,many"], "--tokens is 'many'"),
        (["run", "--tokens", ""], "is empty"),
        (["run", "--tp", 3], "3 ranks cannot share"),
        (["run", "8,2,256"], "is not experts,top_k,hidden,intermediate,format"),
        (["run", "8,9,256,128,bf16"], "top_k 9 is above"),
        (["run", "8,2,256,128,fp9"], "unknown format 'fp9'; choose from bf16, fp16"),
        (["run", ""], "name is empty"),
        (["run", SHAPE, "--layer", 3], "--layer needs the real weights"),
        (["run", "--tokens", "9" * 5000], "expected a number"),
        (["run", f"{SHAPE}:tp{'9' * 5000}"], "unknown format"),
        (["run", "600,2,20000,2000,bf16"], "GiB"),
        (["run", f"{10**400},2,64,32,bf16"], "no GPU holds"),
        (["run", "deepseek-v3"], "one rank's share with --tp"),
        (["bench", SHAPE, "--skew", "nan"], "--skew is nan"),
        (["bench", SHAPE, "--plot", "chart.txt"], "expected a name ending in .png"),
        (["bench", SHAPE, "--plot", "no/such/chart.png"], "no/such is not a folder"),
        (["bench", SHAPE, "--peers", ""], "is empty"),
        (["bench"], "no GPU was found"),
    ],
)
def test_an_error_is_one_line(no_gpu, arguments, message):
    assert message in error_of(*arguments)


@pytest.mark.gpu
@alone
def test_bench_on_the_gpu():
    # One backend of few plans, since compiling takes nearly all the time.
    options = "--backend", "cutlass", "--tokens", "1,512", "--peers", "none"
    found = report("bench", GPU_SHAPE, *options)
    assert 1e4 < found["rates"]["read_bytes_per_us"] < 1e8
    few, many = found["layers"][0]["results"]
    assert 0 < few["floor_us"] < many["floor_us"] < many["time_us"]


@pytest.mark.gpu
@alone
def test_bench_against_vllm_on_the_gpu(tmp_path):
    if not (find_spec("vllm") and find_spec("matplotlib")):
        pytest.skip("needs vLLM and matplotlib")
    chart = tmp_path / "chart.svg"
    options = "--backend", "cutlass", "--tokens", 512, "--peers", "triton", "--plot", chart
    vllm = report("bench", GPU_SHAPE, *options)["layers"][0]["vllm"]
    assert vllm["not_run"] == {}
    (ours,), (triton,) = vllm["ours"], vllm["peers"]
    assert ours["backend"] == "cutlass" and "Triton" in triton["backend"]
    assert triton["passed"] and min(ours["time_us"], triton["time_us"]) > ours["floor_us"]
    assert "best vLLM backend" in chart.read_text()
