"""A layer's two projections, and the grids of blocks that share a scale in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_backends.config import MoEConfig
from moe_backends.formats.spec import TensorSpec


class Projection(NamedTuple):
    """One expert's `parts` matrices of [rows, columns], stacked by rows."""

    parts: int
    rows: int
    columns: int

    def stack_shape(self, experts: int) -> tuple[int, int, int]:
        return experts, self.parts * self.rows, self.columns


def projections(config: MoEConfig) -> dict[str, Projection]:
    """The checkpoint's layout: w13 is the gate's rows and then the up projection's."""
    hidden, inner = config.hidden_size, config.intermediate_size
    return {
        "w13": Projection(2 if config.gated else 1, inner, hidden),
        "w2": Projection(1, hidden, inner),
    }


class Grid(NamedTuple):
    """A projection cut into blocks of [height, width].

    Each part starts a new row of blocks, and blocks at a part's far edges may be partial.
    """

    projection: Projection
    height: int
    width: int

    @classmethod
    def of_parts(cls, projection: Projection) -> "Grid":
        return cls(projection, projection.rows, projection.columns)

    def spec(self, config: MoEConfig, dtype: torch.dtype) -> TensorSpec:
        """A tensor with one value for each block of each expert."""
        parts, rows, columns = self.projection
        blocks = Projection(parts, -(-rows // self.height), -(-columns // self.width))
        return TensorSpec(blocks.stack_shape(config.num_experts), dtype)

    def peaks(self, values: Tensor) -> Tensor:
        """Each block's largest value, or zero if that is larger."""
        parts, rows, columns = self.projection
        edges = (0, -columns % self.width, 0, -rows % self.height)
        padded = pad(values.unflatten(-2, (parts, rows)), edges).flatten(-3, -2)
        blocks = padded.unflatten(-1, (-1, self.width)).unflatten(-3, (-1, self.height))
        return blocks.amax(dim=(-3, -1)).clamp_(min=0)

    def spread(self, values: Tensor) -> Tensor:
        """From one value for each block to one for each weight."""
        parts, rows, columns = self.projection
        down = torch.arange(rows, device=values.device) // self.height
        across = torch.arange(columns, device=values.device) // self.width
        by_row = values.unflatten(-2, (parts, -1)).index_select(-2, down).flatten(-3, -2)
        return by_row.index_select(-1, across)


def nonzero(scales: Tensor) -> Tensor:
    """Scales that can be divided by. A block of zeros is the same under any."""
    return scales.masked_fill(scales == 0, 1)
