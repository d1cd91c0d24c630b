"""FP4 (e2m1) weights. Each 32 in a row share a byte s, and are multiplied by 2^(s - 127)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_backends.config import FP4_GROUP_SIZES, MoEConfig
from moe_backends.formats.base import Format
from moe_backends.formats.nibbles import E2M1_MAX, from_e2m1, pack, packed_spec, to_e2m1, unpack
from moe_backends.formats.projection import Grid, Projection
from moe_backends.formats.spec import TensorSpec

_EXPONENT_BIAS = 127


def _powers_of_two(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


class Mxfp4(Format):
    name = "mxfp4"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid(projection, 1, FP4_GROUP_SIZES[self.name])

    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        return {
            "": packed_spec(config, projection),
            "_scale": self.grid(config, projection).spec(config, torch.uint8),
        }

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        grid, dense = self.grid(config, projection), dense.float()
        exponents = (grid.peaks(dense.abs()) / E2M1_MAX).log2().ceil()
        # From 1, since a scale byte of 0 stands for a subnormal number.
        scales = (exponents + _EXPONENT_BIAS).clamp(min=1).to(torch.uint8)
        return {"": pack(to_e2m1(dense / grid.spread(_powers_of_two(scales)))), "_scale": scales}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        scales = self.grid(config, projection).spread(_powers_of_two(stored["_scale"]))
        return from_e2m1(unpack(stored[""], projection.columns)) * scales
