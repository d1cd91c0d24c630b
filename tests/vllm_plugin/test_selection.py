"""Which layers we take, with the installed backends and a pretended GPU. No kernel is loaded."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.models.ergo.configs import ErgoConfig

from moe_backends import UnsupportedError, available_backends, resolve, use_backend
from moe_backends.arch import caveat
from moe_backends.errors import OverrideError
from moe_backends.runner import Runner
from moe_backends.vllm_plugin import selection
from tests.vllm_plugin.checkpoints import FAMILIES, online
from tests.vllm_plugin.engine import (
    BF16,
    FP8,
    build,
    compressed_tensors,
    engine_config,
    fp8,
)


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
        ("SWIGLUSTEP", {"activation": "swiglustep"}),
        ("GELU_NO_MUL", {"activation": "gelu_no_mul", "ckpt_names": ("up", "down", None)}),
        ("takes no swiglu_limit", {"activation": "situ", "swiglu_limit": 7.0}),
        ("needs the activation swiglu", {"activation": "gelu", "swiglu_alpha": 1.7}),
        ("float32", {"params_dtype": torch.float32}),
        ("pads", {"intermediate_size_unpadded": 96}),
        ("OwnChoice", {"routed_experts_cls": OwnChoice}),
    ],
)
def test_an_option_that_the_plugin_declines(cuda_platform, logged, reason, options):
    assert_left_to_vllm(logged, reason, lambda: options, flag="moeb_reference")


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("activation geglu", {"activation": "gelu"}),
        ("activation relu2", {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)}),
        ("clamped", {"swiglu_limit": 7.0}),
        ("clamped", {"activation": "swigluoai"}),
        ("alpha", {"swiglu_alpha": 1.7}),
        ("bias", {"has_bias": True}),
    ],
)
def test_an_option_without_a_kernel(cuda_platform, kernels, logged, reason, options):
    assert_left_to_vllm(logged, reason, lambda: options)


def test_ergo_keeps_the_experts_that_it_hooks_into(cuda_platform, logged):
    def name_the_model(vllm_config):
        stated = SimpleNamespace(model_type=ErgoConfig.model_type)
        model = SimpleNamespace(dtype=torch.bfloat16, hf_config=stated, hf_text_config=stated)
        vllm_config.model_config = model

    assert_left_to_vllm(logged, "Ergo", prepare=name_the_model, flag="moeb_reference")


def changed(name, **entries):
    family = FAMILIES[name]
    return replace(family, stated=family.stated | entries).quant_config


def integers(bits=4, **grouping):
    weights = {"num_bits": bits, "type": "int", "symmetric": True}
    return lambda: compressed_tensors("pack-quantized", weights | grouping)


INTERLEAVED = {"activation": "swigluoai"}
DECLINED = {
    "64x128": (lambda: fp8((64, 128)), {}),
    "scale_block is 16": (lambda: fp8((16, 16)), {}),
    "weight format is not implemented": (integers(strategy="channel"), {}),
    "group_size is 16": (integers(strategy="group", group_size=16), {}),
    "int8 weights": (integers(8, strategy="group", group_size=32), {}),
    "with 8 bits": (changed("gptq", bits=8), {}),
    "a whole row": (changed("gptq", group_size=-1), {}),
    "packed for marlin": (changed("gptq", checkpoint_format="marlin"), {}),
    "`dynamic`": (changed("gptq", dynamic={"+:.*experts.*": {"group_size": 64}}), {}),
    "gptq_v2": (changed("wna16_gptq_zeros", checkpoint_format="gptq_v2"), {}),
    "packed for gemv": (changed("awq", version="gemv"), {}),
    "without zero points": (changed("awq", zero_point=False), {}),
    "groups of 32 is": (changed("modelopt_nvfp4", group_size=32), {}),
    "PER_CHANNEL": (changed("modelopt_fp8", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"), {}),
    "cuts groups of 16": (changed("compressed_nvfp4"), {"tp_size": 16}),
    "cuts groups of 32": (changed("deepseek_mxfp4"), {"tp_size": 8}),
    "does not load their biases": (changed("awq"), {"has_bias": True}),
    "share fp8_block scales": (fp8, INTERLEAVED),
    "share fp8_tensor scales": (changed("fp8_static"), INTERLEAVED),
    "share nvfp4 scales": (changed("modelopt_nvfp4"), INTERLEAVED),
    "Int8OnlineMoEMethod": (lambda: online("int8_per_channel_weight_only"), {}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_checkpoint_that_the_plugin_declines(logged, reason):
    quantization, options = DECLINED[reason]
    options = options | {"quant_config": quantization()}
    assert_left_to_vllm(logged, reason, lambda: options, flag="moeb_reference")


def test_activation_order_never_reaches_us():
    with pytest.raises(ValueError, match="activation ordering"):
        changed("gptq", desc_act=True)()
    with pytest.raises(ValueError, match="actorder"):
        integers(strategy="group", group_size=32, actorder="group")()


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_format_without_a_kernel(cuda_platform, logged, pretend_sm, family):
    pretend_sm(75)
    options = family.options | {"quant_config": family.quant_config()}
    assert_left_to_vllm(logged, "SM 75", lambda: options)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_format_is_served_where_a_kernel_takes_it(cuda_platform, logged, family):
    config = family.build(config=BF16).method.served.config
    if resolve(config, sm=90).fallback_message:
        options = family.options | {"quant_config": family.quant_config()}
        assert_left_to_vllm(logged, "vLLM's own kernels", lambda: options)
    else:
        assert "reference" not in backends(family.build("moeb", BF16))


def test_lora(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.lora_config = LoRAConfig()

    assert_left_to_vllm(logged, "LoRA", prepare=enable)


def test_offloaded_weights(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.offload_config.uva.cpu_offload_gb = 1

    assert_left_to_vllm(logged, "offloading", prepare=enable)


@pytest.mark.parametrize(
    ("sm", "expected"),
    [
        (80, ["cutlass"]),
        (89, ["cutlass", "deepgemm"]),
        (90, ["densegemm", "cutlass", "deepgemm"]),
        (100, ["densegemm", "cutlass"]),
        (121, ["densegemm", "cutlass", "deepgemm"]),
    ],
)
def test_every_family_of_gpus_is_served(logged, monkeypatch, pretend_sm, sm, expected):
    pretend_sm(sm)
    assert backends(build(config=FP8)) == expected
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    invariant = build(config=FP8)
    assert invariant.method.served.config.batch_invariant and backends(invariant) == expected[-1:]
    assert not logged("WARNING")


def test_a_request_that_is_not_invariant_gets_one_that_is(logged, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    assert backends(build("moeb_densegemm")) == ["cutlass"]
    (warning,) = logged("WARNING")
    assert "would depend on its batch" in warning


@pytest.mark.parametrize(
    ("sm", "flag", "count"), [(103, "moeb", 1), (103, "moeb_reference", 0), (120, "moeb", 0)]
)
def test_a_gpus_caveat_is_logged_once(logged, monkeypatch, pretend_sm, sm, flag, count):
    pretend_sm(sm)
    monkeypatch.setattr(Runner, "prepare", lambda self: None)
    for _ in range(2):
        build(flag).finish_loading()
    assert logged("WARNING") == [f"moe-backends: {caveat(103)}"] * count


@pytest.mark.parametrize("name", ["alltoall_batched", "moonep"])
def test_an_all_to_all_that_groups_rows_by_expert(cuda_platform, logged, name):
    def enable(vllm_config):
        vllm_config.parallel_config.enable_expert_parallel = True
        vllm_config.parallel_config.all2all_backend = name

    assert_left_to_vllm(logged, f"backend {name} is not", lambda: {"dp_size": 2}, enable)


def test_more_ranks_than_experts(cuda_platform, logged):
    def enable(vllm_config):
        vllm_config.parallel_config.enable_expert_parallel = True

    # This first rank has an expert, and must still choose as the last one does.
    assert_left_to_vllm(logged, "without experts", lambda: {"tp_size": 128}, enable)


@pytest.mark.parametrize(
    ("flag", "options", "sm", "reason"),
    [
        ("moeb", {"activation": "swiglustep"}, 90, "SWIGLUSTEP"),
        ("moeb", {"routed_experts_cls": OwnChoice}, 90, "OwnChoice"),
        ("moeb", {}, 75, "SM 75"),
        ("moeb_deepgemm", {}, 90, "deepgemm cannot run"),
    ],
)
def test_strict_makes_each_fallback_an_error(
    logged, pretend_sm, set_env, flag, options, sm, reason
):
    set_env(MOEB_STRICT="1")
    pretend_sm(sm)
    with pytest.raises(UnsupportedError, match=f"^MOEB_STRICT .*mlp.experts: .*{reason}"):
        build(flag, **options)
    assert not logged("WARNING")


def test_strict_refuses_lora_only_on_the_experts(cuda_platform, set_env):
    set_env(MOEB_STRICT="1")
    vllm_config = engine_config()
    vllm_config.lora_config = LoRAConfig(target_modules=["qkv_proj"])
    assert build(vllm_config).is_ours
    vllm_config.lora_config = LoRAConfig()
    with pytest.raises(UnsupportedError, match=r"MOEB_STRICT.*LoRA"):
        build(vllm_config)


def test_strict_leaves_an_engine_without_the_flag_alone(cuda_platform, set_env):
    set_env(MOEB_STRICT="1")
    assert not build("triton", activation="swiglustep").is_ours


@pytest.mark.parametrize("flag", ["moeb", "moeb_cutlass"])
@pytest.mark.parametrize(("sm", "reason"), [(75, "SM 75"), (200, "SM 200"), (None, "the CPU")])
def test_a_device_without_a_kernel(cuda_platform, logged, pretend_sm, flag, sm, reason):
    pretend_sm(sm)
    assert_left_to_vllm(logged, reason, flag=flag)


def test_each_layer_is_decided_alone(cuda_platform, logged):
    vllm_config = engine_config()
    ours = build(vllm_config)
    draft = build(vllm_config, name="draft.experts", activation="swiglustep")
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
        ("cutlass", "moeb", {"tp_size": 32}, "intermediate_size 4"),
        ("cutlass", "moeb", {"activation": "swiglustep"}, "SWIGLUSTEP"),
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
