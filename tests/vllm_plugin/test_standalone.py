"""The layer that `bench` builds in vLLM is the one that the config and the weights describe."""

import pytest
import torch

from moe_backends import MoEConfig, UnsupportedError
from moe_backends.backends.reference import ReferenceMoE, exact
from moe_backends.cli.peers import USUAL_PEERS
from moe_backends.formats import get_format, relative_error
from moe_backends.routing import route
from moe_backends.trials.inputs import random_calls, random_weights
from moe_backends.vllm_plugin import standalone
from tests.vllm_plugin.engine import BF16, DEVICE

SMALL = {"num_experts": 32, "hidden_size": 256, "intermediate_size": 128}
MODELS = [
    "deepseek-v3",
    "deepseek-v4-flash",
    "gpt-oss-120b",
    "kimi-k2-int4",
    "qwen3-235b-fp8-channel",
]
CONFIGS = {
    **{name: MoEConfig.from_pretrained(name).model_copy(update=SMALL) for name in MODELS},
    **{quant: BF16.model_copy(update={"quant": quant}) for quant in ("fp8_tensor", "nvfp4")},
    **{act: BF16.model_copy(update={"activation": act}) for act in ("geglu", "relu2")},
    "situ": BF16.model_copy(update={"activation": "situ", "situ_beta": 2, "situ_linear_beta": 3}),
    "alpha": BF16.model_copy(update={"swiglu_alpha": 1.5, "swiglu_beta": 1, "swiglu_limit": 2}),
    "fp16": BF16.model_copy(update={"dtype": "float16"}),
}
CONFIGS["gpt-oss-bf16"] = CONFIGS["gpt-oss-120b"].model_copy(update={"quant": "none"})


class RoutingReference(ReferenceMoE):
    """vLLM's routers need a GPU."""

    ROUTES_LOGITS = True

    def run(self, call):
        ids, shares = route(self.config, call.logits, call.weights.correction_bias)
        super().run(call._replace(topk_ids=ids, topk_weights=shares))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_the_layer_gives_the_exact_result(install, request, config):
    if not config.gated:
        request.getfixturevalue("cuda_platform")
    install(RoutingReference)
    weights = random_weights(config, torch.device(DEVICE))
    x, logits = random_calls(config, 16, 0.0, weights.w13.device)[0]
    expected = exact(config, weights, x, *route(config, logits, weights.correction_bias))
    with (
        torch.inference_mode(),
        standalone.vllm_layer(config, weights, "moeb_reference", 16) as layer,
    ):
        assert standalone.our_resolution(layer).describe() == "reference"
        assert relative_error(layer(x, logits), expected) <= get_format("none").error_limit()


def test_an_option_that_it_would_lose_is_refused():
    config = BF16.model_copy(update={"quant": "int4", "zero_points": True})
    weights = random_weights(config, torch.device(DEVICE))
    with pytest.raises(UnsupportedError, match="zero_points"):
        standalone.vllm_layer(config, weights, "auto", 1).__enter__()


def test_vllm_knows_the_usual_peers_of_every_format():
    assert set(USUAL_PEERS) == ReferenceMoE.SUPPORTED_QUANT_MODES
    for flag in set().union(*USUAL_PEERS.values()):
        assert standalone.KernelConfig(moe_backend=flag).moe_backend == flag
