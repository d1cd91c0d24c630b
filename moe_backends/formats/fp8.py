"""What the FP8 formats share: e4m3 weights, multiplied by one float32 scale for each block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_backends.config import MoEConfig
from moe_backends.formats.base import Format
from moe_backends.formats.projection import Projection, nonzero
from moe_backends.formats.spec import TensorSpec

E4M3 = torch.float8_e4m3fn
E4M3_MAX = torch.finfo(E4M3).max


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


class Fp8(Format):
    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        return {
            "": TensorSpec(projection.stack_shape(config.num_experts), E4M3),
            "_scale": self.grid(config, projection).spec(config, torch.float32),
        }

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        grid, dense = self.grid(config, projection), dense.float()
        scales = nonzero(grid.peaks(dense.abs()) / E4M3_MAX)
        return {"": to_e4m3(dense / grid.spread(scales)), "_scale": scales}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        return stored[""].float() * self.grid(config, projection).spread(stored["_scale"])
