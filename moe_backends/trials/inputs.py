"""Made-up weights and calls. Their shapes come from the format, as a real layer's do."""

import torch

from moe_backends.call import Weights
from moe_backends.config import MoEConfig
from moe_backends.formats import activation_dtype, get_format
from moe_backends.trials.timing import Inputs

_SEED = 0


def random_weights(config: MoEConfig, device: torch.device) -> Weights:
    generator = torch.Generator(device).manual_seed(_SEED)
    return Weights(**get_format(config.quant).random(config, device, generator))


def random_calls(config: MoEConfig, tokens: int, skew: float, device: torch.device) -> list[Inputs]:
    """Enough calls, each with its own routes, that the GPU's cache cannot serve the weights."""
    count = min(max(2048 // tokens, 2), 32) if device.type == "cuda" else 1
    generator = torch.Generator(device).manual_seed(_SEED + tokens)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, generator=generator)

    popularity = skew * normal(config.routed_experts)
    return [
        Inputs(
            normal(tokens, config.hidden_size).to(activation_dtype(config)),
            normal(tokens, config.routed_experts) + popularity,
        )
        for _ in range(count)
    ]
