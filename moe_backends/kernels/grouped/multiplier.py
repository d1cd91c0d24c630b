"""One step of a tile on the tensor cores, for every weight format and either operand order."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from moe_backends.kernels.dsl import Registers, Value, split, when
from moe_backends.kernels.grouped.factors import finish_sums
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.memory import load_matrices, load_words
from moe_backends.kernels.mma import begin_mmas, commit_mmas, pin, wait_for_mmas, warpgroup_mma
from moe_backends.kernels.nibbles import RowDecoder, mma_operands
from moe_backends.kernels.numeric import widen_e4m3
from moe_backends.kernels.projection import LINE_BYTES
from moe_backends.kernels.scales import Scales

_MMA_BYTES = 32
"""Of each operand row, in one MMA."""
_BATCH = 4
"""The MMAs whose weights are decoded at a time."""


class Multiplier:
    """Adds steps to the fragments' sums, between `clear` and `finish`."""

    def __init__(self, fragments: Fragments, slab_tokens: int) -> None:
        self.fragments, self.weights = fragments, fragments.weights
        self.projection, self.slab_bytes = fragments.projection, slab_tokens * LINE_BYTES
        self.asynchronous = self.projection.bits == 16
        """Whether a step is still being read when `accumulate` returns."""
        self.mmas_per_step = self.projection.activation_step_bytes // _MMA_BYTES
        self.dtype = "e4m3" if self.projection.fp8_activations else self.projection.config.dtype

    def clear(self) -> None:
        if self.projection.summed_in_parts:
            for sums in self.fragments.sums:
                sums.write([0.0] * self.fragments.registers)

    def accumulate(self, stage: Operands, step: Value, tokens: int) -> None:
        """Where no scale changes along the depth, the MMAs add straight to the sums."""
        blocks, mmas = list(enumerate(self.fragments.sums)), range(self.mmas_per_step)
        if self.asynchronous:
            begin_mmas()
            for mma in mmas:
                for block, sums in blocks:
                    weights = self._in_place(stage, block, mma)
                    self.start(sums, weights, stage, mma, tokens, mma > 0 or step > 0)
            commit_mmas()
            return
        projection = self.projection
        last_depth = projection.depth - (projection.steps - 1) * projection.step_depth
        for block, sums in blocks:
            operands = self.operands(stage, step, block, mmas)
            for first in mmas[::_BATCH]:
                # Decoding is too dear to spend on the zeros past a row's end.
                always = first * _MMA_BYTES // 2 < last_depth
                with nullcontext() if always else when(step < projection.steps - 1):
                    batch = [next(operands) for _ in range(_BATCH)]
                    begin_mmas()
                    for mma, weights in enumerate(batch, first):
                        self.start(sums, weights, stage, mma, tokens, mma > 0 or step > 0)
                    commit_mmas()
                    wait_for_mmas()

    def finish(self, last: Operands, tokens: int) -> None:
        if not self.projection.summed_in_parts:
            wait_for_mmas()
            for sums in self.fragments.sums:
                sums.write(pin(sums.read(self.fragments.mma_width(tokens) // 2)))
        finish_sums(self.fragments, last, tokens)

    def start(
        self, sums: Registers, weights: Value, stage: Operands, mma: int, tokens: int, add: Value
    ) -> None:
        fragments = self.fragments
        slab, offset = divmod(mma * _MMA_BYTES, LINE_BYTES)
        first = (stage.tokens + fragments.group_token * LINE_BYTES) >> 4
        rows = first + (slab * self.slab_bytes + offset) // 16
        a, b = (weights, rows) if fragments.weights_are_a else (rows, weights)
        warpgroup_mma(sums, fragments.mma_width(tokens), a, b, add, self.dtype)

    def operands(
        self, stage: Operands, step: Value, block: int, mmas: Sequence[int]
    ) -> Iterator[Value]:
        """A block's weights for each MMA. Each is decoded only when it is asked for."""
        if not self.projection.decoded:
            return (self._in_place(stage, block, mma) for mma in mmas)
        if self.projection.bits == 8:
            return (pin(self._widened(stage, block, mma)) for mma in mmas)
        return map(pin, self._nibbles(stage, step, block))

    def _in_place(self, stage: Operands, block: int, mma: int) -> Value:
        first = (stage.weights + self.fragments.group_weight_row * LINE_BYTES) >> 4
        return first + (block * self.fragments.block_rows * LINE_BYTES + mma * _MMA_BYTES) // 16

    def _warp_rows(self, stage: Operands, block: int) -> Value:
        row = self.fragments.warp_weight_row + block * self.fragments.block_rows
        return stage.weights + row * self.projection.step_bytes

    def _widened(self, stage: Operands, block: int, mma: int) -> list[Value]:
        """Two FP8 values from each corner of the warp's 16x16."""
        row, pair = split(self.fragments.lane, 4)
        first = self._warp_rows(stage, block) + self.weights.offset(row, mma) + 2 * pair
        corners = [column + down * LINE_BYTES for column in (0, 8) for down in (0, 8)]
        return [widen_e4m3(load_words(first + at, 2)[0], 0, self.dtype) for at in corners]

    def _nibbles(self, stage: Operands, step: Value, block: int) -> Iterator[list[Value]]:
        fragments, scales = self.fragments, Scales(self.weights, stage.weight_scales)
        first, lane = block * fragments.block_rows, fragments.lane
        upper, lower = (RowDecoder(scales, *fragments.column(first + m), step) for m in (0, 8))
        rows, runs = self._warp_rows(stage, block), self.mmas_per_step // 2
        places = [self.weights.offset(lane & 15, run + (lane >> 4)) for run in range(0, runs, 2)]
        words = [word for place in places for word in load_matrices(rows + place)]
        for run in range(runs):
            yield from mma_operands(upper, lower, run, words[2 * run : 2 * run + 2])
