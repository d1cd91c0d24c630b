"""Holds `explain` and `warmup` against the plugin, on the MoE blocks of vLLM's own models.

test_warmup.py runs this file in a process of its own, since vLLM is set up once in each.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.models import deepseek_v2, glm4_moe, granitemoe, mixtral, qwen3_moe
from vllm.models.glm5next.nvidia.specialized_decode.runtime import GEOMETRY
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_backends import MoEConfig, Routing
from moe_backends.backends import compiled
from moe_backends.cli.serving import Serving, served_forms
from moe_backends.cli.subject import Subject
from moe_backends.models.files import ModelFiles
from moe_backends.vllm_plugin.flag import flag_values
from moe_backends.vllm_plugin.model_paths import path_by_default
from tests.cli.calling import report
from tests.vllm_plugin.checkpoints import FAMILIES, SIZES
from tests.vllm_plugin.conftest import cuda_platform, vllm_process  # noqa: F401
from tests.vllm_plugin.engine import build, compressed_fp8, engine_config, fp8, top_k_then_sigmoid
from tests.vllm_plugin.ranks import each_rank
from tests.vllm_plugin.test_data_parallel import LOW_LATENCY, wire  # noqa: F401
from tests.vllm_plugin.test_selection import pretend_sm  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_override", "cuda_platform")

PREFIX = "model.layers.0.mlp"
# Made before the platform is pretended, or its imports would look for CUDA operators.
FP8_CHECKPOINT = fp8()
FP8_CHECKPOINT.ignored_layers = [f"{PREFIX}.gate"]


@pytest.fixture(autouse=True)
def cache_keys(monkeypatch):
    """Of the plans that would have been compiled."""
    keys = set()
    monkeypatch.setattr(compiled, "compiled", lambda plan, sm: keys.add((repr(plan), sm)))
    return keys


def started(experts):
    served = experts.quant_method.served
    served.start()
    return served.runner


def assert_same_key(built, warmed):
    """The cache goes by the text, in which 1 is not 1.0."""
    assert repr(built) == repr(warmed)


def block_of(model, vllm_config):
    entries = ModelFiles(model).config()
    quant = FP8_CHECKPOINT if entries.pop("quantization_config", None) else None
    hf, family = AutoConfig.for_model(**entries), entries["model_type"]
    # Shared experts are no part of our layer, and need CUDA operators.
    vars(hf)["n_shared_experts"] = None
    if family == "qwen3_moe":
        parts = SimpleNamespace(
            model_config=SimpleNamespace(hf_text_config=hf),
            parallel_config=vllm_config.parallel_config,
            quant_config=quant,
        )
        return qwen3_moe.Qwen3MoeSparseMoeBlock(parts, PREFIX)
    if family == "glm4_moe":
        return glm4_moe.Glm4MoE(hf, quant, PREFIX)
    if family == "deepseek_v3":
        # As its decoder layer does on NVIDIA GPUs.
        mode = deepseek_v2.RoutedScaleMode.OUTPUT_FP16_GUARD
        return deepseek_v2.DeepseekV2MoE(hf, vllm_config.parallel_config, quant, True, PREFIX, mode)
    block = {"mixtral": mixtral.MixtralMoE, "granitemoe": granitemoe.GraniteMoeMoE}[family]
    sizes = hf.num_local_experts, hf.num_experts_per_tok, hf.hidden_size, hf.intermediate_size
    return block(*sizes, prefix=PREFIX)


def plugin_config(model):
    vllm_config = engine_config()
    with (
        set_current_vllm_config(vllm_config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("meta"),
    ):
        runner = started(block_of(model, vllm_config).experts.routed_experts)
    assert Serving.foretell(Subject.parse(model, 1), "auto", 90).backends == (
        runner.resolution.describe()
    )
    return runner.config


@pytest.mark.parametrize("model", ["qwen3-30b", "qwen3-30b-fp8", "mixtral-8x7b", "granite-3.1-1b"])
def test_the_plugin_builds_the_layer_as_read(model):
    assert_same_key(plugin_config(model), MoEConfig.from_pretrained(model))


@pytest.mark.parametrize("model", ["deepseek-v3", "glm-4.5-air"])
def test_some_models_scale_the_output_themselves(model, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(ModelFiles(model).config() | {"routed_scaling_factor": 2.5}))
    as_read, unscaled, _ = served_forms(MoEConfig.from_pretrained(path))
    assert unscaled != as_read
    assert_same_key(plugin_config(str(path)), unscaled)


def test_the_ids_path_has_no_routing():
    routing = Routing(scoring="sigmoid", renormalize=False)
    sizes = {"num_experts": 8, "top_k": 1, "hidden_size": 256, "intermediate_size": 128}
    config = MoEConfig(**sizes, routing=routing, router_weight_on_input=True)
    options = {"custom_routing_function": top_k_then_sigmoid, "apply_router_weight_on_input": True}
    built = started(build(config=config, **options).experts).config
    assert_same_key(built, served_forms(config)[-1])


@pytest.mark.parametrize("name", [name for name in FAMILIES if "mxfp4" not in name])
def test_the_plugin_builds_each_format_as_read(name, tmp_path):
    family, path = FAMILIES[name], tmp_path / "config.json"
    entries = {
        "model_type": "gpt_oss" if family.options else "mixtral",
        "num_local_experts": SIZES.num_experts,
        "num_experts_per_tok": SIZES.top_k,
        "hidden_size": SIZES.hidden_size,
        "intermediate_size": SIZES.intermediate_size,
        "quantization_config": family.stated or None,
    }
    path.write_text(json.dumps(entries))
    built = started(family.build().experts).config
    assert_same_key(built, served_forms(MoEConfig.from_pretrained(path))[-1])


@pytest.mark.parametrize("tp", [1, 4, 8])
def test_gpt_oss_gets_the_same_share(tp):
    subject = Subject.parse("gpt-oss-120b", tp)
    whole = subject.whole.model_copy(update={"num_experts": 4})
    built = started(FAMILIES["gpt_oss_mxfp4"].build(config=whole, tp_size=tp).experts).config
    assert_same_key(built, subject.config.model_copy(update={"num_experts": 4}))


@pytest.mark.parametrize(("tp", "ep"), [(2, 1), (3, 1), (4, 1), (1, 2), (1, 3)])
def test_rank_0_gets_the_same_share(tp, ep):
    subject, vllm_config = Subject.parse("8,2,256,384,fp8_block", tp, ep), engine_config()
    vllm_config.parallel_config.enable_expert_parallel = ep > 1
    layer = build(vllm_config, subject.whole, tp_size=tp * ep)
    assert_same_key(started(layer.experts).config, subject.config)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("ranks", "low_latency"), [(3, False), (2, True)])
def test_no_rank_loads_what_warmup_did_not_compile(
    cache_keys, monkeypatch, request, ranks, low_latency, invariant
):
    shape = "8,2,256,384,fp8_block"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    report("warmup", shape, "--sm", 90, "--ep", ranks, *["--low-latency"] * low_latency)
    warmed, subject = set(cache_keys), Subject.parse(shape, 1, ranks)
    cache_keys.clear()

    parallel, options = {"enable_expert_parallel": True}, {"tp_size": ranks}
    if low_latency:
        request.getfixturevalue("wire")(LOW_LATENCY)
        parallel, options = parallel | {"all2all_backend": LOW_LATENCY}, {"dp_size": ranks}
    for vllm_config in each_rank(ranks, "moeb", **parallel):
        served = build(vllm_config, subject.whole, **options).method.served
        served.start()
        assert served.config.batch_invariant == invariant
        if not low_latency:
            assert served.resolution.describe() == Serving.foretell(subject, "auto", 90).backends
    assert cache_keys and cache_keys <= warmed
    assert low_latency or cache_keys == warmed


def test_vllm_does_not_split_the_blocks_of_compressed_tensors():
    config = Subject.parse("8,2,256,384,fp8_block", 1).whole
    with pytest.raises(ValueError, match="not divisible"):
        build(config=config, quant_config=compressed_fp8(), tp_size=2)


def test_the_layer_for_which_glms_decode_is_foretold():
    keys = "n_routed_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
    subject = Subject.parse(",".join(str(GEOMETRY[key]) for key in keys) + ",fp8_block", 4)
    assert "GLM's" in path_by_default("glm5_next", subject.config, 90, 4, 1)


def test_every_flag_is_one_that_the_plugin_adds():
    subject = Subject.parse("qwen3-30b-fp8", 1)
    names = "auto", "cutlass", "deepgemm", "densegemm", "reference"
    flags = {Serving.foretell(subject, name, 90).command.split()[-1] for name in names}
    assert len(flags) == len(names)
    assert flags <= set(flag_values())
