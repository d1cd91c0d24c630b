"""One step of a tile on the tensor cores: what the two kinds of MMA share, such as decoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from moe_backends.kernels.dsl import Registers, Value, split
from moe_backends.kernels.grouped.factors import finish_sums
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.memory import load_matrices, load_words
from moe_backends.kernels.nibbles import RowDecoder, mma_operands
from moe_backends.kernels.numeric import widen_e4m3
from moe_backends.kernels.projection import LINE_BYTES
from moe_backends.kernels.scales import Scales

MMA_BYTES = 32
"""Of each operand row, in one MMA."""


class Multiplier(ABC):
    """Adds steps to the fragments' sums, between `clear` and `finish`."""

    asynchronous = False
    """Whether a step is still being read when `accumulate` returns."""

    def __init__(self, fragments: Fragments, slab_tokens: int) -> None:
        self.fragments, self.weights = fragments, fragments.weights
        self.projection, self.slab_bytes = fragments.projection, slab_tokens * LINE_BYTES
        self.mmas_per_step = self.projection.activation_step_bytes // MMA_BYTES
        self.dtype = "e4m3" if self.projection.fp8_activations else self.projection.config.dtype

    @abstractmethod
    def accumulate(self, stage: Operands, step: Value, tokens: int) -> None:
        """Where no scale changes along the depth, the MMAs add straight to the sums."""

    @abstractmethod
    def start(
        self, sums: Registers, weights: Value, stage: Operands, mma: int, tokens: int, add: Value
    ) -> None:
        """One MMA's depth of one block. Unless `add`, it overwrites the sums."""

    @abstractmethod
    def _stored(self, stage: Operands, block: int, mma: int) -> Value:
        """The operand for weights that need no decoding."""

    def begin(self) -> None:  # noqa: B027
        """Stands before a run of `start`."""

    def commit(self) -> None:  # noqa: B027
        """Stands after a run of `start`."""

    def wait(self, pending: int = 0) -> None:  # noqa: B027
        """For all but the newest `pending` runs."""

    def settled(self, values: Sequence[Value]) -> list[Value]:
        """Values on their way to MMAs or from them, as they are at this point."""
        return list(values)

    def keeps_old_sums(self, stage: Operands) -> Value:
        """False, in a form that suits the MMA that starts a later part of a step."""
        return False

    def clear(self) -> None:
        for sums in self.fragments.sums:
            sums.write([0.0] * self.fragments.registers)

    def finish(self, last: Operands, tokens: int) -> None:
        finish_sums(self.fragments, last, tokens)

    def operands(
        self, stage: Operands, step: Value, block: int, mmas: Sequence[int]
    ) -> Iterator[Value]:
        """A block's weights for each MMA. Each is decoded only when it is asked for."""
        if not self.projection.decoded:
            return (self._stored(stage, block, mma) for mma in mmas)
        if self.projection.bits == 8:
            return (self.settled(self._widened(stage, block, mma)) for mma in mmas)
        return map(self.settled, self._nibbles(stage, step, block))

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
