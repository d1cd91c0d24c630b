"""Which weight rows and tokens an MMA warp's registers hold, for weights as operand A or B."""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple, Self

from moe_backends.kernels.activation import activate
from moe_backends.kernels.dsl import Registers, Value, features, parts, split
from moe_backends.kernels.plan import Tile
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.threads import from_lane, lane_index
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
    if spread := tile.weights_operand == "B":
        run = tile.weight_rows // 2
    else:
        # One MMA apart if a warpgroup has two, else one core.
        run = 8 if tile.weight_rows == MMA_ROWS * tile.warpgroups else MMA_ROWS
    return WeightTile(projection, tile.weight_rows, run, tile.read_once, spread, tile.cluster)


class Fragments:
    """A warpgroup's share of a tile, as blocks that take one MMA each.

    The warpgroups divide the rows of operand A between them, and both read all of B. A core's
    coordinates count from `warp_weight_row` and `warp_token`.
    """

    def __init__(
        self, weights: WeightTile, tokens: int, weights_are_a: bool, warp: Value, warpgroups: int
    ) -> None:
        self.warpgroups = warpgroups
        self.weights, self.tokens, self.weights_are_a = weights, tokens, weights_are_a
        self.projection, rows = weights.projection, weights.rows
        self.warpgroup, place = split(warp, 4)
        # Through a shuffle, or the compiler reads the slow special register between two WGMMAs.
        self._lane = from_lane(lane_index(), lane_index()) if features().warpgroup_mma else None
        if weights_are_a:
            self.blocks = rows // (MMA_ROWS * warpgroups)
            # A warpgroup's blocks lie one run apart, so that it has both halves of its columns.
            self.block_rows = max(weights.run, MMA_ROWS)
            apart = MMA_ROWS * (self.blocks if self.block_rows == MMA_ROWS else 1)
            self.group_weight_row, self.group_token = self.warpgroup * apart, 0
            self.warp_weight_row, self.warp_token = self.group_weight_row + 16 * place, 0
        else:
            # Partial sums need a second set of registers, for which 256 rows leave no room.
            self.block_rows = rows // parts(rows, 128 if self.projection.summed_in_parts else 256)
            self.blocks = rows // self.block_rows
            self.group_weight_row, self.group_token = 0, self.warpgroup * MMA_ROWS
            self.warp_weight_row, self.warp_token = 0, self.group_token + 16 * place
        self.registers = self.mma_width(tokens) // 2
        self.sums = [Registers(self.registers) for _ in range(self.blocks)]

    @property
    def lane(self) -> Value:
        return lane_index() if self._lane is None else self._lane

    def with_lane_read_anew(self) -> Self:
        """The same sums, for code whose addresses the mainloop has no registers to keep."""
        same = copy(self)
        same._lane = lane_index(anew=True)
        return same

    def mma_width(self, tokens: int) -> int:
        return tokens if self.weights_are_a else self.block_rows

    def cores(self, block: int, tokens: int) -> Iterator[Core]:
        for n in range(0, self.mma_width(tokens), 8):
            for m in (0, 8):
                weight_row, token = (m, n) if self.weights_are_a else (n, m)
                yield Core(block, n // 2 + m // 4, block * self.block_rows + weight_row, token)

    def column(self, weight_row: int) -> tuple[Value, int]:
        """The column and half of a thread's first sum in a core. As B, its second is the next."""
        weights, (row, pair) = self.weights, split(self.lane, 4)
        own = weights.locate(self.warp_weight_row)[0] + (row if self.weights_are_a else 2 * pair)
        column, half = weights.locate(weight_row)
        return weights.unspread(own) + weights.unspread(column), half

    def token(self, token: int) -> Value:
        """Of a thread's first sum in a core. With weights as A, its second is the next token's."""
        row, pair = split(self.lane, 4)
        return self.warp_token + token + (2 * pair if self.weights_are_a else row)

    def outputs(self) -> dict[tuple[int, int], list[Core]]:
        """By first token and column: an output core's own sums, or its gate's and its up's."""
        outputs: dict[tuple[int, int], list[Core]] = {}
        for block in range(self.blocks):
            for core in self.cores(block, self.tokens):
                column = self.weights.locate(core.weight_row)[0]
                outputs.setdefault((core.token, column), []).append(core)
        return dict(sorted(outputs.items()))

    def results(self, cores: list[Core]) -> list[Value]:
        """A thread's two values of an output core."""
        projection = self.projection
        pairs = [[self.sums[c.block][c.register + index] for c in cores] for index in range(2)]
        if not projection.is_up:
            return [sums[0] for sums in pairs]
        return [activate(projection.config, sums, projection.fp8_activations) for sums in pairs]
