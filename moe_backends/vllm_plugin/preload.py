"""Keeps a `vllm preload` daemon and an engine from disagreeing about a layer's layout.

vLLM checks that both have the same flag, but an option such as LoRA can make only one fall back.
"""

import torch
from vllm.model_executor.utils import is_weights_pre_processed

_NAME = "moe_backends_layout"


class _Mark(torch.nn.Module):
    """The daemon sends this module's buffer, and an engine without the module stops on it."""

    _skip_layerwise_reload = True
    is_ours: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("is_ours", torch.ones(1, dtype=torch.uint8), persistent=False)


def mark_layout(layer: torch.nn.Module) -> None:
    layer.add_module(_NAME, _Mark())


def is_preloaded(layer: torch.nn.Module) -> bool:
    """Whether another process has already brought the weights into our layout."""
    if not is_weights_pre_processed():
        return False
    # The engine builds its model on the meta device, and keeps there what it is not sent.
    if getattr(layer, _NAME).is_ours.is_meta:
        raise ValueError(
            f"the preloaded weights of {layer.layer_name} are laid out for vLLM's own kernels: "
            "start `vllm preload` with the same options and environment as this engine"
        )
    return True
