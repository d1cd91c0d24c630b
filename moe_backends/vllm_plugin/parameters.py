"""From the parameters of vLLM's layer to the tensors of a format, with no second copy."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from moe_backends.formats.nibbles import as_bytes

Conversion = Callable[[Tensor], Tensor]
"""From some experts to a contiguous tensor, each expert apart from the others."""

_CHUNKS = 16


def convert(layer: torch.nn.Module, name: str, conversion: Conversion) -> None:
    """Rewrite a parameter a few experts at a time, in its own memory unless it grows."""
    stored = getattr(layer, name).data
    result = _room_for(stored, conversion)
    step = max(1, len(stored) // _CHUNKS)
    for source, target in zip(stored.split(step), result.split(step), strict=True):
        converted = conversion(source)
        # Transposing a single row moves nothing.
        if converted.data_ptr() != target.data_ptr():
            target.copy_(converted)
        del converted
    # This keeps the parameter, and on a reload its address, even where it has grown.
    replace_parameter(layer, name, result)


def _room_for(stored: Tensor, conversion: Conversion) -> Tensor:
    like = conversion(stored[:1])
    shape = len(stored), *like.shape[1:]
    if like.nbytes == stored[0].nbytes:
        return as_bytes(stored).view(-1).view(like.dtype).view(shape)
    return like.new_empty(shape)


def format_view(parameter: Tensor) -> Tensor:
    """Codes in bytes where vLLM has words, and its scalars for each matrix as a column."""
    tensor = parameter.data
    if tensor.dtype is torch.int32:
        return as_bytes(tensor)
    if tensor.dtype is torch.float32 and tensor.dim() < 3:
        return tensor.view(len(tensor), -1, 1)
    return tensor
