"""The launch that turns logits into ids and weights, for more tokens than the sort routes."""

from collections.abc import Callable
from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, element, parts, select, when
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import prefetch, shared_base, store
from moe_backends.kernels.plan import MAX_EXPERTS, GroupedPlan
from moe_backends.kernels.routing import Router, has_logits
from moe_backends.kernels.threads import lane_index, start_next_kernel, wait_for_inputs, warp_index

_WARPS = 4
_FETCHING_TOKENS, _FETCHED_BYTES = 8192, 1536


def sort_blocks(plan: GroupedPlan) -> int:
    return 8 if plan.features.clusters else 1


def tokens_that_the_sort_routes(plan: GroupedPlan) -> int:
    """It has a warp for each."""
    return sort_blocks(plan) * MAX_EXPERTS // WARP


def route_to_scratch(
    kernel: Kernel,
    args: Arguments,
    token: Value,
    shared: Value,
    after_loads: Callable[[], None] = lambda: None,
) -> Value:
    """A warp routes one token. Lanes below top_k return their expert, and the others -1."""
    lane, top_k = lane_index(), kernel.config.top_k
    routes = Router(kernel.config).route(args, token, shared, after_loads)
    for name, value in zip(("ids", "route_weights"), routes, strict=True):
        target = element(kernel.scratch(args, name), token * top_k + lane, 4)
        store(target, value, only_if=lane < top_k)
    return select(lane < top_k, routes[0], -1)


def route_weights(kernel: Kernel, args: Arguments) -> Value:
    """The address of the slots' weights, whoever routed."""
    return select(has_logits(args), kernel.scratch(args, "route_weights"), args.route_weights)


class Route(Kernel[GroupedPlan]):
    name = "route"
    threads = _WARPS * WARP

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self._router_bytes = Router(plan.config).shared.fixed
        self.shared_bytes = _WARPS * self._router_bytes

    def launch(self, args: Arguments, stream: Any) -> None:
        with when(has_logits(args) & (args.tokens > tokens_that_the_sort_routes(self.plan))):
            super().launch(args, stream)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return parts(args.tokens, _WARPS), 1

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        warp = warp_index()
        token = cute.arch.block_idx()[0] * _WARPS + warp
        wait_for_inputs()
        start_next_kernel()
        with when(token < args.tokens):
            shared = shared_base() + warp * self._router_bytes
            route_to_scratch(self, args, token, shared, lambda: self._fetch_input(args, token))

    def _fetch_input(self, args: Arguments, token: Value) -> None:
        """Memory would idle while the warps rank, so they bring the start of the input to L2."""
        if self.plan.converts_input and self.plan.features.tma:
            size = min(_FETCHED_BYTES, 2 * self.config.hidden_size)
            wanted = (lane_index() == 0) & (token < _FETCHING_TOKENS)
            prefetch(element(args.x, token, size), size, wanted)
