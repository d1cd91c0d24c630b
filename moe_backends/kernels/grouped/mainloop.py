"""The one mainloop of the grouped GEMMs: sums a tile over its depth, stage by stage."""

from moe_backends.kernels.dsl import Value, either, loop, select
from moe_backends.kernels.grouped.fragments import Fragments
from moe_backends.kernels.grouped.multiplier import Multiplier
from moe_backends.kernels.grouped.stages import Stage
from moe_backends.kernels.mma import wait_for_mmas
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import GroupedGemm
from moe_backends.kernels.threads import sync_warp
from moe_backends.kernels.weights import WeightTile


class Mainloop:
    """Leaves a tile's sums in the fragments, and its last stage held for the epilogue."""

    def __init__(
        self, gemm: GroupedGemm, weights: WeightTile, fragments: Fragments, shared: Value
    ) -> None:
        self.gemm, self.projection = gemm, gemm.projection
        self.weights, self.fragments, self.shared = weights, fragments, shared
        self.cursor = RingCursor(gemm.stages)
        self.multiplier = Multiplier(weights, fragments)

    def run(self, rows: Value, tile: Value) -> Stage:
        fragments = self.fragments
        self.multiplier.clear()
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
        stage.empty.arrive((self.multiplier.lane == 0) & only_if)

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
        steps, multiplier = self.projection.steps, self.multiplier
        with loop(0, steps) as step:
            stage = Stage(self.gemm, self.shared, self.cursor.slot)
            stage.full.wait(self.cursor.phase)
            if tokens:
                multiplier.add(stage, step, tokens)
            if tokens and multiplier.asynchronous:
                wait_for_mmas(pending=1)
                self.release(Stage(self.gemm, self.shared, self.cursor.previous_slot), step > 0)
            else:
                self.release(stage, step < steps - 1)
            self.cursor.advance()
        if tokens:
            multiplier.finish(tokens)
