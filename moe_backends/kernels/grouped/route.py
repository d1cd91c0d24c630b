"""The launch that turns logits into ids and weights, where the caller brings none."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, element, parts, when
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import shared_base, store
from moe_backends.kernels.plan import GroupedPlan
from moe_backends.kernels.routing import Router, has_logits
from moe_backends.kernels.threads import lane_index, start_next_kernel, wait_for_inputs, warp_index

_WARPS = 4


class Route(Kernel[GroupedPlan]):
    name = "route"
    threads = _WARPS * WARP

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self.router = Router(plan.config)
        self.shared_bytes = _WARPS * self.router.shared.fixed

    def launch(self, args: Arguments, stream: Any) -> None:
        with when(has_logits(args)):
            super().launch(args, stream)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return parts(args.tokens, _WARPS), 1

    def run(self, args: Arguments, tensor_map: Any) -> None:
        warp, lane, top_k = warp_index(), lane_index(), self.config.top_k
        token = cute.arch.block_idx()[0] * _WARPS + warp
        wait_for_inputs()
        start_next_kernel()
        with when(token < args.tokens):
            routes = self.router.route(args, token, shared_base() + warp * self.router.shared.fixed)
            for name, value in zip(("ids", "route_weights"), routes, strict=True):
                target = element(self.scratch(args, name), token * top_k + lane, 4)
                store(target, value, only_if=lane < top_k)
