"""The kernels that a plan stands for, compiled."""

from typing import Any

from moe_backends.kernels.dense import Dense
from moe_backends.kernels.grouped.combine import Combine
from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.grouped.route import Route
from moe_backends.kernels.grouped.sort import Sort
from moe_backends.kernels.launch import Kernel, compile_kernels
from moe_backends.kernels.plan import DensePlan, Plan


def kernels(plan: Plan) -> list[Kernel]:
    """In the order of their launches."""
    if isinstance(plan, DensePlan):
        return [Dense(plan, gated=True), Dense(plan, gated=False)]
    return [Route(plan), Sort(plan), Gemm(plan, plan.up), Gemm(plan, plan.down), Combine(plan)]


def build(plan: Plan, sm: int) -> Any:
    return compile_kernels(kernels(plan), sm)
