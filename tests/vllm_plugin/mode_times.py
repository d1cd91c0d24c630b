"""Times the low-latency format and batch invariance on 32 of DeepSeek-V3's experts.

It needs the GPU to itself, so pytest collects this file only when it is named.
"""

from functools import partial

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe, fused_batched_moe
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata

from moe_backends import MoEConfig
from moe_backends.arch import device_sm, pick_device
from moe_backends.backends.reference import exact
from moe_backends.factory import resolve_here
from moe_backends.formats import get_format, relative_error
from moe_backends.masked_runner import MaskedRunner
from moe_backends.trials.inputs import random_weights
from moe_backends.trials.timing import Graph
from tests.vllm_plugin.block_times import CALLS, NOISE, microseconds
from tests.vllm_plugin.engine import DEVICE, FP8, batch, build
from tests.vllm_plugin.transports import as_low_latency_fp8

pytestmark = [pytest.mark.gpu, pytest.mark.huge]

EXPERTS, HIDDEN, INNER = 32, 7168, 2048
CONFIG = MoEConfig(
    num_experts=EXPERTS, top_k=8, hidden_size=HIDDEN, intermediate_size=INNER, quant="fp8_block"
)
RANKS, TOKENS_A_RANK = 8, 128
ROOM = RANKS * TOKENS_A_RANK
PEERS = {
    "Triton": fused_batched_moe.BatchedTritonExperts,
    "DeepGEMM": batched_deep_gemm_moe.BatchedDeepGemmExperts,
}
PEER_ERROR = 0.1
"""Only shows that a peer did the work that it is timed for."""
COST_OF_INVARIANCE = 1.15

empty = partial(torch.empty, dtype=torch.bfloat16, device=DEVICE)


@pytest.fixture(scope="module")
def weights():
    return random_weights(CONFIG, pick_device())


def our_experts(weights):
    sm = device_sm(pick_device())
    runner = MaskedRunner(CONFIG, resolve_here(CONFIG, "auto", sm), sm)
    if not runner.backend.TAKES_FP8_ROWS:
        pytest.skip(f"{runner.backend.name} takes no FP8 rows")
    runner.prepare()
    scratch = empty(runner.scratch_bytes(ROOM), dtype=torch.uint8)

    def run(codes, scales, counts, rows, out):
        runner.run(codes, weights, counts, rows, out, scratch, scales)
        return out

    return run


def vllms_experts(kind, weights):
    quant = fp8_w8a8_moe_quant_config(weights.w13_scale, weights.w2_scale, block_shape=[128, 128])
    # They read only the activation from a layer's config, and their sizes from the tensors.
    experts = kind(build("moeb_reference", FP8).experts.moe_config, quant, TOKENS_A_RANK, RANKS)
    sizes = ROOM, 2 * INNER, HIDDEN, CONFIG.top_k, RANKS * EXPERTS, EXPERTS
    first, second, _ = experts.workspace_shapes(*sizes, None, MoEActivation.SILU)
    ids = empty(TOKENS_A_RANK, CONFIG.top_k, dtype=torch.int64)
    unused = dict.fromkeys(("topk_weights", "expert_map", "a2_scale"))
    apply = partial(
        experts.apply,
        w1=weights.w13,
        w2=weights.w2,
        topk_ids=ids,
        activation=MoEActivation.SILU,
        global_num_experts=RANKS * EXPERTS,
        workspace13=empty(first),
        workspace2=empty(second),
        apply_router_weight_on_input=False,
        **unused,
    )

    def run(codes, scales, counts, rows, out):
        # What DeepGEMM would work out from the token counts of all ranks.
        experts.estimate_expected_m = lambda **_: max(rows, 16)
        counted = ExpertTokensMetadata(counts, None)
        apply(output=out, hidden_states=codes, a1q_scale=scales, expert_tokens_meta=counted)
        return out

    return run


def time_and_error(experts, inputs, expected):
    out, rows = empty(EXPERTS, ROOM, HIDDEN).zero_(), inputs[-1]
    time = Graph(lambda: [experts(*inputs, out) for _ in range(CALLS)][-1]).microseconds() / CALLS
    return time, relative_error(out[:, :rows].flatten(0, 1), expected)


@pytest.mark.parametrize("name", PEERS)
def test_low_latency_is_no_slower_than_vllms_batched_experts(monkeypatch, weights, name):
    # vLLM asks this in a way that torch 2.11 lacks.
    capturing = torch.cuda.is_current_stream_capturing
    monkeypatch.setattr(fused_batched_moe, "_is_capturing_or_compiling", capturing)
    if not PEERS[name]._supports_current_device():
        pytest.skip(f"vLLM cannot run {name} here")
    both = our_experts(weights), vllms_experts(PEERS[name], weights)
    x = empty(EXPERTS, ROOM, HIDDEN).normal_()
    codes, scales = as_low_latency_fp8(x)
    slower = []
    for rows in (4, 32, 128):
        counts = torch.full((EXPERTS,), rows, dtype=torch.int32, device=DEVICE)
        ids = torch.arange(EXPERTS, device=DEVICE).repeat_interleave(rows)[:, None]
        expected = exact(CONFIG, weights, x[:, :rows].flatten(0, 1), ids, torch.ones_like(ids))
        (ours, our_error), (theirs, their_error) = (
            time_and_error(each, (codes, scales, counts, rows), expected) for each in both
        )
        print(f"\n{rows} rows an expert: {ours:.1f} us, {name} {theirs:.1f} us", end="")
        assert our_error < get_format(CONFIG.quant).error_limit(quantizes_activations=True)
        assert their_error < PEER_ERROR
        if ours > NOISE * theirs:
            slower.append(rows)
    assert not slower


def test_invariance_costs_little_and_beats_vllms(monkeypatch, weights):
    batches = {n: [batch(n, CONFIG) for _ in range(CALLS)] for n in (2048, 512, 128, 64, 16)}

    def times(flag):
        layer = build(flag, CONFIG).load(weights)
        assert layer.is_ours == (flag == "moeb")
        return {tokens: microseconds(layer, calls) for tokens, calls in batches.items()}

    usual = times("moeb")
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    ours, theirs = times("moeb"), times("triton")
    for n in batches:
        invariant = f"invariant {ours[n]:.1f} us, Triton invariant {theirs[n]:.1f} us"
        print(f"\n{n} tokens: {usual[n]:.1f} us, {invariant}", end="")
    assert not [n for n in batches if ours[n] >= theirs[n]]
    assert not [n for n in batches if n >= 64 and ours[n] > COST_OF_INVARIANCE * usual[n]]
