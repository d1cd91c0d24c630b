"""Layers that we serve: vLLM builds and loads them, and the result is the checkpoint's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import reload

from moe_backends import available_backends
from moe_backends.formats import get_format, relative_error
from moe_backends.routing import route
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
    fp8,
    llama4_options,
    router_options,
    shared_expert,
    top_k_then_sigmoid,
)

pytestmark = pytest.mark.usefixtures("kernels")

PATHS = {"logits": {}, "ids": {"custom_routing_function": top_k_then_sigmoid}}
both_paths = pytest.mark.parametrize("path", PATHS)


def routes(path, logits, config=BF16):
    if path == "ids":
        return top_k_then_sigmoid(None, logits, config.top_k, False)[::-1]
    return route(config, logits)


def assert_right(layer, result, expected):
    assert relative_error(result, expected) < get_format(layer.config.quant).error_limit()


@both_paths
@pytest.mark.parametrize(
    ("config", "quantization"),
    [
        (BF16, lambda: None),
        (BF16.model_copy(update={"dtype": "float16"}), lambda: None),
        (FP8, fp8),
        (FP8, compressed_fp8),
    ],
    ids=["bf16", "fp16", "fp8", "compressed_tensors"],
)
def test_each_format_on_each_path(kernels, path, config, quantization):
    layer = build(config=config, quant_config=quantization(), **PATHS[path]).load()
    for tokens in (1, 33):
        x, logits = batch(tokens, config)
        assert_right(layer, layer(x, logits), layer.exact(x, *routes(path, logits)))
    assert [name for name, _ in kernels] == ["small", "grouped"]
    assert all((call.logits is not None) == (path == "logits") for _, call in kernels)
    assert type(layer.method.moe_kernel.fused_experts).__module__.startswith("moe_backends.")


@both_paths
def test_an_idle_rank_launches_nothing(kernels, path):
    assert build(**PATHS[path]).load()(*batch(0)).shape == (0, BF16.hidden_size)
    assert not kernels


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_each_router_is_fused(kernels, routing):
    options = router_options(routing)
    layer = build(**options).load()
    x, logits = batch(16)
    config = BF16.model_copy(update={"routing": routing})
    expected = layer.exact(x, *route(config, logits, options.get("e_score_correction_bias")))
    assert_right(layer, layer(x, logits), expected)
    assert kernels[0][1].logits is not None
    # Of vLLM's routers only the grouped one runs without a GPU.
    if routing.num_groups > 1:
        assert_right(layer, layer(x, logits), layer.exact_with_vllm_routing(x, logits))


def test_a_scale_that_vllm_ignores_is_ignored():
    assert build(routed_scaling_factor=3.0).load().method.served.config.routing.scale == 1


def test_a_scale_that_vllm_puts_on_the_output_counts_once():
    from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

    options = router_options(ROUTINGS["grouped_softmax"])
    layer = build(routed_scale_mode=RoutedScaleMode.OUTPUT, **options).load()
    x, logits = batch(8)
    config = BF16.model_copy(update={"routing": ROUTINGS["grouped_softmax"]})
    assert_right(layer, layer(x, logits), layer.exact(x, *route(config, logits)))


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("CustomRoutingRouter", PATHS["ids"]),
        ("irregular", {"use_grouped_topk": True, "num_expert_group": 5, "topk_group": 2}),
        ("not float32", {"e_score_correction_bias": torch.zeros(64, dtype=torch.bfloat16)}),
        ("token ids", {"hash_indices_table": torch.zeros(10, 4, dtype=torch.int32)}),
        ("load balancing", {"enable_eplb": True}),
    ],
)
def test_other_routing_stays_with_vllm(logged, reason, options):
    assert not build(**options).load().method.is_monolithic
    assert reason in logged("INFO")[0]


def test_returning_routed_experts_needs_the_ids():
    vllm_config = engine_config()
    vllm_config.aux_output_config.enable_return_routed_experts = True
    assert not build(vllm_config).load().method.is_monolithic


def test_a_backend_that_refuses_the_routing_gets_ids(logged, monkeypatch):
    def unsupported(config, sm):
        return "too many groups" if config.routing.num_groups > 1 else None

    monkeypatch.setattr(available_backends()["small"], "unsupported", unsupported)
    layer = build(**router_options(ROUTINGS["grouped_softmax"])).load()
    assert layer.is_ours and not layer.method.is_monolithic
    assert "too many groups" in logged("INFO")[0]


def test_fused_routing_can_be_disabled(kernels, set_env):
    set_env(MOEB_DISABLE="fused_routing")
    layer = build(**router_options(ROUTINGS["grouped_sigmoid_bias"])).load()
    x, logits = batch(8)
    with torch.compiler.set_stance("force_eager"):
        assert_right(layer, layer(x, logits), layer.exact_with_vllm_routing(x, logits))
    assert not layer.method.is_monolithic


def test_the_router_weight_on_the_input_counts_once():
    config = BF16.model_copy(update={"top_k": 1, "router_weight_on_input": True})
    layer = build(config=config, apply_router_weight_on_input=True, **PATHS["ids"]).load()
    x, logits = batch(9)
    # vLLM rounds the weight and the weighted input to 16 bits before we see them.
    ids, shares = routes("ids", logits - 2, config)
    expected = layer.exact(x * shares.to(x.dtype), ids, torch.ones_like(shares))
    assert_right(layer, layer(x, logits - 2), expected)


def test_llama_4s_routing_is_fused(kernels, monkeypatch):
    monkeypatch.setattr(available_backends()["grouped"], "unsupported", lambda config, sm: None)
    shared = shared_expert()
    layer = build(config=LLAMA4, shared_experts=shared, **llama4_options()).load()
    assert layer.method.served.config == LLAMA4
    x, logits = batch(9)
    assert_right(layer, layer(x, logits), layer.exact_with_vllm_routing(x, logits) + shared(x))
    assert kernels[0][1].logits is not None


def test_llama_4_takes_ids_where_a_backend_cannot_weight_the_input(logged):
    layer = build(config=LLAMA4, **llama4_options()).load()
    x, logits = batch(9)
    shares, ids = layer.runner.router.select_experts(x, logits)
    expected = layer.exact(x * shares.to(x.dtype), ids, torch.ones_like(shares))
    assert_right(layer, layer(x, logits), expected)
    assert "cannot: the router weight on the input" in logged("INFO")[0]


def test_the_reference_serves_when_asked_for(logged):
    config = BF16.model_copy(update={"activation": "geglu_tanh", "swiglu_limit": 1.0})
    options = {"activation": "gelu_tanh", "swiglu_limit": 1.0} | PATHS["ids"]
    layer = build("moeb_reference", config, **options).load()
    x, logits = batch(5)
    assert_right(layer, layer(x, logits), layer.exact(x, *routes("ids", logits)))
    assert not logged("WARNING")


def test_padding_rows_read_no_expert():
    layer = build().load()
    x, logits = batch(8)
    padding = torch.arange(8, device=DEVICE) >= 5
    expected = layer.exact(x, *route(BF16, logits, padding=padding))
    assert_right(layer, layer(x, logits, padding), expected)


@both_paths
def test_expert_parallelism_computes_the_local_experts(path):
    vllm_config = engine_config()
    vllm_config.parallel_config.enable_expert_parallel = True
    layer = build(vllm_config, tp_size=2, **PATHS[path]).load()
    x, logits = batch(16)
    ids, shares = routes(path, logits)
    assert len(layer.experts.w13_weight) == 32
    assert_right(layer, layer(x, logits), layer.exact(x, ids.where(ids < 32, -1), shares))


@pytest.mark.parametrize(("ranks", "block"), [(3, 128), (2, 64), (4, 32)])
def test_a_tensor_parallel_shard_may_split_scale_blocks(ranks, block):
    layer = build(config=FP8.model_copy(update={"intermediate_size": 384}), tp_size=ranks).load()
    assert layer.method.served.config.scale_block == block
    # What is left of the checkpoint is the first rank's share.
    layer.weights.w2.view(torch.uint8)[:, :, 384 // ranks :] = 0
    x, logits = batch(8)
    assert_right(layer, layer(x, logits), layer.exact(x, *route(FP8, logits)))


@both_paths
def test_shared_experts_are_added_once(path):
    shared = shared_expert()
    layer = build(shared_experts=shared, **PATHS[path]).load()
    x, logits = batch(8)
    assert_right(layer, layer(x, logits), layer.exact(x, *routes(path, logits)) + shared(x))


@both_paths
def test_the_largest_batch_reserves_scratch_for_smaller_ones(kernels, workspace, path):
    layer = build(**PATHS[path]).load()
    layer(*batch(64))
    workspace.lock()
    layer(*batch(1))
    large, small = (call.scratch.untyped_storage().data_ptr() for _, call in kernels)
    assert large == small


@both_paths
def test_nothing_is_launched_around_the_backend(monkeypatch, path):
    x, logits = batch(8)
    ids, shares = routes("ids", logits)
    options = {"custom_routing_function": lambda **_: (shares, ids)} if path == "ids" else {}
    layer = build(**options).load()
    monkeypatch.setattr(available_backends()["grouped"], "run", lambda self, call: None)
    computed = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name():
                computed.append(op)
            return op(*args, **(kwargs or {}))

    padding = torch.zeros(8, dtype=torch.bool, device=DEVICE)
    with set_forward_context(None, layer.vllm_config, is_padding=padding), Watch():
        layer.runner._forward_impl(x, logits, None)
    assert not computed


@pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
def test_a_reload_lands_where_captured_graphs_read(kernels, config):
    routing = ROUTINGS["sigmoid_bias"]
    options = router_options(routing)
    layer = build(config=config, **options)
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer.runner)
    x, logits = batch(8)
    layer.load()(x, logits)

    reload.initialize_layerwise_reload(layer.runner)
    layer.load_checkpoint()
    reload.finalize_layerwise_reload(layer.runner, None)
    bias = options["e_score_correction_bias"].neg_()

    ids, shares = route(config.model_copy(update={"routing": routing}), logits, bias)
    assert_right(layer, layer(x, logits), layer.exact(x, ids, shares))
    before, after = ([t.data_ptr() for t in call.weights if t is not None] for _, call in kernels)
    assert before == after


def test_one_line_names_every_layer(logged):
    vllm_config = engine_config()
    layers = [build(vllm_config, name=f"model.layers.{n}.experts") for n in (1, 2, 3, 10)]
    layers.append(build(vllm_config, FP8, "model.layers.4.experts", **PATHS["ids"]))
    for layer in layers * 2:
        layer.load()
    backends = "small up to 4 tokens, then grouped"
    assert logged("INFO") == [
        f"moe-backends serves model.layers.{{1-3,10}}.experts on {backends} "
        f"(quant none, fused routing) | model.layers.4.experts on {backends} "
        "(quant fp8_block, routed by vLLM as the router is a CustomRoutingRouter)"
    ]
    assert not logged("WARNING")


def test_a_draft_model_gets_a_line_of_its_own(logged):
    vllm_config = engine_config()
    build(vllm_config).load()
    build(vllm_config, name="draft.experts").load()
    assert [line.split()[2] for line in logged("INFO")] == [
        "model.layers.0.mlp.experts",
        "draft.experts",
    ]
