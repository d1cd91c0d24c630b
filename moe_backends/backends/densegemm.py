"""No sort: each routed expert streams past a few tokens."""

from functools import partial
from itertools import product
from typing import get_args

from moe_backends.arch import ADA, AMPERE, CHIPS, HOPPER_FEATURES, KNOWN_SMS
from moe_backends.backends.compiled import CompiledBackend
from moe_backends.config import MoEConfig, QuantMode
from moe_backends.kernels.plan import DensePlan, Plan
from moe_backends.kernels.projection import Projection

# Decoding sets the pace for 4-bit weights. Above the first count in a call it needs twice the
# warps, and above the second the grouped kernels, which start later but decode faster.
_FEW_NIBBLES, _MOST_NIBBLES = 64 << 20, 240 << 20


class DenseGemmMoE(CompiledBackend):
    name = "densegemm"
    SUPPORTED_SMS = KNOWN_SMS - AMPERE - ADA
    SUPPORTED_QUANT_MODES = frozenset(get_args(QuantMode))
    MAX_TOKENS = 32
    PRIORITY = 30

    @classmethod
    def unsupported(cls, config: MoEConfig, sm: int | None) -> str | None:
        if config.router_weight_on_input and config.top_k > 1:
            # An expert that a token names twice runs once, with the sum of both weights.
            return "the router weight on the input needs a top_k of 1"
        if config.hadamard:
            return "a Hadamard rotation is not implemented"
        return super().unsupported(config, sm)

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        if Projection(config, is_up=True).bits > 4:
            return range(1, 9)
        return range(1, min(max(_MOST_NIBBLES // _routed_weights(config), 1), 8) + 1)

    @classmethod
    def plans(cls, config: MoEConfig, sm: int) -> dict[int, Plan]:
        bits, features = Projection(config, is_up=True).bits, CHIPS[sm].features
        plan = partial(DensePlan, config, features=features)
        if features.shared_bytes < HOPPER_FEATURES.shared_bytes:
            # These GPUs' memory is slow enough for four warps to keep it busy.
            return {1: plan(tokens=1), cls.MAX_TOKENS: plan(tokens=4, warps=4)}
        # BF16 steps take less arithmetic, and leave a ring the time to get further ahead.
        stages = 3 if bits == 16 else 2
        plans: dict[int, Plan] = {}
        for tokens in (1, 4):
            busy = bits == 4 and tokens * _routed_weights(config) > _FEW_NIBBLES
            plans[tokens] = plan(tokens, warps=16 if busy else 8, stages=stages)
        return plans | {cls.MAX_TOKENS: plan(tokens=8, stages=3 if bits == 8 else 2)}

    @classmethod
    def candidates(cls, config: MoEConfig, sm: int, limit: int) -> list[Plan]:
        if limit > cls.MAX_TOKENS:
            return []
        plans, features = list(cls.plans(config, sm).values()), CHIPS[sm].features
        if features.shared_bytes == HOPPER_FEATURES.shared_bytes:
            forms = product((1, 4), ((8, 2), (8, 3), (16, 2)))
            plans += [DensePlan(config, tokens, *form, features) for tokens, form in forms]
        return list(dict.fromkeys(plans))


def _routed_weights(config: MoEConfig) -> int:
    """That one token meets on this rank."""
    per_expert = (2 + config.gated) * config.hidden_size * config.intermediate_size
    return max(per_expert * config.top_k * config.num_experts // config.routed_experts, 1)
