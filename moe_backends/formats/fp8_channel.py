"""FP8 weights with a scale for each row."""

from moe_backends.config import MoEConfig
from moe_backends.formats.fp8 import Fp8
from moe_backends.formats.projection import Grid, Projection


class Fp8Channel(Fp8):
    name = "fp8_channel"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid(projection, 1, projection.columns)
