"""A block's part in a grouped GEMM, which serves both projections. Each role is one method."""

from typing import Any

from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value, Variable, element, loop, when
from moe_backends.kernels.grouped.direct_epilogue import DirectEpilogue
from moe_backends.kernels.grouped.fragments import weight_tile
from moe_backends.kernels.grouped.gather import Gather
from moe_backends.kernels.grouped.handover import Handover
from moe_backends.kernels.grouped.mainloop import Mainloop
from moe_backends.kernels.grouped.rows import Rows, rows_for
from moe_backends.kernels.grouped.schedule import Job, JobQueue, TileTable
from moe_backends.kernels.grouped.staged_epilogue import StagedEpilogue
from moe_backends.kernels.grouped.stages import Stage
from moe_backends.kernels.launch import Kernel
from moe_backends.kernels.memory import commit_copies, shared_base, wait_for_copies
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import OPERAND_A_TOKENS, GroupedGemm, GroupedPlan
from moe_backends.kernels.scales import Scales
from moe_backends.kernels.threads import uniform
from moe_backends.kernels.weights import Place


class Gemm:
    def __init__(
        self, kernel: Kernel[GroupedPlan], gemm: GroupedGemm, args: Arguments, tensor_map: Any
    ) -> None:
        self.kernel, self.gemm, self.args, self.tensor_map = kernel, gemm, args, tensor_map
        self.projection, self.shared = gemm.projection, uniform(shared_base())
        self.queue = JobQueue(gemm, self.shared, args.band)
        counters = kernel.scratch(args, "counters")
        self.handover = Handover(counters, gemm.tile.mma_threads) if kernel.plan.chained else None

    def initialize(self, thread: Value) -> None:
        self.queue.initialize(thread)
        Stage(self.gemm, self.shared, thread).initialize(thread < self.gemm.stages)

    def fetch_weights(self) -> None:
        """One warp claims the jobs, and fetches their weights."""
        args, queue, cursor = self.args, self.queue, RingCursor(self.gemm.stages)
        weights = weight_tile(self.projection, self.gemm.tile)
        tiles = self.kernel.scratch(args, f"{self.projection.name}_tiles")
        table = TileTable(self.gemm, tiles, queue.band)
        with (
            queue.claim_each(table) as job,
            queue.tiles_of(job) as tile,
            loop(0, self.projection.steps) as step,
        ):
            stage, place = Stage(self.gemm, self.shared, cursor.slot), Place(job.expert, tile, step)
            stage.empty.wait(cursor.phase ^ 1)
            weights.fetch(args, self.tensor_map, stage.weights, stage.full, place, job.alone)
            if self.projection.has_scales:
                Scales(weights, stage.weight_scales).fetch(args, place)
            if self.gemm.lanes_copy:
                stage.full.arrive_after_copies()
            cursor.advance()
        commit_copies()
        wait_for_copies()

    def gather(self, thread: Value) -> None:
        gather = Gather(self.kernel, self.gemm, self.args, self.shared, thread)
        with self.queue.follow_each() as job:
            if self.handover and not self.projection.is_up:
                self.handover.wait_for_up(job.expert)
            gather.locate(job)
            with self.queue.tiles_of(job) as tile:
                gather.copy_steps(tile)
        commit_copies()
        wait_for_copies()

    def multiply(self, warp: Value) -> Value:
        """Returns the number of jobs that the block did."""
        mainloop, done, turn = Mainloop(self.gemm, self.shared, warp), Variable(0), Variable(0)
        with self.queue.follow_each() as job:
            with self.queue.tiles_of(job) as tile:
                self._store(mainloop, mainloop.run(job.rows, tile), job, tile, turn)
            if self.handover and self.projection.is_up:
                self.handover.finish_up(job.expert)
            done.value += 1
        return done.value

    def _store(
        self, mainloop: Mainloop, last: Stage, job: Job, tile: Value, turn: Variable
    ) -> None:
        fragments, target = mainloop.fragments, self._output()
        if fragments.weights_are_a:
            StagedEpilogue(fragments, target).run(last.weights, job, tile)
            mainloop.release(last)
            return
        mainloop.release(last)
        with when(fragments.warp_token < job.rows):
            epilogue = DirectEpilogue(fragments)
            rows = [job.first_row + token for token in epilogue.tokens]
            epilogue.run(target, rows, [token < job.rows for token in epilogue.tokens], tile)
        if mainloop.overflow:
            held = OPERAND_A_TOKENS
            rest = job._replace(rows=job.rows - held, first_row=job.first_row + held)
            buffers = self.shared + self.gemm.shared.offset("overflow")
            StagedEpilogue(mainloop.overflow, target).run_overflow(buffers, turn, rest, tile)

    def _output(self) -> Rows:
        if self.projection.is_up:
            return rows_for(self.kernel.plan.down.projection, self.kernel, self.args)
        if self.kernel.plan.masked:
            return Rows(self.args.out, self.projection.columns)
        # Addressed by the layer's columns, although it holds only the band's.
        columns, outputs = self.gemm.band_columns, self.kernel.scratch(self.args, "outputs")
        return Rows(element(outputs, self.queue.band, -2 * columns), columns)
