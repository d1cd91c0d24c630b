"""The reference's activations against vLLM's, on a layer whose projections change nothing."""

from types import SimpleNamespace

import pytest
import torch

from moe_backends import Weights
from moe_backends.backends.reference import exact
from tests.support.fakes import small

theirs = pytest.importorskip("vllm.model_executor.layers.activation")


def native(operation, **constants):
    """Without building the module, which needs an engine's config."""
    return lambda x: operation.forward_native(SimpleNamespace(**constants), x)


def gpt_oss(x):
    interleaved = torch.stack(x.chunk(2, dim=1), dim=2).flatten(1)
    return native(theirs.SwigluOAIAndMul, alpha=1.702, limit=7)(interleaved)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, theirs.SiluAndMul.forward_native),
        ({"swiglu_limit": 3}, native(theirs.SiluAndMulWithClamp, swiglu_limit=3, alpha=1, beta=0)),
        ({"swiglu_limit": 7, "swiglu_alpha": 1.702, "swiglu_beta": 1}, gpt_oss),
        (
            {"swiglu_limit": 5, "swiglu_alpha": 0.6, "swiglu_beta": -2},
            native(theirs.SiluAndMulWithClamp, swiglu_limit=5, alpha=0.6, beta=-2),
        ),
        ({"activation": "situ"}, native(theirs.SituAndMul, beta=1, linear_beta=None)),
        (
            {"activation": "situ", "situ_beta": 4, "situ_linear_beta": 25},
            native(theirs.SituAndMul, beta=4, linear_beta=25),
        ),
        ({"activation": "geglu"}, native(theirs.GeluAndMul, approximate="none")),
        ({"activation": "geglu_tanh"}, native(theirs.GeluAndMul, approximate="tanh")),
        ({"activation": "relu2"}, lambda x: native(theirs.ReLUSquaredActivation)(x[:, :16])),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "vllm",
)
def test_an_activation_is_vllms(options, function):
    config = small(num_experts=1, top_k=1, **options)
    weights = Weights(torch.eye(32 if config.gated else 16, 32)[None], torch.eye(32, 16)[None])
    x = 8 * torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    ours = exact(config, weights, x, torch.zeros(64, 1, dtype=torch.int32), torch.ones(64, 1))
    torch.testing.assert_close(ours[:, :16], function(x))
