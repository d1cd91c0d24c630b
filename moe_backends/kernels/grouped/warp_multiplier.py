"""Multiplies by `mma.sync`, for GPUs without WGMMA. The weights are always operand A.

A warp's sums lie in its registers just as WGMMA would leave them, so the epilogues are the same.
"""

from collections.abc import Sequence

from moe_backends.kernels.dsl import Registers, Value, select
from moe_backends.kernels.grouped.multiplier import MMA_BYTES, Multiplier
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.memory import load_matrices, swizzled
from moe_backends.kernels.mma import warp_mma
from moe_backends.kernels.projection import LINE_BYTES
from moe_backends.kernels.threads import sync_warp


class WarpMultiplier(Multiplier):
    def accumulate(self, stage: Operands, step: Value, tokens: int) -> None:
        sums, mmas = self.fragments.sums, range(self.mmas_per_step)
        operands = [self.operands(stage, step, block, mmas) for block in range(len(sums))]
        for mma in mmas:
            self._multiply(sums, [next(each) for each in operands], stage, mma, tokens, add=True)
            if self.projection.bits == 4 and mma % 4 == 3:
                # Or the assembler loads a whole step ahead, and spills.
                sync_warp()

    def start(
        self, sums: Registers, weights: Value, stage: Operands, mma: int, tokens: int, add: Value
    ) -> None:
        self._multiply([sums], [weights], stage, mma, tokens, add)

    def _multiply(
        self,
        blocks: Sequence[Registers],
        weights: Sequence[Value],
        stage: Operands,
        mma: int,
        tokens: int,
        add: Value,
    ) -> None:
        """Shared memory's bandwidth sets the pace, so the blocks share each read of tokens."""
        lane, (slab, offset) = self.fragments.lane, divmod(mma * MMA_BYTES, LINE_BYTES)
        row, unit = (lane & 7) + (lane >> 4 << 3), lane >> 3 & 1
        first = (stage.tokens + swizzled(row, unit) ^ offset) + slab * self.slab_bytes
        for token in range(0, tokens, 16):
            b = load_matrices(first + token * LINE_BYTES, min(tokens - token, 16) // 4)
            for sums, a in zip(blocks, weights, strict=True):
                for at in range(0, len(b), 2):
                    places = range(token // 2 + 2 * at, token // 2 + 2 * at + 4)
                    before = [select(add, sums[place], 0.0) for place in places]
                    after = warp_mma(before, a, b[at : at + 2], self.dtype)
                    for place, value in zip(places, after, strict=True):
                        sums[place] = value

    def _stored(self, stage: Operands, block: int, mma: int) -> Value:
        lane = self.fragments.lane
        first = self._warp_rows(stage, 0) + swizzled(lane & 15, lane >> 4) ^ mma * MMA_BYTES
        return load_matrices(first + block * self.fragments.block_rows * LINE_BYTES)
