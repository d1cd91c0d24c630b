"""What our kernel backends share: their limits, and the call of a compiled plan."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from operator import itemgetter

import torch

from moe_backends.arch import KNOWN_SMS, binary_sm, multiprocessors
from moe_backends.backends.base import Backend
from moe_backends.backends.precompile import Job
from moe_backends.call import Call, Weights
from moe_backends.config import MoEConfig
from moe_backends.formats import get_format
from moe_backends.kernels.arguments import Routes
from moe_backends.kernels.cache import compiled
from moe_backends.kernels.plan import MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K, SIZE_MULTIPLE, Plan
from moe_backends.settings import settings

_ROUTES_KINDS = {
    torch.int32: int(Routes.IDS_32),
    torch.int64: int(Routes.IDS_64),
    torch.float32: int(Routes.LOGITS_FLOAT32),
    torch.bfloat16: int(Routes.LOGITS_BFLOAT16),
    torch.float16: int(Routes.LOGITS_FLOAT16),
}
_MAX_SLOTS = 2**30
_address = torch.Tensor.data_ptr


class CompiledBackend(Backend):
    """A backend that is a list of plans, each for a range of token counts."""

    SUPPORTED_SMS = KNOWN_SMS
    ROUTES_LOGITS = True

    def __init__(
        self, config: MoEConfig, sm: int | None, tuned: Mapping[int, Plan] | None = None
    ) -> None:
        super().__init__(config, sm)
        assert sm is not None
        overlaps = "dependent_launch" not in settings().disable
        plans = tuned or self.plans(config, sm)
        self._limits = list(plans)
        self._plans = [replace(plan, dependent_launch=overlaps) for plan in plans.values()]
        self._functions: list[Callable[..., None] | None] = [None] * len(plans)
        # Each plan gets at least what the earlier ones did, so scratch never falls with tokens.
        most = [plan.scratch.size(limit) for limit, plan in plans.items()]
        self._least_scratch = list(accumulate(most, max, initial=0))
        self._multiprocessors = cache(multiprocessors)
        stored = get_format(config.quant).tensors(config)
        self._stored = itemgetter(
            *(at for at, name in enumerate(Weights._fields) if name in stored)
        )
        self._binary_sm = binary_sm(sm)
        self._max_tokens = _MAX_SLOTS // config.top_k

    @classmethod
    @abstractmethod
    def plans(cls, config: MoEConfig, sm: int) -> dict[int, Plan]:
        """By the most tokens that each serves, in rising order."""

    @classmethod
    @abstractmethod
    def candidates(cls, config: MoEConfig, sm: int, limit: int) -> list[Plan]:
        """What the autotuner tries for a range of token counts that ends at `limit`."""

    @classmethod
    def unsupported(cls, config: MoEConfig, sm: int | None) -> str | None:
        for name in ("hidden_size", "intermediate_size"):
            if (size := getattr(config, name)) % SIZE_MULTIPLE:
                return f"{name} {size} is no multiple of {SIZE_MULTIPLE}"
        counts = {
            "the expert count": (config.routed_experts, MAX_EXPERTS),
            "top_k": (config.top_k, MAX_TOP_K),
            "num_groups": (config.routing.num_groups, MAX_GROUPS),
        }
        for name, (count, limit) in counts.items():
            if count > limit:
                return f"{name} {count} is above {limit}"
        return None

    def jobs(self, tokens: range) -> list[Job]:
        """What `prepare` compiles or loads."""
        return [(self._plans[index], self._binary_sm) for index in self._serving(tokens)]

    def prepare(self, tokens: range) -> None:
        for index in self._serving(tokens):
            self._functions[index] = compiled(self._plans[index], self._binary_sm)

    def kernel_ranges(self, tokens: range) -> list[range]:
        edges = [self._limits[index] + 1 for index in self._serving(tokens)[:-1]]
        return [range(*ends) for ends in pairwise([tokens.start, *edges, tokens.stop])]

    def _serving(self, tokens: range) -> range:
        first, last = (bisect_left(self._limits, count) for count in (tokens[0], tokens[-1]))
        return range(first, last + 1)

    def scratch_bytes(self, tokens: int) -> int:
        if tokens > self._max_tokens:
            raise ValueError(f"x has {tokens} tokens, expected at most {self._max_tokens}")
        index = bisect_left(self._limits, tokens)
        return max(self._plans[index].scratch.size(tokens), self._least_scratch[index])

    def run(self, call: Call) -> None:
        x, out, weights, scratch, routes, route_weights, logits, padding, x_scale = call
        tokens, device = x.shape[0], x.get_device()
        function = self._functions[bisect_left(self._limits, tokens)]
        if function is None:
            raise RuntimeError(f"{self.name} was not prepared for {tokens} tokens")
        if routes is None:
            assert logits is not None
            routes = logits
        # `Arguments`, spelled out since this path counts microseconds.
        function(
            torch._C._cuda_getCurrentRawStream(device),
            tokens,
            _ROUTES_KINDS[routes.dtype],
            self._multiprocessors(device),
            x.data_ptr(),
            0 if x_scale is None else x_scale.data_ptr(),
            out.data_ptr(),
            scratch.data_ptr(),
            routes.data_ptr(),
            0 if route_weights is None else route_weights.data_ptr(),
            0 if padding is None else padding.data_ptr(),
            *map(_address, self._stored(weights)),
        )
