"""Unquantized weights, in the layer's 16-bit type."""

from collections.abc import Mapping

from torch import Tensor

from moe_backends.config import MoEConfig
from moe_backends.formats.base import Format, activation_dtype
from moe_backends.formats.projection import Grid, Projection
from moe_backends.formats.spec import TensorSpec


class Unquantized(Format):
    name = "none"
    ERROR_LIMIT = 0.006

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        """There are no scales, so this only shapes the gains of random weights."""
        return Grid(projection, config.scale_block, config.scale_block)

    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        shape = projection.stack_shape(config.num_experts)
        return {"": TensorSpec(shape, activation_dtype(config))}

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        return {"": dense.to(activation_dtype(config))}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        return stored[""].float()
