"""The ring of shared-memory stages between a grouped GEMM's loaders and its MMA warps."""

from dataclasses import dataclass

from moe_backends.kernels.dsl import WARP, Value
from moe_backends.kernels.pipeline import Barrier
from moe_backends.kernels.plan import GroupedGemm

WARPGROUP = 4 * WARP
MMA_WARPGROUPS = 2
MMA_THREADS = MMA_WARPGROUPS * WARPGROUP
GATHER_THREADS = 3 * WARP


@dataclass
class Operands:
    """Where one step lies in shared memory. The tokens come in slabs 128 bytes wide."""

    weights: Value
    tokens: Value
    weight_scales: Value
    token_scales: Value


class Stage(Operands):
    """One slot of the ring, with the barriers that guard it."""

    def __init__(self, gemm: GroupedGemm, shared: Value, slot: Value) -> None:
        self._gemm = gemm
        offset = gemm.shared.offset
        self.weights = shared + slot * gemm.stage_bytes
        self.tokens = self.weights + gemm.weight_bytes
        self.weight_scales = shared + offset("weight_scales") + slot * 128
        self.token_scales = shared + offset("token_scales") + slot * (4 * gemm.tile.tokens)
        self.full = Barrier(shared + offset("full"), slot)
        self.empty = Barrier(shared + offset("empty"), slot)

    def initialize(self, only_if: Value) -> None:
        scale_lanes = WARP * self._gemm.projection.scaled
        self.full.initialize(1 + scale_lanes + GATHER_THREADS, only_if)
        self.empty.initialize(MMA_THREADS // WARP, only_if)
