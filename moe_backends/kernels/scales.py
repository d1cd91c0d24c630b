"""Brings what goes with a tile of weights to shared memory: scales, zero points and biases."""

from typing import NamedTuple

from cutlass import Int32

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import (
    WARP,
    Value,
    asm,
    element,
    larger,
    parts,
    select,
    smaller,
    split,
)
from moe_backends.kernels.memory import copy_async, load_floats, load_int, load_words
from moe_backends.kernels.numeric import unpack
from moe_backends.kernels.projection import LINE_BYTES, GroupTable
from moe_backends.kernels.threads import ballot, lane_index
from moe_backends.kernels.weights import Place, WeightTile


class Scales(NamedTuple):
    """One step's, at an address in shared memory. Rows lie in order of half, then of column."""

    tile: WeightTile
    address: Value

    def _at(self, name: str) -> Value:
        return self.address + self.tile.projection.scale_layout(self.tile.rows).offset(name)

    def fetch(self, args: Arguments, place: Place, factors_each_step: bool = False) -> None:
        """Start the copies. Biases come with the last step. A whole warp calls this."""
        tile, projection = self.tile, self.tile.projection
        last = place.step == projection.steps - 1
        if projection.block_scaled:
            self._fetch_blocks(tile.tensor(args, "scale"), place)
        for name, table in tile.group_tables.items():
            self._fetch_groups(name, table, tile.tensor(args, name), place)
        if projection.factor:
            source, wanted = tile.tensor(args, projection.factor), factors_each_step or last
            if projection.factor_per_row:
                self._fetch_rows("factors", 4, source, place, wanted)
            else:
                half, halves = lane_index(), projection.halves
                source = element(source, place.expert * halves + half, 4)
                copy_async(self._at("factors") + 4 * half, source, 4, (half < halves) & wanted)
        if projection.config.bias:
            self._fetch_rows("biases", 2, tile.tensor(args, "bias"), place, last)

    @property
    def block_columns(self) -> int:
        """The tile's columns that share a block scale."""
        return min(self.tile.projection.config.scale_block, self.tile.columns)

    def _block_of(self, lane: Value) -> tuple[Value, Value, Value, Value]:
        """The group of columns, part and half of a lane's block scale, and whether it has one."""
        rest, half = split(lane, self.tile.projection.halves)
        group, part = split(rest, self.tile.projection.parts_per_step)
        return group, part, half, group < self.tile.columns // self.block_columns

    def _fetch_blocks(self, source: Value, place: Place) -> None:
        tile, projection, lane = self.tile, self.tile.projection, lane_index()
        block = projection.config.scale_block
        rows, columns = parts(projection.columns, block), parts(projection.depth, block)
        group, part, half, wanted = self._block_of(lane)
        # Past an edge the weights are zeros, and any finite scale will do.
        first = place.tile * tile.columns + group * self.block_columns
        row = smaller(split(first, block)[0], rows - 1)
        column = smaller(place.step * projection.parts_per_step + part, columns - 1)
        index = ((place.expert * projection.halves + half) * rows + row) * columns + column
        copy_async(self._at("blocks") + 4 * lane, element(source, index, 4), 4, wanted)

    def _stored_row(self, place: Place, index: Value) -> tuple[Value, Value]:
        half, column = split(index, self.tile.columns)
        return self.tile.stored_row(place, column, half)

    def _fetch_rows(self, name: str, size: int, source: Value, place: Place, wanted: Value) -> None:
        """A value of this many bytes for each row; zeros past the last."""
        for first in range(0, self.tile.rows, WARP * 16 // size):
            index = first + lane_index() * (16 // size)
            row, real = self._stored_row(place, index)
            inside = (index < self.tile.rows) & wanted
            copy_async(self._at(name) + index * size, element(source, row, size), 16, inside, real)

    def _fetch_groups(self, name: str, table: GroupTable, source: Value, place: Place) -> None:
        """Zeros past a row's end, where the next row's values could be NaN."""
        tile, pieces = self.tile, table.slot // table.piece
        lanes = 1 << (pieces - 1).bit_length()
        index, piece = split(lane_index(), lanes)
        # Each pass of the warp finds its rows aligned alike, so passes differ by constants.
        offset = place.step * table.step_bytes + piece * table.piece
        offset -= _misalignment(table, index, place.step)
        end = smaller((place.step + 1) * table.step_bytes, table.pitch)
        size = larger(smaller(end - offset, table.piece), 0)
        start = element(element(source, self._stored_row(place, index)[0], table.pitch), offset, 1)
        target = self._at(name) + index * table.slot + piece * table.piece
        wanted = (piece < pieces) & (index < tile.rows)
        for first in range(0, tile.rows, WARP // lanes):
            half, column = divmod(first, tile.columns)
            real = tile.stored_row(place, column + split(index, tile.columns)[1], 0)[1]
            source = start + (half * tile.projection.columns + column) * table.pitch
            at, real_bytes = target + first * table.slot, Int32(select(real, size, 0))
            copy_async(at, source, table.piece, wanted, real_bytes, ahead=LINE_BYTES)

    def parts_are_alike(self, lane: Value) -> Value:
        """Whether no block scale changes within this step. A whole warp calls this."""
        first, (_, part, _, real) = self._at("blocks"), self._block_of(lane)
        places = lane, lane - part * self.tile.projection.halves
        own, at_start = (load_int(first + 4 * at, real) for at in places)
        return ballot(own != at_start) == 0

    def blocks(self, column: Value, half: Value, part: Value, count: int = 1) -> list[Value]:
        """A column's scale for one part of the step's depth. Those of later halves follow."""
        projection, group = self.tile.projection, split(column, self.block_columns)[0]
        index = (group * projection.parts_per_step + part) * projection.halves + half
        return load_floats(self._at("blocks") + 4 * index, count)

    def groups(self, name: str, column: Value, half: Value, step: Value) -> list[Value]:
        """The words that hold a row's values for this step."""
        table, index = self.tile.group_tables[name], half * self.tile.columns + column
        before, size = _misalignment(table, index, step), max(table.alignment, 4)
        first = self._at(name) + index * table.slot + (before & -4)
        touched = range(0, table.step_bytes + size - table.alignment, size)
        words = [word for at in touched for word in load_words(first + at, size)]
        if table.alignment >= 4:
            return words
        shift, text = 8 * before, "shf.r.wrap.b32 $0, $1, $2, $3;"
        return [
            asm(text, low, high, shift, outputs=[Int32], pure=True)[0]
            for low, high in zip(words, [*words[1:], 0], strict=True)
        ]

    def factors(self, column: Value, half: Value, count: int = 1) -> list[Value]:
        """Of this many neighbouring columns."""
        if not self.tile.projection.factor_per_row:
            return load_floats(self._at("factors") + 4 * half, 1) * count
        return load_floats(self._at("factors") + 4 * (half * self.tile.columns + column), count)

    def biases(self, column: Value, half: Value, count: int = 1) -> list[Value]:
        words = load_words(self._at("biases") + 2 * (half * self.tile.columns + column), 2 * count)
        return unpack(words, self.tile.projection.config.dtype)[:count]


def _misalignment(table: GroupTable, index: Value, step: Value) -> Value:
    """The bytes of a piece before a step's first value. Tiles start at a piece's start."""
    if table.alignment == table.piece:
        return 0
    return (index * table.pitch + step * table.step_bytes) & (table.piece - 1)
