"""Our kernels inside vLLM's layer, against vLLM's own routers. Each test compiles kernels."""

import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct

from moe_backends import UnsupportedError, use_backend
from moe_backends.formats import relative_error
from moe_backends.routing import route
from tests.support.case import captured
from tests.vllm_plugin.checkpoints import BF16_FAMILY, FAMILIES, SIZES, Checkpoint
from tests.vllm_plugin.engine import (
    BF16,
    DEVICE,
    FP8,
    LLAMA4,
    ROUTINGS,
    batch,
    build,
    compressed_fp8,
    engine_config,
    error_limit,
    is_clear_cut,
    llama4_options,
    router_options,
)
from tests.vllm_plugin.test_activations import ACTIVATIONS, RELU2, UNGATED

pytestmark = pytest.mark.gpu

TOKENS = (1500, 100, 20, 3, 1)


def serving(layer):
    if not layer.is_ours:
        pytest.skip("no backend has a kernel for this GPU")
    return layer


def kernels_launched(function):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        function()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type.name == "CUDA"]


def clear_cut_batch(tokens, config, bias, logits_dtype):
    x, logits = batch(20 * tokens + 200, config, logits_dtype)
    clear = is_clear_cut(config, logits, bias)
    assert clear.sum() >= tokens
    return x[clear][:tokens], logits[clear][:tokens]


@pytest.mark.parametrize("path", ["logits", "ids"])
@pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
def test_eager_and_in_graphs(set_env, workspace, config, path):
    set_env(MOEB_DISABLE="fused_routing" if path == "ids" else "")
    layer = serving(build(config=config)).load()
    assert layer.method.is_monolithic == (path == "logits")
    layer(*batch(TOKENS[0]))
    workspace.lock()

    for tokens in TOKENS:
        x, logits = batch(tokens)
        padding = torch.zeros(tokens, dtype=torch.bool, device=DEVICE)
        expected = layer.exact_with_vllm_routing(x, logits)
        assert relative_error(layer(x, logits, padding), expected) < error_limit(layer, tokens)

        # vLLM captures its graphs with every row flagged as padding.
        replay = captured(layer, *batch(tokens), ~padding)
        padding[tokens // 2 + 1 :] = True
        expected[padding] = 0
        assert relative_error(replay(x, logits, padding), expected) < error_limit(layer, tokens)

    for x, logits in (batch(100), batch(1)):
        launched = kernels_launched(lambda x=x, logits=logits: layer(x, logits))
        foreign = [name for name in launched if "moeb_" not in name]
        assert len(foreign) < len(launched)
        if path == "ids":
            foreign = [name for name in foreign if "topk" not in name.lower()]
        assert not foreign


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_we_pick_the_experts_that_vllm_picks(routing):
    options = router_options(routing)
    layer = serving(build(**options)).load()
    assert layer.method.is_monolithic
    config = BF16.model_copy(update={"routing": routing})
    for logits_dtype in (torch.float32, torch.bfloat16):
        for tokens in TOKENS:
            bias = options.get("e_score_correction_bias")
            x, logits = clear_cut_batch(tokens, config, bias, logits_dtype)
            result = layer(x, logits)
            # vLLM's choice from these logits, with weights that 16-bit scores have not rounded.
            with torch.compiler.set_stance("force_eager"):
                ids = layer.runner.router.select_experts(x, logits)[1]
                shares, exact_ids = layer.runner.router.select_experts(x, logits.float())
            assert torch.equal(ids.sort().values, exact_ids.sort().values)
            expected = layer.exact(x, exact_ids, shares)
            assert relative_error(result, expected) < error_limit(layer, tokens)
            # One wrong expert would hide in the batch's error, but not in its row's.
            worst_row = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max()
            assert worst_row < 0.02


def test_llama_4s_routing_is_fused():
    layer = serving(build(config=LLAMA4, **llama4_options())).load()
    for backend, _ in layer.method.served.resolution.spans:
        if reason := backend.rejection(LLAMA4, layer.method.served.runner.sm):
            pytest.skip(f"{backend.name}: {reason}")
    assert layer.method.is_monolithic
    for tokens in TOKENS:
        x, logits = batch(tokens)
        # Weights near a half, so that one applied twice or to the output would show.
        logits -= 2
        expected = layer.exact_with_vllm_routing(x, logits)
        assert relative_error(layer(x, logits), expected) < error_limit(layer, tokens)


@pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
def test_an_invariant_token_has_the_same_bits_in_every_batch(monkeypatch, config):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    layer = serving(build(config=config)).load()
    x, logits = batch(TOKENS[0])
    whole = layer(x, logits)
    assert relative_error(whole, layer.exact(x, *route(config, logits))) < error_limit(layer, 1)
    for tokens in TOKENS[1:]:
        assert torch.equal(layer(x[-tokens:], logits[-tokens:]), whole[-tokens:])


def serving_family(family, **options):
    try:
        # Under an override, a layer without a kernel raises its reason.
        with use_backend("auto"):
            return family.build("moeb", custom_routing_function=None, **options)
    except UnsupportedError as reason:
        pytest.skip(str(reason))


def assert_gives(layer, run, checkpoint, tokens, *activation):
    x, logits = batch(tokens, SIZES)
    shares, ids = layer.runner.router.select_experts(x, logits)
    error = relative_error(run(x, logits), checkpoint.exact(x, ids, shares, *activation))
    assert error < error_limit(layer, tokens)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_family_eager_and_in_a_graph_that_follows_a_reload(family):
    layer, checkpoint = serving_family(family), Checkpoint(family)
    checkpoint.load_into(layer)
    direct.record_checkpoint_layout(layer.runner)
    assert layer.finish_loading().method.is_monolithic
    for tokens in TOKENS:
        assert_gives(layer, layer, checkpoint, tokens)
    replays = {tokens: captured(layer, *batch(tokens, SIZES)) for tokens in (100, 3)}

    checkpoint = Checkpoint(family)
    layer.reload(checkpoint.load_into)
    for tokens, replay in replays.items():
        assert_gives(layer, replay, checkpoint, tokens)


@pytest.mark.parametrize("name", ["gpt_oss_in_halves", "situ_bounded", "geglu", "relu2"])
def test_activations(name):
    options, activation = (ACTIVATIONS | {"relu2": (UNGATED, RELU2)})[name]
    checkpoint = Checkpoint(BF16_FAMILY, gated=options is not UNGATED)
    layer = checkpoint.served_by(serving_family(BF16_FAMILY, **options))
    for tokens in TOKENS:
        assert_gives(layer, layer, checkpoint, tokens, activation)


@pytest.mark.huge
@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "gptq", "awq", "compressed_int4_zeros"])
def test_converting_a_large_layer_is_quick_and_takes_little_memory(name):
    sizes = {"num_experts": 128, "hidden_size": 4096, "intermediate_size": 1536}
    layer = FAMILIES[name].build(config=SIZES.model_copy(update=sizes))
    # The first conversion in a process also loads torch's kernels.
    FAMILIES[name].build().finish_loading()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    layer.finish_loading()
    torch.cuda.synchronize()
    assert time.perf_counter() - start < 0.5
    weights = sum(each.nbytes for each in layer.experts.parameters())
    assert torch.cuda.max_memory_allocated() - before < 0.1 * weights


def test_a_graph_follows_a_reload_under_expert_parallelism():
    vllm_config = engine_config()
    vllm_config.parallel_config.enable_expert_parallel = True
    routing = ROUTINGS["sigmoid_bias"]
    options = router_options(routing) | {"quant_config": compressed_fp8(), "tp_size": 2}
    layer = serving(build(vllm_config, FP8, **options))
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer.runner)
    layer.load()(*batch(100))
    replays = {tokens: captured(layer, *batch(tokens)) for tokens in (100, 4)}

    reload.initialize_layerwise_reload(layer.runner)
    layer.load_checkpoint()
    reload.finalize_layerwise_reload(layer.runner, None)
    bias = options["e_score_correction_bias"].neg_()

    for tokens, replay in replays.items():
        x, logits = batch(tokens)
        ids, shares = route(FP8.model_copy(update={"routing": routing}), logits, bias)
        expected = layer.exact(x, ids.where(ids < 32, -1), shares)
        assert relative_error(replay(x, logits), expected) < error_limit(layer, tokens)
