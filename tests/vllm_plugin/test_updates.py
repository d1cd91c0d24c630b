"""Weights that change under a running engine, or that another process has loaded for it."""

import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload, utils
from vllm.model_executor.model_loader.reload import direct
from vllm.preload.utils import collect_tensors
from vllm.preload.weight_seed.utils import build_manifest, rebuild_tensors

from moe_backends.formats import relative_error
from moe_backends.routing import route
from tests.support.case import captured
from tests.vllm_plugin.balancer import Balancer
from tests.vllm_plugin.checkpoints import (
    BF16_FAMILY,
    BLOCK_FP8_FAMILY,
    FAMILIES,
    SIZES,
    Checkpoint,
    online,
)
from tests.vllm_plugin.engine import (
    DEVICE,
    FP8,
    MODEL,
    ROUTINGS,
    batch,
    build,
    engine_config,
    error_limit,
    router_options,
    top_k_then_sigmoid,
)
from tests.vllm_plugin.ranks import all_reduced, each_rank

EVERY_FAMILY = FAMILIES | {"bf16": BF16_FAMILY, "fp8_block": BLOCK_FP8_FAMILY}
ONE_A_FORMAT = [
    "bf16",
    "fp8_block",
    "compressed_fp8_channel",
    "fp8_static",
    "gpt_oss_mxfp4",
    "compressed_nvfp4",
    "awq",
]
SMALL = SIZES.model_copy(update={"num_experts": 4, "intermediate_size": 128})
# Every loader on the reference, and each format on our kernels, where the calls are graphs.
each_case = pytest.mark.parametrize(
    ("name", "flag", "config"),
    [
        *(pytest.param(name, "moeb_reference", SMALL, id=name) for name in EVERY_FAMILY),
        *(
            pytest.param(name, "moeb", SIZES, id=f"{name}-kernels", marks=pytest.mark.gpu)
            for name in ONE_A_FORMAT
        ),
    ],
)


def in_graphs(layer, config):
    """By token count. vLLM too runs its largest batch before it captures."""
    layer(*batch(100, config))
    return {tokens: captured(layer, *batch(tokens, config)) for tokens in (100, 3)}


def assert_replays_give(layer, replays, checkpoint, experts=None):
    """`experts` names the checkpoint's expert in each of the layer's slots."""
    for tokens, replay in replays.items():
        x, logits = batch(tokens, checkpoint.config)
        shares, ids = top_k_then_sigmoid(x, logits, checkpoint.config.top_k, False)
        expected = checkpoint.exact(x, ids if experts is None else experts[ids], shares)
        assert relative_error(replay(x, logits), expected) < error_limit(layer, tokens)


@each_case
def test_graphs_follow_experts_that_load_balancing_moves(name, flag, config):
    checkpoint = Checkpoint(EVERY_FAMILY[name], config)
    layer = checkpoint.served_by(EVERY_FAMILY[name].build(flag, config))
    before = torch.arange(config.num_experts)
    balancer, replays = Balancer([layer], before), in_graphs(layer, config)
    after = before.roll(1)
    after[-1] = after[0]
    balancer.move_weights(after)
    assert_replays_give(layer, replays, checkpoint, after.to(DEVICE))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        *((name, "moeb_reference") for name in ONE_A_FORMAT),
        pytest.param("fp8_block", "moeb", marks=pytest.mark.gpu),
    ],
)
def test_graphs_follow_redundant_experts_from_rank_to_rank(name, flag):
    family, layers = EVERY_FAMILY[name], []
    checkpoint = Checkpoint(family, SIZES)
    options = {"tp_size": 2, "enable_eplb": True, "num_redundant_experts": 2}
    for vllm_config in each_rank(2, flag, enable_expert_parallel=True, enable_eplb=True):
        layers.append(checkpoint.served_by(family.build(vllm_config, SIZES, **options)))
    # The two spare slots start as copies of the first two experts.
    balancer = Balancer(layers, torch.arange(10) % 8)
    balancer.steer_routers()
    for layer in layers:
        # Triton compiles vLLM's mapping, which should not happen in a capture.
        layer(*batch(3, SIZES))
    graphs = [in_graphs(layer, SIZES) for layer in layers]
    replays = {n: partial(all_reduced, [each[n] for each in graphs]) for n in graphs[0]}
    assert_replays_give(layers[0], replays, checkpoint)
    # Experts stay, move within a rank, and cross over; one arrives for two slots.
    balancer.move_weights(torch.tensor([7, 2, 5, 5, 4, 1, 6, 3, 0, 2]))
    balancer.steer_routers()
    assert_replays_give(layers[0], replays, checkpoint)


def ready_to_reload(layer, checkpoint, mode):
    with torch.device(DEVICE):
        reload.record_metadata_for_reloading(layer.runner)
    checkpoint.load_into(layer)
    if mode == "direct":
        direct.record_checkpoint_layout(layer.runner)
    return layer.finish_loading()


def sleep_deeply(layer, workspace):
    """After level 2, parameters and scratch are back at their addresses and hold anything."""
    for tensor in (*layer.runner.parameters(), *workspace._current_workspaces):
        tensor.untyped_storage().fill_(0xFF)


@each_case
def test_graphs_follow_a_deep_sleep_and_a_reload(workspace, name, flag, config):
    family = EVERY_FAMILY[name]
    layer = ready_to_reload(family.build(flag, config), Checkpoint(family, config), "direct")
    replays = in_graphs(layer, config)
    sleep_deeply(layer, workspace)
    checkpoint = Checkpoint(family, config)
    layer.reload(checkpoint.load_into)
    assert_replays_give(layer, replays, checkpoint)


@pytest.mark.gpu
def test_graphs_follow_sleep_in_vllms_allocator(pytestconfig):
    """In a process of its own, where a read of unmapped memory can break no other test."""
    tests = Path(__file__).with_name("sleeping.py")
    command = [sys.executable, "-m", "pytest", "-q", "--color=no", tests]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    # Not the exit status: torch may abort as it destroys the allocator's pools.
    passed = re.search(rf"^{len(ONE_A_FORMAT)} passed", run.stdout, re.MULTILINE)
    assert passed, run.stdout + run.stderr


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("gpt_oss_mxfp4", 160),
        ("deepseek_mxfp4", 128),
        ("gptq", 256),
        ("bf16", 128),
        ("fp8_block", 256),
    ],
)
def test_what_no_checkpoint_holds_is_zero_again_after_a_deep_sleep(workspace, name, inner, mode):
    """That is a rank's padding, and the bias of the down projection on all ranks but one."""
    family, config = EVERY_FAMILY[name], SMALL.model_copy(update={"intermediate_size": inner})
    first, second = (Checkpoint(family, config, bias=True) for _ in range(2))
    x, logits = batch(24, config)
    layers = []
    for vllm_config in each_rank(2):
        layer = family.build(vllm_config, config, tp_size=2, has_bias=True)
        ready_to_reload(layer, first, mode)(x, logits)
        sleep_deeply(layer, workspace)
        layer.reload(second.load_into)
        layers.append(layer)
    shares, ids = top_k_then_sigmoid(x, logits, config.top_k, False)
    error = relative_error(all_reduced(layers, x, logits), second.exact(x, ids, shares))
    assert error < error_limit(layers[0], 24)


@pytest.fixture
def preloaded(monkeypatch):
    """A new layer on the memory of the daemon's, as `--load-format ipc_cache` builds it."""

    def preloaded(daemon, build_engine):
        tensors, kinds, aliases = collect_tensors(daemon.runner)
        manifest, storages = build_manifest(tensors, kinds)
        buffers = [torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(s) for s in storages]
        engine = build_engine(device="meta")
        monkeypatch.setattr(utils, "initialize_model", lambda **_: engine.runner)
        monkeypatch.setattr(utils, "_load_device", lambda *_: (torch.device(DEVICE), 0))
        mapped = rebuild_tensors(manifest, buffers)
        with set_current_vllm_config(engine.vllm_config):
            utils.build_model_from_processed_weights(
                engine.vllm_config, MODEL, "", mapped, manifest, aliases, {}, None
            )
        return engine

    return preloaded


@each_case
def test_preloaded_weights_are_served_where_they_lie(preloaded, name, flag, config):
    family = EVERY_FAMILY[name]
    checkpoint = Checkpoint(family, config)
    daemon = checkpoint.served_by(family.build(flag, config))
    engine = preloaded(daemon, lambda device: family.build(flag, config, device=device))
    assert_replays_give(engine, in_graphs(engine, config), checkpoint)
    assert engine.method.served.weights.w13.data_ptr() == daemon.experts.w13_weight.data_ptr()


def test_a_preloaded_engine_has_the_daemons_routing_bias_and_expert_map(kernels, preloaded):
    routing = ROUTINGS["sigmoid_bias"]

    def rank_0(device=DEVICE):
        vllm_config = engine_config()
        vllm_config.parallel_config.enable_expert_parallel = True
        options = router_options(routing)
        options["e_score_correction_bias"] = torch.nn.Parameter(
            options["e_score_correction_bias"].to(device)
        )
        return build(vllm_config, FP8, tp_size=2, device=device, **options)

    daemon = rank_0().load()
    engine = preloaded(daemon, rank_0)
    x, logits = batch(16)
    config = FP8.model_copy(update={"routing": routing})
    ids, shares = route(config, logits, daemon.runner.router.e_score_correction_bias.data)
    expected = daemon.exact(x, ids.where(ids < 32, -1), shares)
    assert relative_error(engine(x, logits), expected) < error_limit(engine, 16)


def test_weights_that_the_daemon_quantized_are_not_quantized_again(preloaded):
    def quantizing(device=DEVICE):
        options = {"custom_routing_function": top_k_then_sigmoid, "device": device}
        return build("moeb_reference", SMALL, quant_config=online("fp8_per_block"), **options)

    daemon = quantizing()
    with set_current_vllm_config(daemon.vllm_config), torch.compiler.set_stance("force_eager"):
        Checkpoint(BF16_FAMILY, SMALL).served_by(daemon)
    x, logits = batch(8, SMALL)
    expected = daemon(x, logits)
    assert expected.any() and torch.equal(preloaded(daemon, quantizing)(x, logits), expected)


def test_a_daemon_and_an_engine_must_agree_on_whose_kernels_serve(cuda_platform, preloaded):
    def ours(device=DEVICE):
        return BF16_FAMILY.build("moeb_reference", SMALL, device=device)

    def theirs(device=DEVICE):
        return BF16_FAMILY.build("triton", SMALL, device=device)

    with pytest.raises(ValueError, match="laid out for vLLM's own kernels"):
        preloaded(theirs(), ours)
    with pytest.raises(RuntimeError, match="moe_backends_layout"):
        preloaded(ours(), theirs)


def test_the_daemons_that_vllm_preload_spawns_get_the_plugin(monkeypatch):
    config = engine_config().kernel_config
    assert b"moe_backends" not in pickle.dumps(config)
    monkeypatch.setitem(sys.modules, "vllm.preload.daemon", SimpleNamespace())
    script = """
import pickle, sys
config = pickle.load(sys.stdin.buffer)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
assert config.moe_backend == "moeb" and RoutedExperts.__init__.__wrapped__
"""
    run = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(config))
    assert run.returncode == 0
