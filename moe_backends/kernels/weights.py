"""Reads a projection's weights from the checkpoint's own layout."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int64, Uint8
from cutlass.experimental import cuda

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import (
    WARP,
    Value,
    asm,
    element,
    features,
    operand_list,
    select,
    split,
)
from moe_backends.kernels.memory import (
    copy_async,
    l2_policy,
    piece_of_row,
    swizzled,
)
from moe_backends.kernels.pipeline import Barrier
from moe_backends.kernels.projection import LINE_BYTES, GroupTable, Projection
from moe_backends.kernels.threads import cluster_rank, lane_index, one_lane

SPREAD_ROWS = 32


class Place(NamedTuple):
    """Of one step of one tile, among all weights."""

    expert: Value
    tile: Value
    step: Value


@dataclass(frozen=True)
class WeightTile:
    """Some rows of one expert, one step deep, swizzled in shared memory.

    In a gated tile, runs of gate rows and of up rows alternate, so that the thread that sums a
    column's gate also sums its up. The TMA unit interleaves them, and fills edges with zeros.
    """

    projection: Projection
    rows: int
    run: int
    read_once: bool
    spread: bool = False
    """Reorders every 32 rows so that, as operand B, eight neighbours go to one thread."""
    cluster: int = 1
    """The blocks that each fetch a share of the tile for all of them."""

    @property
    def columns(self) -> int:
        return self.rows // self.projection.halves

    @property
    def bytes(self) -> int:
        return self.rows * self.projection.step_bytes

    @property
    def group_tables(self) -> dict[str, GroupTable]:
        return self.projection.group_tables(self.rows)

    @property
    def copying_warps(self) -> int:
        """Without TMA, one warp cannot start copies as fast as memory serves them."""
        return 1 if features().tma else 4

    def locate(self, row: Value) -> tuple[Value, Value]:
        """A row's output column in the tile, but for the spreading, and its half: 1 for up."""
        if not self.projection.gated:
            return row, 0
        pair, within = split(row, 2 * self.run)
        half, offset = split(within, self.run)
        return pair * self.run + offset, half

    def unspread(self, column: Value) -> Value:
        """The true column of one that `locate` gave."""
        if not self.spread:
            return column
        return (column & -SPREAD_ROWS + 1) + ((column & 6) << 2) + ((column & 24) >> 2)

    def offset(self, row: Value, unit: Value) -> Value:
        """Of 16 bytes of a row, in shared memory."""
        if self.projection.step_bytes == LINE_BYTES:
            return swizzled(row, unit)
        return row * self.projection.step_bytes + ((unit ^ (row >> 1 & 3)) << 4)

    def tensor(self, args: Arguments, ending: str = "") -> Value:
        """The address of this projection's weights, or of a tensor that goes with them."""
        name = "w13" if self.projection.is_up else "w2"
        return getattr(args, f"{name}_{ending}" if ending else name)

    def stored_row(self, place: Place, column: Value, half: Value) -> tuple[Value, Value]:
        """A column's row among all experts', and whether it exists."""
        columns, column = self.projection.columns, place.tile * self.columns + column
        real = columns % self.columns == 0 or column < columns
        return (place.expert * self.projection.halves + half) * columns + column, real

    def tensor_map(self, args: Arguments) -> cuda.TensorMap | None:
        """None without TMA, and where rows start at no multiple of 16 bytes, which it needs."""
        projection = self.projection
        pitch, columns, experts = (
            projection.row_bytes,
            projection.columns,
            projection.config.num_experts,
        )
        if pitch % 16 or not features().tma:
            return None
        # (extent, stride in rows, extent of the box)
        if self.spread:
            groups = experts * projection.halves * columns // SPREAD_ROWS
            last = (groups, SPREAD_ROWS, self._box_rows // SPREAD_ROWS)
            dims = [(2, 1, 2), (4, 8, 4), (4, 2, 4), last]
        elif self._one_box:
            dims = [(8, 1, 8), (2, columns, 2), (columns // 8, 8, self._box_rows // 16)]
        elif projection.gated:
            dims = [(columns, 1, self.run), (2, columns, 2)]
        else:
            dims = [(columns, 1, self._box_rows)]
        if not self.spread:
            dims.append((experts, columns * projection.halves, 1))
        # Reading two lines ahead only adds to L2's work where scales or a cluster load it too.
        two_lines = projection.bits > 4 and self.cluster == 1
        return cuda.create_tensor_map_tiled(
            self.tensor(args),
            Uint8,
            global_dims=[pitch, *(extent for extent, _, _ in dims)],
            global_strides=[stride * pitch // 16 for _, stride, _ in dims],
            box_dims=[projection.step_bytes, *(box for _, _, box in dims)],
            swizzle=getattr(cuda.TensorMapSwizzle, f"s{projection.step_bytes}b"),
            l2_promotion=getattr(cuda.TensorMapL2Promotion, "l2_256b" if two_lines else "l2_128b"),
        )

    @property
    def _one_box(self) -> bool:
        """Runs of eight rows always divide the columns, so the map itself can interleave them."""
        return self.projection.gated and self.run == 8

    @property
    def _box_rows(self) -> int:
        """Of the tile, in one copy."""
        most = self.rows // self.cluster
        if not self.projection.gated or self._one_box:
            return most
        return min(self.columns if self.spread else 2 * self.run, most)

    def _box(self, place: Place, row: Value) -> tuple[Value, ...]:
        """The map's coordinates of the box that starts at this row of the tile."""
        expert, (column, half) = place.expert, self.locate(row)
        column += place.tile * self.columns
        if self.spread:
            first = (expert * self.projection.halves + half) * self.projection.columns + column
            return 0, 0, 0, split(first, SPREAD_ROWS)[0]
        if self._one_box:
            return 0, 0, split(column, 8)[0], expert
        return (column, 0, expert) if self.projection.gated else (column, expert)

    def fetch(
        self,
        args: Arguments,
        tensor_map: Any,
        target: Value,
        full: Barrier,
        place: Place,
        alone: Value = True,
    ) -> None:
        """Start one step's copy, and with TMA arrive once on the barrier. A whole warp calls this.

        Without a map the copies are the lanes' own, and the caller awaits them with the scales.
        They are then the first share of `copy_by_lanes`.
        """
        if tensor_map is None:
            self.copy_by_lanes(args, target, place, alone)
            if features().tma:
                full.arrive(lane_index() == 0)
            return
        with one_lane():
            full.arrive_and_expect(self.bytes)
            self._copy_by_map(tensor_map, target, full, place, alone)

    def _copy_by_map(
        self, tensor_map: Any, target: Value, full: Barrier, place: Place, alone: Value
    ) -> None:
        share, step_bytes = self.rows // self.cluster, self.projection.step_bytes
        first, to_all, everyone = 0, "", ""
        if self.cluster > 1:
            first, to_all = cluster_rank() * share, ".multicast::cluster"
            everyone = f" {(1 << self.cluster) - 1},"
        policy, space = self._policy(alone), "cluster" if features().clusters else "cta"
        for row in (first + at for at in range(0, share, self._box_rows)):
            at = (place.step * step_bytes, *self._box(place, row))
            text = (
                f"cp.async.bulk.tensor.{len(at)}d.shared::{space}.global.tile"
                f".mbarrier::complete_tx::bytes{to_all}.L2::cache_hint"
                f" [$0], [$1, {operand_list(4, len(at))}], [$2],{everyone} $3;"
            )
            asm(text, target + row * step_bytes, _address(tensor_map), full.address, policy, *at)

    def copy_by_lanes(
        self, args: Arguments, target: Value, place: Place, alone: Value, warp: Value = 0
    ) -> None:
        """One warp's share of the rows, of those that `copying_warps` divide between them."""
        projection, policy, share = (
            self.projection,
            self._policy(alone),
            self.rows // self.copying_warps,
        )
        pitch, step_bytes = projection.row_bytes, projection.step_bytes
        size = 8 if pitch % 16 else 16
        first, piece = split(lane_index(), step_bytes // size)
        # A pass of the warp stays within a run, so the passes' sources differ by constants.
        own_column, own_half = self.locate(warp * share + first)
        start = element(self.tensor(args), self.stored_row(place, own_column, own_half)[0], pitch)
        offset = place.step * step_bytes + size * piece
        start, inside = piece_of_row(start, offset, pitch, step_bytes)
        unit, within = split(size * piece, 16)
        target += warp * share * step_bytes + within
        for row in range(0, share, WARP * size // step_bytes):
            column, half = self.locate(row)
            real = self.stored_row(place, own_column + column, half)[1] & inside
            at = target + self.offset(row % 8 + first, unit) + (row & -8) * step_bytes
            source = start + (half * projection.columns + column) * pitch
            copy_async(at, source, size, None, real, ahead=2 * LINE_BYTES, policy=policy)

    def _policy(self, alone: Value) -> Value:
        # Where rows start within a line, two steps read that line.
        once = self.read_once and self.projection.row_bytes % LINE_BYTES == 0
        return select(once and alone, l2_policy("evict_first"), l2_policy("evict_normal"))


def _address(tensor_map: Any) -> Value:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_tensor_map(tensor_map: Any) -> None:
    if tensor_map is not None:
        asm("prefetch.tensormap [$0];", _address(tensor_map))
