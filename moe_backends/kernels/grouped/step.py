"""Adds one step to a tile's sums. Where scales change along the depth, it goes part by part.

A part is summed on its own, then scaled and added in float32.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product

from moe_backends.kernels.dsl import Registers, Value, when
from moe_backends.kernels.grouped.factors import part_factors
from moe_backends.kernels.grouped.multiplier import Multiplier
from moe_backends.kernels.grouped.stages import Operands
from moe_backends.kernels.numeric import fma
from moe_backends.kernels.projection import Projection
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import sync_warp

_EARLY_CORES = 12
"""With weights as operand A, those whose factors the registers have room for beside the MMAs."""


class Share:
    """Some of a tile's tokens, and who multiplies them, for one or more steps in a row."""

    def __init__(self, multiplier: Multiplier, tokens: int, first_token: int = 0) -> None:
        self.multiplier, self.fragments = multiplier, multiplier.fragments
        self.tokens, self.first_token = tokens, first_token
        self._partial: Registers | None = None

    def finish(self, last: Operands) -> None:
        self.multiplier.finish(last.from_token(self.first_token), self.tokens)

    def start(
        self, stage: Operands, mmas: range, operands: Sequence[Value], keeps: Value = None
    ) -> None:
        """Where `keeps` holds, the MMAs add to the partial sums of the part before."""
        if keeps is None:
            keeps = self._partial is not None and self.multiplier.keeps_old_sums(stage)
        self._partial = self._partial or Registers(self.fragments.mma_width(self.tokens) // 2)
        stage = stage.from_token(self.first_token)
        for mma, weights in zip(mmas, operands, strict=True):
            add = mma > mmas[0] or keeps
            self.multiplier.start(self._partial, weights, stage, mma, self.tokens, add)

    def load_factors(self, stage: Operands, part: int, block: int) -> None:
        """With weights as operand B they are so few that the first block loads them for all."""
        fragments, stage = self.fragments, stage.from_token(self.first_token)
        if fragments.weights_are_a or _merges_parts(fragments.projection):
            early = list(fragments.cores(block, self.tokens))[:_EARLY_CORES]
        elif block == 0 or not fragments.projection.block_scaled:
            # Blocks with equal factors load them again. With the very same factor, and sums of
            # zero, the assembler merges their products although MMAs ran in between.
            early = [c for at in range(fragments.blocks) for c in fragments.cores(at, self.tokens)]
        else:
            return
        self._factors = part_factors(fragments, stage, part)
        for core in early:
            self._factors(core)

    def add_partial(self, block: int) -> None:
        assert self._partial is not None
        values, sums = self.multiplier.settled(self._partial.read()), self.fragments.sums[block]
        self._partial.write(values)
        for core in self.fragments.cores(block, self.tokens):
            for at, factor in enumerate(self._factors(core), core.register):
                sums[at] = fma(values[at], factor, sums[at])


def add_step(shares: Sequence[Share], stage: Operands, step: Value) -> None:
    if shares[0].fragments.projection.summed_in_parts:
        return _add_in_parts(shares, stage)
    for share in shares:
        share.multiplier.accumulate(stage.from_token(share.first_token), step, share.tokens)


def _merges_parts(projection: Projection) -> bool:
    """Whether a step's parts are summed as one wherever their scales turn out alike.

    Small blocks mostly come from a shard of larger ones, and repeat their scales.
    """
    return projection.fp8_activations and projection.parts_per_step > 1


def _add_in_parts(shares: Sequence[Share], stage: Operands) -> None:
    """The shares' MMAs for one part have one wait."""
    multiplier, fragments, alike = shares[0].multiplier, shares[0].fragments, None
    parts, merges = fragments.projection.parts_per_step, _merges_parts(fragments.projection)
    count = multiplier.mmas_per_step // parts
    order = sorted(product(range(parts), range(fragments.blocks)), key=lambda at: at[merges])
    for part, block in order:
        mmas = range(part * count, (part + 1) * count)
        operands = [list(share.multiplier.operands(stage, 0, block, mmas)) for share in shares]
        multiplier.begin()
        for share, weights in zip(shares, operands, strict=True):
            share.start(stage, mmas, weights, alike if part else None)
        multiplier.commit()
        # Or the assembler puts the factors between the MMAs, which then wait for their loads.
        sync_warp()
        if merges and alike is None:
            # Asked only now, so that no MMA waits for the answer.
            alike = Scales(fragments.weights, stage.weight_scales).parts_are_alike(fragments.lane)
        with when(alike == 0) if alike is not None and part < parts - 1 else nullcontext():
            for share in shares:
                share.load_factors(stage, part, block)
            if merges:
                # Or it puts their loads after the wait.
                sync_warp()
            multiplier.wait()
            for share in shares:
                share.add_partial(block)
