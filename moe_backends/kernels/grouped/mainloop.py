"""The one mainloop of the grouped GEMMs: sums a tile over its depth, stage by stage."""

from functools import partial

from moe_backends.kernels.dsl import Value, either, loop, select
from moe_backends.kernels.grouped.fragments import Fragments, weight_tile
from moe_backends.kernels.grouped.stages import Stage
from moe_backends.kernels.grouped.step import Share, add_step
from moe_backends.kernels.grouped.warp_multiplier import WarpMultiplier
from moe_backends.kernels.grouped.warpgroup_multiplier import WarpgroupMultiplier
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import OPERAND_A_TOKENS, GroupedGemm
from moe_backends.kernels.threads import sync_warp


class Mainloop:
    """Leaves a tile's sums in the fragments, and its last stage held for the epilogue."""

    def __init__(self, gemm: GroupedGemm, shared: Value, warp: Value) -> None:
        self.gemm, self.projection, self.shared, tile = gemm, gemm.projection, shared, gemm.tile
        weights = weight_tile(self.projection, tile)
        fragments = partial(Fragments, weights, warp=warp, warpgroups=tile.warpgroups)
        self.fragments = fragments(tile.tokens, weights_are_a=tile.weights_operand == "A")
        self.overflow = fragments(tile.overflow, weights_are_a=True) if tile.overflow else None
        kind = WarpgroupMultiplier if gemm.features.warpgroup_mma else WarpMultiplier
        self.multiplier = kind(self.fragments, tile.tokens)
        self._for_overflow = self.overflow and kind(self.overflow, tile.tokens)
        self.cursor = RingCursor(gemm.stages)

    def run(self, rows: Value, tile: Value) -> Stage:
        fragments = self.fragments
        self.multiplier.clear()
        if self._for_overflow:
            self._for_overflow.clear()
        # A warpgroup whose share lies past the last token or column only passes the stages on.
        widths, columns = self.gemm.tile.widths, self.gemm.columns
        if not fragments.weights_are_a:
            rows, widths = select(rows > fragments.group_token, rows, 0), (0, *widths)
        elif 0 < self.projection.columns % columns <= columns - columns // fragments.warpgroups:
            first = tile * columns + fragments.weights.locate(fragments.group_weight_row)[0]
            rows, widths = select(first < self.projection.columns, rows, 0), (0, *widths)
        self._narrowest(rows, widths)
        return self._previous_stage()

    def release(self, stage: Stage, only_if: Value = True) -> None:
        sync_warp()
        lane, cluster = self.fragments.lane, self.gemm.tile.cluster
        if cluster == 1:
            stage.empty.arrive((lane == 0) & only_if)
        else:
            stage.empty.arrive_in_block(lane & (cluster - 1), (lane < cluster) & only_if)

    def _previous_stage(self) -> Stage:
        return Stage(self.gemm, self.shared, self.cursor.previous_slot)

    def _narrowest(self, rows: Value, widths: tuple[int, ...]) -> None:
        if len(widths) == 1:
            return self._sum(widths[0])
        half = len(widths) // 2
        narrow, wide = either(rows <= widths[half - 1])
        with narrow:
            self._narrowest(rows, widths[:half])
        with wide:
            self._narrowest(rows, widths[half:])

    def _shares(self, tokens: int) -> list[Share]:
        shares = [Share(self.multiplier, tokens)] if tokens else []
        if self._for_overflow and tokens > OPERAND_A_TOKENS:
            shares.append(Share(self._for_overflow, tokens - OPERAND_A_TOKENS, OPERAND_A_TOKENS))
        return shares

    def _sum(self, tokens: int) -> None:
        steps, shares = self.projection.steps, self._shares(tokens)
        with loop(0, steps) as step:
            stage = Stage(self.gemm, self.shared, self.cursor.slot)
            stage.full.wait(self.cursor.phase)
            if shares:
                add_step(shares, stage, step)
            if shares and self.multiplier.asynchronous:
                self.multiplier.wait(pending=1)
                self.release(self._previous_stage(), step > 0)
            else:
                self.release(stage, step < steps - 1)
            self.cursor.advance()
        for share in shares:
            share.finish(self._previous_stage())
