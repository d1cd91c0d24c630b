"""The random Hadamard rotation in torch. It adds in the kernels' order, and gives their bits."""

import torch
from torch import Tensor

from moe_backends.hadamard import ROTATED, flipped_signs


def rotate(values: Tensor, seed: int) -> Tensor:
    """In float32. It keeps lengths, and the products of rows that are rotated alike."""
    groups = values.float().unflatten(-1, (-1, ROTATED))
    return _butterflies(groups * _factors(seed, values.device)).flatten(-2)


def unrotate(values: Tensor, seed: int) -> Tensor:
    groups = values.float().unflatten(-1, (-1, ROTATED))
    return (_butterflies(groups) * _factors(seed, values.device)).flatten(-2)


def _factors(seed: int, device: torch.device) -> Tensor:
    flipped = flipped_signs(seed) // 2 ** torch.arange(ROTATED, device=device) % 2
    return (1 - 2 * flipped).float() * ROTATED**-0.5


def _butterflies(groups: Tensor) -> Tensor:
    for distance in (1, 2, 4, 8):
        low, high = groups.unflatten(-1, (-1, 2, distance)).unbind(-2)
        groups = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return groups
