"""All that the GEMMs must know of the experts' rows. A thread stands for an expert."""

from typing import NamedTuple

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, element, when
from moe_backends.kernels.grouped.handover import Handover
from moe_backends.kernels.grouped.resident_share import ExpertTable
from moe_backends.kernels.grouped.schedule import TileTable
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import load_int, store
from moe_backends.kernels.plan import GroupedPlan, ResidentGemm
from moe_backends.kernels.threads import (
    lane_index,
    running_sum,
    sync_block,
    thread_index,
    warp_index,
    warp_integer,
)

WARP_SUMS_BYTES = 5 * 4 * WARP


class Duties(NamedTuple):
    """What this block writes, of the work that several may share."""

    up: Value = True
    down: Value = True
    counters: Value = True


class Tables:
    def __init__(self, kernel: Kernel[GroupedPlan], args: Arguments) -> None:
        self.plan, self.counters = kernel.plan, kernel.scratch(args, "counters")
        self.up = TileTable(self.plan.up, kernel.scratch(args, "up_tiles"))
        down, address = self.plan.down, kernel.scratch(args, "down_tiles")
        self.down = (
            ExpertTable(down, address)
            if isinstance(down, ResidentGemm)
            else TileTable(down, address)
        )

    def counts(self, rows: Value) -> list[Value]:
        """What `write` needs summed over the earlier experts."""
        return [*self.up.counts(rows), *self.down.counts(rows)]

    def write(self, before: list[Value], first_row: Value, rows: Value, duties: Duties) -> None:
        expert, experts, down = thread_index(), self.plan.config.num_experts, self.plan.down
        if isinstance(down, ResidentGemm):
            counter = element(self.counters, expert, 4)
            store(counter, 0, only_if=duties.counters & (4 * expert < down.counter_bytes))
        with when(duties.up):
            self.up.write(expert, before[:1], first_row, rows)
        with when(duties.down):
            self.down.write(expert, before[1:], first_row, rows)
        if self.plan.chained:
            assert isinstance(self.down, TileTable)
            handover = Handover(self.counters, self.plan.up.tile.mma_threads)
            up_tiles, down_tiles = self.counts(rows)
            handover.expect_up(
                expert, up_tiles * self.up.sweeps, (expert < experts) & duties.counters
            )
            jobs = (before[1] + down_tiles) * self.down.sweeps
            handover.expect_down(jobs, (expert == experts - 1) & duties.counters)


def sums_before(values: list[Value], warp_sums: Value) -> list[Value]:
    """For each value, its sum over the block's lower threads, by way of shared memory."""
    warp, lane = warp_index(), lane_index()
    within = [running_sum(value) for value in values]
    for index, total in enumerate(within):
        store(warp_sums + 4 * (index * WARP + warp), total, only_if=lane == WARP - 1)
    sync_block()
    lower = [load_int(warp_sums + 4 * (at * WARP + lane), lane < warp) for at in range(len(values))]
    return [
        warp_integer("add", warps) + total - value
        for warps, total, value in zip(lower, within, values, strict=True)
    ]
