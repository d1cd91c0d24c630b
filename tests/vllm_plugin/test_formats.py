"""Every family of checkpoint, loaded by vLLM and run on the reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct

from moe_backends import UnsupportedError
from moe_backends.formats import get_format, relative_error
from tests.models.test_quantized_checkpoints import packed_by_vllm
from tests.vllm_plugin.checkpoints import (
    BF16_FAMILY,
    FAMILIES,
    SIZES,
    Checkpoint,
    online,
)
from tests.vllm_plugin.engine import DEVICE, batch, build, engine_config, top_k_then_sigmoid
from tests.vllm_plugin.ranks import all_reduced, each_rank

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def routed_batch(config=SIZES):
    x, logits = batch(24, config)
    shares, ids = top_k_then_sigmoid(x, logits, config.top_k, False)
    return x, logits, ids, shares


def matrices(layer, expert):
    served = layer.method.served
    return get_format(served.config.quant).dequantize(served.config, served.weights, expert)


def assert_right(layers, checkpoint):
    """The ranks' outputs add up to the checkpoint's."""
    x, logits, ids, shares = routed_batch(checkpoint.config)
    result = all_reduced(layers, x, logits)
    assert relative_error(result, checkpoint.exact(x, ids, shares)) < get_format("none").ERROR_LIMIT


def ranks(family, count, config=SIZES, expert_parallel=False, **options):
    for vllm_config in each_rank(count, enable_expert_parallel=expert_parallel):
        yield family.build(vllm_config, config, tp_size=count, **options)


@each_family
def test_stored_values_are_used_exactly(logged, family):
    checkpoint = Checkpoint(family)
    layer = checkpoint.served_by(family.build())
    assert (type(layer.method).__name__, layer.method.served.config.quant) == (
        family.method,
        family.quant,
    )
    # Its global scale divides there and multiplies here, and each product is rounded.
    tolerance = 4e-7 if family.quant == "nvfp4" else 0
    for expert in range(SIZES.num_experts):
        expected = checkpoint.matrices(expert)
        torch.testing.assert_close(matrices(layer, expert), expected, rtol=tolerance, atol=0)
    assert_right([layer], checkpoint)
    assert not logged("WARNING")


@each_family
def test_tensor_parallel_ranks_add_up(family):
    checkpoint = Checkpoint(family)
    assert_right([checkpoint.served_by(layer) for layer in ranks(family, 3)], checkpoint)


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "compressed_int4", "modelopt_nvfp4"])
def test_the_usual_numbers_of_ranks_add_up(name, count):
    config = SIZES.model_copy(update={"num_experts": 4, "intermediate_size": 256})
    checkpoint = Checkpoint(FAMILIES[name], config)
    layers = ranks(FAMILIES[name], count, config)
    assert_right([checkpoint.served_by(layer) for layer in layers], checkpoint)


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "awq", "modelopt_nvfp4", "fp8_static"])
def test_expert_parallel_ranks_add_up(name):
    checkpoint = Checkpoint(FAMILIES[name])
    layers = ranks(FAMILIES[name], 3, expert_parallel=True)
    assert_right([checkpoint.served_by(layer) for layer in layers], checkpoint)


@pytest.mark.parametrize(
    "name", ["bf16", "fp8_dynamic", "deepseek_mxfp4", "compressed_int4", "gptq"]
)
def test_biases_count_once_across_ranks(name):
    family = FAMILIES.get(name, BF16_FAMILY)
    checkpoint = Checkpoint(family, bias=True)
    layers = [checkpoint.served_by(layer) for layer in ranks(family, 3, has_bias=True)]
    assert_right(layers, checkpoint)
    # Some families' weights are so large that a second bias would hide in the error.
    total = sum(layer.method.served.weights.w2_bias[1].float() for layer in layers)
    assert torch.equal(total, checkpoint.biases[1, "down_proj"])


def test_gpt_oss_ranks_take_whole_groups():
    config = SIZES.model_copy(update={"intermediate_size": 352})
    checkpoint = Checkpoint(FAMILIES["gpt_oss_mxfp4"], config)
    layers = [checkpoint.served_by(each) for each in ranks(FAMILIES["gpt_oss_mxfp4"], 4, config)]
    assert {layer.method.served.config.intermediate_size for layer in layers} == {96}
    assert_right(layers, checkpoint)


def test_mxfp4_that_the_model_pads():
    family = FAMILIES["deepseek_mxfp4"]
    checkpoint = Checkpoint(family)
    padded = SIZES.model_copy(update={"intermediate_size": 512})
    layer = family.build(config=padded, intermediate_size_unpadded=SIZES.intermediate_size)
    assert_right([checkpoint.served_by(layer)], checkpoint)


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_ranks_may_split_the_groups_of_gptq_and_awq(cuda_platform, name):
    family, count = FAMILIES[name], 4
    if name == "awq":
        stated, write = packed_by_vllm("awq", 128, zero_point=True)
        family = replace(family, stated=stated, write=write)
    checkpoint = Checkpoint(family)
    layers = [checkpoint.served_by(layer) for layer in ranks(family, count)]
    assert (layers[0].method.method_name, layers[0].method.served.config.group_size) == (
        "MoeWNA16Method",
        32,
    )
    assert_right(layers, checkpoint)


def test_scales_keep_the_checkpoints_type_in_a_model_of_another():
    family, config = FAMILIES["compressed_int4"], SIZES.model_copy(update={"dtype": "float16"})
    vllm_config = engine_config("moeb_reference")
    stated = SimpleNamespace(dtype=torch.bfloat16, model_type="qwen3_moe")
    model = SimpleNamespace(dtype=torch.float16, hf_config=stated, hf_text_config=stated)
    vllm_config.model_config = model
    layer = Checkpoint(family).served_by(family.build(vllm_config, config))
    assert layer.method.served.config.scale_dtype == "bfloat16"
    assert layer.method.served.weights.w2_scale.dtype is torch.bfloat16


def test_gptq_biases_that_the_model_lacks_are_not_dropped_in_silence():
    with pytest.raises(UnsupportedError, match="the model has none"):
        Checkpoint(FAMILIES["gptq"], bias=True).served_by(FAMILIES["gptq"].build())


class PeakMemory(TorchDispatchMode):
    """The most bytes of new tensors that are alive at once."""

    def __init__(self, module):
        super().__init__()
        self.sizes = {StorageWeakRef(each.untyped_storage()): 0 for each in module.parameters()}
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.sizes.setdefault(StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, sum(n for ref, n in self.sizes.items() if not ref.expired()))
        return result


def resident_bytes(layer):
    storages = (each.untyped_storage() for each in layer.experts.parameters())
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


@each_family
def test_one_copy_and_a_tenth_more_at_the_peak(family):
    layer = family.build()
    Checkpoint(family).load_into(layer)
    loaded = sum(resident_bytes(layer).values())
    with PeakMemory(layer.experts) as memory:
        layer.finish_loading()
    assert memory.peak <= 0.1 * loaded
    resident = resident_bytes(layer)
    assert all(w.data_ptr() in resident for w in layer.method.served.weights if w is not None)
    assert sum(resident.values()) <= 1.03 * loaded


def addresses(layer):
    return [each.data_ptr() for each in layer.method.served.weights if each is not None]


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@each_family
def test_a_reload_lands_at_the_same_addresses(family, mode):
    if mode == "layerwise" and family is FAMILIES["compressed_fp8_tensor"]:
        pytest.skip("vLLM's loader reads these input scales while they are on the meta device")
    layer = family.build()
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer.runner)
    Checkpoint(family).load_into(layer)
    if mode == "direct":
        direct.record_checkpoint_layout(layer.runner)
    before = addresses(layer.finish_loading())
    for _ in range(2):
        checkpoint = Checkpoint(family)
        layer.reload(checkpoint.load_into)
        assert addresses(layer) == before
        assert_right([layer], checkpoint)


def quantize_in_torch(weight, scale=None, use_per_token_if_dynamic=False):
    if scale is None:
        assert use_per_token_if_dynamic
        scale = weight.float().abs().amax(dim=1, keepdim=True) / 448
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize("quant", ["tensor", "channel", "block"])
def test_online_fp8(monkeypatch, quant):
    if DEVICE == "cpu":
        monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", quantize_in_torch)
    options = {"custom_routing_function": top_k_then_sigmoid}
    layer = build("moeb_reference", SIZES, quant_config=online(f"fp8_per_{quant}"), **options)
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer.runner)
    checkpoint = Checkpoint(BF16_FAMILY)
    with set_current_vllm_config(layer.vllm_config), torch.compiler.set_stance("force_eager"):
        before = addresses(checkpoint.served_by(layer))
        assert layer.method.served.config.quant == f"fp8_{quant}"
        for source in (checkpoint, Checkpoint(BF16_FAMILY)):
            if source is not checkpoint:
                layer.reload(source.load_into)
            x, logits, ids, shares = routed_batch()
            # Rounding three matrices to three bits of mantissa.
            assert 0.02 < relative_error(layer(x, logits), source.exact(x, ids, shares)) < 0.06
            assert addresses(layer) == before
