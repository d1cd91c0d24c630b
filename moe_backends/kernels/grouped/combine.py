"""The launch that sums each token's expert outputs, in float32 and in the order of its slots."""

from collections.abc import Iterable, Iterator
from typing import Any

from cutlass import Int32, cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, element, larger, parts, select, split
from moe_backends.kernels.grouped.rows import Rows
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import (
    discard_line,
    load_float,
    load_int,
    load_last_use,
    load_words,
    store,
)
from moe_backends.kernels.numeric import fma, pack_all, unpack
from moe_backends.kernels.plan import GroupedGemm, GroupedPlan
from moe_backends.kernels.routing import has_logits
from moe_backends.kernels.threads import (
    from_lane,
    lane_index,
    start_next_kernel,
    sync_warp,
    thread_index,
    wait_for_inputs,
)

_CACHED_BYTES = 32 << 20
"""About what L2 still holds of the outputs when the down projection ends."""
_LOADS = 10
"""The most that a thread keeps in flight."""


def weighted_sum(terms: Iterable[tuple[Value, list[Value]]], dtype: str) -> list[Value]:
    """Of (weight, eight packed values) pairs, packed again."""
    sums: list[Value] = [0.0] * 8
    for weight, words in terms:
        sums = [fma(weight, x, total) for x, total in zip(unpack(words, dtype), sums, strict=True)]
    return pack_all(sums, dtype)


def load_route(kernel: Kernel, args: Arguments, slot: Value, only_if: Value) -> tuple[Value, Value]:
    """A slot's sorted row and its weight; -1 and 0 if it adds nothing."""
    weights = select(has_logits(args), kernel.scratch(args, "route_weights"), args.route_weights)
    row = load_int(element(kernel.scratch(args, "row_of_slot"), slot, 4), only_if, -1)
    return row, select(row >= 0, load_float(element(weights, slot, 4), only_if), 0.0)


class Combine(Kernel[GroupedPlan]):
    name = "combine"
    threads = 128
    # Room for all of a thread's loads at once, which the assembler would trade for more threads.
    blocks_per_sm = 8

    def __init__(self, plan: GroupedPlan, down: GroupedGemm) -> None:
        super().__init__(plan)
        self._columns = down.band_columns
        self._pieces = parts(self._columns, 8 * self.threads)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.tokens * self._pieces, 1

    def run(self, args: Arguments, tensor_map: Any) -> None:
        top_k, lane = self.config.top_k, lane_index()
        outputs = Rows(self.scratch(args, "outputs"), self._columns)
        out = Rows(args.out, self.config.hidden_size)
        token, piece = split(cute.arch.block_idx()[0], self._pieces)
        column = 8 * (piece * self.threads + thread_index())
        out_column = args.band * outputs.columns + column
        inside = (column < outputs.columns) & (out_column < out.columns)
        # The sort ended before the down projection began, so the routes can be read at once.
        my_row, my_weight = load_route(self, args, token * top_k + lane, lane < top_k)
        wait_for_inputs()
        start_next_kernel()

        def terms() -> Iterator[tuple[Value, list[Value]]]:
            for first in range(0, top_k, _LOADS):
                slots = range(first, min(first + _LOADS, top_k))
                rows = [from_lane(my_row, slot) for slot in slots]
                sources = [(outputs.address(row, column), inside & (row >= 0)) for row in rows]
                # A band is far larger than L2, where its last rows should wait for their turn.
                if self.plan.bands > 1:
                    pieces = [load_last_use(*source) for source in sources]
                else:
                    pieces = [load_words(at, 16, real) for at, real in sources]
                yield from zip([from_lane(my_weight, slot) for slot in slots], pieces, strict=True)

        words = weighted_sum(terms(), self.config.dtype)
        store(out.address(token, out_column), *words, only_if=inside)
        if outputs.pitch % 128 == 0:
            # Each eight lanes have read one line of every row. Only the last rows are still in L2.
            recent = larger(args.tokens * top_k - _CACHED_BYTES // outputs.pitch, 0)
            aligned = Int32(outputs.values) & 127 == 0
            sync_warp()
            for first in range(0, top_k, 8):
                row = from_lane(my_row, first + (lane & 7))
                discard_line(outputs.address(row, column & -64), inside & aligned & (row >= recent))
