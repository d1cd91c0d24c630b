"""FP8 weights with a scale for each square block."""

from moe_backends.config import MoEConfig
from moe_backends.formats.fp8 import Fp8
from moe_backends.formats.projection import Grid, Projection


class Fp8Block(Fp8):
    name = "fp8_block"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid(projection, config.scale_block, config.scale_block)
