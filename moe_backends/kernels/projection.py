"""One of a layer's two GEMMs, and what its format asks of a kernel. Plain data."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from moe_backends.config import FP4_GROUP_SIZES, MoEConfig
from moe_backends.kernels.layout import Layout, ceil_div, round_up

LINE_BYTES = 128
"""Of a row in shared memory, under the widest swizzle."""
ACTIVATION_GROUP = 128
"""The FP8 activations that share a scale."""
NIBBLE_RUN = 32
"""The 4-bit weights in 16 bytes. They are decoded in an order of their own."""


class GroupTable(NamedTuple):
    """A tensor that has a value for each group of a row's 4-bit weights."""

    pitch: int
    """Bytes from one row to the next."""
    step_bytes: int
    unit: int
    """Copies start at a multiple of this many bytes."""

    @property
    def alignment(self) -> int:
        """Of the first of a step's values, in whichever row."""
        return gcd(self.pitch, self.step_bytes, 16)

    @property
    def piece(self) -> int:
        """The bytes of one copy."""
        return max(self.alignment, self.unit)

    @property
    def slot(self) -> int:
        """A row's bytes in shared memory: all the pieces that one step's values can touch."""
        return round_up(self.step_bytes + self.piece - self.alignment, self.piece)


@dataclass(frozen=True)
class Projection:
    config: MoEConfig
    is_up: bool
    fp8_activations: bool = False
    whole_lines: bool = False
    """Whether a step of 4-bit weights fills a line. Its tokens then take four."""

    @property
    def name(self) -> str:
        return "up" if self.is_up else "down"

    @property
    def gated(self) -> bool:
        """Whether each column has a gate row and an up row."""
        return self.is_up and self.config.gated

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def columns(self) -> int:
        return self.config.intermediate_size if self.is_up else self.config.hidden_size

    @property
    def depth(self) -> int:
        return self.config.hidden_size if self.is_up else self.config.intermediate_size

    @property
    def bits(self) -> int:
        """Of one weight."""
        quant = self.config.quant
        return 16 if quant == "none" else 8 if quant.startswith("fp8") else 4

    @property
    def row_bytes(self) -> int:
        return self.depth * self.bits // 8

    @property
    def step_bytes(self) -> int:
        """Of each weight row, in one step of a GEMM."""
        return LINE_BYTES if self.bits > 4 or self.whole_lines else LINE_BYTES // 2

    @property
    def step_depth(self) -> int:
        return self.step_bytes * 8 // self.bits

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.step_depth)

    @property
    def activation_step_bytes(self) -> int:
        return self.step_depth * (1 if self.fp8_activations else 2)

    @property
    def decoded(self) -> bool:
        """Whether weights are widened in registers on their way to the tensor cores."""
        return self.bits < 16 and not self.fp8_activations

    @property
    def block_scaled(self) -> bool:
        return self.config.quant == "fp8_block"

    @property
    def summed_in_parts(self) -> bool:
        """Whether scales change along the depth, and are applied to partial sums."""
        return self.block_scaled or self.fp8_activations

    @property
    def parts_per_step(self) -> int:
        return self.step_depth // self.config.scale_block if self.block_scaled else 1

    @property
    def weights_tokens(self) -> bool:
        """Whether each token's sums are multiplied by its router weight."""
        return self.is_up and self.config.router_weight_on_input

    @property
    def group_size(self) -> int:
        return FP4_GROUP_SIZES.get(self.config.quant, self.config.group_size)

    def group_tables(self, rows: int) -> dict[str, GroupTable]:
        """For a tile of this many rows, by the ending of the tensor's name."""
        config, sizes = self.config, {}
        if config.quant == "int4":
            sizes["scale"] = 4 if config.scale_dtype == "float32" else 2
        elif self.bits == 4:
            sizes["scale"] = 1
        if config.zero_points:
            sizes["zero"] = 1
        groups, per_step = ceil_div(self.depth, self.group_size), self.step_depth // self.group_size
        # Copies of under 16 bytes pass through L1, where few lines can wait at a time.
        through_l1 = {name: rows * min(groups * size, 128) <= 8192 for name, size in sizes.items()}
        return {
            name: GroupTable(groups * size, per_step * size, 4 if through_l1[name] else 16)
            for name, size in sizes.items()
        }

    @property
    def factor_per_row(self) -> bool:
        return self.config.quant == "fp8_channel"

    @property
    def factor(self) -> str | None:
        """The ending of the name of the tensor that multiplies whole rows, if there is one."""
        endings = {"fp8_channel": "scale", "fp8_tensor": "scale", "nvfp4": "global_scale"}
        return endings.get(self.config.quant)

    @property
    def has_scales(self) -> bool:
        return self.bits < 16 or self.config.bias

    def scale_layout(self, rows: int) -> Layout:
        """All that comes with one step of this many rows, beside the weights themselves."""
        row_blocks = ceil_div(rows // self.halves, self.config.scale_block) * self.halves
        return Layout(
            blocks=4 * row_blocks * self.parts_per_step * self.block_scaled,
            **{name: rows * table.slot for name, table in self.group_tables(rows).items()},
            factors=4 * (rows if self.factor_per_row else self.halves) * bool(self.factor),
            biases=2 * rows * self.config.bias,
        )
