"""Copies a tile's token rows into the stages, from wherever they lie.

Without TMA, its warps also copy their shares of the weights.
"""

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, element, loop, select, split, unhoisted, when
from moe_backends.kernels.grouped.fragments import MMA_ROWS, weight_tile
from moe_backends.kernels.grouped.route import route_weights
from moe_backends.kernels.grouped.rows import rows_for
from moe_backends.kernels.grouped.schedule import Job
from moe_backends.kernels.grouped.stages import GATHER_THREADS, Stage
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import copy_async, load_int, swizzled
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import OPERAND_A_TOKENS, GroupedGemm, GroupedPlan
from moe_backends.kernels.projection import LINE_BYTES
from moe_backends.kernels.weights import Place

_ROWS_PER_PASS = GATHER_THREADS // (LINE_BYTES // 16)


class Gather:
    """Rows past a tile's last may keep old data, which only reaches sums that nobody stores."""

    def __init__(
        self,
        kernel: Kernel[GroupedPlan],
        gemm: GroupedGemm,
        args: Arguments,
        shared: Value,
        thread: Value,
    ) -> None:
        self.gemm, self.projection, self.shared, self.thread = gemm, gemm.projection, shared, thread
        self.args, self.rows = args, rows_for(self.projection, kernel, args)
        self.slots, self.weights = kernel.scratch(args, "slot_of_row"), route_weights(kernel, args)
        self.first, self.unit = split(thread, LINE_BYTES // 16)
        self._sorted = self.projection.is_up and not kernel.plan.masked
        self.cursor = RingCursor(gemm.stages)

    def locate(self, job: Job) -> None:
        """Find the rows that this thread copies from, and those whose scales it copies."""
        self._job, height = job, self.gemm.tile.tokens
        self._sources = [self._row(self.first, at) for at in range(0, height, _ROWS_PER_PASS)]
        passes, own, projection = range(0, height, GATHER_THREADS), self.thread, self.projection
        self._scaled = [
            (own + at, self._row(own, at)) for at in passes if projection.fp8_activations
        ]
        self._weighted = [
            (own + at, self._slot(own, at)) for at in passes if projection.weights_tokens
        ]

    def _slot(self, row: Value, further: int) -> Value:
        """-1 past the tile's last. A constant `further` takes no register for its address."""
        address = element(self.slots, self._job.first_row + row, 4) + 4 * further
        return load_int(address, further < self._job.rows - row, -1)

    def _row(self, row: Value, further: int) -> Value:
        """-1 past the tile's last."""
        source = self._job.first_row + row + further
        if self._sorted:
            source = split(self._slot(row, further), self.projection.config.top_k)[0]
        return select(further < self._job.rows - row, source, -1)

    def copy_steps(self, tile: Value) -> None:
        projection, job = self.projection, self._job
        weights = weight_tile(projection, self.gemm.tile)
        with loop(0, projection.steps) as step:
            stage = Stage(self.gemm, self.shared, self.cursor.slot)
            stage.empty.wait(self.cursor.phase ^ 1)
            self._copy_rows(stage, step)
            if weights.copying_warps > 1:
                # A tile with room to spare is mostly its expert's last.
                place, last = Place(job.expert, tile, step), job.rows < self.gemm.tile.tokens
                warp = 1 + split(self.thread, WARP)[0]
                weights.copy_by_lanes(self.args, stage.weights, place, last, warp)
            for token, source in self._scaled:
                scale = self.rows.scale_address(source, step * projection.step_depth)
                copy_async(stage.token_scales + 4 * token, scale, 4, source >= 0)
            for token, slot in self._weighted:
                wanted = (slot >= 0) & (step == projection.steps - 1)
                copy_async(
                    stage.route_weights + 4 * token, element(self.weights, slot, 4), 4, wanted
                )
            if projection.is_up and self.gemm.tile.weights_operand == "B":
                with when(step < self.gemm.stages):
                    self._clear_padding(stage)
            stage.full.arrive_after_copies()
            self.cursor.advance()

    def _copy_rows(self, stage: Stage, step: Value) -> None:
        rows, step_bytes = self.rows, self.projection.activation_step_bytes
        column = step * step_bytes + self.unit * 16
        left = unhoisted(self._job.rows - self.first, step)
        values = element(rows.values, column, 1)
        for index, source in enumerate(self._sources):
            # Two passes are a whole number of the swizzle's periods.
            pairs, odd = divmod(index, 2)
            target = stage.tokens + swizzled(self.first + odd * _ROWS_PER_PASS, self.unit)
            target += pairs * 2 * _ROWS_PER_PASS * LINE_BYTES
            start = element(values, source, rows.pitch)
            for offset in range(0, step_bytes, LINE_BYTES):
                real = rows.pitch % step_bytes == 0 or column + offset < rows.pitch
                slab = target + offset * self.gemm.tile.tokens
                copy_async(slab, start + offset, 16, index * _ROWS_PER_PASS < left, real)

    def _clear_padding(self, stage: Stage) -> None:
        """MMAs on zeros draw less power, and it is power that holds the clock down."""
        rows = self._job.rows
        end = select(rows < OPERAND_A_TOKENS, (rows + MMA_ROWS - 1) & -MMA_ROWS, 0)
        with loop(
            rows * LINE_BYTES + 16 * self.thread, end * LINE_BYTES, 16 * GATHER_THREADS
        ) as at:
            copy_async(stage.tokens + at, self.rows.values, 16, True, real=False)
