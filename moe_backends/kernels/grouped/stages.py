"""The ring of shared-memory stages between a grouped GEMM's loaders and its MMA warps."""

from dataclasses import dataclass

from moe_backends.kernels.dsl import WARP, Value
from moe_backends.kernels.pipeline import Barrier
from moe_backends.kernels.plan import GroupedGemm
from moe_backends.kernels.projection import LINE_BYTES

GATHER_THREADS = 3 * WARP


@dataclass
class Operands:
    """Where one step lies in shared memory. The tokens come in slabs one line wide."""

    weights: Value
    tokens: Value
    weight_scales: Value
    token_scales: Value
    route_weights: Value = 0

    def from_token(self, first: Value) -> "Operands":
        return Operands(
            self.weights,
            self.tokens + first * LINE_BYTES,
            self.weight_scales,
            self.token_scales + 4 * first,
            self.route_weights + 4 * first,
        )


class Stage(Operands):
    """One slot of the ring, with the barriers that guard it."""

    def __init__(self, gemm: GroupedGemm, shared: Value, slot: Value) -> None:
        self._gemm = gemm
        offset, scales = gemm.shared.offset, gemm.stage_scales
        self.weights = shared + slot * gemm.stage_bytes
        self.tokens = self.weights + gemm.weight_bytes
        self.weight_scales = shared + offset("scales") + slot * scales.fixed
        self.token_scales = self.weight_scales + scales.offset("tokens")
        self.route_weights = self.weight_scales + scales.offset("routes")
        self.full = Barrier(shared + offset("full"), slot)
        self.empty = Barrier(shared + offset("empty"), slot)

    def initialize(self, only_if: Value) -> None:
        self.full.initialize(
            self._gemm.features.tma + WARP * self._gemm.lanes_copy + GATHER_THREADS, only_if
        )
        tile = self._gemm.tile
        self.empty.initialize(tile.mma_threads // WARP * tile.cluster, only_if)
