"""The launch that sorts (token, slot) pairs by expert and, for FP8, quantizes the input."""

from typing import Any

from cutlass import cute

from moe_backends.kernels.arguments import Arguments, Routes
from moe_backends.kernels.dsl import (
    WARP,
    Value,
    either,
    element,
    loop,
    parts,
    select,
    smaller,
    split,
    when,
)
from moe_backends.kernels.grouped.resident_share import ExpertTable
from moe_backends.kernels.grouped.rows import Rows, input_rows
from moe_backends.kernels.grouped.schedule import TileTable
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import atomic, load_int, load_words, shared_base, store
from moe_backends.kernels.numeric import unpack
from moe_backends.kernels.plan import (
    ACTIVATION_GROUP,
    MAX_EXPERTS,
    GroupedPlan,
    Layout,
    ResidentGemm,
)
from moe_backends.kernels.quantize import GROUP_LANES, Piece, store_quantized
from moe_backends.kernels.routing import has_logits, load_id, local_expert
from moe_backends.kernels.threads import (
    lane_index,
    running_sum,
    start_next_kernel,
    sync_block,
    thread_index,
    wait_for_inputs,
    warp_index,
    warp_integer,
)

_THREADS = MAX_EXPERTS
_LOADS = 4
"""In flight for each thread."""
_BATCH = _THREADS * _LOADS
_MAX_SORT_BLOCKS = 32
_GROUPS_PER_BLOCK = _BATCH // GROUP_LANES


class Sort(Kernel[GroupedPlan]):
    """Each sorting block counts all the routes and places its own share, so none waits for another.

    The order of an expert's rows varies between runs. No result depends on it.
    """

    name = "sort"
    threads = _THREADS

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self.shared = Layout(earlier=4 * _THREADS, later=4 * _THREADS, warp_sums=4 * 4 * WARP)
        self.shared_bytes = self.shared.fixed
        self.groups_per_token = parts(self.config.hidden_size, ACTIVATION_GROUP)
        self.blocks_per_sm = 2 if plan.fp8_activations else 0

    def _sort_blocks(self, args: Arguments) -> Value:
        return smaller(parts(args.tokens * self.config.top_k, _BATCH), _MAX_SORT_BLOCKS)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        blocks = self._sort_blocks(args)
        if self.plan.fp8_activations:
            blocks += parts(args.tokens * self.groups_per_token, _GROUPS_PER_BLOCK)
        return blocks, 1

    def run(self, args: Arguments, tensor_map: Any) -> None:
        block, sort_blocks = cute.arch.block_idx()[0], self._sort_blocks(args)
        start_next_kernel()
        sorts, quantizes = either(block < sort_blocks)
        with sorts:
            self._sort(args, block, sort_blocks)
        with quantizes:
            if self.plan.fp8_activations:
                self._quantize(args, block - sort_blocks)

    def _load_experts(self, args: Arguments, base: Value) -> list[tuple[Value, Value]]:
        """This thread's (slot, local expert) pairs in one batch."""
        ids = select(has_logits(args), self.scratch(args, "ids"), args.routes)
        wide = args.routes_kind == int(Routes.IDS_64)
        slots = [base + index * _THREADS + thread_index() for index in range(_LOADS)]
        found = [load_id(ids, wide, slot, slot < args.tokens * self.config.top_k) for slot in slots]
        experts = [local_expert(self.config, args, expert) for expert in found]
        return list(zip(slots, experts, strict=True))

    def _sort(self, args: Arguments, block: Value, blocks: Value) -> None:
        thread, top_k = thread_index(), self.config.top_k
        earlier, later = (shared_base() + self.shared.offset(name) for name in ("earlier", "later"))
        slots = args.tokens * top_k
        share = parts(slots, blocks * _BATCH) * _BATCH
        start = block * share
        store(earlier + 4 * thread, 0)
        store(later + 4 * thread, 0)
        sync_block()
        wait_for_inputs()

        with loop(0, slots, _BATCH) as base:
            counts = select(base < start, earlier, later)
            for _, expert in self._load_experts(args, base):
                atomic("add.s32", counts + 4 * expert, 1, expert >= 0)
        sync_block()

        # From here a thread stands for an expert.
        skipped = load_int(earlier + 4 * thread)
        rows = skipped + load_int(later + 4 * thread)
        up = TileTable(self.plan.up, self.scratch(args, "up_tiles"))
        down: TileTable | ExpertTable
        if isinstance(gemm := self.plan.down, ResidentGemm):
            down = ExpertTable(gemm, self.scratch(args, "down_tiles"))
            counter = element(self.scratch(args, "counters"), thread, 4)
            store(counter, 0, only_if=(block == 0) & (4 * thread < gemm.counter_bytes))
        else:
            down = TileTable(gemm, self.scratch(args, "down_tiles"))
        first_row, up_before, *down_before = self._sums_before(
            [rows, *up.counts(rows), *down.counts(rows)]
        )
        store(earlier + 4 * thread, first_row + skipped)
        sync_block()

        with loop(start, smaller(start + share, slots), _BATCH) as base:
            pairs = self._load_experts(args, base)
            with when((block == 0) & (base == 0)):
                up.write(thread, [up_before], first_row, rows)
                down.write(thread, down_before, first_row, rows)
            for slot, expert in pairs:
                row = atomic("add.s32", earlier + 4 * expert, 1, expert >= 0)
                slot_of_row = element(self.scratch(args, "slot_of_row"), row, 4)
                store(slot_of_row, slot, only_if=expert >= 0)
                row_of_slot = element(self.scratch(args, "row_of_slot"), slot, 4)
                store(row_of_slot, select(expert >= 0, row, -1), only_if=slot < slots)

    def _sums_before(self, values: list[Value]) -> list[Value]:
        """For each value, its sum over the block's lower threads."""
        warp, lane = warp_index(), lane_index()
        warp_sums = shared_base() + self.shared.offset("warp_sums")
        within = [running_sum(value) for value in values]
        for index, total in enumerate(within):
            store(warp_sums + 4 * (index * WARP + warp), total, only_if=lane == WARP - 1)
        sync_block()
        lower = [
            load_int(warp_sums + 4 * (at * WARP + lane), lane < warp) for at in range(len(values))
        ]
        return [
            warp_integer("add", warps) + total - value
            for warps, total, value in zip(lower, within, values, strict=True)
        ]

    def _quantize(self, args: Arguments, block: Value) -> None:
        x, target = Rows(args.x, self.config.hidden_size), input_rows(self, args)
        first, unit = split(thread_index(), GROUP_LANES)
        # A routing launch starts this one only after its own wait, and does not write the input.
        with when(args.routes_kind <= int(Routes.IDS_64)):
            wait_for_inputs()
        loads = []
        for index in range(_LOADS):
            group = block * _GROUPS_PER_BLOCK + index * (_THREADS // GROUP_LANES) + first
            token, within = split(group, self.groups_per_token)
            at = token, within * ACTIVATION_GROUP + unit * 8
            real = (token < args.tokens) & (at[1] < x.columns)
            loads.append((load_words(x.address(*at), 16, real), at, real))
        for words, at, real in loads:
            piece = Piece(unpack(words, self.config.dtype), target.address(*at), real)
            store_quantized([piece], target.scale_address(*at))
