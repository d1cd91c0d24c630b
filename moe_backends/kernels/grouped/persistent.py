"""The persistent, warp-specialized launch of one grouped GEMM, or of both and the combine.

Up to four warpgroups multiply. Of one more, one warp claims jobs and fetches weights, and
three gather token rows.
"""

from collections.abc import Callable
from typing import Any

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, either, parts, when
from moe_backends.kernels.grouped.combine import combine_after_down
from moe_backends.kernels.grouped.fragments import weight_tile
from moe_backends.kernels.grouped.gemm import Gemm
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.pipeline import publish_barriers
from moe_backends.kernels.plan import WARPGROUP, GroupedGemm, GroupedPlan
from moe_backends.kernels.threads import (
    arrive_in_cluster,
    set_registers,
    start_next_kernel,
    sync_block,
    sync_team,
    thread_index,
    wait_for_cluster,
    wait_for_inputs,
    warp_index,
)
from moe_backends.kernels.weights import prefetch_tensor_map

_PHASE_BARRIER = 7
_REGISTERS = {
    (2, True): (88, 208),
    (2, False): (40, 232),
    (4, True): (64, 104),
    (4, False): (32, 112),
}
"""Of a thread that loads and of one that multiplies: by warpgroups, and whether tiles are small."""


class Persistent(Kernel[GroupedPlan]):
    blocks_per_sm = 1

    def __init__(self, plan: GroupedPlan, *gemms: GroupedGemm) -> None:
        super().__init__(plan)
        self.gemms, self.cluster = gemms, gemms[0].tile.cluster
        self.shared_bytes = plan.features.shared_bytes
        self.name = "grouped_" + ("chain" if plan.chained else gemms[0].projection.name)
        tiles = [gemm.tile for gemm in gemms]
        small = all(tile.weight_rows * tile.tokens <= 128 * 128 for tile in tiles)
        # An emulated MMA holds its operands a second time, in 16 bits.
        moves = plan.features.warpgroup_mma or (plan.features.emulates_fp8 and plan.fp8_activations)
        self.registers = _REGISTERS[tiles[0].warpgroups, small] if moves else None
        self.mma_threads = tiles[0].mma_threads
        self.threads = self.mma_threads + WARPGROUP

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return parts(args.multiprocessors, self.cluster) * self.cluster, 1

    def tensor_maps(self, args: Arguments) -> list[Any]:
        return [weight_tile(gemm.projection, gemm.tile).tensor_map(args) for gemm in self.gemms]

    def run(self, args: Arguments, *tensor_maps: Any) -> None:
        thread, warp = thread_index(), warp_index()
        phases = [Gemm(self, g, args, m) for g, m in zip(self.gemms, tensor_maps, strict=True)]
        for phase in phases:
            phase.initialize(thread)
            with when(thread == self.mma_threads):
                prefetch_tensor_map(phase.tensor_map)
        publish_barriers()
        sync_block()
        self._meet_cluster(publish=False)
        # The up projection starts the next kernel only after the sort has ended. So the down
        # projection may read its table and fetch weights at once, and only its gather waits.
        if starts_with_up := phases[0].projection.is_up:
            wait_for_inputs()
        start_next_kernel()

        def in_turn(role: Callable[[Gemm], Value]) -> Value:
            for phase in phases[:-1]:
                role(phase)
                # The next phase's stages lie over this one's.
                sync_team(_PHASE_BARRIER, self.threads)
            return role(phases[-1])

        multiplies, loads = either(warp < self.mma_threads // WARP)
        with multiplies:
            if self.registers:
                set_registers(self.registers[1], more=True)
            jobs = in_turn(lambda phase: phase.multiply(warp))
            if (handover := phases[-1].handover) and not self.plan.masked:
                combine_after_down(self, args, lambda: handover.finish_down(jobs))
        with loads:
            if self.registers:
                set_registers(self.registers[0], more=False)
            fetches, gathers = either(warp == self.mma_threads // WARP)
            with fetches:
                in_turn(Gemm.fetch_weights)
            with gathers:
                if not starts_with_up:
                    wait_for_inputs()
                in_turn(lambda phase: phase.gather(thread - self.mma_threads - WARP))
        # A block's shared memory must outlive the other's last signals.
        self._meet_cluster(publish=True)

    def _meet_cluster(self, publish: bool) -> None:
        if self.cluster > 1:
            arrive_in_cluster(publish)
            wait_for_cluster()
