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
from moe_backends.formats.spec import TensorSpec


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
        groups, parts = self.grid(config, projection), Grid.of_parts(projection)
        global_scales = nonzero(parts.peaks(dense.abs()).float() / (E2M1_MAX * E4M3_MAX))
        dense = dense.float() / parts.spread(global_scales)
        scales = to_e4m3(groups.peaks(dense.abs()) / E2M1_MAX)
        codes = to_e2m1(dense / groups.spread(nonzero(scales.float())))
        return {"": pack(codes), "_scale": scales, "_global_scale": global_scales}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        values = from_e2m1(unpack(stored[""], projection.columns))
        values *= self.grid(config, projection).spread(stored["_scale"].float())
        return values * Grid.of_parts(projection).spread(stored["_global_scale"])
