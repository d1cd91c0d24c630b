"""Grouped GEMMs on 16-bit tensor cores. Quantized weights are decoded in registers."""

from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.compiled import CompiledBackend, tokens_for_rows
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import HALF_SHARED_BYTES, GroupedPlan, Plan, Tile


class CutlassMoE(CompiledBackend):
    name = "cutlass"
    SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})
    PRIORITY = 10

    @classmethod
    def plans(cls, config: MoEConfig) -> dict[int, Plan]:
        small = Tile(128, (8, 16, 32), shared_bytes=HALF_SHARED_BYTES, streams=True)
        large = Tile(256, (64, 96, 128, 160) if config.quant == "none" else (32, 64, 96))
        return {
            tokens_for_rows(config, 20): GroupedPlan(config, small, small),
            UNLIMITED: GroupedPlan(config, large, large),
        }
