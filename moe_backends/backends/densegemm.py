"""No sort: each routed expert streams past a few tokens."""

from moe_backends.backends.compiled import CompiledBackend
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import DensePlan, Plan


class DenseGemmMoE(CompiledBackend):
    name = "densegemm"
    SUPPORTED_QUANT_MODES = frozenset({"none", "fp8_block"})
    MAX_TOKENS = 32
    PRIORITY = 30

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        return range(1, 9)

    @classmethod
    def plans(cls, config: MoEConfig) -> dict[int, Plan]:
        # BF16 steps take less arithmetic, and leave a ring the time to get further ahead.
        stages = 3 if config.quant == "none" else 2
        return {
            1: DensePlan(config, tokens=1, stages=stages),
            4: DensePlan(config, tokens=4, stages=stages),
            cls.MAX_TOKENS: DensePlan(config, tokens=8, stages=5 - stages),
        }
