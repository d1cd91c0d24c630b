"""A layer stays with vLLM where a model's own fast path needs it, by vLLM's own tests for that."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from transformers import Glm5NextTextConfig

from moe_backends import UnsupportedError
from moe_backends.vllm_plugin import selection
from moe_backends.vllm_plugin.model_paths import GLM_HOPPER_WIDTH
from tests.vllm_plugin.checkpoints import BF16_FAMILY, BLOCK_FP8_FAMILY, FAMILIES, SIZES
from tests.vllm_plugin.engine import engine_config

GLM = SIZES.model_copy(update={"intermediate_size": 2048})


@pytest.fixture
def why_left(monkeypatch, set_env):
    """The reason for a layer of this model, or None if we serve it."""
    # vLLM's own choice of a kernel would need the GPU that is only pretended here.
    set_env(MOEB_STRICT="1")

    def why_left(model_type, sm, family=BF16_FAMILY, config=SIZES, ranks=1, **additional):
        vllm_config = engine_config("moeb_reference")
        stated = SimpleNamespace(model_type=model_type)
        vllm_config.model_config = SimpleNamespace(
            dtype=torch.bfloat16,
            hf_config=stated,
            hf_text_config=stated,
            max_model_len=100,
            quantization_config=None,
        )
        vllm_config.additional_config = additional
        monkeypatch.setattr(selection, "device_sm", lambda device: sm)
        try:
            assert family.build(vllm_config, config, tp_size=ranks, device="meta").is_ours
        except UnsupportedError as reason:
            return str(reason)
        return None

    return why_left


@pytest.fixture
def glm(monkeypatch, why_left):
    """In a deployment for which vLLM turns the specialized decode on."""
    from vllm.models.glm5next.nvidia.specialized_decode import policy, runtime

    monkeypatch.setattr(runtime, "_unsupported_deployment", lambda vllm_config: [])
    monkeypatch.setattr(policy, "unsupported_platform", lambda vllm_config, overrides: [])
    monkeypatch.setattr(policy, "platform_policy", lambda vllm_config, overrides, strict: overrides)

    def glm(sm, ranks, **additional):
        model_type = Glm5NextTextConfig.model_type
        return why_left(model_type, sm, BLOCK_FP8_FAMILY, GLM, ranks, **additional)

    return glm


@pytest.mark.parametrize("sm", [90, 100])
def test_glm_keeps_its_specialized_decode(glm, sm):
    assert "GLM's specialized decode" in glm(sm, ranks=4)


@pytest.mark.parametrize(
    ("ranks", "additional"),
    [(8, {}), (4, {"decode_backend": "stock"}), (4, {"policy": {"moe": ""}})],
)
def test_glm_is_served_where_that_decode_has_no_experts_of_its_own(glm, ranks, additional):
    assert glm(90, ranks, **additional) is None


def test_the_width_of_glms_hopper_kernels():
    decode = Path(vllm.__file__).parent / "models/glm5next/nvidia/specialized_decode"
    source = (decode / "cutedsl/hopper_grouped_moe.py").read_text("utf-8")
    assert f"HIDDEN, INTER = 4096, {GLM_HOPPER_WIDTH}\n" in source


def test_a_specialized_decode_that_is_asked_for(why_left):
    assert "latency_specialized" in why_left(
        "kimi_linear", 100, decode_backend="latency_specialized"
    )


@pytest.mark.parametrize(
    ("model_type", "name", "sm", "ranks", "is_left"),
    [
        ("deepseek_v41", "deepseek_mxfp4", 80, 4, True),
        ("deepseek_v41", "deepseek_mxfp4", 90, 4, False),
        ("deepseek_v41", "deepseek_mxfp4", 100, 1, False),
        ("kimi_linear", "deepseek_mxfp4", 103, 4, True),
        ("minimax_m3_vl_text", "modelopt_nvfp4", 100, 4, True),
        ("minimax_m3_vl_text", "fp8_static", 100, 4, False),
        ("qwen3_moe", "modelopt_nvfp4", 100, 4, False),
    ],
)
def test_experts_that_hand_their_sum_to_the_all_reduce(
    why_left, model_type, name, sm, ranks, is_left
):
    reason = why_left(model_type, sm, FAMILIES[name], ranks=ranks)
    assert "fused all-reduce" in reason if is_left else reason is None


@pytest.mark.parametrize("is_blackwell", [False, True])
def test_flint_keeps_the_layout_that_its_decode_reads(monkeypatch, why_left, is_blackwell):
    from vllm.models.flint import model

    platform = SimpleNamespace(is_device_capability_family=lambda family: is_blackwell)
    monkeypatch.setattr(model, "current_platform", platform)
    reason = why_left("flint", 100 if is_blackwell else 90)
    assert "Flint's decode" in reason if is_blackwell else reason is None
