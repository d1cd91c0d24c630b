"""Grouped GEMMs on FP8 tensor cores. Activations are quantized, with a scale for every 128."""

from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.compiled import CompiledBackend, tokens_for_rows
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import GroupedPlan, Plan, Tile


class DeepGemmMoE(CompiledBackend):
    name = "deepgemm"
    SUPPORTED_QUANT_MODES = frozenset({"fp8_block"})
    PRIORITY = 20
    QUANTIZES_ACTIVATIONS = True

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        return range(tokens_for_rows(config, 20) + 1, UNLIMITED + 1)

    @classmethod
    def plans(cls, config: MoEConfig) -> dict[int, Plan]:
        tile = Tile(256, (32, 64, 96, 128))
        return {UNLIMITED: GroupedPlan(config, tile, tile, fp8_activations=True)}
