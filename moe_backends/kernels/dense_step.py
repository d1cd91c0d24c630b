"""One step of 16 weight rows against a few tokens, on warp-level MMAs, for every format."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from moe_backends.kernels.dsl import Value, select
from moe_backends.kernels.memory import load_matrices, load_words
from moe_backends.kernels.mma import warp_mma
from moe_backends.kernels.nibbles import RowDecoder, leftover_factor, mma_operands, paired
from moe_backends.kernels.numeric import fma, widen_e4m3
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import lane_index

_MMA_DEPTH = 16


class TokenRows(NamedTuple):
    """One step of the tokens, in shared memory."""

    address: Value
    tokens: int
    pitch: int

    def row(self, token: Value) -> Value:
        return self.address + (token & (self.tokens - 1)) * self.pitch


class StepProduct:
    """A thread's four sums are two tokens of one row, then of the row eight below."""

    def __init__(self, scales: Scales, weights: Value, step: Value) -> None:
        self.scales, self.tile, self.weights, self.step = scales, scales.tile, weights, step
        self.projection, self.lane = scales.tile.projection, lane_index()
        self.dtype = self.projection.config.dtype
        rows = [self.tile.locate(down) for down in (0, 8)]
        self.rows = [(column + (self.lane >> 2), half) for column, half in rows]
        """The thread's two, as column and half."""

    def added_to(
        self, sums: list[Value], tokens: TokenRows, route_weights: list[Value] | None = None
    ) -> list[Value]:
        projection, operands = self.projection, self._operands(tokens)
        count = projection.step_depth // _MMA_DEPTH // projection.parts_per_step
        for part in range(projection.parts_per_step):
            factors = self._factors(part, route_weights)
            partial = [0.0] * 4 if factors else sums
            for a, b in islice(operands, count):
                partial = warp_mma(partial, a, b, self.dtype)
            if factors:
                partial = [fma(*terms) for terms in zip(partial, factors, sums, strict=True)]
            sums = partial
        if projection.config.bias:
            last = self.step == projection.steps - 1
            biases = [select(last, self.scales.biases(*row)[0], 0.0) for row in self.rows]
            sums = [value + biases[at // 2] for at, value in enumerate(sums)]
        return sums

    def _factors(self, part: int, route_weights: list[Value] | None) -> list[Value] | None:
        """Of the four sums, or None if there are none."""
        projection, leftover = self.projection, leftover_factor(self.projection)
        of_rows: list[Value] = [leftover, leftover]
        if projection.block_scaled:
            scales = self.scales.blocks(0, 0, part, projection.halves)
            of_rows = [scales[0], scales[-1]]
        elif projection.factor:
            of_rows = [self.scales.factors(*row)[0] * leftover for row in self.rows]
        elif leftover == 1 and not route_weights:
            return None
        return [row * weight for row in of_rows for weight in route_weights or (1.0, 1.0)]

    def _operands(self, tokens: TokenRows) -> Iterator[tuple[list[Value], list[Value]]]:
        """A and B for each MMA."""
        lane, bits = self.lane, self.projection.bits
        places = [self.tile.offset(lane & 15, 2 * at + (lane >> 4)) for at in range(4)]
        quarters = [load_matrices(self.weights + place) for place in places]
        if bits == 16:
            row = tokens.row(lane) + 16 * (lane >> 3)
            b = [word for at in (0, 64) for word in load_matrices(row + at)]
            yield from ((a, b[2 * at : 2 * at + 2]) for at, a in enumerate(quarters))
            return
        # A thread holds neighbouring weights where the MMA expects pairs eight apart. That only
        # reorders the depth, and the activations are read in the same order.
        size = 64 // bits
        row = tokens.row(lane >> 2) + size * (lane & 3)
        eighths = [words[at : at + 2] for words in quarters for at in (0, 2)]
        activations = [load_words(row + 4 * size * at, size) for at in range(len(eighths))]
        if bits == 8:
            for words, b in zip(eighths, activations, strict=True):
                yield [widen_e4m3(word, half, self.dtype) for half in (0, 1) for word in words], b
            return
        upper, lower = (RowDecoder(self.scales, *row, self.step) for row in self.rows)
        for run, words in enumerate(eighths):
            b = paired(activations[run])
            yield from zip(mma_operands(upper, lower, run, words), (b[:2], b[2:]), strict=True)
