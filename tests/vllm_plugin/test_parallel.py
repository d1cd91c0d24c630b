"""Tensor and expert parallelism: each rank's real layer is built, and the outputs are summed."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

from moe_backends import available_backends
from moe_backends.formats import relative_error
from moe_backends.routing import route
from tests.vllm_plugin.engine import (
    BF16,
    FP8,
    LLAMA4,
    ROUTINGS,
    batch,
    build,
    error_limit,
    llama4_options,
    router_options,
    shared_expert,
)
from tests.vllm_plugin.ranks import all_reduced, each_rank

EXPERT_PARALLEL = {"enable_expert_parallel": True}
ROUTING = ROUTINGS["grouped_sigmoid_bias"]
layouts = pytest.mark.parametrize("parallel", [{}, EXPERT_PARALLEL], ids=["tensor", "expert"])


def ranks_of(size, config, parallel, **options):
    layers = []
    for vllm_config in each_rank(size, "moeb", **parallel):
        layer = build(vllm_config, config, tp_size=size, **options)
        layers.append(layer.load(layers[0].weights if layers else None))
    return layers


def assert_sum_is_right(layers, x, logits, *routes):
    error = relative_error(all_reduced(layers, x, logits), layers[0].exact(x, *routes))
    assert error < error_limit(layers[0], len(x))


def assert_alike_and_logged(layers, logged):
    lines = logged("INFO")
    assert len(lines) == len(layers) and len(set(lines)) == 1
    assert lines[0].startswith("moe-backends serves") and "reference" not in lines[0]
    assert not logged("WARNING")


@pytest.mark.usefixtures("kernels")
class TestWithAnyBackend:
    @pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
    @pytest.mark.parametrize(("size", "block"), [(2, 128), (4, 64), (8, 32)])
    def test_tensor_parallel_ranks_add_up(self, logged, config, size, block):
        config = config.model_copy(update={"num_experts": 8, "intermediate_size": 256})
        layers = ranks_of(size, config, {})
        x, logits = batch(12, config)
        assert_sum_is_right(layers, x, logits, *route(config, logits))
        assert_alike_and_logged(layers, logged)
        if config.quant == "fp8_block":
            assert {layer.method.served.config.scale_block for layer in layers} == {block}

    @pytest.mark.parametrize("disable", ["", "fused_routing"])
    @pytest.mark.parametrize("size", [2, 3, 7])
    def test_expert_parallel_ranks_add_up(self, logged, set_env, size, disable):
        set_env(MOEB_DISABLE=disable)
        options = router_options(ROUTING)
        layers = ranks_of(size, BF16, EXPERT_PARALLEL, **options)
        x, logits = batch(12)
        config = BF16.model_copy(update={"routing": ROUTING})
        routes = route(config, logits, options["e_score_correction_bias"])
        with torch.compiler.set_stance("force_eager"):
            assert_sum_is_right(layers, x, logits, *routes)
        assert_alike_and_logged(layers, logged)
        shares = [len(layer.experts.w13_weight) for layer in layers]
        assert sum(shares) == 64 and (len(set(shares)) > 1) == (size > 2)

    def test_experts_dealt_round_robin(self):
        parallel = EXPERT_PARALLEL | {"expert_placement_strategy": "round_robin"}
        routing = ROUTINGS["grouped_softmax"]
        layers = ranks_of(3, BF16, parallel, **router_options(routing))
        assert layers[1].experts.expert_map[:5].tolist() == [-1, 0, -1, -1, 1]
        x, logits = batch(12)
        config = BF16.model_copy(update={"routing": routing})
        assert_sum_is_right(layers, x, logits, *route(config, logits))

    def test_a_rank_that_gets_no_token_gives_zeros(self):
        layers = ranks_of(2, BF16, EXPERT_PARALLEL)
        x, logits = batch(12)
        logits[:, 32:] = -50
        assert_sum_is_right(layers, x, logits, *route(BF16, logits))
        assert not layers[1](x, logits).any()

    def test_uneven_shares_choose_alike(self, logged, monkeypatch):
        def best_tokens(config):
            return range(1, config.num_experts - 18)

        monkeypatch.setattr(available_backends()["small"], "best_tokens", best_tokens)
        assert_alike_and_logged(ranks_of(3, BF16, EXPERT_PARALLEL), logged)

    @pytest.mark.parametrize("refused", [21, 22])
    def test_all_ranks_fall_back_if_one_must(self, cuda_platform, monkeypatch, refused):
        def unsupported(config, sm):
            return "not this many" if config.num_experts == refused else None

        monkeypatch.setattr(available_backends()["grouped"], "unsupported", unsupported)
        configs = each_rank(3, "moeb", **EXPERT_PARALLEL)
        assert [build(each, tp_size=3).is_ours for each in configs] == [False] * 3

    @layouts
    @pytest.mark.parametrize("mode", [RoutedScaleMode.ROUTER, RoutedScaleMode.OUTPUT])
    def test_the_routed_scale_counts_once_and_spares_shared_experts(self, parallel, mode):
        options = router_options(ROUTING) | {"routed_scale_mode": mode}
        # Each rank adds its part of a shared expert, and here the parts are equal.
        part = shared_expert()
        layers = ranks_of(2, BF16, parallel, shared_experts=part, **options)
        x, logits = batch(12)
        config = BF16.model_copy(update={"routing": ROUTING})
        routes = route(config, logits, options["e_score_correction_bias"])
        expected = layers[0].exact(x, *routes) + 2 * part(x)
        assert relative_error(all_reduced(layers, x, logits), expected) < error_limit(layers[0], 12)

    @layouts
    @pytest.mark.parametrize("is_fused", [False, True])
    def test_the_router_weight_on_the_input_counts_once(self, monkeypatch, parallel, is_fused):
        if is_fused:
            monkeypatch.setattr(available_backends()["grouped"], "unsupported", lambda *_: None)
        layers = ranks_of(2, LLAMA4, parallel, **llama4_options())
        assert {layer.method.is_monolithic for layer in layers} == {is_fused}
        x, logits = batch(12)
        # Weights near a half, so that one applied twice or to the output would show.
        logits -= 2
        ids, shares = route(LLAMA4, logits)
        if is_fused:
            assert_sum_is_right(layers, x, logits, ids, shares)
        else:
            # vLLM rounds the weight and the weighted input to 16 bits before we see them.
            expected = layers[0].exact(x * shares.to(x.dtype), ids, torch.ones_like(shares))
            error = relative_error(all_reduced(layers, x, logits), expected)
            assert error < error_limit(layers[0], 12)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "config", "parallel"),
    [
        (2, BF16.model_copy(update={"intermediate_size": 256}), {}),
        (8, FP8.model_copy(update={"intermediate_size": 768}), {}),
        (3, BF16, EXPERT_PARALLEL),
    ],
    ids=["tensor", "tensor_in_split_blocks", "uneven_experts"],
)
def test_ranks_add_up_on_our_kernels(logged, size, config, parallel):
    layers = ranks_of(size, config, parallel)
    assert_alike_and_logged(layers, logged)
    for tokens in (1500, 100, 3):
        x, logits = batch(tokens)
        if tokens < 1500:
            # Under expert parallelism, the last rank gets no token.
            logits[:, 40:] = -50
        assert_sum_is_right(layers, x, logits, *route(config, logits))
