"""vLLM's all-to-all layers around our experts. Only the wires between the ranks are pretended."""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import all2all_utils

from moe_backends import UnsupportedError, available_backends
from moe_backends.formats import relative_error
from moe_backends.formats.fp8 import E4M3
from tests.vllm_plugin import transports
from tests.vllm_plugin.engine import (
    BF16,
    DEVICE,
    FP8,
    batch,
    build,
    engine_config,
    error_limit,
    shared_expert,
    top_k_then_sigmoid,
)
from tests.vllm_plugin.ranks import LAYERS, each_rank
from tests.vllm_plugin.transports import quantize_groups

RANKS = 2
PREPARE = f"{LAYERS}.fused_moe.prepare_finalize"
DEEPEP = "deepep_high_throughput"
LOW_LATENCY = "deepep_low_latency"
LOW_LATENCY_TOKENS = 160
ALL_TO_ALL = [
    "allgather_reducescatter",
    DEEPEP,
    "deepep_v2",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
]


def to_global_ids(ids, filled, first_expert, experts):
    is_filled = torch.arange(len(ids))[:, None] < filled
    return (ids + first_expert).where(is_filled & (ids >= 0), -1)


@pytest.fixture
def wire(monkeypatch):
    """Puts a stand-in under one of vLLM's all-to-all layers, and gives it with its manager."""

    def all_gather(name):
        network = transports.AllGather(RANKS)
        monkeypatch.setattr(f"{PREPARE}.naive_dp_ep.get_ep_group", lambda: network)
        return network, SimpleNamespace()

    def deepep(name):
        kinds = {DEEPEP: transports.DeepEp, LOW_LATENCY: transports.DeepEpLowLatency}
        network = kinds.get(name, transports.DeepEpV2)(RANKS)
        monkeypatch.setitem(sys.modules, "deep_ep", MagicMock())
        v1, v2, ll = (import_module(f"{PREPARE}.deepep_{each}") for each in ("ht", "v2", "ll"))
        for module, attribute in (
            (v1, "DeepEPHTPrepareAndFinalize"),
            (v2, "DeepEPV2PrepareAndFinalize"),
            (ll, "DeepEPLLPrepareAndFinalize"),
            (ll, "DEEPEP_QUANT_BLOCK_SHAPE"),
        ):
            monkeypatch.setattr(all2all_utils, attribute, getattr(module, attribute), raising=False)
        # DeepEP is built for a few large sizes only.
        sizes = [BF16.hidden_size]
        monkeypatch.setattr(ll.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", sizes)
        if DEVICE == "cpu":
            monkeypatch.setattr(v2, "_globalize_recv_topk_idx", to_global_ids)
            monkeypatch.setattr(f"{LAYERS}.fused_moe.modular_kernel.PIN_MEMORY", False)
            quantizer = f"{LAYERS}.fused_moe.utils.per_token_group_quant_fp8"
            monkeypatch.setattr(quantizer, quantize_groups)
        return network, SimpleNamespace(dp_world_size=RANKS, get_handle=lambda _: network)

    def flashinfer(name):
        is_one_sided = "one_sided" in name
        network = transports.FlashInfer(RANKS, -1 if is_one_sided else BF16.num_experts)
        kind = "One" if is_one_sided else "Two"
        manager = MagicMock(spec=getattr(all2all, f"FlashInferNVLink{kind}SidedManager"))
        manager.get_communication.return_value = network
        group = SimpleNamespace(device_communicator=SimpleNamespace(all2all_manager=manager))
        monkeypatch.setattr(f"{PREPARE}.{name}.get_ep_group", lambda: group)
        monkeypatch.setattr(f"{PREPARE}.{name}.get_local_sizes", lambda: None)
        monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", MagicMock())
        return network, manager

    def wire(name):
        connect = flashinfer if "flashinfer" in name else deepep if "deepep" in name else all_gather
        network, manager = connect(name)
        manager.world_size = RANKS
        monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: manager)
        return network, manager

    return wire


@pytest.fixture
def cluster(wire):
    def cluster(name, config=BF16, expert_parallel=True, **options):
        (network, manager), layers = wire(name), []
        parallel = {"enable_expert_parallel": expert_parallel, "all2all_backend": name}
        options |= {"dp_size": RANKS, "custom_routing_function": top_k_then_sigmoid}
        for manager.rank, vllm_config in enumerate(each_rank(RANKS, "moeb", **parallel)):
            if name == LOW_LATENCY:
                vllm_config.scheduler_config.max_num_batched_tokens = LOW_LATENCY_TOKENS
            layer = build(vllm_config, config, **options)
            layers.append(layer.load(layers[0].weights if layers else None))
            assert layer.is_ours and not layer.method.is_monolithic
        return network, layers

    return cluster


def run(network, layers, x, logits, sizes):
    return network.run(layers, list(zip(x.split(sizes), logits.split(sizes), strict=True)))


def exact(layers, x, logits):
    shares, ids = top_k_then_sigmoid(x, logits, layers[0].config.top_k, False)
    return layers[0].exact(x, ids, shares)


def rounds_large_batches(layer):
    """Not where `auto` has no `deepgemm`, as on SM 80 and 100."""
    return layer.method.served.resolution.spans[-1][0].QUANTIZES_ACTIVATIONS


@pytest.mark.usefixtures("kernels")
class TestWithAnyBackend:
    @pytest.mark.parametrize("name", [*ALL_TO_ALL, LOW_LATENCY])
    def test_each_rank_gets_its_own_tokens_back(self, cluster, name):
        shared = shared_expert()
        network, layers = cluster(name, shared_experts=shared)
        x, logits = batch(12)
        expected = exact(layers, x, logits) + shared(x)
        result = run(network, layers, x, logits, [9, 3])
        assert relative_error(result, expected) < error_limit(layers[0], 12)

    def test_without_expert_parallelism_the_ranks_share_each_expert(self, cluster):
        network, layers = cluster(ALL_TO_ALL[0], expert_parallel=False)
        assert layers[0].method.served.config.intermediate_size == BF16.intermediate_size // RANKS
        x, logits = batch(12)
        result = run(network, layers, x, logits, [9, 3])
        assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], 12)

    @pytest.mark.parametrize("name", [*ALL_TO_ALL[:2], LOW_LATENCY])
    def test_one_rank_sends_nothing_and_the_other_has_no_work(self, cluster, name):
        network, layers = cluster(name)
        x, logits = batch(12)
        logits[:, :32] = -50
        result = run(network, layers, x, logits, [12, 0])
        assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], 12)

    @pytest.mark.parametrize("name", [*ALL_TO_ALL, LOW_LATENCY])
    def test_the_router_weight_on_the_input_counts_once(self, cluster, name):
        config = BF16.model_copy(update={"top_k": 1})
        network, layers = cluster(name, config, apply_router_weight_on_input=True)
        x, logits = batch(12)
        shares, ids = top_k_then_sigmoid(x, logits - 2, 1, False)
        expected = layers[0].exact(x * shares.to(x.dtype), ids, torch.ones_like(shares))
        result = run(network, layers, x, logits - 2, [9, 3])
        assert relative_error(result, expected) < error_limit(layers[0], 12)

    @pytest.mark.parametrize(("takes_fp8", "invariant"), [(0, 0), (1, 0), (1, 1)])
    def test_deepep_sends_fp8_to_a_backend_that_takes_it(
        self, cluster, monkeypatch, takes_fp8, invariant
    ):
        monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", bool(invariant))
        for ability in "QUANTIZES_ACTIVATIONS", "TAKES_FP8_ROWS":
            monkeypatch.setattr(available_backends()["grouped"], ability, takes_fp8)
        network, layers = cluster(DEEPEP, FP8)
        for sizes in ([2, 1], [9, 3]):
            x, logits = batch(sum(sizes))
            # Unequal groups, so that a neighbour's scale would show.
            x[:, :128] *= 0.1
            result = run(network, layers, x, logits, sizes)
            assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], len(x))
        assert network.dtype_sent is (E4M3 if takes_fp8 and not invariant else torch.bfloat16)


def test_deepep_v2_with_a_row_for_each_route_is_declined(set_env):
    set_env(MOEB_STRICT="1")
    vllm_config = engine_config("moeb_reference")
    vllm_config.kernel_config.deepep_v2_do_expand = True
    vllm_config.parallel_config.enable_expert_parallel = True
    vllm_config.parallel_config.all2all_backend = "deepep_v2"
    with pytest.raises(UnsupportedError, match="deepep_v2_do_expand is not implemented"):
        build(vllm_config, dp_size=RANKS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL_TO_ALL)
def test_on_our_kernels(cluster, name):
    network, layers = cluster(name, FP8)
    for sizes in ([1000, 500], [90, 10], [2, 1]):
        x, logits = batch(sum(sizes))
        result = run(network, layers, x, logits, sizes)
        assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], len(x))
    if name == DEEPEP:
        assert network.dtype_sent is (E4M3 if rounds_large_batches(layers[0]) else torch.bfloat16)
