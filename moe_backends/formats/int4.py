"""Codes from 0 to 15 that stand for (code - zero point) * scale, in groups along each row.

A stored zero point takes a whole byte. Without `zero_points`, every zero point is 8.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_backends.config import MoEConfig
from moe_backends.formats.base import Format
from moe_backends.formats.nibbles import pack, packed_spec, unpack
from moe_backends.formats.projection import Grid, Projection, nonzero
from moe_backends.formats.spec import TensorSpec

_LAST_CODE, _SYMMETRIC_ZERO = 15, 8


def _scale_dtype(config: MoEConfig) -> torch.dtype:
    return getattr(torch, config.scale_dtype or config.dtype)


class Int4(Format):
    name = "int4"

    def grid(self, config: MoEConfig, projection: Projection) -> Grid:
        return Grid(projection, 1, config.group_size)

    def specs(self, config: MoEConfig, projection: Projection) -> dict[str, TensorSpec]:
        grid = self.grid(config, projection)
        specs = {
            "": packed_spec(config, projection),
            "_scale": grid.spec(config, _scale_dtype(config)),
        }
        return specs | ({"_zero": grid.spec(config, torch.uint8)} if config.zero_points else {})

    def encode(self, config: MoEConfig, projection: Projection, dense: Tensor) -> dict[str, Tensor]:
        grid, dense = self.grid(config, projection), dense.float()
        above, below = grid.peaks(dense), grid.peaks(-dense)
        span = above + below if config.zero_points else 2 * above.maximum(below)
        scales = nonzero((span / _LAST_CODE).to(_scale_dtype(config)))
        stored = {"_scale": scales}
        if config.zero_points:
            stored["_zero"] = (below / scales).round().clamp(max=_LAST_CODE).to(torch.uint8)
        codes = (dense / grid.spread(scales)).round() + _zero_points(grid, stored)
        return stored | {"": pack(codes.clamp_(0, _LAST_CODE))}

    def decode(
        self, config: MoEConfig, projection: Projection, stored: Mapping[str, Tensor]
    ) -> Tensor:
        grid, codes = self.grid(config, projection), unpack(stored[""], projection.columns)
        return (codes.float() - _zero_points(grid, stored)) * grid.spread(stored["_scale"])


def _zero_points(grid: Grid, stored: Mapping[str, Tensor]) -> Tensor | int:
    return grid.spread(stored["_zero"]) if "_zero" in stored else _SYMMETRIC_ZERO
