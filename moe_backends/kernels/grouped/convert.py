"""Quantizes the input, or reorders it for 4-bit weights, beside the sort."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, parts, select, split, when
from moe_backends.kernels.grouped.rows import Rows, rows_for
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import load_last_use
from moe_backends.kernels.plan import GroupedPlan
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.kernels.quantize import GROUP_LANES
from moe_backends.kernels.threads import start_next_kernel, thread_index, wait_for_inputs


class Conversion:
    """The input in shares, one for each of some of a kernel's blocks."""

    def __init__(self, kernel: Kernel[GroupedPlan], loads: int) -> None:
        self.kernel = kernel
        self._token_groups = parts(kernel.config.hidden_size, ACTIVATION_GROUP)
        self._share_groups = kernel.threads * loads // GROUP_LANES

    def shares(self, args: Arguments, rows: Value) -> Value:
        return select(args.x_scale == 0, parts(rows * self._token_groups, self._share_groups), 0)

    def run(self, args: Arguments, share: Value, end: Value, first_row: Value = 0) -> None:
        """One share of the rows from `first_row` to `end`."""
        kernel, (first, unit) = self.kernel, split(thread_index(), GROUP_LANES)
        x = Rows(args.x, kernel.config.hidden_size)
        target = rows_for(kernel.plan.up.projection, kernel, args)
        loads = []
        for at in range(0, self._share_groups, kernel.threads // GROUP_LANES):
            token, group = split(share * self._share_groups + at + first, self._token_groups)
            token, column = first_row + token, group * ACTIVATION_GROUP + unit * 8
            real = (token < end) & (column < x.columns)
            loads.append((token, column, load_last_use(x.address(token, column), real)))
        for token, column, words in loads:
            real = (token < end) & (column < target.columns)
            target.store(token, column, words, kernel.config.dtype, real)


class Convert(Kernel[GroupedPlan]):
    """A launch of its own, which small batches do without."""

    name = "convert"
    threads = 256

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self._conversion = Conversion(self, loads=4)

    def launch(self, args: Arguments, stream: Any) -> None:
        with when(args.x_scale == 0):
            super().launch(args, stream)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return self._conversion.shares(args, args.tokens), 1

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        block = cute.arch.block_idx()[0]
        start_next_kernel()
        # The sort starts this launch only after its own wait, so the input is there.
        self._conversion.run(args, block, args.tokens)
        # The next launch waits for this one alone, which must therefore outlast the sort.
        with when(block == 0):
            wait_for_inputs()
