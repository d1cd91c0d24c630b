"""The matrices of activations in global memory."""

from typing import NamedTuple

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, element, parts, split
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.plan import ACTIVATION_GROUP, GroupedPlan


class Rows(NamedTuple):
    values: Value
    columns: int
    size: int = 2
    """Of one value: 1 for FP8, which has scales."""
    scales: Value = None

    @property
    def pitch(self) -> int:
        return self.columns * self.size

    def address(self, row: Value, column: Value) -> Value:
        return element(element(self.values, column, self.size), row, self.pitch)

    def scale_address(self, row: Value, column: Value) -> Value:
        first = element(self.scales, split(column, ACTIVATION_GROUP)[0], 4)
        return element(first, row, 4 * parts(self.columns, ACTIVATION_GROUP))


def input_rows(kernel: Kernel[GroupedPlan], args: Arguments) -> Rows:
    """What the up projection reads, a row for each token."""
    if not kernel.plan.fp8_activations:
        return Rows(args.x, kernel.config.hidden_size)
    values, scales = (kernel.scratch(args, name) for name in ("quantized", "quantized_scales"))
    return Rows(values, kernel.config.hidden_size, 1, scales)


def inner_rows(kernel: Kernel[GroupedPlan], args: Arguments) -> Rows:
    """What lies between the two projections, in sorted order."""
    values, scales = (kernel.scratch(args, name) for name in ("inner", "inner_scales"))
    size = 1 if kernel.plan.fp8_activations else 2
    return Rows(values, kernel.config.intermediate_size, size, scales)
