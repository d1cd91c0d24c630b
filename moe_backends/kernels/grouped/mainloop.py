"""The one mainloop of the grouped GEMMs: sums a tile over its depth, stage by stage."""

from functools import cache

from moe_backends.kernels.dsl import Registers, Value, either, loop, select, split
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.stages import Stage
from moe_backends.kernels.memory import load_float, load_floats, load_words, swizzled
from moe_backends.kernels.mma import begin_mmas, commit_mmas, pin, wait_for_mmas, warpgroup_mma
from moe_backends.kernels.numeric import fma, widen_e4m3
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import STEP_BYTES, GroupedGemm
from moe_backends.kernels.threads import from_lane, lane_index, sync_warp
from moe_backends.kernels.weights import WeightTile

_MMA_BYTES = 32
"""Of each operand row, in one MMA."""


class Mainloop:
    """Leaves a tile's sums in the fragments, and its last stage held for the epilogue."""

    def __init__(
        self, gemm: GroupedGemm, weights: WeightTile, fragments: Fragments, shared: Value
    ) -> None:
        self.gemm, self.projection = gemm, gemm.projection
        self.weights, self.fragments, self.shared = weights, fragments, shared
        self.cursor = RingCursor(gemm.stages)
        # Through a shuffle, or the compiler reads the slow special register between two MMAs.
        self.lane = from_lane(lane_index(), lane_index())
        self.mmas_per_step = self.projection.activation_step_bytes // _MMA_BYTES
        self.dtype = "e4m3" if self.projection.fp8_activations else self.projection.config.dtype

    def run(self, rows: Value, tile: Value) -> Stage:
        fragments = self.fragments
        if self.projection.scaled:
            for sums in fragments.sums:
                sums.write([0.0] * fragments.registers)
        # A warpgroup whose share lies past the last token or column only passes the stages on.
        widths, columns = self.gemm.tile.widths, self.gemm.columns
        if not fragments.weights_are_a:
            rows, widths = rows - fragments.group_token, (0, *widths)
        elif 0 < self.projection.columns % columns <= columns // 2:
            first = tile * columns + self.weights.locate(fragments.group_weight_row)[0]
            rows, widths = select(first < self.projection.columns, rows, 0), (0, *widths)
        self._narrowest(rows, widths)
        return Stage(self.gemm, self.shared, self.cursor.previous_slot)

    def release(self, stage: Stage, only_if: Value = True) -> None:
        sync_warp()
        stage.empty.arrive((self.lane == 0) & only_if)

    def _narrowest(self, rows: Value, widths: tuple[int, ...]) -> None:
        if len(widths) == 1:
            return self._sum(widths[0])
        half = len(widths) // 2
        narrow, wide = either(rows <= widths[half - 1])
        with narrow:
            self._narrowest(rows, widths[:half])
        with wide:
            self._narrowest(rows, widths[half:])

    def _sum(self, tokens: int) -> None:
        steps, fragments = self.projection.steps, self.fragments
        overlaps = tokens > 0 and not self.projection.scaled
        partial = Registers(max(fragments.mma_width(tokens) // 2, 1))
        # If the compiler knows that each block's first MMA overwrites `partial`, it may overlap
        # two blocks. As operand B they are too large for that and would spill, so it is not told.
        keeps = False if fragments.weights_are_a else self.cursor.slot < 0
        with loop(0, steps) as step:
            stage = Stage(self.gemm, self.shared, self.cursor.slot)
            stage.full.wait(self.cursor.phase)
            if overlaps:
                begin_mmas()
                for mma in range(self.mmas_per_step):
                    for block, sums in enumerate(fragments.sums):
                        weights = self._weights_in_place(stage, block, mma)
                        self._multiply(sums, weights, stage, mma, tokens, mma > 0 or step > 0)
                commit_mmas()
                wait_for_mmas(pending=1)
                self.release(Stage(self.gemm, self.shared, self.cursor.previous_slot), step > 0)
            else:
                for part in range(self.projection.scales_per_step if tokens else 0):
                    for block in range(fragments.blocks):
                        self._add_scaled(stage, part, block, tokens, partial, keeps)
                self.release(stage, step < steps - 1)
            self.cursor.advance()
        if overlaps:
            wait_for_mmas()
            for sums in fragments.sums:
                sums.write(pin(sums.read(fragments.mma_width(tokens) // 2)))

    def _multiply(
        self, sums: Registers, weights: Value, stage: Stage, mma: int, tokens: int, add: Value
    ) -> None:
        fragments = self.fragments
        slab, offset = divmod(mma * _MMA_BYTES, STEP_BYTES)
        first = (stage.tokens + fragments.group_token * STEP_BYTES) >> 4
        rows = first + (slab * self.gemm.tile.tokens * STEP_BYTES + offset) // 16
        a, b = (weights, rows) if fragments.weights_are_a else (rows, weights)
        warpgroup_mma(sums, fragments.mma_width(tokens), a, b, add, self.dtype)

    def _weights_in_place(self, stage: Stage, block: int, mma: int) -> Value:
        first = (stage.weights + self.fragments.group_weight_row * STEP_BYTES) >> 4
        return first + (block * self.fragments.block_rows * STEP_BYTES + mma * _MMA_BYTES) // 16

    def _weights_decoded(self, stage: Stage, block: int, mma: int) -> list[Value]:
        """An MMA's operand A: two FP8 values from each corner of the warp's 16x16."""
        row, pair = split(self.lane, 4)
        first = stage.weights + self.fragments.warp_weight_row * STEP_BYTES
        first += swizzled(row, mma) + 2 * pair + block * self.fragments.block_rows * STEP_BYTES
        corners = [column + down * STEP_BYTES for column in (0, 8) for down in (0, 8)]
        return [widen_e4m3(load_words(first + at, 2)[0], 0, self.dtype) for at in corners]

    def _add_scaled(
        self, stage: Stage, part: int, block: int, tokens: int, partial: Registers, keeps: Value
    ) -> None:
        """Sum the depth that one scale covers on its own, then add it in float32."""
        fragments, projection = self.fragments, self.projection
        count = self.mmas_per_step // projection.scales_per_step
        mmas = range(part * count, (part + 1) * count)
        if projection.decoded:
            operands = [pin(self._weights_decoded(stage, block, mma)) for mma in mmas]
        else:
            operands = [self._weights_in_place(stage, block, mma) for mma in mmas]
        begin_mmas()
        for mma, weights in zip(mmas, operands, strict=True):
            self._multiply(partial, weights, stage, mma, tokens, mma != mmas[0] or keeps)
        commit_mmas()

        @cache
        def weight_scale(group: int, half: int) -> Value:
            column = self.weights.locate(fragments.warp_weight_row)[0]
            column += group * self.weights.scale_columns
            return load_float(stage.weight_scales + self.weights.scale_offset(column, half, part))

        @cache
        def token_scales(token: int) -> list[Value]:
            row, pair = split(self.lane, 4)
            first = stage.token_scales + 4 * (fragments.warp_token + token)
            if fragments.weights_are_a:
                return load_floats(first + 8 * pair, 2)
            return [load_float(first + 4 * row)] * 2

        cores = []
        for core in fragments.cores(block, tokens):
            column, half = self.weights.locate(core.weight_row)
            cores.append((core, weight_scale(column // self.weights.scale_columns, half)))
        # As many scales as the registers have room for are loaded while the MMAs run.
        for core, _ in cores[: 8 * projection.fp8_activations]:
            token_scales(core.token)
        wait_for_mmas()
        values, sums = pin(partial.read()), fragments.sums[block]
        partial.write(values)
        for core, scale in cores:
            for index in range(2):
                at = core.register + index
                factor = scale
                if projection.fp8_activations:
                    factor = scale * token_scales(core.token)[index]
                sums[at] = fma(values[at], factor, sums[at])
