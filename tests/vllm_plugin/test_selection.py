"""Which layers we take, with the installed backends and a pretended GPU. No kernel is loaded."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability

from moe_backends import UnsupportedError, available_backends, use_backend
from moe_backends.errors import OverrideError
from moe_backends.vllm_plugin import selection
from tests.vllm_plugin.engine import (
    BF16,
    FP8,
    build,
    compressed_tensors,
    engine_config,
    fp8,
)


@pytest.fixture
def cuda_platform(monkeypatch):
    """vLLM chooses a kernel for unquantized weights only on a platform that it knows."""
    if not current_platform.is_cuda():
        hopper = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
        monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
        monkeypatch.setattr(type(current_platform), "get_device_capability", hopper)


@pytest.fixture(autouse=True)
def pretend_sm(monkeypatch):
    def pretend(sm):
        monkeypatch.setattr(selection, "device_sm", lambda device: sm)

    pretend(90)
    return pretend


def backends(layer):
    return [backend.name for backend, _ in layer.method.served.resolution.spans]


def outcome(flag, make_options, prepare=None, layers=3):
    """All that vLLM makes of some layers, or its refusal where it has no kernel on this machine."""
    vllm_config = engine_config(flag)
    if prepare:
        prepare(vllm_config)
    results = []
    for index in range(layers):
        try:
            layer = build(vllm_config, name=f"model.layers.{index}.experts", **make_options())
        except (AssertionError, NotImplementedError, ValueError) as refusal:
            results.append(repr(refusal))
            continue
        tensors = {n: (p.shape, p.dtype) for n, p in layer.experts.named_parameters()}
        kernel = getattr(layer.method, "experts_cls", None)
        state = layer.experts.moe_config, set(vars(layer.experts))
        results.append((type(layer.method), kernel, tensors, state))
    return results


def assert_left_to_vllm(logged, reason, make_options=dict, prepare=None, flag="moeb"):
    assert outcome(flag, make_options, prepare) == outcome("auto", make_options, prepare)
    (warning,) = logged("WARNING")
    assert reason in warning


class OwnChoice(RoutedExperts):
    def _get_quant_method(self, prefix, quant_config, moe_config):
        return super()._get_quant_method(prefix, None, moe_config)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("SWIGLUOAI", {"activation": "swigluoai"}),
        ("activation geglu", {"activation": "gelu"}),
        ("act_and_mul", {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)}),
        ("clamped", {"swiglu_limit": 7.0}),
        ("alpha", {"swiglu_alpha": 1.7}),
        ("bias", {"has_bias": True}),
        ("float32", {"params_dtype": torch.float32}),
        ("pads", {"intermediate_size_unpadded": 96}),
        ("OwnChoice", {"routed_experts_cls": OwnChoice}),
    ],
)
def test_an_option_without_a_kernel(cuda_platform, logged, reason, options):
    assert_left_to_vllm(logged, reason, lambda: options)


def named(method, **config):
    return get_quantization_config(method).from_config(config)


def int4(**grouping):
    weights = {"num_bits": 4, "type": "int", "symmetric": True}
    return compressed_tensors("pack-quantized", weights | grouping)


FORMATS = {
    "fp8_tensor": lambda: fp8(None),
    "fp8_oblong": lambda: fp8((64, 128)),
    "fp8_small_block": lambda: fp8((16, 16)),
    "mxfp4": lambda: named("mxfp4"),
    "int4_group": lambda: int4(strategy="group", group_size=32),
    "int4_channel": lambda: int4(strategy="channel"),
    "gptq": lambda: named("auto_gptq", bits=4, group_size=128, desc_act=False, sym=True),
    "awq": lambda: named("auto_awq", bits=4, group_size=128, zero_point=True),
    "nvfp4": lambda: named("modelopt_fp4", quant_algo="NVFP4", group_size=16),
}


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_without_a_kernel(logged, format):
    quant_config = FORMATS[format]()
    assert_left_to_vllm(logged, "vLLM's own kernels", lambda: {"quant_config": quant_config})


def test_lora(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.lora_config = LoRAConfig()

    assert_left_to_vllm(logged, "LoRA", prepare=enable)


def test_offloaded_weights(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.offload_config.uva.cpu_offload_gb = 1

    assert_left_to_vllm(logged, "offloading", prepare=enable)


def test_batch_invariance(cuda_platform, logged, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    assert_left_to_vllm(logged, "batch invariance")


def test_a_batched_all_to_all(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.parallel_config.enable_expert_parallel = True
        vllm_config.parallel_config.all2all_backend = "alltoall_batched"

    assert_left_to_vllm(logged, "alltoall_batched", lambda: {"dp_size": 2}, enable)


@pytest.mark.parametrize("flag", ["moeb", "moeb_cutlass"])
@pytest.mark.parametrize(("sm", "reason"), [(75, "SM 75"), (200, "SM 200"), (None, "the CPU")])
def test_a_device_without_a_kernel(cuda_platform, logged, pretend_sm, flag, sm, reason):
    pretend_sm(sm)
    assert_left_to_vllm(logged, reason, flag=flag)


def test_each_layer_is_decided_alone(cuda_platform, logged):
    vllm_config = engine_config()
    ours = build(vllm_config)
    draft = build(vllm_config, name="draft.experts", swiglu_alpha=1.7)
    assert ours.is_ours and not draft.is_ours
    assert len(logged("WARNING")) == 1


@pytest.mark.parametrize("name", ["cutlass", "deepgemm", "densegemm", "reference"])
def test_a_request_is_granted(logged, name):
    assert backends(build(f"moeb_{name}", FP8))[0] == name
    assert not logged("WARNING")


@pytest.mark.filterwarnings("error::moe_backends.FallbackWarning")
def test_a_refused_request_gets_one_warning_and_a_valid_fallback(logged):
    layers = [build("moeb_deepgemm") for _ in range(3)]
    (warning,) = logged("WARNING")
    assert "deepgemm cannot run" in warning and "quant mode none" in warning
    for name in backends(layers[0]):
        assert name in warning
        assert available_backends()[name].rejection(BF16, 90) is None


@pytest.mark.parametrize("flag", ["moeb", "auto"])
@pytest.mark.parametrize("name", ["cutlass", "reference"])
def test_an_override_reaches_vllm(flag, name):
    with use_backend(name):
        assert backends(build(flag, FP8)) == [name]


@pytest.mark.parametrize(
    ("name", "flag", "options", "reason"),
    [
        ("deepgemm", "moeb", {}, "quant mode none"),
        ("cutlass", "moeb_deepgemm", {}, "quant mode none"),
        ("cutlass", "moeb", {"has_bias": True}, "bias"),
        ("cutlass", "moeb", {"activation": "swigluoai"}, "SWIGLUOAI"),
    ],
)
def test_an_override_forbids_fallbacks(logged, name, flag, options, reason):
    with use_backend(name), pytest.raises(UnsupportedError, match=reason) as caught:
        build(flag, **options)
    assert caught.type is OverrideError
    assert not logged("WARNING")


def test_an_override_leaves_a_named_vllm_backend_alone(cuda_platform):
    without = outcome("triton", dict, layers=1)
    with use_backend("cutlass"):
        assert outcome("triton", dict, layers=1) == without


def test_without_the_flag_nothing_changes(cuda_platform, logged, monkeypatch):
    with_plugin = outcome("auto", dict)
    monkeypatch.setattr(RoutedExperts, "__init__", RoutedExperts.__init__.__wrapped__)
    assert with_plugin == outcome("auto", dict)
    assert not logged("WARNING") + logged("INFO")
