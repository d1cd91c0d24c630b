"""Grouped GEMMs on 16-bit tensor cores. Quantized weights are decoded in registers."""

from typing import get_args

from moe_backends.arch import CHIPS
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.tiles import grouped_candidates, grouped_plans
from moe_backends.config import MoEConfig, QuantMode
from moe_backends.kernels.plan import Plan


class CutlassMoE(CompiledBackend):
    name = "cutlass"
    SUPPORTED_QUANT_MODES = frozenset(get_args(QuantMode))
    PRIORITY = 10

    @classmethod
    def plans(cls, config: MoEConfig, sm: int) -> dict[int, Plan]:
        return grouped_plans(config, CHIPS[sm], fp8_activations=False)

    @classmethod
    def candidates(cls, config: MoEConfig, sm: int, limit: int) -> list[Plan]:
        return grouped_candidates(config, CHIPS[sm], False, limit)
