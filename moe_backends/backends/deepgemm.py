"""Grouped GEMMs on FP8 tensor cores. Activations are quantized, with a scale for every 128."""

from moe_backends.arch import AMPERE, CHIPS, KNOWN_SMS, NEWER_TENSOR_CORES
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.tiles import grouped_candidates, grouped_plans, small_tile_tokens
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import Plan


class DeepGemmMoE(CompiledBackend):
    name = "deepgemm"
    SUPPORTED_SMS = KNOWN_SMS - AMPERE
    EMULATED_SMS = NEWER_TENSOR_CORES
    SUPPORTED_QUANT_MODES = frozenset({"fp8_block", "fp8_channel", "fp8_tensor"})
    PRIORITY = 20
    QUANTIZES_ACTIVATIONS = True

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        return range(small_tile_tokens(config) + 1, UNLIMITED + 1)

    @classmethod
    def plans(cls, config: MoEConfig, sm: int) -> dict[int, Plan]:
        return grouped_plans(config, CHIPS[sm], fp8_activations=True)

    @classmethod
    def candidates(cls, config: MoEConfig, sm: int, limit: int) -> list[Plan]:
        return grouped_candidates(config, CHIPS[sm], True, limit)
