"""A layer read from a checkpoint gives what the model's own code gives."""

import pytest
import torch
from safetensors.torch import save_file

from moe_backends.backends.reference import exact
from moe_backends.formats import relative_error
from moe_backends.models.checkpoint import read_weights
from moe_backends.models.description import read_config
from moe_backends.models.files import ModelFiles
from moe_backends.routing import route

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": 16}
OWN_SIZE = {"num_experts": 16, "moe_intermediate_size": 32}
ROUTED = {"n_routed_experts": 16, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
FAMILIES = {
    "afmoe": OWN_SIZE | {"num_dense_layers": 0, "route_scale": 2.0},
    "deepseek_v2": ROUTED | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1},
    "deepseek_v3": ROUTED,
    "dots1": ROUTED | {"n_shared_experts": 1},
    "ernie4_5_moe": {
        "moe_num_experts": 16,
        "moe_intermediate_size": 32,
        "moe_layer_start_index": 0,
    },
    "exaone_moe": OWN_SIZE | {"first_k_dense_replace": 0},
    "glm4_moe": ROUTED,
    "gpt_oss": LOCAL | {"swiglu_limit": 0.5, "swiglu_alpha": 1.3},
    "granitemoe": LOCAL,
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 16},
    "hunyuan_v1_moe": {"num_experts": 16, "moe_topk": 2, "head_dim": 32},
    "jamba": {"num_experts": 16, "expert_layer_offset": 0, "attn_layer_offset": 0},
    "lfm2_moe": OWN_SIZE | {"num_dense_layers": 0, "layer_types": ["full_attention"]},
    "llama4_text": LOCAL,
    "minimax_m2": LOCAL,
    "minimax_m3_vl_text": LOCAL | {"swiglu_limit": 0.5, "mlp_layer_types": ["sparse"]},
    "mixtral": LOCAL,
    "nemotron_h": ROUTED | {"layers_block_type": ["moe"]},
    "olmoe": {"num_experts": 16},
    "qwen2_moe": OWN_SIZE,
    "qwen3_5_moe_text": OWN_SIZE | {"layer_types": ["full_attention"]},
    "qwen3_moe": OWN_SIZE | {"norm_topk_prob": True},
}


pytestmark = pytest.mark.filterwarnings("error:the model type")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def saved_block(folder, family, **entries):
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family] | entries)
    model = transformers.AutoModelForCausalLM.from_config(described).eval()
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    for name, tensor in block.state_dict().items():
        # Shared experts are not part of our layer, so they are made to add nothing.
        tensor.copy_((0.1 * torch.randn(tensor.shape)).bfloat16() * ("shared" not in name))
    model.save_pretrained(folder)
    return block


def assert_same_output(folder, block, into_experts=None, out_of_experts=None):
    files = ModelFiles(folder)
    config = read_config(files)
    weights = read_weights(files, config)
    x = torch.randn(40, 64)
    [router] = [p for n, p in block.named_parameters() if p.shape == (16, 64) and "bias" not in n]
    logits = x @ router.T + block.state_dict().get("router.bias", 0)
    routes = route(config, logits, weights.correction_bias)
    ours = exact(config, weights, into_experts(x) if into_experts else x, *routes)
    ours = out_of_experts(ours) if out_of_experts else ours

    theirs = block(x[None])
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    assert relative_error(ours, theirs.reshape(x.shape)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    assert_same_output(tmp_path, saved_block(tmp_path, family))


def test_experts_in_a_latent_width(tmp_path):
    block = saved_block(tmp_path, "nemotron_h", moe_latent_size=24)
    assert_same_output(tmp_path, block, block.fc1_latent_proj, block.fc2_latent_proj)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    block, tensors = saved_block(tmp_path, "gpt_oss", intermediate_size=64), {}
    for name in "gate_up_proj", "down_proj":
        dense = getattr(block.experts, name)
        blocks = torch.randint(256, (16, dense.shape[2], 2, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        dense.copy_(convert_moe_packed_tensors(blocks, scales))
        stored = {
            "blocks": blocks,
            "scales": scales,
            "bias": getattr(block.experts, f"{name}_bias").bfloat16(),
        }
        tensors |= {f"model.layers.0.mlp.experts.{name}_{end}": t for end, t in stored.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    described = transformers.AutoConfig.from_pretrained(tmp_path)
    described.quantization_config = {"quant_method": "mxfp4"}
    described.save_pretrained(tmp_path)
    assert_same_output(tmp_path, block)
