"""DeepEP's low-latency mode. test_data_parallel.py has what it shares with the other modes."""

from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import get_forward_context, set_forward_context

from moe_backends import UnsupportedError, use_backend
from moe_backends.backends import reference
from moe_backends.backends.base import Backend
from moe_backends.backends.grouped import GroupedBackend
from moe_backends.formats import relative_error
from moe_backends.formats.fp8 import E4M3
from moe_backends.trials import masked_check
from moe_backends.vllm_plugin import ranks, selection
from tests.vllm_plugin.checkpoints import FAMILIES, SIZES, Checkpoint
from tests.vllm_plugin.engine import (
    BF16,
    FP8,
    batch,
    build,
    engine_config,
    error_limit,
    top_k_then_sigmoid,
)
from tests.vllm_plugin.ranks import each_rank
from tests.vllm_plugin.test_data_parallel import (  # noqa: F401
    LOW_LATENCY,
    LOW_LATENCY_TOKENS,
    RANKS,
    cluster,
    exact,
    rounds_large_batches,
    run,
    wire,
)
from tests.vllm_plugin.test_selection import assert_left_to_vllm

# ruff: noqa: F811


class Masking(GroupedBackend):
    """Keeps the masked kernels' contract in torch."""

    name, PRIORITY = "masking", 10
    SUPPORTED_SMS = None
    SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})
    QUANTIZES_ACTIVATIONS = True
    TAKES_FP8_ROWS = True
    is_prepared = False

    @classmethod
    def masked_plans(cls, config, sm):
        return {cls.MAX_TOKENS: "the only one"}

    def __init__(self, config, sm, tuned=None):
        Backend.__init__(self, config, sm)

    def jobs(self, tokens):
        return []

    def prepare(self, tokens):
        self.is_prepared = True

    def scratch_bytes(self, tokens):
        return 1001 * tokens

    def run(self, call):
        assert self.is_prepared
        x, out, weights, scratch, counts = call[:5]
        if call.x_scale is not None:
            scales = call.x_scale.mT.flatten(0, 1)
            x = (x.float() * scales.repeat_interleave(128, dim=-1)).to(out.dtype)
        valid = torch.arange(len(x) // len(counts), device=x.device) < counts[:, None]
        ids, rows = valid.nonzero()[:, :1], valid.flatten()
        result = reference.exact(self.config, weights, x[rows], ids, torch.ones_like(ids))
        out.fill_(torch.nan)[rows] = result.to(out.dtype)
        scratch.fill_(255)


def enable(vllm_config):
    vllm_config.parallel_config.enable_expert_parallel = True
    vllm_config.parallel_config.all2all_backend = LOW_LATENCY
    return vllm_config


@pytest.mark.parametrize(
    ("rounds", "invariant", "sent"),
    [(True, False, E4M3), (False, False, torch.bfloat16), (True, True, torch.bfloat16)],
)
def test_rows_travel_in_fp8_only_to_kernels_that_take_it(
    cluster, install, logged, monkeypatch, workspace, rounds, invariant, sent
):
    install(Masking)
    monkeypatch.setattr(Masking, "TAKES_FP8_ROWS", rounds)
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", invariant)
    network, layers = cluster(LOW_LATENCY, FP8)
    for sizes in ([1, 0], [9, 3]):
        x, logits = batch(sum(sizes))
        # Unequal groups, so that a neighbour's scale would show.
        x[:, :128] *= 0.1
        result = run(network, layers, x, logits, sizes)
        assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], 1)
        workspace.lock()
    assert network.dtype_sent is sent
    assert not logged("WARNING")


def test_the_tokens_of_all_ranks_choose_the_kernels(cluster, install):
    install(Masking)
    layer = cluster(LOW_LATENCY)[1][0]
    experts = layer.method.moe_kernel.fused_experts
    with set_forward_context(None, layer.vllm_config):
        assert experts._expected_rows(16) == 2
        counts = torch.tensor([16, 144])
        get_forward_context().dp_metadata = SimpleNamespace(num_tokens_across_dp_cpu=counts)
        assert experts._expected_rows(16) == 10


def test_a_hidden_size_that_deepep_pads_is_declined(cuda_platform, logged, wire):
    wire(LOW_LATENCY)
    options = {"config": BF16.model_copy(update={"hidden_size": 128}), "dp_size": RANKS}
    assert_left_to_vllm(logged, "(128, 128) to (256, 128)", lambda: options, enable)


def test_gpt_oss_is_served_with_its_hidden_size_padded_with_zeros(wire):
    (network, _), family = wire(LOW_LATENCY), FAMILIES["gpt_oss_mxfp4"]
    config = SIZES.model_copy(update={"hidden_size": 192})
    checkpoint, layers = Checkpoint(family, config), []
    for vllm_config in map(enable, each_rank(RANKS)):
        vllm_config.scheduler_config.max_num_batched_tokens = LOW_LATENCY_TOKENS
        layers.append(checkpoint.served_by(family.build(vllm_config, config, dp_size=RANKS)))
    assert layers[0].method.served.config.hidden_size == 256
    x, logits = batch(12, config)
    shares, ids = top_k_then_sigmoid(x, logits, config.top_k, False)
    result = run(network, layers, x, logits, [9, 3])
    assert relative_error(result, checkpoint.exact(x, ids, shares)) < error_limit(layers[0], 12)


def test_an_override_with_a_row_limit_is_refused(kernels, wire):
    wire(LOW_LATENCY)
    with use_backend("small"), pytest.raises(UnsupportedError, match="cannot take a padded batch"):
        build(enable(engine_config()), dp_size=RANKS)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_masked_kernels_are_checked_on_a_new_gpu(
    cuda_platform, install, logged, monkeypatch, wire, is_wrong
):
    class Checked(Masking):
        def run(self, call):
            super().run(call)
            call.out[0] *= 1 + 10 * is_wrong

    install(Checked)
    wire(LOW_LATENCY)
    monkeypatch.setattr(selection, "device_sm", lambda device: 120)
    monkeypatch.setattr(ranks, "gpu_name", lambda sm: "Some GPU")
    monkeypatch.setattr(masked_check, "_ROOM", 8)
    layers = [build(enable(engine_config()), dp_size=RANKS) for _ in range(2)]
    assert [layer.is_ours for layer in layers] == [not is_wrong] * 2
    assert ["failed its check on SM 120" in line for line in logged("WARNING")] == [True] * is_wrong


@pytest.mark.gpu
@pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
def test_on_our_kernels(cluster, logged, monkeypatch, workspace, config):
    network, layers = cluster(LOW_LATENCY, config)
    monkeypatch.setattr("moe_backends.backends.compiled.compiled", lambda *_: pytest.fail("loads"))
    for sizes in ([2, 1], [LOW_LATENCY_TOKENS] * 2):
        x, logits = batch(sum(sizes))
        # Every token goes to this expert, whose batch is then full.
        logits[:, 5] = 9
        result = run(network, layers, x, logits, sizes)
        assert relative_error(result, exact(layers, x, logits)) < error_limit(layers[0], 1)
        workspace.lock()
    assert network.dtype_sent is (E4M3 if rounds_large_batches(layers[0]) else torch.bfloat16)
    assert not logged("WARNING")
