import json
import shlex

import pytest

from moe_backends import MoEConfig, resolve
from moe_backends.arch import KNOWN_SMS, SM_OF_GPU
from moe_backends.backends.reference import ReferenceMoE
from moe_backends.models.files import bundled_models
from moe_backends.runner import Runner
from tests.cli.calling import error_of, invoke, report
from tests.support.fakes import fake

ENTRIES = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_size": 256,
    "intermediate_size": 128,
}
BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": BLOCKS}}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
DEEPSEEK = MXFP4 | {"model_type": "deepseek_v41"}
FLINT = {"model_type": "flint"}
GLM = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "text_config": {
        "model_type": "glm5_next_text",
        "num_local_experts": 288,
        "num_experts_per_tok": 8,
        "hidden_size": 4096,
        "moe_intermediate_size": 2048,
    },
}

pytestmark = pytest.mark.usefixtures("no_override", "no_gpu")


@pytest.fixture
def model(tmp_path):
    """Writes a folder with no weights, whose name means something to rich and to a shell."""

    def model(**changes):
        folder = tmp_path / "[bold]it's :smile: $HOME"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(ENTRIES | changes, indent=2))
        return folder

    return model


def test_ranges_and_memory_are_the_runners(monkeypatch):
    monkeypatch.delattr(Runner, "prepare")
    found = report("explain", "deepseek-v3", "--gpu", "NVIDIA H100", "--tp", 8, "--tokens", "1,99")
    config = MoEConfig.from_pretrained("deepseek-v3", 8)
    runner = Runner(config, resolve(config, sm=90), 90)
    assert MoEConfig(**found["config"]) == config
    assert [(each["backend"], each["first"]) for each in found["ranges"]] == [
        (backend.name, counts.start) for backend, counts in runner.resolution.spans
    ]
    assert found["ranges"][-1]["last"] is None
    assert found["scratch_bytes"] == {str(n): runner.max_scratch_bytes(n) for n in (1, 99)}
    weights = 256 * 3 * 7168 * 256
    assert found["weight_bytes"] == weights + 4 * weights // 128**2 + 4 * 256
    assert found["vllm"]["command"] == (
        "vllm serve MODEL --tensor-parallel-size 8 --moe-backend moeb"
    )


@pytest.mark.parametrize("name", bundled_models())
def test_every_backend_is_accounted_for(name):
    found = report("explain", name, "--sm", 90)
    names = [*{each["backend"] for each in found["ranges"]}, *found["unused"]]
    assert sorted(names) == ["cutlass", "deepgemm", "densegemm", "reference"]
    served = found["ranges"][0]["backend"] != "reference"
    assert ("moeb" in found["vllm"]["command"]) == served == (not found["vllm"]["left_to_vllm"])


def test_the_text_holds_a_command_that_a_shell_reads_back(model):
    result = invoke("explain", model(), "--ep", 3, "--backend", "Cut-lass")
    assert "this is for SM 90" in result.stderr
    for text in f"{model()} on SM 90", "top 2 of 8", "3 experts", "1 and up  cutlass", "576.0 KiB":
        assert text in result.stdout
    _, _, folder, *options = shlex.split(result.stdout.splitlines()[-1])
    assert folder == str(model())
    assert " ".join(options) == (
        "--tensor-parallel-size 3 --enable-expert-parallel --moe-backend moeb_cutlass"
    )


def test_a_refused_backend_is_not_recommended(model):
    found = report("explain", model(), "--backend", "deepgemm")
    assert "quant mode none" in found["unused"]["deepgemm"]
    assert found["vllm"]["command"].endswith(" moeb")


def test_why_a_backend_that_could_run_does_not(model, install, set_env):
    install(fake("first", 20), fake("second", 10), fake("densegemm", 30), fake("shy", None))
    set_env(MOEB_DISABLE="densegemm")
    unused = report("explain", model(), "--backend", "first")["unused"]
    assert "others come first" in unused["second"]
    assert "by name" in unused["shy"]
    assert "MOEB_DISABLE" in unused["densegemm"]


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, ["--sm", 75], "SM 75 is not in"),
        ({"hidden_size": 250}, [], "no multiple of 16"),
        ({"num_local_experts": 60000}, [], "is above 1024"),
        (MXFP4, ["--tp", 8], "cut the groups"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "sym": False}}, [], "GPTQ"),
        ({"quantization_config": {"quant_algo": "fp8_pb_wo"}}, [], "this kind of checkpoint"),
        ({"quantization_config": COMPRESSED}, ["--tp", 2], "vLLM refuses"),
        (GLM, ["--tp", 4], "GLM's specialized decode"),
        (GLM, ["--tp", 4, "--gpu", "b200"], "GLM's specialized decode"),
        (FLINT, ["--gpu", "b200"], "Flint's decode works only with vLLM's experts"),
        (DEEPSEEK, ["--tp", 2, "--gpu", "a100"], "fused all-reduce"),
    ],
)
def test_a_layer_that_is_left_to_vllm(model, changes, options, reason):
    *_, verdict, command = invoke("explain", model(**changes), *options).stdout.splitlines()
    assert "left to vLLM" in verdict
    assert reason in verdict
    assert "--moe-backend" not in command


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (GLM, ["--tp", 8]),
        (GLM, ["--ep", 4]),
        (GLM, ["--tp", 4, "--gpu", "a100"]),
        (GLM | {"quantization_config": None}, ["--tp", 4]),
        (FLINT, []),
        (FLINT, ["--ep", 2, "--gpu", "b200"]),
        (DEEPSEEK, ["--tp", 2]),
        (DEEPSEEK, ["--ep", 2, "--gpu", "a100"]),
    ],
)
def test_a_model_is_served_where_its_own_fast_path_is_off(model, changes, options):
    assert report("explain", model(**changes), *options)["vllm"]["command"].endswith(" moeb")


@pytest.mark.parametrize("name", bundled_models())
def test_the_plugin_takes_every_bundled_layer(name):
    found = report("explain", name, "--backend", "reference", "--tp", 4)
    assert found["vllm"]["command"].endswith(" moeb_reference")


def test_vllm_weights_the_input_for_a_kernel_that_cannot(model, install):
    install(fake("kernel", 10), ReferenceMoE)
    found = report("explain", model(model_type="llama4"))
    assert found["ranges"][0]["backend"] == ReferenceMoE.name
    assert found["vllm"]["backends"] == "kernel"


def test_a_byte_order_mark_and_crlf_change_nothing(model):
    path = model() / "config.json"
    plain = report("explain", path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert report("explain", path) == plain


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_experts_per_tok": None}, "is missing"),
        ({"num_local_experts": None}, "dense model"),
        ({"num_experts_per_tok": True}, "num_experts_per_tok is True"),
        ({"quantization_config": {"bits": 4}}, "quant_method is missing"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"hidden_size": "[/wide]"}, "[/wide]"),
        ({"hidden_size": 10**400}, "hidden_size is 1000"),
        ({"hidden_size": 2**18, "intermediate_size": 2**18}, "no GPU holds"),
        ({"num_experts_per_tok": 9}, "top_k 9 is above"),
    ],
)
def test_a_bad_config_is_one_line(model, changes, message):
    assert message in error_of("explain", model(**changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "[h1000]"], "unknown GPU '[h1000]'"),
        (["--gpu", "a100 or h100"], "unknown GPU"),
        (["--gpu", "h100", "--sm", 90], "not both"),
        (["--sm", 9], "without its dot"),
        (["--ep", 0], "--ep is 0"),
        (["--ep", 9], "to the 8 experts"),
        (["--tp", 2, "--ep", 4], "give --ep alone"),
        (["--backend", "triton"], "unknown backend"),
    ],
)
def test_a_bad_option_is_one_line(model, options, message):
    assert message in error_of("explain", model(), *options)


@pytest.mark.parametrize(
    ("name", "valid"), [("MOEB_CACHE", "MOEB_CACHE_DIR"), ("MOEB_DISABLE", "fused_routing")]
)
def test_a_bad_setting_is_one_line(model, set_env, name, valid):
    set_env(**{name: "all"})
    assert valid in error_of("explain", model())


def test_endless_nesting_is_one_line(model):
    path = model() / "config.json"
    path.write_text("[" * 100_000)
    assert "is not valid JSON" in error_of("explain", path)


@pytest.mark.parametrize(
    ("gpu", "sm"),
    [
        ("NVIDIA H100 80GB HBM3", 90),
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA GeForce RTX 4090", 89),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120),
    ],
)
def test_a_gpu_as_its_driver_names_it(model, gpu, sm):
    assert report("explain", model(), "--gpu", gpu)["sm"] == sm


def test_every_named_gpu_has_a_known_sm():
    assert set(SM_OF_GPU.values()) <= KNOWN_SMS
