"""One step of a tile on the tensor cores, for every weight format and either operand order."""

from functools import cache

from moe_backends.kernels.dsl import Registers, Value, split
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.memory import load_float, load_floats, load_words, swizzled
from moe_backends.kernels.mma import begin_mmas, commit_mmas, pin, wait_for_mmas, warpgroup_mma
from moe_backends.kernels.numeric import fma, widen_e4m3
from moe_backends.kernels.plan import STEP_BYTES
from moe_backends.kernels.threads import from_lane, lane_index
from moe_backends.kernels.weights import WeightTile

_MMA_BYTES = 32
"""Of each operand row, in one MMA."""


class Multiplier:
    """Adds steps to the fragments' sums: `clear`, then `add` for each step, then `finish`."""

    def __init__(self, weights: WeightTile, fragments: Fragments) -> None:
        self.weights, self.fragments, self.projection = weights, fragments, weights.projection
        self.asynchronous = not self.projection.scaled
        """Whether a step is still being read when `add` returns."""
        # Through a shuffle, or the compiler reads the slow special register between two MMAs.
        self.lane = from_lane(lane_index(), lane_index())
        self.mmas_per_step = self.projection.activation_step_bytes // _MMA_BYTES
        self.dtype = "e4m3" if self.projection.fp8_activations else self.projection.config.dtype

    def clear(self) -> None:
        if not self.asynchronous:
            for sums in self.fragments.sums:
                sums.write([0.0] * self.fragments.registers)

    def add(self, stage: Operands, step: Value, tokens: int) -> None:
        fragments = self.fragments
        if self.asynchronous:
            begin_mmas()
            for mma in range(self.mmas_per_step):
                for block, sums in enumerate(fragments.sums):
                    weights = self._weights_in_place(stage, block, mma)
                    self._multiply(sums, weights, stage, mma, tokens, mma > 0 or step > 0)
            commit_mmas()
            return
        partial = Registers(fragments.mma_width(tokens) // 2)
        for part in range(self.projection.scales_per_step):
            for block in range(fragments.blocks):
                # If the compiler knows that a block's first MMA overwrites `partial`, it may
                # overlap two blocks. As operand B those would spill, so it is not told.
                hidden = not fragments.weights_are_a and (part, block) != (0, 0)
                self._add_scaled(stage, part, block, tokens, partial, hidden and stage.weights < 0)

    def finish(self, tokens: int) -> None:
        if self.asynchronous:
            wait_for_mmas()
            for sums in self.fragments.sums:
                sums.write(pin(sums.read(self.fragments.mma_width(tokens) // 2)))

    def _multiply(
        self, sums: Registers, weights: Value, stage: Operands, mma: int, tokens: int, add: Value
    ) -> None:
        fragments = self.fragments
        slab, offset = divmod(mma * _MMA_BYTES, STEP_BYTES)
        first = (stage.tokens + fragments.group_token * STEP_BYTES) >> 4
        rows = first + (slab * fragments.tile.tokens * STEP_BYTES + offset) // 16
        a, b = (weights, rows) if fragments.weights_are_a else (rows, weights)
        warpgroup_mma(sums, fragments.mma_width(tokens), a, b, add, self.dtype)

    def _weights_in_place(self, stage: Operands, block: int, mma: int) -> Value:
        first = (stage.weights + self.fragments.group_weight_row * STEP_BYTES) >> 4
        return first + (block * self.fragments.block_rows * STEP_BYTES + mma * _MMA_BYTES) // 16

    def _weights_decoded(self, stage: Operands, block: int, mma: int) -> list[Value]:
        """An MMA's operand A: two FP8 values from each corner of the warp's 16x16."""
        row, pair = split(self.lane, 4)
        first = stage.weights + self.fragments.warp_weight_row * STEP_BYTES
        first += swizzled(row, mma) + 2 * pair + block * self.fragments.block_rows * STEP_BYTES
        corners = [column + down * STEP_BYTES for column in (0, 8) for down in (0, 8)]
        return [widen_e4m3(load_words(first + at, 2)[0], 0, self.dtype) for at in corners]

    def _add_scaled(
        self, stage: Operands, part: int, block: int, tokens: int, partial: Registers, keeps: Value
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
