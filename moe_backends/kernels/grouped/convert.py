"""The launch beside the sort that quantizes the input, or reorders it for 4-bit weights."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, parts, split, when
from moe_backends.kernels.grouped.rows import Rows, rows_for
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import load_last_use
from moe_backends.kernels.plan import GroupedPlan
from moe_backends.kernels.projection import ACTIVATION_GROUP
from moe_backends.kernels.quantize import GROUP_LANES
from moe_backends.kernels.threads import start_next_kernel, thread_index, wait_for_inputs

_LOADS = 4
"""In flight for each thread."""


class Convert(Kernel[GroupedPlan]):
    name = "convert"
    threads = 256

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self._token_groups = parts(self.config.hidden_size, ACTIVATION_GROUP)
        self._block_groups = self.threads * _LOADS // GROUP_LANES

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return parts(args.tokens * self._token_groups, self._block_groups), 1

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        x = Rows(args.x, self.config.hidden_size)
        target = rows_for(self.plan.up.projection, self, args)
        block, (first, unit) = cute.arch.block_idx()[0], split(thread_index(), GROUP_LANES)
        start_next_kernel()
        # The sort starts this launch only after its own wait, so the input is there.
        loads = []
        for at in range(0, self._block_groups, self.threads // GROUP_LANES):
            token, group = split(block * self._block_groups + at + first, self._token_groups)
            column = group * ACTIVATION_GROUP + unit * 8
            real = (token < args.tokens) & (column < x.columns)
            loads.append((token, column, load_last_use(x.address(token, column), real)))
        for token, column, words in loads:
            real = (token < args.tokens) & (column < target.columns)
            target.store(token, column, words, self.config.dtype, real)
        # The next launch waits for this one alone, which must therefore outlast the sort.
        with when(block == 0):
            wait_for_inputs()
