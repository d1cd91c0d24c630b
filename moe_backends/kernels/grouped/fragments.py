"""Which weight rows and tokens an MMA warp's registers hold, for weights as operand A or B."""

from collections.abc import Iterator
from typing import NamedTuple

from moe_backends.kernels.dsl import Registers, Value, parts, split
from moe_backends.kernels.grouped.stages import MMA_WARPGROUPS
from moe_backends.kernels.numeric import swiglu
from moe_backends.kernels.plan import Projection, Tile
from moe_backends.kernels.weights import WeightTile

MMA_ROWS = 64


class Core(NamedTuple):
    """Eight weight rows by eight tokens, of which each thread holds two neighbouring sums."""

    block: int
    register: int
    weight_row: int
    token: int


def weight_tile(projection: Projection, tile: Tile) -> WeightTile:
    """The order of rows that gives one thread a column's gate and its up."""
    if tile.weights_operand == "B":
        return WeightTile(projection, tile.weight_rows, tile.weight_rows // 2, tile.read_once, True)
    # One MMA apart if a warpgroup has two, else one core.
    run = 8 if tile.weight_rows == MMA_ROWS * MMA_WARPGROUPS else MMA_ROWS
    return WeightTile(projection, tile.weight_rows, run, tile.read_once)


class Fragments:
    """A warpgroup's share of a tile, as blocks that take one MMA each.

    The warpgroups divide the rows of operand A between them, and both read all of B. A core's
    coordinates count from `warp_weight_row` and `warp_token`.
    """

    def __init__(self, projection: Projection, tile: Tile, warp: Value) -> None:
        self.tile = tile
        self.weights_are_a = tile.weights_operand == "A"
        self.warpgroup, place = split(warp, 4)
        if self.weights_are_a:
            self.block_rows = MMA_ROWS
            self.blocks = tile.weight_rows // (MMA_ROWS * MMA_WARPGROUPS)
            self.group_weight_row, self.group_token = self.warpgroup * self.blocks * MMA_ROWS, 0
            self.warp_weight_row, self.warp_token = self.group_weight_row + 16 * place, 0
        else:
            # Scaled sums need a second set of registers, for which 256 rows leave no room.
            self.block_rows = tile.weight_rows // parts(
                tile.weight_rows, 128 if projection.scaled else 256
            )
            self.blocks = tile.weight_rows // self.block_rows
            self.group_weight_row, self.group_token = 0, self.warpgroup * MMA_ROWS
            self.warp_weight_row, self.warp_token = 0, self.group_token + 16 * place
        self.registers = self.mma_width(tile.tokens) // 2
        self.sums = [Registers(self.registers) for _ in range(self.blocks)]

    def mma_width(self, tokens: int) -> int:
        return tokens if self.weights_are_a else self.block_rows

    def cores(self, block: int, tokens: int) -> Iterator[Core]:
        for n in range(0, self.mma_width(tokens), 8):
            for m in (0, 8):
                weight_row, token = (m, n) if self.weights_are_a else (n, m)
                yield Core(block, n // 2 + m // 4, block * self.block_rows + weight_row, token)

    def outputs(self, weights: WeightTile) -> dict[tuple[int, int], list[Core]]:
        """By first token and column: an output core's own sums, or its gate's and its up's."""
        outputs: dict[tuple[int, int], list[Core]] = {}
        for block in range(self.blocks):
            for core in self.cores(block, self.tile.tokens):
                column = weights.locate(core.weight_row)[0]
                outputs.setdefault((core.token, column), []).append(core)
        return dict(sorted(outputs.items()))

    def results(self, cores: list[Core], coarse: bool = False) -> list[Value]:
        """A thread's two values of an output core."""
        pairs = [[self.sums[c.block][c.register + index] for c in cores] for index in range(2)]
        return [swiglu(sums[0], sums[1], coarse) if len(sums) == 2 else sums[0] for sums in pairs]
