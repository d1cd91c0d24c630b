"""Multiplies by WGMMA, which reads shared memory for itself and runs beside its warps."""

from collections.abc import Sequence
from contextlib import nullcontext

from moe_backends.kernels.dsl import Registers, Value, when
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.multiplier import MMA_BYTES, Multiplier
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.mma import begin_mmas, commit_mmas, pin, wait_for_mmas, warpgroup_mma
from moe_backends.kernels.projection import LINE_BYTES

_BATCH = 4
"""The MMAs whose weights are decoded at a time."""


class WarpgroupMultiplier(Multiplier):
    begin, commit = staticmethod(begin_mmas), staticmethod(commit_mmas)
    wait = staticmethod(wait_for_mmas)

    def __init__(self, fragments: Fragments, slab_tokens: int) -> None:
        super().__init__(fragments, slab_tokens)
        self.asynchronous = self.projection.bits == 16

    def settled(self, values: Sequence[Value]) -> list[Value]:
        return pin(values)

    def keeps_old_sums(self, stage: Operands) -> Value:
        # If the compiler knows that a part's first MMA overwrites the partial sums, it may overlap
        # two parts. On FP8 tensor cores those would spill, so it is not told.
        return self.projection.fp8_activations and stage.weights < 0

    def clear(self) -> None:
        # Otherwise a tile's first MMA overwrites the sums.
        if self.projection.summed_in_parts:
            super().clear()

    def accumulate(self, stage: Operands, step: Value, tokens: int) -> None:
        blocks, mmas = list(enumerate(self.fragments.sums)), range(self.mmas_per_step)
        if self.asynchronous:
            begin_mmas()
            for mma in mmas:
                for block, sums in blocks:
                    weights = self._stored(stage, block, mma)
                    self.start(sums, weights, stage, mma, tokens, mma > 0 or step > 0)
            commit_mmas()
            return
        projection = self.projection
        last_depth = projection.depth - (projection.steps - 1) * projection.step_depth
        for block, sums in blocks:
            operands = self.operands(stage, step, block, mmas)
            for first in mmas[::_BATCH]:
                # Decoding is too dear to spend on the zeros past a row's end.
                always = first * MMA_BYTES // 2 < last_depth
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
        super().finish(last, tokens)

    def start(
        self, sums: Registers, weights: Value, stage: Operands, mma: int, tokens: int, add: Value
    ) -> None:
        fragments = self.fragments
        slab, offset = divmod(mma * MMA_BYTES, LINE_BYTES)
        first = (stage.tokens + fragments.group_token * LINE_BYTES) >> 4
        rows = first + (slab * self.slab_bytes + offset) // 16
        a, b = (weights, rows) if fragments.weights_are_a else (rows, weights)
        warpgroup_mma(sums, fragments.mma_width(tokens), a, b, add, self.dtype)

    def _stored(self, stage: Operands, block: int, mma: int) -> Value:
        first = (stage.weights + self.fragments.group_weight_row * LINE_BYTES) >> 4
        return first + (block * self.fragments.block_rows * LINE_BYTES + mma * MMA_BYTES) // 16
