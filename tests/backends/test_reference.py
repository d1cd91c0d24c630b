"""The oracle itself, against the layer's formula written out slot by slot in float64."""

import math

import pytest
import torch

from moe_backends import MoEConfig, Weights
from moe_backends.backends import reference
from moe_backends.formats import FORMATS, get_format, relative_error
from tests.support.case import fill_with_nan

OPTIONS = [
    {},
    {"activation": "geglu"},
    {"activation": "geglu_tanh"},
    {"activation": "relu2", "bias": True},
    {"swiglu_limit": 0.4},
    {"bias": True},
    {"router_weight_on_input": True, "bias": True},
    {"num_global_experts": 9, "bias": True},
    {"dtype": "float16"},
]


def activation(config, hidden):
    if config.activation == "relu2":
        return hidden.clamp(min=0) ** 2
    limit = config.swiglu_limit or math.inf
    gate = hidden[: config.intermediate_size].clamp(max=limit)
    up = hidden[config.intermediate_size :].clamp(-limit, limit)
    opening = {
        "swiglu": 1 / (1 + (-gate).exp()),
        "geglu": (1 + (gate / math.sqrt(2)).erf()) / 2,
        "geglu_tanh": (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2,
    }
    return gate * opening[config.activation] * up


def slot_by_slot(config, weights, x, ids, shares):
    out = torch.zeros(x.shape, dtype=torch.float64)
    local = range(config.num_experts) if weights.expert_map is None else weights.expert_map.tolist()
    for token, row in enumerate(ids.tolist()):
        for routed, share in zip(row, shares[token].tolist(), strict=True):
            if not 0 <= routed < len(local) or (expert := local[routed]) < 0:
                continue
            w13, w2 = get_format(config.quant).dequantize(config, weights, expert)
            b13, b2 = (weights.w13_bias[expert], weights.w2_bias[expert]) if config.bias else (0, 0)
            before, after = (share, 1) if config.router_weight_on_input else (1, share)
            hidden = activation(config, w13.double() @ (before * x[token].double()) + b13)
            out[token] += after * (w2.double() @ hidden + b2)
    return out


@pytest.mark.parametrize("capturing", [False, True], ids=["eager", "as_in_a_graph"])
@pytest.mark.parametrize("quant", FORMATS)
@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.items()))
)
def test_every_option(options, quant, capturing, monkeypatch):
    monkeypatch.setattr(reference, "_is_capturing", lambda _: capturing)
    monkeypatch.setattr(reference, "_ROWS_AT_ONCE", 4)
    sizes = {"num_experts": 5, "top_k": 3, "hidden_size": 40, "intermediate_size": 36}
    config = MoEConfig(**sizes, quant=quant, scale_block=32, **options)
    torch.manual_seed(0)
    weights = Weights(**get_format(quant).random(config, "cpu"))
    x, shares = torch.randn(20, 40), torch.rand(20, 3)
    ids = torch.randint(-2, config.routed_experts + 2, (20, 3))
    fill_with_nan(weights, 0)
    ids[ids == (0 if weights.expert_map is None else weights.expert_map.tolist().index(0))] = -1

    result = reference.exact(config, weights, x, ids, shares)
    assert result.dtype == torch.float32
    assert relative_error(result, slot_by_slot(config, weights, x, ids, shares)) < 1e-6
    assert reference.exact(config, weights, x[:0], ids[:0], shares[:0]).shape == (0, 40)
