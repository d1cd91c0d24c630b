"""FP8 (e4m3) weights, multiplied by one float32 scale for each square block.

The gate and the up projection each start a new row of blocks, and edge blocks may be partial.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from moe_backends.config import MoEConfig
from moe_backends.formats.base import Format, Projection, spread_blocks
from moe_backends.formats.spec import TensorSpec

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


class Fp8Block(Format):
    name = "fp8_block"
    ERROR_LIMIT = 0.012

    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        parts, rows, columns = projection
        block = config.scale_block
        blocks = Projection(parts, -(-rows // block), -(-columns // block))
        return {
            "": TensorSpec(projection.stack_shape(config.num_experts), _FP8),
            "_scale": TensorSpec(blocks.stack_shape(config.num_experts), torch.float32),
        }

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        parts = dense.float().unflatten(1, (projection.parts, -1))
        scales = max_pool2d(parts.abs(), config.scale_block, ceil_mode=True) / _FP8_MAX
        scales = scales.masked_fill(scales == 0, 1)
        codes = parts / spread_blocks(scales, config.scale_block, projection)
        codes = codes.clamp_(-_FP8_MAX, _FP8_MAX).to(_FP8)
        return {"": codes.flatten(1, 2), "_scale": scales.flatten(1, 2)}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        scales = stored["_scale"].unflatten(0, (projection.parts, -1))
        spread = spread_blocks(scales, config.scale_block, projection)
        return stored[""].float() * spread.flatten(0, 1)
