"""FP4 (e2m1) weights, multiplied by an e4m3 scale for each 16 in a row and by a global scale.

Each of an expert's gate, up and down projections has a float32 global scale of its own.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_backends.config import FP4_GROUP_SIZES, MoEConfig
from moe_backends.formats.base import Format
from moe_backends.formats.fp8 import E4M3, E4M3_MAX, to_e4m3
from moe_backends.formats.nibbles import E2M1_MAX, from_e2m1, pack, packed_spec, to_e2m1, unpack
from moe_backends.formats.projection import Grid, Projection, nonzero
from moe_backends.formats.rotation import rotate, unrotate
from moe_backends.formats.spec import TensorSpec
from moe_backends.hadamard import LAYER_SEED

GLOBAL_SCALE_PER_PEAK = 1 / (E2M1_MAX * E4M3_MAX)
LEAST_GLOBAL_SCALE = 2.0**-116
"""Keeps every scale's reciprocal finite."""


class Nvfp4(Format):
    name = "nvfp4"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid(projection, 1, FP4_GROUP_SIZES[self.name])

    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        return {
            "": packed_spec(config, projection),
            "_scale": self.grid(config, projection).spec(config, E4M3),
            "_global_scale": Grid.of_parts(projection).spec(config, torch.float32),
        }

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        values = rotate(dense, LAYER_SEED) if config.hadamard else dense.float()
        codes, scales, global_scales = cast(values.unflatten(-2, (projection.parts, -1)))
        return {
            "": codes.flatten(-3, -2),
            "_scale": scales.flatten(-3, -2),
            "_global_scale": global_scales.squeeze(-1),
        }

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        values = from_e2m1(unpack(stored[""], projection.columns))
        values *= self.grid(config, projection).spread(stored["_scale"].float())
        values *= Grid.of_parts(projection).spread(stored["_global_scale"])
        return unrotate(values, LAYER_SEED) if config.hadamard else values


def cast(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and global scale of each float32 matrix in the last two dimensions.

    Every step is one correctly rounded operation, so all devices and the kernel agree.
    """
    groups = Grid(Projection(1, *matrices.shape[-2:]), 1, FP4_GROUP_SIZES["nvfp4"])
    peaks = groups.peaks(matrices.abs())
    global_scales = peaks.amax(dim=(-2, -1), keepdim=True) * GLOBAL_SCALE_PER_PEAK
    global_scales.clamp_(min=LEAST_GLOBAL_SCALE)
    scales = to_e4m3(peaks / (E2M1_MAX * global_scales))
    inverses = (nonzero(scales.float()) * global_scales).reciprocal()
    return pack(to_e2m1(matrices * groups.spread(inverses))), scales, global_scales
