"""The launch that stands in for the sort where rows come in a padded batch for each expert."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, either, element, larger, loop, smaller, split
from moe_backends.kernels.grouped.convert import Conversion
from moe_backends.kernels.grouped.tables import WARP_SUMS_BYTES, Duties, Tables, sums_before
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import load_int, shared_base
from moe_backends.kernels.plan import MAX_EXPERTS, GroupedPlan
from moe_backends.kernels.threads import start_next_kernel, thread_index, wait_for_inputs

_BLOCKS_AN_EXPERT = 4


class Masks(Kernel[GroupedPlan]):
    """The first block writes the tables. The others convert the rows that count."""

    name = "masks"
    threads = MAX_EXPERTS
    shared_bytes = WARP_SUMS_BYTES
    blocks_per_sm = 1

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return 1 + self.config.num_experts * _BLOCKS_AN_EXPERT * self.plan.converts_input, 1

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        start_next_kernel()
        wait_for_inputs()
        block = cute.arch.block_idx()[0]
        writes, converts = either(block == 0)
        with writes:
            tables, (first_row, rows) = Tables(self, args), self._rows(args, thread_index())
            before = sums_before(tables.counts(rows), shared_base())
            tables.write(before, first_row, rows, Duties())
        with converts:
            if self.plan.converts_input:
                self._convert(args, *split(block - 1, _BLOCKS_AN_EXPERT))

    def _rows(self, args: Arguments, expert: Value) -> tuple[Value, Value]:
        """An expert's first row, and how many count."""
        room = split(args.tokens, self.config.num_experts)[0]
        count = load_int(element(args.routes, expert, 4), expert < self.config.num_experts)
        return expert * room, smaller(larger(count, 0), room)

    def _convert(self, args: Arguments, expert: Value, place: Value) -> None:
        conversion, (first_row, rows) = Conversion(self, loads=4), self._rows(args, expert)
        with loop(place, conversion.shares(args, rows), _BLOCKS_AN_EXPERT) as share:
            conversion.run(args, share, first_row + rows, first_row)
