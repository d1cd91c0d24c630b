"""FP8 weights with one scale for each of an expert's gate, up and down projections."""

from moe_backends.config import MoEConfig
from moe_backends.formats.fp8 import Fp8
from moe_backends.formats.projection import Grid, Projection


class Fp8Tensor(Fp8):
    name = "fp8_tensor"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid.of_parts(projection)
