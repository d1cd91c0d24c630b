"""Copies a tile's token rows into the stages, from wherever they lie."""

from typing import NamedTuple

from moe_backends.kernels.dsl import Value, element, loop, parts, select, split
from moe_backends.kernels.grouped.schedule import Job, JobQueue
from moe_backends.kernels.grouped.stages import GATHER_THREADS, Stage
from moe_backends.kernels.memory import (
    commit_copies,
    copy_async,
    load_int,
    swizzled,
    wait_for_copies,
)
from moe_backends.kernels.pipeline import RingCursor
from moe_backends.kernels.plan import STEP_BYTES, GroupedGemm

_ROWS_PER_PASS = GATHER_THREADS // (STEP_BYTES // 16)


class Rows(NamedTuple):
    """A matrix of activations in global memory."""

    values: Value
    scales: Value
    order: Value | None = None
    """For each sorted row, the matrix's row; None where the matrix is sorted already."""


def gather(gemm: GroupedGemm, shared: Value, queue: JobQueue, rows: Rows, thread: Value) -> None:
    """Rows past a tile's last keep old data, which only reaches sums that nobody stores."""
    projection, height = gemm.projection, gemm.tile.tokens
    pitch = projection.depth * projection.activation_size
    first, unit = split(thread, STEP_BYTES // 16)
    cursor = RingCursor(gemm.stages)

    def source_row(job: Job, row: Value) -> Value:
        """-1 past the tile's last."""
        if rows.order is None:
            return select(row < job.rows, job.first_row + row, -1)
        return load_int(element(rows.order, job.first_row + row, 4), row < job.rows, -1)

    with queue.follow_each() as job:
        sources = [source_row(job, first + at) for at in range(0, height, _ROWS_PER_PASS)]
        scale_passes = parts(height, GATHER_THREADS) * projection.fp8_activations
        scaled = [source_row(job, thread + at * GATHER_THREADS) for at in range(scale_passes)]
        with queue.tiles_of(job), loop(0, projection.steps) as step:
            stage = Stage(gemm, shared, cursor.slot)
            stage.empty.wait(cursor.phase ^ 1)
            for slab in range(projection.activation_step_bytes // STEP_BYTES):
                column = step * projection.activation_step_bytes + slab * STEP_BYTES + unit * 16
                real = pitch % projection.activation_step_bytes == 0 or column < pitch
                values = element(
                    rows.values, column if real is True else select(real, column, 0), 1
                )
                for index, source in enumerate(sources):
                    # Two passes are a whole number of the swizzle's periods.
                    pairs, odd = divmod(index, 2)
                    target = stage.tokens + swizzled(first + odd * _ROWS_PER_PASS, unit)
                    target += (slab * height + pairs * 2 * _ROWS_PER_PASS) * STEP_BYTES
                    copy_async(target, element(values, source, pitch), 16, source >= 0, real)
            for index, source in enumerate(scaled):
                target = stage.token_scales + 4 * (thread + index * GATHER_THREADS)
                scale = element(rows.scales, source * projection.steps + step, 4)
                copy_async(target, scale, 4, source >= 0)
            stage.full.arrive_after_copies()
            cursor.advance()
    commit_copies()
    wait_for_copies()
