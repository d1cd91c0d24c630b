"""Quantizes tensors on their own device: any to NVFP4, and a layer's weights to its format."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.arch import CHIPS, binary_sm, device_sm, multiprocessors
from moe_backends.config import FP4_GROUP_SIZES, MoEConfig
from moe_backends.formats import get_format, nvfp4
from moe_backends.formats.fp8 import E4M3
from moe_backends.formats.projection import projections
from moe_backends.formats.rotation import rotate
from moe_backends.formats.spec import mismatch
from moe_backends.hadamard import LAYER_SEED, ROTATED, flipped_signs
from moe_backends.kernels.cache import compiled
from moe_backends.kernels.plan import CastPlan
from moe_backends.runner import ALIGNMENT
from moe_backends.settings import settings

_GROUP = FP4_GROUP_SIZES["nvfp4"]
_FUSED_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_MOST_FUSED_VALUES = 2**33


class Nvfp4Tensor(NamedTuple):
    """A value is e2m1(code) x scale x global scale."""

    codes: Tensor
    """uint8 [..., K/2], the lower column in the low nibble."""
    scales: Tensor
    """e4m3 [..., K/16]."""
    global_scale: Tensor
    """A float32 scalar."""


def quantize_nvfp4(x: Tensor, hadamard: bool = False, seed: int = 0) -> Nvfp4Tensor:
    """Cast [..., K] to NVFP4, with `hadamard` after a random rotation of every 16 values."""
    types = (*_FUSED_TYPES, torch.float32)
    if not (isinstance(x, Tensor) and x.dtype in types and x.dim() and x.shape[-1]):
        raise mismatch("x", x, ("...", "1 or more"), types, None)
    if hadamard and x.shape[-1] % ROTATED:
        raise ValueError(f"x has rows of {x.shape[-1]}; hadamard needs a multiple of {ROTATED}")
    if not isinstance(seed, int):
        raise TypeError(f"seed is {seed!r}, expected an integer")
    x, sm = x.detach(), device_sm(x.device)
    if sm in CHIPS and _can_fuse(x):
        return _fused(x.contiguous(), hadamard, seed, sm)
    rows = (rotate(x, seed) if hadamard else x.float()).reshape(-1, x.shape[-1])
    # No rows have no peak, so a row of zeros stands in.
    codes, scales, overall = nvfp4.cast(rows if len(rows) else rows.new_zeros(1, x.shape[-1]))
    codes, scales = (t[: len(rows)].reshape(*x.shape[:-1], t.shape[-1]) for t in (codes, scales))
    return Nvfp4Tensor(codes, scales, overall.reshape(()))


def _can_fuse(x: Tensor) -> bool:
    """The kernel needs no shared memory, so every listed SM can run it."""
    return (
        "fused_cast" not in settings().disable
        and x.dtype in _FUSED_TYPES
        and x.shape[-1] % _GROUP == 0
        and 0 < x.numel() <= _MOST_FUSED_VALUES
        and x.data_ptr() % ALIGNMENT == 0
    )


def _fused(x: Tensor, hadamard: bool, seed: int, sm: int) -> Nvfp4Tensor:
    overlaps = "dependent_launch" not in settings().disable
    plan = CastPlan(_FUSED_TYPES[x.dtype], bool(hadamard), CHIPS[sm].features, overlaps)
    *rows, columns = x.shape
    peak = x.new_zeros((), dtype=torch.float32)
    result = Nvfp4Tensor(
        x.new_empty(*rows, columns // 2, dtype=torch.uint8),
        x.new_empty(*rows, columns // _GROUP, dtype=E4M3),
        torch.empty_like(peak),
    )
    with torch.cuda.device(x.device):
        compiled(plan, binary_sm(sm))(
            torch.cuda.current_stream().cuda_stream,
            x.numel() // 8,
            flipped_signs(seed),
            multiprocessors(x.get_device()),
            *(tensor.data_ptr() for tensor in (x, peak, *result)),
        )
    return result


def quantize_weights(
    config: MoEConfig, w13: Tensor, w2: Tensor, device: torch.device
) -> dict[str, Tensor]:
    """The stored form of dense weights. NVFP4 is cast on `device`, one matrix at a time."""
    format, dense = get_format(config.quant), {"w13": w13, "w2": w2}
    if config.quant != "nvfp4":
        return format.quantize(config, w13, w2)
    format.check_dense(config, w13, w2)
    stored: dict[str, Tensor] = {}
    for name, projection in projections(config).items():
        specs = format.specs(config, projection)
        stored |= {name + end: spec.empty(device) for end, spec in specs.items()}
        for expert, whole in enumerate(dense[name]):
            parts = whole.to(device).chunk(projection.parts)
            casts = [quantize_nvfp4(part, config.hadamard, LAYER_SEED) for part in parts]
            for end, pieces in zip(specs, zip(*casts, strict=True), strict=True):
                target = stored[name + end][expert]
                target.copy_(torch.stack(pieces).view_as(target))
    return stored
