"""Every byte of scratch is a byte less of KV cache."""

from math import prod
from types import SimpleNamespace

import pytest

from moe_backends import MoEConfig, resolve
from moe_backends.runner import Runner

triton_moe = pytest.importorskip("vllm.model_executor.layers.fused_moe.experts.triton_moe")

SIZES = [
    (128, 8, 2048, 768),
    (128, 8, 4096, 192),
    (8, 2, 4096, 7168),
    (512, 10, 4096, 128),
    (256, 8, 7168, 256),
    (64, 6, 2048, 1408),
    (128, 4, 2880, 2880),
    (32, 8, 1024, 512),
]
LAYERS = [(sizes, quant) for sizes in SIZES for quant in ("none", "fp8_block", "mxfp4")]


def our_scratch(sizes, quant):
    fields = ("num_experts", "top_k", "hidden_size", "intermediate_size")
    config = MoEConfig(**dict(zip(fields, sizes, strict=True)), quant=quant)
    return Runner(config, resolve(config, sm=90), 90).max_scratch_bytes


@pytest.mark.parametrize(("sizes", "quant"), LAYERS, ids=str)
def test_scratch_is_at_most_half_of_tritons_and_grows_at_most_linearly(no_override, sizes, quant):
    experts, top_k, hidden, inner = sizes
    gated = SimpleNamespace(adjust_N_for_activation=lambda rows, activation: rows // 2)
    first, second, _ = triton_moe.TritonExperts.workspace_shapes(
        gated, 8192, 2 * inner, hidden, top_k, experts, experts, None, None
    )
    scratch = our_scratch(sizes, quant)
    assert scratch(8192) <= 2 * (prod(first) + prod(second)) / 2
    assert scratch(81_920) <= 10 * scratch(8192)
