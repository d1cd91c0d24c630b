"""Sums each token's expert outputs, in float32 and in the order of its slots."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cutlass import Float32, Int32, cute

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import (
    WARP,
    Value,
    Variable,
    element,
    larger,
    loop,
    parts,
    select,
    split,
)
from moe_backends.kernels.grouped.route import route_weights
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
from moe_backends.kernels.threads import (
    from_lane,
    lane_index,
    start_next_kernel,
    sync_warp,
    thread_index,
    wait_for_inputs,
    warp_index,
)

_CACHED_BYTES = 32 << 20
"""About what L2 still holds of the outputs when the down projection ends."""
_LOADS = 10
"""The most that a thread keeps in flight for one piece of a row."""
_WARP_COLUMNS = 8 * WARP


def weighted_sum(terms: Iterable[tuple[Value, list[Value]]], dtype: str) -> list[Value]:
    """Of (weight, packed values) pairs, packed again."""
    sums: list[Value] = []
    for weight, words in terms:
        values = unpack(words, dtype)
        totals = sums or [0.0] * len(values)
        sums = [fma(weight, x, total) for x, total in zip(values, totals, strict=True)]
    return pack_all(sums, dtype)


def load_route(kernel: Kernel, args: Arguments, slot: Value, only_if: Value) -> tuple[Value, Value]:
    """A slot's sorted row and its weight; -1 and 0 if it adds nothing."""
    row = load_int(element(kernel.scratch(args, "row_of_slot"), slot, 4), only_if, -1)
    weight = 1.0
    if not kernel.config.router_weight_on_input:
        weight = load_float(element(route_weights(kernel, args), slot, 4), only_if)
    return row, select(row >= 0, weight, 0.0)


class _Token:
    """A warp's work on one token. Each lane holds one slot's route."""

    def __init__(self, kernel: Kernel[GroupedPlan], args: Arguments) -> None:
        down = kernel.plan.down
        assert isinstance(down, GroupedGemm)
        self.kernel, self.args, self.top_k = kernel, args, kernel.config.top_k
        self.outputs = Rows(kernel.scratch(args, "outputs"), down.band_columns)
        self.out = Rows(args.out, kernel.config.hidden_size)
        self._row, self._weight = Variable(-1), Variable(0.0, Float32)

    def load_routes(self, token: Value) -> None:
        real = (lane_index() < self.top_k) & (token < self.args.tokens)
        slot = token * self.top_k + lane_index()
        self._row.value, self._weight.value = load_route(self.kernel, self.args, slot, real)

    def combine(self, token: Value, columns: list[Value]) -> None:
        """A thread sums eight of the band's columns from each of these."""
        outputs, first = self.outputs, 0
        if self.kernel.plan.bands > 1:
            first = self.args.band * outputs.columns
        inside = [(at < outputs.columns) & (first + at < self.out.columns) for at in columns]
        pieces = list(zip(columns, inside, strict=True))
        words = weighted_sum(self._terms(pieces), self.kernel.config.dtype)
        for index, (column, real) in enumerate(pieces):
            target = self.out.address(token, first + column)
            store(target, *words[4 * index : 4 * index + 4], only_if=real)
        if outputs.pitch % 128 == 0:
            self._discard(pieces)

    def _terms(self, pieces: list[tuple[Value, Value]]) -> Iterator[tuple[Value, list[Value]]]:
        def load(row: Value, column: Value, inside: Value) -> list[Value]:
            address, real = self.outputs.address(row, column), inside & (row >= 0)
            # A band is far larger than L2, where its last rows should wait for their turn.
            if self.kernel.plan.bands > 1:
                return load_last_use(address, real)
            return load_words(address, 16, real)

        for first in range(0, self.top_k, _LOADS):
            slots = range(first, min(first + _LOADS, self.top_k))
            rows = [from_lane(self._row.value, slot) for slot in slots]
            words = [[word for piece in pieces for word in load(row, *piece)] for row in rows]
            yield from zip([from_lane(self._weight.value, s) for s in slots], words, strict=True)

    def _discard(self, pieces: list[tuple[Value, Value]]) -> None:
        """Each eight lanes have read one line of every row. Only the last rows are still in L2."""
        outputs = self.outputs
        recent = larger(self.args.tokens * self.top_k - _CACHED_BYTES // outputs.pitch, 0)
        aligned = Int32(outputs.values) & 127 == 0
        sync_warp()
        for first in range(0, self.top_k, 8):
            row = from_lane(self._row.value, first + (lane_index() & 7))
            for column, inside in pieces:
                discard_line(outputs.address(row, column & -64), inside & aligned & (row >= recent))


def combine_after_down(
    kernel: Kernel[GroupedPlan], args: Arguments, wait_for_down: Callable[[], None]
) -> None:
    """The MMA warps of the down projection's launch share all tokens between them."""
    work, blocks = _Token(kernel, args), cute.arch.grid_dim()[0]
    own_warps = kernel.plan.up.tile.mma_threads // WARP
    # The fewer the warps, the more loads each needs in flight, and has the registers for.
    columns = range(0, 16 // own_warps * _WARP_COLUMNS, _WARP_COLUMNS)
    shares = parts(kernel.config.hidden_size, columns.stop)
    first, warps = warp_index() * blocks + cute.arch.block_idx()[0], own_warps * blocks
    work.load_routes(split(first, shares)[0])
    wait_for_down()
    with loop(first, args.tokens * shares, warps) as index:
        token, share = split(index, shares)
        work.combine(token, [share * columns.stop + at + 8 * lane_index() for at in columns])
        work.load_routes(split(index + warps, shares)[0])


class Combine(Kernel[GroupedPlan]):
    name = "combine"
    threads = 128
    # Room for all of a thread's loads at once, which the assembler would trade for more threads.
    blocks_per_sm = 8

    def __init__(self, plan: GroupedPlan, down: GroupedGemm) -> None:
        super().__init__(plan)
        self._shares = parts(down.band_columns, 8 * self.threads)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.tokens * self._shares, 1

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        work, (token, share) = _Token(self, args), split(cute.arch.block_idx()[0], self._shares)
        # The sort ended before the down projection began, so the routes can be read at once.
        work.load_routes(token)
        wait_for_inputs()
        start_next_kernel()
        work.combine(token, [8 * (share * self.threads + thread_index())])
