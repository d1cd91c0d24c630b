"""The persistent, warp-specialized grouped GEMM, which serves both projections.

Two warpgroups multiply. Of the third, one warp claims jobs and fetches weights by TMA, and three
gather token rows.
"""

from typing import Any

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import WARP, Value, either, element, loop, when
from moe_backends.kernels.grouped.direct_epilogue import DirectEpilogue
from moe_backends.kernels.grouped.fragments import Fragments, weight_tile
from moe_backends.kernels.grouped.gather import gather
from moe_backends.kernels.grouped.mainloop import Mainloop
from moe_backends.kernels.grouped.rows import Rows, inner_rows, input_rows
from moe_backends.kernels.grouped.schedule import JobQueue, TileTable
from moe_backends.kernels.grouped.staged_epilogue import StagedEpilogue
from moe_backends.kernels.grouped.stages import MMA_THREADS, WARPGROUP, Stage
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import commit_copies, shared_base, wait_for_copies
from moe_backends.kernels.pipeline import RingCursor, publish_barriers
from moe_backends.kernels.plan import GroupedGemm, GroupedPlan
from moe_backends.kernels.threads import (
    one_lane,
    set_registers,
    start_next_kernel,
    sync_block,
    thread_index,
    uniform,
    wait_for_inputs,
    warp_index,
)
from moe_backends.kernels.weights import prefetch_tensor_map

_MMA_WARPS = MMA_THREADS // WARP


class Gemm(Kernel[GroupedPlan]):
    threads = MMA_THREADS + WARPGROUP
    blocks_per_sm = 1

    def __init__(self, plan: GroupedPlan, gemm: GroupedGemm) -> None:
        super().__init__(plan)
        self.gemm, self.projection, tile = gemm, gemm.projection, gemm.tile
        self.name = f"grouped_{self.projection.name}"
        self.shared_bytes = gemm.shared.fixed
        self.weights = weight_tile(self.projection, tile)
        small = tile.weight_rows * tile.tokens <= 128 * 128
        self.loader_registers, self.mma_registers = (88, 208) if small else (40, 232)

    def grid(self, args: Arguments) -> tuple[Value, Value]:
        return args.multiprocessors, 1

    def tensor_map(self, args: Arguments) -> Any:
        return self.weights.tensor_map(args)

    def run(self, args: Arguments, tensor_map: Any) -> None:
        shared, thread, warp = uniform(shared_base()), thread_index(), warp_index()
        queue = JobQueue(self.gemm, shared, args.band)
        queue.initialize(thread)
        Stage(self.gemm, shared, thread).initialize(thread < self.gemm.stages)
        publish_barriers()
        with when(thread == MMA_THREADS):
            prefetch_tensor_map(tensor_map)
        sync_block()
        # The up projection starts the next kernel only after the sort has ended. So the down
        # projection may read its table and fetch weights at once, and only its gather waits.
        if self.projection.gated:
            wait_for_inputs()
        start_next_kernel()

        multiplies, loads = either(warp < _MMA_WARPS)
        with multiplies:
            set_registers(self.mma_registers, more=True)
            self._multiply(args, shared, queue, warp)
        with loads:
            set_registers(self.loader_registers, more=False)
            fetches, gathers = either(warp == _MMA_WARPS)
            with fetches:
                self._fetch_weights(args, tensor_map, shared, queue)
            with gathers:
                if not self.projection.gated:
                    wait_for_inputs()
                gather(self.gemm, shared, queue, *self._input(args), thread - MMA_THREADS - WARP)

    def _input(self, args: Arguments) -> tuple[Rows, Value | None]:
        if not self.projection.gated:
            return inner_rows(self, args), None
        return input_rows(self, args), self.scratch(args, "slot_of_row")

    def _output(self, args: Arguments) -> Rows:
        if self.projection.gated:
            return inner_rows(self, args)
        # Addressed by the layer's columns, although it holds only the band's.
        columns = self.gemm.band_columns
        return Rows(element(self.scratch(args, "outputs"), args.band, -2 * columns), columns)

    def _fetch_weights(
        self, args: Arguments, tensor_map: Any, shared: Value, queue: JobQueue
    ) -> None:
        table = TileTable(self.gemm, self.scratch(args, f"{self.projection.name}_tiles"))
        cursor = RingCursor(self.gemm.stages)
        with (
            queue.claim_each(table) as job,
            queue.tiles_of(job) as tile,
            loop(0, self.projection.steps) as step,
        ):
            stage = Stage(self.gemm, shared, cursor.slot)
            stage.empty.wait(cursor.phase ^ 1)
            with one_lane():
                stage.full.arrive_and_expect(self.weights.bytes)
                self.weights.fetch(
                    tensor_map, stage.weights, stage.full, job.expert, tile, step, job.alone
                )
            if self.projection.scaled:
                self.weights.fetch_scales(args, stage.weight_scales, job.expert, tile, step)
                stage.full.arrive_after_copies()
            cursor.advance()
        commit_copies()
        wait_for_copies()

    def _multiply(self, args: Arguments, shared: Value, queue: JobQueue, warp: Value) -> None:
        fragments = Fragments(self.projection, self.gemm.tile, warp)
        mainloop = Mainloop(self.gemm, self.weights, fragments, shared)
        target = self._output(args)
        with queue.follow_each() as job, queue.tiles_of(job) as tile:
            stage = mainloop.run(job.rows, tile)
            if fragments.weights_are_a:
                StagedEpilogue(self.gemm, self.weights, fragments, target).run(stage, job, tile)
                mainloop.release(stage)
            else:
                mainloop.release(stage)
                with when(fragments.warp_token < job.rows):
                    epilogue = DirectEpilogue(self.weights, fragments)
                    rows = [job.first_row + token for token in epilogue.tokens]
                    epilogue.run(target, rows, [t < job.rows for t in epilogue.tokens], tile)
