"""Reads a projection's weights and scales from the checkpoint's own layout."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int64, Uint8
from cutlass.experimental import cuda

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, asm, element, parts, select, smaller, split
from moe_backends.kernels.memory import EVICT_FIRST, EVICT_NORMAL, copy_async
from moe_backends.kernels.pipeline import Barrier
from moe_backends.kernels.plan import STEP_BYTES, Projection
from moe_backends.kernels.threads import lane_index

SPREAD_ROWS = 32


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

    @property
    def columns(self) -> int:
        return self.rows // self.projection.halves

    @property
    def bytes(self) -> int:
        return self.rows * STEP_BYTES

    def locate(self, row: Value) -> tuple[Value, Value]:
        """A row's output column in the tile, and its half: 1 for up, else 0."""
        if not self.projection.gated:
            return row, 0
        pair, within = split(row, 2 * self.run)
        half, offset = split(within, self.run)
        return pair * self.run + offset, half

    def tensor_map(self, args: Arguments) -> cuda.TensorMap:
        projection = self.projection
        pitch, columns = projection.depth * projection.weight_size, projection.columns
        # (extent, stride in rows, extent of the box)
        experts = projection.config.num_experts
        if self.spread:
            groups = experts * projection.halves * columns // SPREAD_ROWS
            last = (groups, SPREAD_ROWS, self.columns // SPREAD_ROWS)
            dims = [(2, 1, 2), (4, 8, 4), (4, 2, 4), last]
        elif self._one_box:
            dims = [(8, 1, 8), (2, columns, 2), (columns // 8, 8, self.columns // 8)]
        elif projection.gated:
            dims = [(columns, 1, self.run), (2, columns, 2)]
        else:
            dims = [(columns, 1, self.rows)]
        if not self.spread:
            dims.append((experts, columns * projection.halves, 1))
        return cuda.create_tensor_map_tiled(
            args.w13 if projection.gated else args.w2,
            Uint8,
            global_dims=[pitch, *(extent for extent, _, _ in dims)],
            global_strides=[stride * pitch // 16 for _, stride, _ in dims],
            box_dims=[STEP_BYTES, *(box for _, _, box in dims)],
            swizzle=cuda.TensorMapSwizzle.s128b,
            l2_promotion=cuda.TensorMapL2Promotion.l2_256b,
        )

    @property
    def _one_box(self) -> bool:
        """Runs of eight rows always divide the columns, so the map itself can interleave them."""
        return self.projection.gated and self.run == 8

    def fetch(
        self,
        tensor_map: Any,
        target: Value,
        full: Barrier,
        expert: Value,
        tile: Value,
        step: Value,
        alone: Value = True,
    ) -> None:
        """Start one step's copy, whose bytes the barrier must expect. One thread calls this."""
        boxes: list[tuple[Value, ...]]
        if self.spread:
            halves, groups = self.projection.halves, self.projection.columns // SPREAD_ROWS
            first = expert * halves * groups + tile * (self.columns // SPREAD_ROWS)
            boxes = [(0, 0, 0, first + half * groups) for half in range(halves)]
        elif self._one_box:
            boxes = [(0, 0, tile * (self.columns // 8), expert)]
        elif self.projection.gated:
            boxes = [
                (tile * self.columns + at, 0, expert) for at in range(0, self.columns, self.run)
            ]
        else:
            boxes = [(tile * self.columns, expert)]
        for index, box in enumerate(boxes):
            at = (step * STEP_BYTES, *box)
            asm(
                f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.tile"
                ".mbarrier::complete_tx::bytes.L2::cache_hint"
                f" [$0], [$1, {{{', '.join(f'${4 + i}' for i in range(len(at)))}}}], [$2], $3;",
                target + index * (self.bytes // len(boxes)),
                tensor_map_address(tensor_map),
                full.address,
                select(alone, Int64(EVICT_FIRST), EVICT_NORMAL)
                if self.read_once
                else Int64(EVICT_NORMAL),
                *at,
            )

    @property
    def scale_columns(self) -> int:
        """The tile's columns that share a scale."""
        return min(self.projection.config.scale_block, self.columns)

    def scale_offset(self, column: Value, half: Value, part: Value) -> Value:
        """Where `fetch_scales` puts the scale of a column, for one part of a step's depth."""
        projection = self.projection
        group = split(column, self.scale_columns)[0]
        return 4 * ((group * projection.scales_per_step + part) * projection.halves + half)

    def fetch_scales(
        self, args: Arguments, target: Value, expert: Value, tile: Value, step: Value
    ) -> None:
        """Start the copy of one step's scales, a lane for each. A whole warp calls this."""
        projection, lane = self.projection, lane_index()
        block = projection.config.scale_block
        rows, columns = parts(projection.columns, block), parts(projection.depth, block)
        rest, half = split(lane, projection.halves)
        group, part = split(rest, projection.scales_per_step)
        # Past an edge the weights are zeros, and any finite scale will do.
        row = smaller(split(tile * self.columns + group * self.scale_columns, block)[0], rows - 1)
        column = smaller(step * projection.scales_per_step + part, columns - 1)
        index = ((expert * projection.halves + half) * rows + row) * columns + column
        source = element(args.w13_scale if projection.gated else args.w2_scale, index, 4)
        copy_async(target + 4 * lane, source, 4, group < self.columns // self.scale_columns)


def tensor_map_address(tensor_map: Any) -> Value:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_tensor_map(tensor_map: Any) -> None:
    asm("prefetch.tensormap [$0];", tensor_map_address(tensor_map))
