"""What the backends share that sort tokens by expert, and run grouped GEMMs."""

from moe_backends.arch import CHIPS
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.backends.tiles import grouped_candidates, grouped_plans, masked_plans
from moe_backends.config import MoEConfig
from moe_backends.kernels.plan import Plan


class GroupedBackend(CompiledBackend):
    # Every tile sums a row's depth in the same order, and the combine a token's slots.
    BATCH_INVARIANT = True

    @classmethod
    def plans(cls, config: MoEConfig, sm: int) -> dict[int, Plan]:
        return grouped_plans(config, CHIPS[sm], cls.QUANTIZES_ACTIVATIONS)

    @classmethod
    def candidates(cls, config: MoEConfig, sm: int, limit: int) -> list[Plan]:
        return grouped_candidates(config, CHIPS[sm], cls.QUANTIZES_ACTIVATIONS, limit)

    @classmethod
    def masked_plans(cls, config: MoEConfig, sm: int | None) -> dict[int, Plan]:
        """For rows that come in a batch for each expert, by the most valid ones in all."""
        assert sm is not None
        return masked_plans(config, CHIPS[sm], cls.QUANTIZES_ACTIVATIONS)
