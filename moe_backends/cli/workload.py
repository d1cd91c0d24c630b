"""The memory that a layer takes and reads."""

import math

import torch

from moe_backends.call import Weights
from moe_backends.cli.console import CommandError
from moe_backends.config import MoEConfig
from moe_backends.formats import get_format
from moe_backends.routing import route
from moe_backends.trials.timing import Inputs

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
    require_plausible(config)
    # The layer and the reference each hold the weights; a token has a row for each of its experts.
    activations = 4 * tokens * (config.top_k * config.hidden_size + config.num_experts)
    needed = 2 * stored_bytes(config) + activations
    allowed = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _CPU_BYTES
    if needed > allowed:
        raise CommandError(
            f"this layer needs {needed / 2**30:,.1f} GiB, above the {allowed / 2**30:,.1f} that "
            f"it can have on {device}: take one rank's share with --tp, or fewer --tokens"
        )


def routed_bytes(config: MoEConfig, weights: Weights, calls: list[Inputs]) -> float:
    """The size of the experts that a call reads, on average."""
    experts = sum(len(route(config, c.logits, weights.correction_bias)[0].unique()) for c in calls)
    return experts / len(calls) * stored_bytes(config) / config.num_experts
