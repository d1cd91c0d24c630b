"""What a backend is. Ours and third parties' derive from the same class."""

import sys
from abc import ABC, abstractmethod
from typing import ClassVar

from moe_backends.arch import sm_name
from moe_backends.call import Call
from moe_backends.config import MoEConfig

UNLIMITED = sys.maxsize - 1
LAST_RESORT = 0
"""The priority of a backend that is used only where no kernel can be."""


class Backend(ABC):
    """Computes one configuration of layer on one kind of GPU. It holds no tensors."""

    name: ClassVar[str]
    SUPPORTED_SMS: ClassVar[frozenset[int] | None]
    """None stands for every device, the CPU included."""
    EMULATED_SMS: ClassVar[frozenset[int]] = frozenset()
    """Of those, where it is right but slow, and so runs only when asked for."""
    SUPPORTED_QUANT_MODES: ClassVar[frozenset[str]]
    MAX_TOKENS: ClassVar[int] = UNLIMITED
    """Larger batches go to the next backend."""
    PRIORITY: ClassVar[int | None] = None
    """`auto` and fallbacks try the highest first. With None it runs only when asked for."""
    ROUTES_LOGITS: ClassVar[bool] = False
    """Whether `run` takes logits. If not, the layer routes in torch and passes ids."""
    QUANTIZES_ACTIVATIONS: ClassVar[bool] = False
    """Whether activations pass through FP8, which widens the format's error limit."""
    TAKES_FP8_ROWS: ClassVar[bool] = False
    """Whether `run` takes an `x` that is quantized already, with `x_scale`."""
    BATCH_INVARIANT: ClassVar[bool] = False
    """Whether it honours a config's `batch_invariant`, for batches of every size."""

    def __init__(self, config: MoEConfig, sm: int | None) -> None:
        self.config = config
        self.sm = sm

    @classmethod
    def rejection(cls, config: MoEConfig, sm: int | None) -> str | None:
        """Why this backend cannot run the pair, or None. Needs no GPU; sm=None is the CPU."""
        if cls.SUPPORTED_SMS is not None and sm not in cls.SUPPORTED_SMS:
            return f"{sm_name(sm)} is not in {_listed(cls.SUPPORTED_SMS)}"
        if config.quant not in cls.SUPPORTED_QUANT_MODES:
            return f"quant mode {config.quant} is not in {_listed(cls.SUPPORTED_QUANT_MODES)}"
        if config.batch_invariant and not cls.BATCH_INVARIANT:
            return "a token's bits would depend on its batch"
        return cls.unsupported(config, sm)

    @classmethod
    def unsupported(cls, config: MoEConfig, sm: int | None) -> str | None:
        """The rest of `rejection`. Options are refused until a backend says it has them."""
        options = {
            f"activation {config.activation}": config.activation != "swiglu",
            "a clamped activation": config.swiglu_limit is not None,
            "SwiGLU with an alpha or a beta": (config.swiglu_alpha, config.swiglu_beta) != (1, 0),
            f"a group size of {config.group_size}": config.group_size != 32,
            "a zero point": config.zero_points,
            f"a {config.scale_dtype} scale in a {config.dtype} layer": config.scale_dtype
            not in (None, config.dtype),
            "a Hadamard rotation": config.hadamard,
            "an expert bias": config.bias,
            "the router weight on the input": config.router_weight_on_input,
        }
        return next((f"{name} is not implemented" for name, on in options.items() if on), None)

    @classmethod
    def best_tokens(cls, config: MoEConfig) -> range:
        """The token counts at which `auto` takes this backend before those of lower priority."""
        return range(1, cls.MAX_TOKENS + 1)

    def prepare(self, tokens: range) -> None:  # noqa: B027
        """Compile or load all that these token counts need, so that `run` never does."""

    def kernel_ranges(self, tokens: range) -> list[range]:
        """These token counts, cut wherever other kernels take over. A check tries each piece."""
        return [tokens]

    def scratch_bytes(self, tokens: int) -> int:
        """The size of `Call.scratch` for this many tokens."""
        return 0

    @abstractmethod
    def run(self, call: Call) -> None:
        """Write the layer's result to `call.out`, on the current stream, with no host sync."""


def _listed(values: frozenset[int] | frozenset[str]) -> str:
    return "{" + ", ".join(map(str, sorted(values))) + "}"
