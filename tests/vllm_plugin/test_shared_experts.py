"""vLLM runs shared experts on a second stream while our kernels run on the first."""

import pytest
import torch

from moe_backends.formats import relative_error
from tests.support.case import captured
from tests.vllm_plugin.engine import BF16, DEVICE, FP8, batch, build, error_limit, shared_expert

pytestmark = pytest.mark.gpu


class BusySharedExpert(torch.nn.Module):
    """First fills every SM for a while, and notes the stream that it is called on."""

    def __init__(self):
        super().__init__()
        self.linear = shared_expert()
        self.ballast = torch.randn(4096, 4096, device=DEVICE, dtype=torch.bfloat16)

    def forward(self, x):
        self.stream = torch.cuda.current_stream()
        torch.mm(self.ballast, self.ballast)
        return self.linear(x)


@pytest.mark.parametrize("disable", ["", "fused_routing"])
@pytest.mark.parametrize("config", [BF16, FP8], ids=["bf16", "fp8"])
def test_the_overlap_changes_no_bit(set_env, config, disable):
    set_env(MOEB_DISABLE=disable)
    shared = BusySharedExpert()
    layer = build(config=config, shared_experts=shared).load()
    alone = build(config=config).load(layer.weights)
    assert layer.is_ours
    layer(*batch(1500))
    assert shared.stream == torch.cuda.current_stream()
    for tokens in (100, 20, 3, 1):
        x, logits = batch(tokens)
        routed = alone(x, logits)
        exact = alone.exact_with_vllm_routing(x, logits)
        assert relative_error(routed, exact) < error_limit(alone, tokens)
        expected = shared.linear(x) + routed
        assert torch.equal(layer(x, logits), expected)
        assert shared.stream != torch.cuda.current_stream()
        replay = captured(layer, *batch(tokens))
        assert all(torch.equal(replay(x, logits), expected) for _ in range(20))
