"""Grouped GEMMs on 16-bit tensor cores. Quantized weights are decoded in registers."""

from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.tiles import grouped_plans
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import Plan


class CutlassMoE(CompiledBackend):
    name = "cutlass"
    SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})
    PRIORITY = 10

    @classmethod
    def plans(cls, config: MoEConfig) -> dict[int, Plan]:
        return grouped_plans(config, fp8_activations=False)
