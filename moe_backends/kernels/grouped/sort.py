"""The launch that sorts (token, slot) pairs by expert, and writes the GEMMs' tables."""

import operator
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
)
from moe_backends.kernels.grouped.convert import Conversion
from moe_backends.kernels.grouped.route import (
    route_to_scratch,
    sort_blocks,
    tokens_that_the_sort_routes,
)
from moe_backends.kernels.grouped.tables import WARP_SUMS_BYTES, Duties, Tables, sums_before
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.layout import Layout
from moe_backends.kernels.memory import (
    atomic,
    load_from_block,
    load_int,
    load_words,
    shared_base,
    store,
)
from moe_backends.kernels.numeric import fold
from moe_backends.kernels.plan import MAX_EXPERTS, GroupedPlan
from moe_backends.kernels.routing import Router, has_logits, load_id, local_expert
from moe_backends.kernels.threads import (
    arrive_in_cluster,
    cluster_rank,
    start_next_kernel,
    sync_block,
    thread_index,
    wait_for_cluster,
    wait_for_inputs,
    warp_index,
)

_WORK_BYTES = 80 << 10
"""Of shared memory, first for the routing warps and then for slots on their way out."""


class Sort(Kernel[GroupedPlan]):
    """One cluster. Each block counts a share of the tokens, and reads the others' counts.

    The order of an expert's rows varies between runs. No result depends on it. In a chained plan
    further blocks convert the input, which saves the host a launch.
    """

    name = "sort"
    threads = MAX_EXPERTS
    blocks_per_sm = 1

    def __init__(self, plan: GroupedPlan) -> None:
        super().__init__(plan)
        self.cluster = sort_blocks(plan)
        self._conversion = (
            Conversion(self, loads=2) if plan.converts_input and plan.chained else None
        )
        self._router_bytes = Router(plan.config).shared.fixed
        self._routing_warps = min(self.threads // WARP, _WORK_BYTES // self._router_bytes)
        # A large batch has all its loads in flight at once, and stores whole runs of rows.
        self._loads, self._staged = (1, 0) if plan.chained else (10, _WORK_BYTES // 8)
        self.shared = Layout(
            counts=4 * self.threads,
            cursors=8 * self.threads,
            warp_sums=WARP_SUMS_BYTES,
            work=_WORK_BYTES,
        )
        self.shared_bytes = self.shared.fixed

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        converting = self._conversion.shares(args, args.tokens) if self._conversion else 0
        return (1 + parts(converting, self.cluster)) * self.cluster, 1

    def _shared(self, name: str) -> Value:
        return shared_base() + self.shared.offset(name)

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        if self._conversion is None:
            return self._sort(args)
        share = cute.arch.block_idx()[0] - self.cluster
        sorts, converts = either(share < 0)
        with sorts:
            self._sort(args)
        with converts:
            start_next_kernel()
            wait_for_inputs()
            self._conversion.run(args, share, args.tokens)

    def _sort(self, args: Arguments) -> None:
        thread, rank, top_k = thread_index(), cluster_rank(), self.config.top_k
        share = parts(args.tokens, self.cluster)
        first, last = rank * share, smaller((rank + 1) * share, args.tokens)
        start, stop, batch = first * top_k, last * top_k, self.threads * self._loads
        if not self.plan.converts_apart:
            start_next_kernel()
        store(self._shared("counts") + 4 * thread, 0)
        sync_block()
        wait_for_inputs()
        if self.plan.converts_apart:
            start_next_kernel()

        few = args.tokens <= tokens_that_the_sort_routes(self.plan)
        routes, reads = either(has_logits(args) & few)
        with routes:
            self._route(args, first, last)
        with reads, loop(start, stop, batch) as base:
            for _, expert in self._load_experts(args, base, stop):
                self._count(expert)
        arrive_in_cluster(publish=True)
        wait_for_cluster()

        # Loaded now, so that a small batch waits for them and for the counts at once.
        pairs = self._load_experts(args, start, stop)
        self._place_experts(args, rank)
        self._place_slots(args, pairs, stop)
        with loop(start + batch, stop, batch) as base:
            self._place_slots(args, self._load_experts(args, base, stop), stop)
        if self._staged:
            sync_block()
            placed = load_int(self._shared("cursors") + 8 * (self.config.num_experts - 1))
            with loop(thread, smaller(placed, self._staged), self.threads, unroll=2) as place:
                row, slot = load_words(self._shared("work") + 8 * place, 8)
                store(element(self.scratch(args, "slot_of_row"), row, 4), slot)
        wait_for_cluster()

    def _route(self, args: Arguments, first: Value, last: Value) -> None:
        warp, warps = warp_index(), self._routing_warps
        shared = self._shared("work") + warp * self._router_bytes
        with loop(select(warp < warps, first + warp, last), last, warps) as token:
            expert = route_to_scratch(self, args, token, shared)
            self._count(local_expert(self.config, args, expert))

    def _count(self, expert: Value) -> None:
        atomic("add.s32", self._shared("counts") + 4 * expert, 1, expert >= 0)

    def _load_experts(self, args: Arguments, base: Value, stop: Value) -> list[tuple[Value, Value]]:
        """This thread's (slot, local expert) pairs in one batch."""
        ids = select(has_logits(args), self.scratch(args, "ids"), args.routes)
        wide = args.routes_kind == int(Routes.IDS_64)
        first = base + thread_index(anew=self._loads > 1)
        slots = [first + index * self.threads for index in range(self._loads)]
        found = [load_id(ids, wide, slot, slot < stop) for slot in slots]
        experts = [local_expert(self.config, args, expert) for expert in found]
        return list(zip(slots, experts, strict=True))

    def _place_experts(self, args: Arguments, rank: Value) -> None:
        """A thread stands for an expert, and finds the first row for this block's slots."""
        expert, own = thread_index(), self._shared("counts") + 4 * thread_index()
        real = expert < self.config.num_experts
        counts = [load_from_block(own, other, real) for other in range(self.cluster)]
        rows = fold(operator.add, counts)
        skipped = fold(operator.add, [select(rank > at, n, 0) for at, n in enumerate(counts)])
        tables, staged = Tables(self, args), [load_int(own)] if self._staged else []
        sums = sums_before([*staged, rows, *tables.counts(rows)], self._shared("warp_sums"))
        first_place = sums.pop(0) if staged else 0
        first_row, *before = sums
        # No block may end while another reads its counts.
        arrive_in_cluster(publish=False)
        store(self._shared("cursors") + 8 * expert, first_place, first_row + skipped - first_place)
        duties = Duties(*(rank == block % self.cluster for block in (-1, -2, -3)))
        tables.write(before, first_row, rows, duties)
        sync_block()

    def _place_slots(self, args: Arguments, pairs: list[tuple[Value, Value]], stop: Value) -> None:
        for slot, expert in pairs:
            cursor, real = self._shared("cursors") + 8 * expert, expert >= 0
            place = atomic("add.s32", cursor, 1, real)
            row = place + load_int(cursor + 4, real)
            if self._staged:
                store(
                    self._shared("work") + 8 * place,
                    row,
                    slot,
                    only_if=real & (place < self._staged),
                )
                real &= place >= self._staged
            store(element(self.scratch(args, "slot_of_row"), row, 4), slot, only_if=real)
            row_of_slot = element(self.scratch(args, "row_of_slot"), slot, 4)
            store(row_of_slot, select(expert >= 0, row, -1), only_if=slot < stop)
