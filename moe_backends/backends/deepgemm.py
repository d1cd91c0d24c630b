"""Grouped GEMMs on FP8 tensor cores. Activations are quantized, with a scale for every 128."""

from moe_backends.arch import AMPERE, KNOWN_SMS, NEWER_TENSOR_CORES
from moe_backends.backends.base import UNLIMITED
from moe_backends.backends.grouped import GroupedBackend
from moe_backends.backends.tiles import small_tile_tokens
from moe_backends.config import MoEConfig


class DeepGemmMoE(GroupedBackend):
    name = "deepgemm"
    SUPPORTED_SMS = KNOWN_SMS - AMPERE
    EMULATED_SMS = NEWER_TENSOR_CORES
    SUPPORTED_QUANT_MODES = frozenset({"fp8_block", "fp8_channel", "fp8_tensor"})
    PRIORITY = 20
    QUANTIZES_ACTIVATIONS = True
    TAKES_FP8_ROWS = True

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        return range(small_tile_tokens(config) + 1, UNLIMITED + 1)
