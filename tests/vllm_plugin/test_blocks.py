"""The MoE blocks of vLLM's models give the same result with the flag as without it."""

from unittest.mock import MagicMock, patch

import pytest
import torch
from torch.nn.functional import softplus
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from moe_backends import available_backends
from moe_backends.formats import get_format, relative_error
from tests.vllm_plugin.blocks import MODELS, Block, Sizes, inputs_of
from tests.vllm_plugin.engine import BF16, DEVICE, is_clear_cut

SIZES = Sizes(BF16.num_experts, BF16.top_k, BF16.hidden_size, BF16.intermediate_size)
# Each of the two may be this far from the exact result.
LIMIT = 2 * get_format("none").ERROR_LIMIT
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def clear_cut_rows(inputs, ours, theirs):
    router, served = theirs.runner.router, ours.method.served
    with patch.object(router, "select_experts", wraps=router.select_experts) as routing:
        theirs(*inputs)
    logits = routing.call_args.kwargs["router_logits"]
    clear = is_clear_cut(served.config, logits, served.weights.correction_bias)
    return [each[clear] for each in inputs]


def assert_alike(model, ours, theirs, *token_counts):
    assert ours.method.is_monolithic == model.fuses_routing
    inputs = inputs_of(model, SIZES, 20 * max(token_counts) + 200)
    if model.fuses_routing:
        inputs = clear_cut_rows(inputs, ours, theirs)
    for tokens in token_counts:
        batch = [each[:tokens] for each in inputs]
        assert len(batch[0]) == tokens
        assert relative_error(ours(*batch), theirs(*batch)) < LIMIT


@pytest.mark.gpu
@each_model
def test_against_triton(logged, model):
    ours, theirs = (
        Block.random(model, flag, SIZES).finish_loading() for flag in ("moeb", "triton")
    )
    assert not logged("WARNING")
    assert_alike(model, ours, theirs, 200, 20, 4)


def route_on_the_cpu(router, x, logits, indices_type, *, input_ids):
    bias = getattr(router, "e_score_correction_bias", None)
    scale = getattr(router, "routed_scaling_factor", 1.0)
    if router.scoring_func == "sqrtsoftplus":
        # vLLM has no torch code for it.
        scores, table = softplus(logits).sqrt(), router._hash_indices_table
        ids = (scores + bias).topk(router.top_k).indices if table is None else table[input_ids]
        chosen = scores.gather(1, ids.long())
        return scale * chosen / chosen.sum(dim=1, keepdim=True), ids
    options = {"renormalize": router.renormalize, "scoring_func": router.scoring_func}
    options |= {"e_score_correction_bias": bias, "routed_scaling_factor": scale}
    in_torch = CPURouter(router.top_k, router.global_num_experts, **options)
    return in_torch._compute_routing(x, logits.float(), indices_type)


def experts_in_torch(activation):
    """On the parameters as the checkpoint has them, with none of the plugin's reading of them."""

    def apply(layer, x, topk_weights, topk_ids, **_):
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique():
            rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
            share = topk_weights[rows, slots, None]
            before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
            w13_bias, w2_bias = (
                getattr(layer, f"{name}_bias")[expert] if layer.moe_config.has_bias else 0
                for name in ("w13", "w2")
            )
            inner = activation(
                before * x[rows].float() @ layer.w13_weight[expert].float().T + w13_bias
            )
            out.index_add_(0, rows, after * (inner @ layer.w2_weight[expert].float().T + w2_bias))
        return out.to(x.dtype)

    return apply


@pytest.mark.skipif(DEVICE == "cuda", reason="Triton is the better baseline")
@each_model
def test_against_torch(kernels, logged, monkeypatch, model):
    for backend in available_backends().values():
        monkeypatch.setattr(backend, "unsupported", lambda config, sm: None)
    # vLLM refuses ungated experts on a platform that it does not know.
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", MagicMock())
    for router in (FusedTopKRouter, FusedTopKBiasRouter):
        monkeypatch.setattr(router, "_compute_routing", route_on_the_cpu)
    ours = Block.random(model, "moeb", SIZES).finish_loading()
    # Never processed, so vLLM's router runs and the weights stay as loaded.
    theirs = Block.random(model, "moeb_reference", SIZES)
    theirs.method.apply = experts_in_torch(model.activation)
    assert_alike(model, ours, theirs, 20)
    assert kernels and not logged("WARNING")
