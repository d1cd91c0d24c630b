"""The weights and inputs that a layer is measured on."""

import math

import torch

from moe_backends.call import Weights
from moe_backends.cli.console import CommandError
from moe_backends.cli.timing import Inputs
from moe_backends.config import MoEConfig
from moe_backends.formats import activation_dtype, get_format
from moe_backends.routing import route

_SEED = 0
# A larger layer would keep the reference busy for many minutes.
_CPU_BYTES = 6 * 2**30
_ABOVE_ANY_GPU = 2**40


def stored_bytes(config: MoEConfig) -> int:
    specs = get_format(config.quant).tensors(config).values()
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def require_plausible(config: MoEConfig) -> None:
    """For a GPU that is not at hand, and whose memory is therefore unknown."""
    if stored_bytes(config) > _ABOVE_ANY_GPU:
        raise CommandError(
            "one rank's share of this layer is above 1 TiB, which no GPU holds: check its sizes, "
            "or split it with --tp or --ep"
        )


def require_memory(config: MoEConfig, tokens: int, device: torch.device) -> None:
    """Stop before the first allocation if the layer cannot fit."""
    # The layer and the reference each hold the weights; a token has a row for each of its experts.
    activations = 4 * tokens * (config.top_k * config.hidden_size + config.num_experts)
    needed = 2 * stored_bytes(config) + activations
    allowed = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _CPU_BYTES
    if needed > allowed:
        raise CommandError(
            f"this layer needs {needed / 2**30:,.1f} GiB, above the {allowed / 2**30:,.1f} that "
            f"it can have on {device}: take one rank's share with --tp, or fewer --tokens"
        )


def random_weights(config: MoEConfig, device: torch.device) -> Weights:
    generator = torch.Generator(device).manual_seed(_SEED)
    return Weights(**get_format(config.quant).random(config, device, generator))


def random_calls(config: MoEConfig, tokens: int, skew: float, device: torch.device) -> list[Inputs]:
    """Enough calls, each with its own routes, that the GPU's cache cannot serve the weights."""
    count = min(max(2048 // tokens, 2), 32) if device.type == "cuda" else 1
    generator = torch.Generator(device).manual_seed(_SEED + tokens)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, generator=generator)

    popularity = skew * normal(config.num_experts)
    return [
        Inputs(
            normal(tokens, config.hidden_size).to(activation_dtype(config)),
            normal(tokens, config.num_experts) + popularity,
        )
        for _ in range(count)
    ]


def routed_bytes(config: MoEConfig, weights: Weights, calls: list[Inputs]) -> float:
    """The size of the experts that a call reads, on average."""
    experts = sum(len(route(config, c.logits, weights.correction_bias)[0].unique()) for c in calls)
    return experts / len(calls) * stored_bytes(config) / config.num_experts
